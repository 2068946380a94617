"""A table's time columns: dates and times, or time elapsed since an origin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from ehrscale import durations
from ehrscale.schema import TIME
from ehrscale.sources import templates
from ehrscale.sources.base import Batch
from ehrscale.sources.dates import PERIOD, parse_times
from ehrscale.sources.layout import Layout
from ehrscale.sources.numbers import Notation
from ehrscale.sources.survey import Sample, unclear_order
from ehrscale.sources.times import Clock, Precision
from ehrscale.sources.values import locator, texts_of
from ehrscale.store.manifest import Reading

PARTIAL = "partial date"  # The column of periods, where some times are only a month or a year.

_DAY = durations.microseconds("1d")
# Ages are in years of the calendar's mean length.
_UNITS = {unit: durations.microseconds(f"1{unit}") for unit in ("ms", "s", "min", "h", "d")}
_UNITS |= {"y": durations.microseconds("365.25d"), "hh:mm": _UNITS["s"]}
_FURTHEST = 2.5e17  # Microseconds from 1970 to near the year 9999.
# Workbooks and Parquet give a date its midnight, and Excel gives a clock a date.
_BETWEEN_DATE_AND_CLOCK = r" (?:00:00:00(?:\.0+)? )?1899-12-3[01] | 00:00:00(?:\.0+)? "
_AGREEING_PER_TYPO = 50  # With fewer, the dates in the other order may be no typos.


@dataclass(frozen=True)
class Timing:
    layout: Layout
    clock: Clock
    reading: Reading
    precision: Precision | None = None
    # Whether a file has only midnights in a role. Without it, the reading says.
    holds_dates: Callable[[str, str], bool] | None = None

    @property
    def complaint(self) -> str:
        """What is wrong with a time that cannot be read."""
        rules = self.layout.rules
        if rules.elapsed:
            return f"is no elapsed time in {rules.elapsed}, or its origin is no date"
        if rules.time_format:
            return "does not fit `time_format` (a year of two digits is %y)"
        skipped = ", or the clocks skipped it for summer time" if self.clock.timezone else ""
        return (
            f"is not a real date or time{skipped} (set `time_format` for another spelling, or "
            "`elapsed` for a number: Excel's days are `elapsed: d` with `origin: 1899-12-30`)"
        )

    def read(self, batch: Batch, role: str) -> pl.Series:
        """A role's times, null where they are unreadable."""
        rules, cells = self.layout.rules, batch.rows[role]
        is_as_given = self.precision == "time" and not (self.clock.timezone or rules.elapsed)
        if cells.dtype == TIME and is_as_given:
            times, zoned = cells, {False} if cells.count() else set()
        elif rules.elapsed:
            parts = self._with_dates(batch, role, self._parts(batch.rows, role))
            elapsed = self.clock.wall_times(parts).to_physical().cast(pl.Duration("us"))
            times, zoned = self.origins(batch) + elapsed, set()
        else:
            parts = self._with_dates(batch, role, self._parts(batch.rows, role))
            times, zoned = self.clock.instants(parts)
            if role == "time" and parts["period"].max() in ("1mo", "1y"):
                is_partial = parts["period"].is_in(["1mo", "1y"])
                batch.rows = batch.rows.with_columns(
                    **{PARTIAL: pl.when(is_partial).then(parts["period"])}
                )
        batch.zoned |= zoned
        return times + _span(durations.signed(rules.shift)) if rules.shift else times

    def has_times_of_day(self, rows: pl.DataFrame, role: str) -> bool:
        """Whether any of a role's cells shows a time other than midnight."""
        return not self._parts(rows, role)["is_midnight"].all()

    def origins(self, batch: Batch) -> pl.Series:
        """What elapsed times count from."""
        if (cells := _origin_cells(self.layout, batch.rows)) is None:
            batch.zoned.add(self.clock.timezone is not None)
            return pl.zeros(len(batch.rows), pl.Int64, eager=True).cast(TIME)
        parts = self._parse(cells, batch.rows)
        if not self.layout.rules.time_format:  # A month is too loose to count hours from.
            is_loose = pl.col("period").is_in(["1mo", "1y"]).fill_null(False)
            parts = parts.with_columns(wall=pl.when(~is_loose).then("wall"))
        origins, zoned = replace(self.clock, leaning="earliest").instants(parts)
        batch.zoned |= zoned
        return origins

    def _parts(self, rows: pl.DataFrame, role: str) -> pl.DataFrame:
        cells, given = rows[role], self.layout.roles[role]
        if unit := self.layout.rules.elapsed:
            return self._elapsed(cells, unit, rows)
        if any(len(templates.parse(each)) > 2 for each in given):
            cells = texts_of(cells).str.replace(_BETWEEN_DATE_AND_CLOCK, " ")
        return self._parse(cells, rows)

    def _parse(self, cells: pl.Series, rows: pl.DataFrame) -> pl.DataFrame:
        rules = self.layout.rules
        day_first = self.reading.day_first if rules.day_first is None else rules.day_first
        parts = parse_times(cells, day_first, rules.time_format or ())
        order = parts["order"]
        if rules.day_first is not None or not order.count():
            return parts
        is_unclear = order == "either"
        if day_first is not None:
            is_unclear = order == ("month" if day_first else "day")
            agreeing = (order == ("day" if day_first else "month")).sum()
            if is_unclear.sum() * _AGREEING_PER_TYPO <= agreeing:
                return parts
        if is_unclear.any():
            raise unclear_order(locator(rows)(is_unclear))
        return parts

    def _elapsed(self, cells: pl.Series, unit: str, rows: pl.DataFrame) -> pl.DataFrame:
        """As the parts of times that count from 1970."""
        if unit == "hh:mm":
            clock = texts_of(cells).str.extract_groups(r"^(-?)(\d+)(?::([0-5]\d)(?::(\d\d))?)$")
            sign, *fields = clock.struct.unnest()
            hours, minutes, seconds = (each.cast(pl.Float64, strict=False) for each in fields)
            amount = hours * 3600 + minutes * 60 + seconds.fill_null(0)
            amount *= (sign + "1").cast(pl.Int8)
        else:
            notation = Notation.of(self.layout.rules, self.reading)
            amount = notation.read(cells, pl.Float64, locator(rows))
        span = pl.lit((amount * _UNITS[unit]).round())
        span = pl.when(span.abs() < _FURTHEST).then(span.cast(pl.Int64, strict=False))
        spans = pl.select(span.cast(pl.Duration("us"))).to_series()
        is_whole = spans.to_physical() % _DAY == 0
        return parse_times(spans, None).with_columns(is_midnight=is_whole)

    def _with_dates(self, batch: Batch, role: str, parts: pl.DataFrame) -> pl.DataFrame:
        """Give each time that stands for a whole day the period of one."""
        if self.clock.leaning == "earliest":
            return parts
        period = pl.col("period")
        if self.precision == "time":
            return parts.with_columns(period=pl.when(period != "1d").then(period))
        is_date = self._are_dates(batch.rows, role, parts)
        if is_date.any():
            is_finer = period.is_null() | (period == "1h")
            day = pl.lit("1d", PERIOD)
            parts = parts.with_columns(
                period=pl.when(is_finer & pl.lit(is_date)).then(day).otherwise(period)
            )
        if parts["wall"].count():
            is_timed = parts["period"].count() < parts["wall"].count()
            batch.holds_dates.add((role, not is_timed))
        return parts

    def _are_dates(self, rows: pl.DataFrame, role: str, parts: pl.DataFrame) -> pl.Series:
        unit, is_midnight = self.layout.rules.elapsed, parts["is_midnight"]
        if self.precision == "date" and not unit:
            return parts["wall"].is_not_null()
        if self.precision or unit == "d":
            return is_midnight
        if self.holds_dates is None:
            return is_midnight & self.reading.holds_dates.get(role, False)
        if not is_midnight.any():
            return is_midnight
        suggests_dates = is_midnight
        if unit:  # Unix times have midnights. The hours 0 and 24 of a stay are no dates.
            is_far = parts["wall"].to_physical().abs() >= 365 * _DAY
            suggests_dates = is_midnight & is_far & (unit in ("s", "ms"))
        files = rows["file"]
        suspects = set(files.filter(suggests_dates).unique()) - set(
            files.filter(~is_midnight).unique()
        )
        of_dates = [url for url in suspects if self.holds_dates(url, role)]
        return is_midnight & files.is_in(of_dates)


def sample_of_times(layout: Layout, rows: pl.DataFrame, roles: Sequence[str]) -> Sample:
    """The cells that show how these time roles are written."""
    rules, cells = layout.rules, [rows[role] for role in roles if role in rows]
    if not rules.elapsed:
        return Sample(times=[] if rules.time_format else cells)
    origin = None if rules.time_format else _origin_cells(layout, rows)
    return Sample(times=[] if origin is None else [origin], numbers=cells)


def _origin_cells(layout: Layout, rows: pl.DataFrame) -> pl.Series | None:
    cell = templates.evaluate(layout.rules.origin or (), rows.schema, layout.rules.markers)
    return None if cell is None else rows.with_columns(origin=cell)["origin"]


def _span(microseconds: int) -> pl.Series:
    return pl.Series([microseconds]).cast(pl.Duration("us"))
