"""The Medical Event Data Standard."""

import re
from dataclasses import replace
from typing import Literal

import polars as pl

from ehrscale.sources.base import DESCRIPTIONS, Piece, Source, Table
from ehrscale.sources.columns import Column
from ehrscale.sources.events import MEDS_COLUMNS, EventReader
from ehrscale.sources.files import PARQUET, exists, find_files, opened
from ehrscale.sources.labels import LabelReader
from ehrscale.sources.tabular import read_header
from ehrscale.sources.times import Timezone
from ehrscale.spec import Location


class Meds(Source):
    """A MEDS data set, or just its folder of shards. Codes and times are taken as given."""

    format: Literal["meds"] = "meds"
    path: Location
    timezone: Timezone | None = None
    unit: str | None = None

    def event_readers(self) -> dict[str, EventReader]:
        columns = tuple(
            replace(column, name=self.unit, required=True)
            if self.unit and column.role == "unit"
            else column
            for column in MEDS_COLUMNS
        )
        reader = EventReader(
            columns,
            timezone=self.timezone,
            precision="time",
            untimed_are_static=True,
            unit_in_code=self.unit is not None,
        )
        return {"events": reader}

    def event_tables(self) -> list[Table]:
        data, reader = f"{self.path}/data", self.event_readers()["events"]
        urls = find_files(data if exists(data) else self.path, PARQUET, "events.path")
        for url in urls:
            read_header(url, reader.columns, "utf-8")
        return [Table("events", [Piece.file(url) for url in urls], reader, self.max_bad_rows)]

    def split_tables(self) -> list[Table]:
        url = f"{self._metadata}/subject_splits.parquet"
        reader = LabelReader((Column("subject", "subject_id"), Column("split", "split")))
        return [Table("splits", [Piece.file(url)], reader)] if exists(url) else []

    def descriptions(self) -> pl.DataFrame:
        url = f"{self._metadata}/codes.parquet"
        if not exists(url) or not set(DESCRIPTIONS) <= set(read_header(url, (), "utf-8")):
            return super().descriptions()
        with opened(url) as file:
            described = pl.read_parquet(file.read(), columns=list(DESCRIPTIONS)).cast(pl.String)
        return described.drop_nulls().sort(*DESCRIPTIONS).unique("code", keep="first").sort("code")

    @property
    def _metadata(self) -> str:
        """Beside `data`, also when the path points at that folder or into it."""
        inside = re.fullmatch(r"(.*)/data(/[^/]+){0,2}", self.path)
        root = inside[1] if inside and not exists(f"{self.path}/metadata") else self.path
        return f"{root}/metadata"

    def local_timezone(self) -> str | None:
        return self.timezone

    def refuses_mixed_units(self) -> bool:
        return False  # The standard has no unit column: a code alone says what a value means.
