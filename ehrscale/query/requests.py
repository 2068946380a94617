"""Ids, times and tables that a caller passes in, read by the rules of a version's own source."""

import os
from collections.abc import Iterable, Iterator
from datetime import date
from typing import Any, Literal

import polars as pl

from ehrscale.core.errors import SpecError
from ehrscale.core.locations import absolute
from ehrscale.core.schema import TIME
from ehrscale.query.tables import as_frame, as_series
from ehrscale.sources.base import Piece
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.endings import TABLES
from ehrscale.sources.mapping.labels import LABEL_ROW, LabelReader
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.rules import RowOptions
from ehrscale.sources.parsing.clock import Clock
from ehrscale.sources.parsing.dates import parse_times
from ehrscale.sources.parsing.votes import refuse_unsettled
from ehrscale.sources.readers.headers import plain_name
from ehrscale.sources.readers.listing import find_files
from ehrscale.store.manifest import PipelineContents
from ehrscale.store.records import Reading

Moment = date | str  # `date` covers `datetime` too.


class RequestReader:
    """Reads a caller's times and keys, so that they can be compared with a version's own.

    Args:
        manifest: The version. Only the spec and the record of its events are used.

    Attributes:
        timezone: The `timezone` of its source, if it has one.
    """

    def __init__(self, manifest: PipelineContents) -> None:
        self.timezone: str | None = manifest.spec["events"].get("timezone")
        # This holds True if some stored time had a UTC offset, and False if some had none.
        self._zoned = {zoned for source in manifest.events.sources for zoned in source.zoned}

    def times(
        self, given: Moment | Iterable[Moment], what: str, leaning: Literal["earliest", "latest"]
    ) -> pl.Series:
        """Read one time or several.

        Args:
            given: Dates, datetimes or text.
            what: The name of the caller's argument, for messages.
            leaning: Whether a date stands for its first moment or its last.

        Returns:
            The times, as they would be stored.

        Raises:
            SpecError: If one is unreadable or ambiguous, or differs from the version's times in
                having a UTC offset.
        """
        cells = as_series(given)
        parsed = parse_times(cells, None)
        times, zoned = Clock(self.timezone, leaning).instants(parsed)
        # The number 2024 need not mean a year, and 01/02/2024 may have its day in either place.
        is_bare_year = cells.dtype.is_numeric() and parsed["period"].eq("1y").any()
        is_ambiguous = is_bare_year or parsed["order"].eq("either").any()
        if times.has_nulls() or times.is_empty() or is_ambiguous:
            raise SpecError(f"{what}: give a time such as 2024-03-01 or '2024-03-01 08:30'.")
        self._check_zones(zoned, what)
        return times.cast(TIME)

    def keys(self, table: Any, *, one_time: bool = False) -> pl.DataFrame:
        """Read pairs of a subject and a time.

        Args:
            table: A table in memory, or the path of a file or a folder. It has `subject_id`, and
                either `prediction_time` or `time`.
            one_time: Refuse a table that has both. Otherwise `prediction_time` is used.

        Returns:
            `subject_id`, `prediction_time`, and each row's `file` and `line`, in the given order.

        Raises:
            DataError: If any row cannot be read.
        """
        if isinstance(table, str | os.PathLike):
            batches = list(self._keys_in_files(absolute(table), one_time))
        else:
            frame = as_frame(table)
            reader = self._key_reader(frame.columns, one_time)
            batches = [reader.to_rows(reader.layout.read_frame(frame, "the table"), Reading())]
        refuse_unsettled([batch.votes for batch in batches])
        no_rows = pl.DataFrame(schema={"subject_id": pl.Int64, **LABEL_ROW})
        rows = pl.concat([no_rows, *map(self.accepted, batches)], how="vertical_relaxed")
        return rows.select("subject_id", "prediction_time", "file", "line")

    def accepted(self, batch: RowBatch) -> pl.DataFrame:
        """Accept all of a caller's rows or none. Unlike at ingest, no row is set aside.

        Args:
            batch: What a reader made of them.

        Returns:
            The rows.

        Raises:
            DataError: For the first row that cannot be used.
        """
        batch.refuse_faults("Correct the row or leave it out.")
        self._check_zones(batch.zoned, "the rows given")
        return batch.rows

    def _keys_in_files(self, location: str, one_time: bool) -> Iterator[RowBatch]:
        for url in find_files(location, TABLES, "at"):
            reader = self._key_reader(Layout.of(subject="subject_id").header(url), one_time)
            piece = Piece.file(url)
            yield from reader.read(piece, reader.infer_reading([piece], Reading()))

    def _key_reader(self, header: list[str], one_time: bool) -> LabelReader:
        names = {plain_name(name) for name in header}
        if one_time and {"time", "prediction_time"} <= names:
            raise SpecError(
                "at: the table has both `time` and `prediction_time`, and the wrong one could "
                "show the future. Remove one."
            )
        time = "prediction_time" if "prediction_time" in names else "time"
        roles = {"subject": ("subject_id",), "time": (time,)}
        rules = RowOptions(not_missing="NA")  # `NA` may be a subject's id.
        return LabelReader(Layout(roles, rules), self.timezone)

    def _check_zones(self, zoned: set[bool], what: str) -> None:
        """Times with and without a UTC offset cannot be compared."""
        if len(zoned | self._zoned) > 1:
            fix = "with a UTC offset" if True in self._zoned else "without a UTC offset"
            raise SpecError(f"{what}: this version's times came {fix}. Give these {fix} too.")
