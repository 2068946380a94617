"""The Medical Event Data Standard."""

import re
from typing import Literal

import polars as pl

from ehrscale.core.spec import Location
from ehrscale.sources.base import Piece, Source, SourceTable, Withheld
from ehrscale.sources.endings import PARQUET
from ehrscale.sources.mapping.events import MEDS_ROLES, EventReader
from ehrscale.sources.mapping.labels import split_table
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.lookalikes import LOOKALIKES
from ehrscale.sources.parsing.clock import Timezone
from ehrscale.sources.readers.files import exists, opened
from ehrscale.sources.readers.listing import find_files
from ehrscale.sources.readers.parquet import parquet_header


class Meds(Source):
    """A MEDS data set, or just its folder of shards. Codes and times are taken as given."""

    format: Literal["meds"] = "meds"
    path: Location
    """The MEDS data set's folder, its folder of Parquet shards, or one shard."""
    timezone: Timezone | None = None
    """The zone of times that have no offset, such as `Europe/Paris`."""
    unit: str | None = None
    """A column of units. Its value is appended to each code, so that units are never mixed."""
    known_time: str | None = "known_time"
    """A column that says when each event was recorded. No earlier prediction sees the event. The
    default column is used if present."""

    def event_readers(self) -> dict[str, EventReader]:
        roles = dict(MEDS_ROLES)
        if self.unit:
            roles["unit"] = (self.unit,)
        if "known_time" in self.model_fields_set:
            roles["known_time"] = (self.known_time,) if self.known_time else ()
        reader = EventReader(
            Layout(roles, verbatim=True),
            timezone=self.timezone,
            precision="time",
            untimed_are_static=True,
            unit_in_code=self.unit is not None,
        )
        return {"events": reader}

    def event_tables(self, withheld: Withheld) -> list[SourceTable]:
        reader = self.event_readers()["events"]
        data = f"{self.path}/data"
        urls = find_files(data if exists(data) else self.path, PARQUET, "events.path")
        headers = {url: reader.layout.header(url) for url in urls}
        for url, header in headers.items():
            reader.layout.refuse_lookalikes(url, header, {"known_time": LOOKALIKES["known_time"]})
        reader.layout.refuse_uneven(headers, "known_time")
        return [SourceTable("events", [Piece.file(url) for url in urls], reader, self.max_bad_rows)]

    def split_file(self) -> str | None:
        url = f"{self._metadata}/subject_splits.parquet"
        return url if exists(url) else None

    def split_tables(self) -> list[SourceTable]:
        url = self._copy_of_splits or self.split_file()
        return [split_table("splits", [url])] if url else []

    def vocabulary_files(self) -> list[str]:
        url = f"{self._metadata}/codes.parquet"
        return [url] if exists(url) else []

    def look_up(self, codes: pl.Series, role: str) -> pl.DataFrame:
        column = "parent_codes" if role == "parent" else role
        for url in self.vocabulary_files():
            if {"code", column} <= set(parquet_header(url)):
                with opened(url) as file:
                    rows = pl.read_parquet(file.read(), columns=["code", column])
                if rows[column].dtype.is_nested():
                    rows = rows.explode(column)
                rows = rows.rename({column: role}).cast(pl.String).drop_nulls()
                return rows.filter(pl.col("code").is_in(codes.implode()))
        return super().look_up(codes, role)

    @property
    def _metadata(self) -> str:
        """The folder beside `data`, also when the path points at `data` or into it."""
        in_data = re.fullmatch(r"(?P<root>.*)/data(/[^/]+){0,2}", self.path)
        if in_data and not exists(f"{self.path}/metadata"):
            return f"{in_data['root']}/metadata"
        return f"{self.path}/metadata"

    def advice_on(self, message: str) -> str:
        if re.search(r"`(decimal|day_first|accounting|not_missing|elapsed|time_format)\b", message):
            return (
                "MEDS has typed columns. To set such a key, read these files with `format: table`."
            )
        return ""

    def local_timezone(self) -> str | None:
        return self.timezone

    def has_levels(self) -> bool:
        return False  # The standard puts a category into the code.
