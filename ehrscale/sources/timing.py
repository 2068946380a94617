"""A table's time columns: dates and times, or time elapsed since an origin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from ehrscale import durations
from ehrscale.schema import TIME
from ehrscale.sources import templates
from ehrscale.sources.base import Batch
from ehrscale.sources.layout import Layout
from ehrscale.sources.numbers import Notation
from ehrscale.sources.times import Clock, formatted

_DAY = durations.microseconds("1d")
# Ages are in years of the calendar's mean length.
_UNITS = {unit: durations.microseconds(f"1{unit}") for unit in ("ms", "s", "min", "h", "d")}
_UNITS |= {"y": durations.microseconds("365.25d"), "hh:mm": _UNITS["s"]}
_FURTHEST = 2.5e17  # Microseconds from 1970 to near the year 9999.


@dataclass(frozen=True)
class Timing:
    layout: Layout
    clock: Clock
    notation: Notation

    @property
    def complaint(self) -> str:
        rules = self.layout.rules
        if rules.elapsed:
            return f"is no elapsed time in {rules.elapsed}, or its origin is no date"
        return "does not fit `time_format`" if rules.time_format else self.clock.complaint

    def read(self, batch: Batch, role: str, url: str) -> pl.Series:
        """A role's times, null where they are unreadable."""
        rules, cells = self.layout.rules, batch.rows[role]
        if any(len(templates.parse(each)) > 2 for each in self.layout.roles[role]):
            # Workbooks and Parquet give a date its midnight, and Excel gives a clock a date.
            cells = cells.str.replace(
                r" (?:00:00:00(?:\.0+)? )?1899-12-3[01] | 00:00:00(?:\.0+)? ", " "
            )
        if rules.elapsed:
            times = self.origins(batch, url) + self._elapsed(cells, rules.elapsed, url)
        else:
            times, zoned = self.clock.read(self._formatted(cells), url)
            batch.zoned |= zoned
        return times + _span(durations.signed(rules.shift)) if rules.shift else times

    def origins(self, batch: Batch, url: str) -> pl.Series:
        if (cells := origin_cells(self.layout, batch.rows)) is None:
            batch.zoned.add(self.clock.timezone is not None)
            return pl.zeros(len(batch.rows), pl.Int64, eager=True).cast(TIME)
        clock = replace(self.clock, leaning="earliest")
        origins, zoned = clock.read(self._formatted(cells), url)
        batch.zoned |= zoned
        return origins

    def _elapsed(self, cells: pl.Series, unit: str, url: str) -> pl.Series:
        if unit == "hh:mm":
            parts = cells.cast(pl.String).str.extract_groups(r"^(-?)(\d+):([0-5]\d)(?::(\d\d))?$")
            sign, *clock = parts.struct.unnest()
            hours, minutes, seconds = (part.cast(pl.Float64, strict=False) for part in clock)
            amount = (hours * 3600 + minutes * 60 + seconds.fill_null(0)) * (sign + "1").cast(
                pl.Int8
            )
        else:
            amount = self.notation.read(cells, pl.Float64, url)
        span = pl.lit((amount * _UNITS[unit]).round())
        if self.clock.midnights_are_dates and self.clock.leaning == "latest":
            span = pl.when(span % _DAY == 0).then(span + (_DAY - 1)).otherwise(span)
        within = pl.when(span.abs() < _FURTHEST).then(span.cast(pl.Int64, strict=False))
        return pl.select(within.cast(pl.Duration("us"))).to_series()

    def _formatted(self, cells: pl.Series) -> pl.Series:
        pattern = self.layout.rules.time_format
        return cells if not pattern or cells.dtype.is_temporal() else formatted(cells, pattern)


def origin_cells(layout: Layout, rows: pl.DataFrame) -> pl.Series | None:
    cell = templates.evaluate(layout.rules.origin or (), rows.schema)
    return None if cell is None else rows.with_columns(origin=cell)["origin"]


def for_survey(layout: Layout, rows: pl.DataFrame, roles: Sequence[str]) -> dict[str, pl.Series]:
    """The cells that show how these time roles are written."""
    rules, cells = layout.rules, {role: rows[role] for role in roles if role in rows}
    if not rules.elapsed:
        return {} if rules.time_format else cells
    origin = None if rules.time_format else origin_cells(layout, rows)
    numbers = {f"number {role}": each for role, each in cells.items()}
    return numbers if origin is None else numbers | {"origin": origin}


def _span(microseconds: int) -> pl.Series:
    return pl.Series([microseconds]).cast(pl.Duration("us"))
