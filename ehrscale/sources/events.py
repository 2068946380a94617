"""One event per row of a file: the reading that MEDS and long tables share."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl

from ehrscale.schema import EVENT_COLUMNS, TIME, conform
from ehrscale.sources.base import Batch, Piece, Reader
from ehrscale.sources.columns import Column
from ehrscale.sources.numbers import Notation
from ehrscale.sources.survey import TIME_ROLES, survey_files
from ehrscale.sources.tabular import Spelling, is_blank, read_table
from ehrscale.sources.times import Clock, Precision
from ehrscale.store.manifest import Reading
from ehrscale.subjects import typed_ids

MEDS_COLUMNS = (
    Column("subject", "subject_id"),
    Column("time", "time"),
    Column("code", "code"),
    Column("value", "numeric_value", required=False),
    Column("text", "text_value", required=False),
    Column("known_time", "known_time", required=False),
    Column("unit", "unit", required=False),
)
# Unread columns with such names would silently cost values, mix units or leak the future.
LOOKALIKES = {
    "value": re.compile(
        r"(numeric_?|lab_|result_)?(value|val|result|measurement|amount)(_?num|_as_number)?"
    ),
    "unit": re.compile(r"(value|result|lab|dose)?_?(units?|uom)|unit_(of_measure|source_value)"),
    "known_time": re.compile(r"(store|known|recorded|result)_?(time|at)"),
}


@dataclass(frozen=True)
class EventReader(Reader):
    columns: tuple[Column, ...]
    spelling: Spelling = field(default_factory=Spelling)
    timezone: str | None = None
    precision: Precision | None = None
    untimed_are_static: bool = False
    unit_in_code: bool = False

    def survey(self, pieces: Sequence[Piece], known: Reading) -> Reading:
        if self.precision:
            known = known.model_copy(
                update={"holds_dates": dict.fromkeys(TIME_ROLES, self.precision == "date")}
            )
        return survey_files(pieces, self.columns, self.spelling, known)

    def read(self, piece: Piece, reading: Reading) -> Iterator[Batch]:
        for batch in read_table(piece.url, self.columns, self.spelling.encoding):
            yield self.tidy(batch, piece.url, reading)

    def tidy(self, batch: Batch, url: str, reading: Reading) -> Batch:
        """Turn cells, named by their roles, into events."""
        cells = batch.cell_types
        faults = {
            f"its {role} is empty": is_blank(role, cells[role]) for role in ("subject", "code")
        }
        for role in TIME_ROLES:
            times = pl.Series(dtype=TIME).clear(len(batch.rows))
            if role in cells:
                dates = reading.holds_dates.get(role, False)
                clock = Clock(reading.day_first, self.timezone, "latest", self.precision, dates)
                times, zoned = clock.read(batch.rows[role], url)
                batch.zoned |= zoned
                blank = is_blank(role, cells[role])
                if role == "time" and not self.untimed_are_static:
                    faults["its time is empty"] = blank
                faults[f"its {role} {clock.complaint}"] = ~blank & pl.col(f"read_{role}").is_null()
            batch.rows = batch.rows.hstack([times.alias(f"read_{role}")])
        batch.put_aside(faults, list(cells))

        rows = batch.rows
        absent = pl.Series(dtype=pl.Float32).clear(len(rows))
        value = rows.get_column("value", default=absent)
        number = Notation(self.spelling.decimal, reading.decimal).read(value, pl.Float32, url)
        text = pl.col("text").cast(pl.String) if "text" in cells else pl.lit(None, pl.String)
        if number.null_count() > value.null_count():
            unread = number.is_null() & ~is_blank("value", value.dtype)
            text = pl.coalesce(text, pl.when(unread).then(pl.col("value").cast(pl.String)))
        code = pl.col("code") if cells["code"] == pl.Categorical else pl.col("code").cast(pl.String)
        if "unit" in cells:
            unit = pl.when(~is_blank("unit", cells["unit"])).then(pl.col("unit").cast(pl.String))
            if self.unit_in_code:
                code = pl.concat_str(code.cast(pl.String), unit, separator="//", ignore_nulls=True)
            else:
                pairs = rows.filter(number.is_not_null()).select(code, unit).drop_nulls().unique()
                batch.units = set(pairs.rows())
        batch.rows = conform(
            rows.select(
                subject_id=typed_ids(rows["subject"]),
                time="read_time",
                code=code,
                numeric_value=number,
                text_value=text,
                known_time="read_known_time",
            ),
            EVENT_COLUMNS,
        )
        return batch
