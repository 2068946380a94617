"""Long tables in CSV or Parquet: one event per row."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ehrscale.errors import DataError, SpecError
from ehrscale.sources.base import Piece, Source, Table
from ehrscale.sources.columns import Column, locate, plain
from ehrscale.sources.events import EventReader
from ehrscale.sources.files import TABLES, find_files
from ehrscale.sources.tabular import ColumnNames, read_header
from ehrscale.sources.times import Precision, Timezone
from ehrscale.spec import Location

# Unread columns with such names would silently cost values, mix units or leak the future.
_LOOKALIKES = {
    "value": re.compile(r"(numeric_?|lab_|result_)?(value|val|result)(_?num|_as_number)?"),
    "unit": re.compile(r"units|(value_?)?uom"),
    "known_time": re.compile(r"(store|known|recorded|result)_?(time|at)"),
}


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

    def table(self, place: str, source: "Tables") -> Table:
        required = ["subject", "code"] if self.static else ["subject", "time", "code"]
        columns = self.columns(required, ["value", "text", "known_time", "unit"])
        urls = find_files(self.path, TABLES, f"{place}.path")
        for url in urls:
            self._refuse_lookalikes(url, columns)
        reader = EventReader(
            columns,
            self.spelling,
            source.timezone,
            self.precision,
            unit_in_code="unit" in self.model_fields_set,
        )
        return Table(place, [Piece.file(url) for url in urls], reader, source.max_bad_rows)

    def _refuse_lookalikes(self, url: str, columns: tuple[Column, ...]) -> None:
        header = read_header(url, columns, self.encoding)
        found = locate(url, columns, header)
        unread = [name for i, name in enumerate(header) if i not in found.values()]
        for role, pattern in _LOOKALIKES.items():
            similar = [name for name in unread if pattern.fullmatch(plain(name))]
            if similar and role not in found and role not in self.model_fields_set:
                raise DataError(
                    f"{url} has no column '{getattr(self, role)}', but it has '{similar[0]}'. "
                    f"Set `{role}: {similar[0]}` to use it, or `{role}: null` to go without."
                )


def _tables(given: object) -> object:
    return given if isinstance(given, list | tuple) else [given]


class Tables(Source):
    format: Literal["table"] = "table"
    tables: Annotated[tuple[LongTable, ...], BeforeValidator(_tables), Field(min_length=1)]
    timezone: Timezone | None = None

    def event_tables(self) -> list[Table]:
        tables = [spec.table(f"events.tables.{i}", self) for i, spec in enumerate(self.tables)]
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
