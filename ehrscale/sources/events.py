"""Rows into events: the reading that MEDS, users' tables, MIMIC and OMOP share."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from ehrscale.globs import matching
from ehrscale.schema import EVENT_COLUMNS, TIME, conform
from ehrscale.sources.base import Batch, Piece, Reader
from ehrscale.sources.joins import UNMATCHED
from ehrscale.sources.layout import CELL, COLUMN, WIDE, Layout
from ehrscale.sources.numbers import Notation
from ehrscale.sources.survey import survey_table
from ehrscale.sources.tabular import is_blank
from ehrscale.sources.templates import as_text, key_of, optional
from ehrscale.sources.times import Clock, Precision
from ehrscale.sources.timing import Timing, for_survey
from ehrscale.store.manifest import Reading
from ehrscale.subjects import typed_ids

MEDS_ROLES = {
    "subject": ("subject_id",),
    "time": ("time",),
    "code": ("code",),
    "value": (optional("numeric_value"),),
    "text": (optional("text_value"),),
    "known_time": (optional("known_time"),),
    "unit": (optional("unit"),),
}
# Unread columns with such names would silently cost values, mix units or leak the future.
LOOKALIKES = {
    "value": re.compile(
        r"(numeric_?|lab_?|result_?)?(value|val|result|measurement|amount)(_?num|_as_number)?"
    ),
    "unit": re.compile(r"(value|result|lab|dose)?_?(units?|uom)|unit_(of_measure|source_value)"),
    "known_time": re.compile(r"(store|known|recorded|result|reported|entry)_?(time|at|offset)"),
}
_TIME_ROLES = ("time", "known_time")
_CELL_ROLES = ("code", "value", "text", "unit")
_BOUND = r"^(?:[<>]=?|[≤≥])\s*"


@dataclass(frozen=True)
class EventReader(Reader):
    layout: Layout
    timezone: str | None = None
    precision: Precision | None = None
    untimed_are_static: bool = False
    unit_in_code: bool = False
    skip_empty: bool = False
    bounded: bool = False
    split: Mapping[str, str] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)

    def survey(self, pieces: Sequence[Piece], known: Reading) -> Reading:
        if self.precision or self.layout.rules.elapsed:  # Then there is nothing to find out.
            are_dates = self.precision == "date" or (
                self._midnights_are_dates and not self.precision
            )
            settled = {"time": are_dates, "known_time": False}
            known = known.model_copy(update={"holds_dates": settled})
        return survey_table(pieces, self._samples, self.layout.rules, known)

    def read(self, piece: Piece, reading: Reading) -> Iterator[Batch]:
        for batch in self.layout.read(piece):
            yield self.tidy(batch, piece.url, reading)

    def tidy(self, batch: Batch, url: str, reading: Reading) -> Batch:
        """Turn what the layout has read into events."""
        notation = Notation(self.layout.rules.decimal, reading.decimal)
        is_several = bool(self.layout.wide or self.split)
        roles = ["subject", *_TIME_ROLES, *([] if is_several else _CELL_ROLES)]
        batch.rows = self.layout.with_roles(batch.rows, roles)
        if "subject" not in batch.rows:  # One patient's events, given in memory.
            batch.rows = batch.rows.with_columns(subject=pl.lit(0, pl.Int64))
        self._leave_out_empty(batch)
        batch.put_aside(self._read_times(batch, url, reading, notation), self._codes)
        frames = [batch.rows]
        if is_several:
            frames = self._spread(batch.rows.with_row_index("row"))
            used = pl.concat([frame["row"] for frame in frames]).n_unique()
            batch.left_out["no event in it"] += len(batch.rows) - used
            batch.extra += sum(map(len, frames)) - used
        events = [self._events(batch, frame, url, notation) for frame in frames]
        batch.rows = events[0] if len(events) == 1 else pl.concat(events, how="vertical_relaxed")
        return batch

    @property
    def _midnights_are_dates(self) -> bool:
        in_days = self.layout.rules.elapsed == "d" and self.precision != "time"
        return in_days or self.precision in ("date", "mixed")

    def _samples(self, piece: Piece) -> Iterator[dict[str, pl.Series]]:
        for batch in self.layout.read(piece):
            rows = self.layout.with_roles(batch.rows, [*_TIME_ROLES, "value"])
            values = [c for c in rows if c.name == "value" or c.name.startswith(WIDE)]
            if self.layout.rules.missing:
                rows = rows.with_columns(self._unless_missing(rows, _TIME_ROLES))
            numbers = {f"number {column.name}": column for column in values}
            yield for_survey(self.layout, rows, _TIME_ROLES) | numbers

    def _unless_missing(self, rows: pl.DataFrame, roles: Sequence[str]) -> list[pl.Expr]:
        return [
            pl.when(~self.layout.is_missing(role, rows[role].dtype)).then(role).alias(role)
            for role in roles
            if role in rows
        ]

    def _leave_out_empty(self, batch: Batch) -> None:
        types = batch.cell_types
        if self.layout.rules.missing:
            for role in filter(types.get, ("value", "code")):
                batch.leave_out("missing marker", self.layout.is_missing(role, types[role]))
            others = self._unless_missing(batch.rows, [*_TIME_ROLES, "text", "unit"])
            batch.rows = batch.rows.with_columns(others)
        for role in filter(types.get, ("time", "code") if self.skip_empty else ()):
            batch.leave_out(f"no {role}", is_blank(role, types[role]))

    def _read_times(
        self, batch: Batch, url: str, reading: Reading, notation: Notation
    ) -> dict[str, pl.Expr]:
        """Add `read_time` and `read_known_time`, and return the faults that a row can have."""
        cells = batch.cell_types
        required = ["subject", "code", *([] if self.untimed_are_static else ["time"])]
        faults = {f"its {r} is empty": is_blank(r, cells[r]) for r in required if r in cells}
        if UNMATCHED in cells:
            is_lost = pl.col(UNMATCHED).is_not_null() & pl.any_horizontal(faults.values())
            faults = {"it has no match in the joined table": is_lost} | faults
        for role in _TIME_ROLES:
            times = pl.Series(dtype=TIME).clear(len(batch.rows))
            if role in cells:
                dates = reading.holds_dates.get(role, False) or self._midnights_are_dates
                clock = Clock(reading.day_first, self.timezone, "latest", self.precision, dates)
                timing = Timing(self.layout, clock, notation)
                times = timing.read(batch, role, url)
                if times.has_nulls():
                    unread = ~is_blank(role, cells[role]) & pl.col(f"read_{role}").is_null()
                    faults[f"its {role} {timing.complaint}"] = unread
            batch.rows = batch.rows.hstack([times.alias(f"read_{role}")])
        return faults

    def _spread(self, rows: pl.DataFrame) -> list[pl.DataFrame]:
        """A row per event, in one frame for each type of cell."""
        frames = [rows]
        if wide := [column for column in rows if column.name.startswith(WIDE)]:
            rest, frames = [name for name in rows.columns if not name.startswith(WIDE)], []
            for dtype in dict.fromkeys(column.dtype for column in wide):
                alike = [column.name for column in wide if column.dtype == dtype]
                cells = rows.unpivot(alike, index="row", variable_name=COLUMN, value_name=CELL)
                cells = cells.filter(~is_blank(CELL, dtype) & ~self.layout.is_missing(CELL, dtype))
                named = cells.drop("row").with_columns(pl.col(COLUMN).str.strip_prefix(WIDE))
                kept = [name for name in rest if name not in (COLUMN, CELL)]
                frames.append(rows.select(kept)[cells["row"]].hstack(named))
        for name, separator in self.split.items():
            key = key_of(name)
            frames = [
                frame.with_columns(as_text(key, frame[key].dtype).str.split(separator))
                .explode(key)
                .with_columns(pl.col(key).str.strip_chars())
                .filter(pl.col(key) != "", ~self.layout.is_missing(key, pl.String()))
                for frame in frames
            ]
        return [self.layout.with_roles(f, _CELL_ROLES).drop_nulls("code") for f in frames]

    def _codes(self, rows: pl.DataFrame) -> pl.Series:
        """The codes, a line each, that rows would have given."""
        if "code" in rows:
            return rows.select(self._code(rows).cast(pl.String)).to_series()
        numbered = rows.with_row_index("row")
        found = [f.select("row", self._code(f).cast(pl.String)) for f in self._spread(numbered)]
        joined = pl.concat(found).group_by("row").agg(pl.col("code").sort().str.join("\n"))
        return numbered.select("row").join(joined, "row", "left", maintain_order="left")["code"]

    def _code(self, rows: pl.DataFrame) -> pl.Expr:
        dtype = rows["code"].dtype
        code = pl.col("code") if dtype == pl.Categorical else as_text("code", dtype)
        if not (self.unit_in_code and "unit" in rows):
            return code
        return pl.concat_str(code.cast(pl.String), _unit(rows), separator="//", ignore_nulls=True)

    def _events(
        self, batch: Batch, rows: pl.DataFrame, url: str, notation: Notation
    ) -> pl.DataFrame:
        number, text = self._values(rows, url, notation)
        events = rows.select(
            subject_id=typed_ids(rows["subject"]),
            time="read_time",
            code=self._code(rows),
            numeric_value=number,
            text_value=text,
            known_time="read_known_time",
        )
        if "unit" in rows:
            pairs = rows.select(events["code"], _unit(rows)).filter(number.is_not_null())
            batch.units |= set(pairs.drop_nulls().unique().rows())
        if self.ranges:
            is_wild = events.select(self._is_implausible()).to_series().fill_null(False)
            batch.left_out["outside its plausible range"] += int(is_wild.sum())
            events = events.filter(~is_wild)
        return conform(events, EVENT_COLUMNS)

    def _values(
        self, rows: pl.DataFrame, url: str, notation: Notation
    ) -> tuple[pl.Series, pl.Expr]:
        value = rows.get_column("value", default=pl.Series(dtype=pl.Float32).clear(len(rows)))
        if value.dtype == pl.Boolean or value.dtype.is_temporal():
            value = value.cast(pl.String)
        number = notation.read(value, pl.Float32, url)
        text = pl.col("text").cast(pl.String) if "text" in rows else pl.lit(None, pl.String)
        if number.null_count() > value.null_count():
            written = pl.lit(value).cast(pl.String)
            lower = written.str.to_lowercase()
            word = pl.when(lower.is_in(["true", "false"])).then(lower).otherwise(written)
            unread = pl.lit(number).is_null() & ~is_blank("value", rows["value"].dtype)
            text = pl.coalesce(text, pl.when(unread).then(word))
        if self.bounded:
            bounds = rows.select(pl.when(text.str.contains(_BOUND)).then(text)).to_series()
            if bounds.count():
                number = number.fill_null(
                    notation.read(bounds.str.replace(_BOUND, ""), pl.Float32, url)
                )
        return number, text

    def _is_implausible(self) -> pl.Expr:
        """A range for a code holds under each of its units, unless it names one."""
        code, value, tests = pl.col("code").cast(pl.String), pl.col("numeric_value"), []
        for glob, (low, high) in self.ranges.items():
            below = pl.lit(False) if low is None else value < pl.lit(low, pl.Float32)
            above = pl.lit(False) if high is None else value > pl.lit(high, pl.Float32)
            tests.append(matching(code, [glob, f"{glob}//*"]) & (below | above))
        return pl.any_horizontal(tests)


def _unit(rows: pl.DataFrame) -> pl.Expr:
    return pl.when(~is_blank("unit", rows["unit"].dtype)).then(pl.col("unit").cast(pl.String))
