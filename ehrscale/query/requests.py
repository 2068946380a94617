"""Ids, times and tables that a caller passes in, read by the rules of a version's own source."""

import os
from collections.abc import Iterable
from datetime import date
from typing import Any, Literal

import polars as pl

from ehrscale.core.errors import SpecError
from ehrscale.core.locations import absolute
from ehrscale.core.schema import TIME
from ehrscale.query.tables import as_frame, as_series
from ehrscale.sources.base import Piece, RowBatch
from ehrscale.sources.endings import TABLES
from ehrscale.sources.mapping.labels import LABEL_ROW, LabelReader
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.rules import Rules
from ehrscale.sources.parsing.clock import Clock
from ehrscale.sources.parsing.dates import parse_times
from ehrscale.sources.parsing.votes import refuse_unsettled
from ehrscale.sources.readers.headers import plain
from ehrscale.sources.readers.listing import find_files
from ehrscale.store.manifest import Contents, Reading

Moment = date | str  # A datetime is a date too.


class Requests:
    def __init__(self, manifest: Contents) -> None:
        self.timezone: str | None = manifest.spec["events"].get("timezone")
        self._zoned = {zoned for source in manifest.events.sources for zoned in source.zoned}

    def times(
        self, given: Moment | Iterable[Moment], what: str, leaning: Literal["earliest", "latest"]
    ) -> pl.Series:
        """A date stands for its first or its last moment."""
        cells = as_series(given)
        parts = parse_times(cells, None)
        times, zoned = Clock(self.timezone, leaning).instants(parts)
        is_unclear = cells.dtype.is_numeric() and parts["period"].eq("1y").any()
        if times.has_nulls() or times.is_empty() or is_unclear or parts["order"].eq("either").any():
            raise SpecError(f"{what}: give a time such as 2024-03-01 or '2024-03-01 08:30'.")
        self._check_zones(zoned, what)
        return times.cast(TIME)

    def keys(self, table: Any, *, one_time: bool = False) -> pl.DataFrame:
        """`subject_id`, `prediction_time`, `file` and `line`, from a table or from a file.

        The time is that in `prediction_time`, or without such a column that in `time`. With
        `one_time`, a table that has both is refused.
        """
        if not isinstance(table, str | os.PathLike):
            frame = as_frame(table)
            reader = self._key_reader(frame.columns, one_time)
            batches = [reader.tidy(reader.layout.take(frame, "the table"), Reading())]
        else:
            batches = []
            for url in find_files(absolute(table), TABLES, "at"):
                reader = self._key_reader(Layout.of(subject="subject_id").header(url), one_time)
                piece = Piece.file(url)
                batches += reader.read(piece, reader.survey([piece], Reading()))
        empty = pl.DataFrame(schema={"subject_id": pl.Int64, **LABEL_ROW})
        refuse_unsettled([batch.votes for batch in batches])
        rows = pl.concat([empty, *map(self.accepted, batches)], how="vertical_relaxed")
        return rows.select("subject_id", "prediction_time", "file", "line")

    def accepted(self, batch: RowBatch) -> pl.DataFrame:
        """A caller's rows are all used or all refused."""
        batch.refuse_faults("Correct the row or leave it out.")
        self._check_zones(batch.zoned, "the rows given")
        return batch.rows

    def _key_reader(self, header: list[str], one_time: bool) -> LabelReader:
        if one_time and {"time", "prediction_time"} <= set(map(plain, header)):
            raise SpecError(
                "at: the table has both `time` and `prediction_time`, and the wrong one could "
                "show the future. Remove one."
            )
        time = "prediction_time" if "prediction_time" in map(plain, header) else "time"
        roles = {"subject": ("subject_id",), "time": (time,)}
        rules = Rules(not_missing="NA")  # It may be a subject's id.
        return LabelReader(Layout(roles, rules), self.timezone)

    def _check_zones(self, zoned: set[bool], what: str) -> None:
        if len(zoned | self._zoned) > 1:
            fix = "with a UTC offset" if True in self._zoned else "without a UTC offset"
            raise SpecError(f"{what}: this version's times came {fix}. Give these {fix} too.")
