"""Long tables in CSV or Parquet: one event per row."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ehrscale.errors import SpecError
from ehrscale.sources.base import Piece, Source, Table
from ehrscale.sources.events import LOOKALIKES, EventReader
from ehrscale.sources.files import TABLES, find_files
from ehrscale.sources.tabular import ColumnNames
from ehrscale.sources.times import Precision, Timezone
from ehrscale.spec import Location


class LongTable(ColumnNames):
    """A file, folder or glob, and the names of its columns. `null` switches one off."""

    path: Location
    subject: str = "subject_id"
    time: str = "time"
    code: str = "code"
    value: str | None = "numeric_value"
    text: str | None = "text_value"
    known_time: str | None = "known_time"
    unit: str | None = "unit"
    static: bool = False
    precision: Precision | None = None

    def reader(self, timezone: str | None) -> EventReader:
        required = ["subject", "code"] if self.static else ["subject", "time", "code"]
        columns = self.columns(
            required, [*(["time"] if self.static else []), "value", "text", "known_time", "unit"]
        )
        unit_in_code = "unit" in self.model_fields_set
        return EventReader(
            columns, self.spelling, timezone, self.precision, self.static, unit_in_code
        )

    def pieces(self, place: str, reader: EventReader) -> list[Piece]:
        urls = find_files(self.path, TABLES, f"{place}.path")
        for url in urls:
            self.check_header(url, reader.columns, LOOKALIKES)
        return [Piece.file(url) for url in urls]


def _tables(given: object) -> object:
    return given if isinstance(given, list | tuple) else [given]


class Tables(Source):
    format: Literal["table"] = "table"
    tables: Annotated[tuple[LongTable, ...], BeforeValidator(_tables), Field(min_length=1)]
    timezone: Timezone | None = None

    def event_readers(self) -> dict[str, EventReader]:
        return {f"events.tables.{i}": t.reader(self.timezone) for i, t in enumerate(self.tables)}

    def event_tables(self) -> list[Table]:
        tables = [
            Table(place, spec.pieces(place, reader), reader, self.max_bad_rows)
            for spec, (place, reader) in zip(self.tables, self.event_readers().items(), strict=True)
        ]
        first_in: dict[tuple[str, str], str] = {}
        for table in tables:
            reader = table.reader.identity
            for piece in table.pieces:
                if (first := first_in.setdefault((piece.url, reader), table.name)) != table.name:
                    raise SpecError(
                        f"{first} and {table.name} both read {piece.url}, which would double "
                        "its rows. Leave it out of one."
                    )
        return tables

    def local_timezone(self) -> str | None:
        return self.timezone
