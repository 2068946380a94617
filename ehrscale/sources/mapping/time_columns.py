"""A table's time columns: dates and times, or time elapsed since an origin."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from ehrscale.core import durations
from ehrscale.core.schema import TIME
from ehrscale.sources.base import RowBatch
from ehrscale.sources.mapping import templates
from ehrscale.sources.mapping.format_inference import CellSample
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.parsing.clock import Clock, Precision
from ehrscale.sources.parsing.dates import PERIOD, parse_times, votes_of
from ehrscale.sources.parsing.numbers import Notation
from ehrscale.sources.parsing.values import locator, texts_of
from ehrscale.sources.parsing.votes import may_be_typos, unclear_order
from ehrscale.store.manifest import Reading

PERIOD_START = "start of a partial date"  # The column for times that are a month or a year.

_DAY = durations.microseconds("1d")
# Ages are in years of the calendar's mean length.
_UNITS = {unit: durations.microseconds(f"1{unit}") for unit in ("ms", "s", "min", "h", "d")}
_UNITS |= {"y": durations.microseconds("365.25d"), "hh:mm": _UNITS["s"]}
_FURTHEST = 2.5e17  # Microseconds from 1970 to near the year 9999.
# Workbooks and Parquet give a date its midnight, and Excel gives a clock a date.
_BETWEEN_DATE_AND_CLOCK = r" (?:00:00:00(?:\.0+)? )?1899-12-3[01] | 00:00:00(?:\.0+)? "
# Times that are so often midnight are dates. Those of twelve-hourly charts are half the time.
_SHARE_OF_MIDNIGHTS = 0.9
_MONTHS_IN_DOUBT = 3


@dataclass(frozen=True)
class Timing:
    layout: Layout
    clock: Clock
    reading: Reading
    precision: Precision | None = None
    # For a file and a role, the result of `columns_of_dates`. Rows from memory go by the reading.
    find_dates: Callable[[str, str], set[str]] | None = None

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

    def read(self, batch: RowBatch, role: str) -> pl.Series:
        """A role's times, null where they are unreadable.

        The batch notes their zones, precision and votes, and gains `PERIOD_START` if need be.
        """
        rules, cells = self.layout.rules, batch.rows[role]
        is_as_given = self.precision == "time" and not (self.clock.timezone or rules.elapsed)
        if cells.dtype == TIME and is_as_given:
            times, zoned = cells, {False} if cells.count() else set()
        elif rules.elapsed:
            parts = self._with_dates(batch, role, self._parts(batch, role))
            elapsed = self.clock.wall_times(parts).to_physical().cast(pl.Duration("us"))
            times, zoned = self.origins(batch) + elapsed, set()
        else:
            parts = self._with_dates(batch, role, self._parts(batch, role))
            times, zoned = self.clock.instants(parts)
            if role == "time" and parts["period"].max() in ("1mo", "1y"):
                starts = self._shifted(replace(self.clock, leaning="earliest").instants(parts)[0])
                is_partial = parts["period"].is_in(["1mo", "1y"])
                batch.rows = batch.rows.with_columns(
                    pl.when(is_partial).then(starts).alias(PERIOD_START)
                )
        batch.zoned |= zoned
        return self._shifted(times)

    def columns_of_dates(self, batches: Iterable[RowBatch], role: str) -> set[str]:
        """Of a role's templates, those whose times in one whole file are nearly all midnights.

        Databases export a date with a midnight.
        """
        counts = [
            self._count_midnights(each, role, self._parts(each, role))
            for each in batches
            if len(each.rows)
        ]
        totals = pl.concat(counts).group_by("template").agg(pl.sum("midnights", "clocks"))
        are_dates = pl.col("midnights") >= _SHARE_OF_MIDNIGHTS * pl.col("clocks")
        return set(totals.filter(are_dates)["template"])

    def origins(self, batch: RowBatch) -> pl.Series:
        """What elapsed times count from."""
        if (cells := _origin_cells(self.layout, batch.rows)) is None:
            batch.zoned.add(self.clock.timezone is not None)
            return pl.zeros(len(batch.rows), pl.Int64, eager=True).cast(TIME)
        parts = self._parse(cells, batch)
        if not self.layout.rules.time_format:  # A month is too loose to count hours from.
            is_loose = pl.col("period").is_in(["1mo", "1y"]).fill_null(False)
            parts = parts.with_columns(wall=pl.when(~is_loose).then("wall"))
        origins, zoned = replace(self.clock, leaning="earliest").instants(parts)
        batch.zoned |= zoned
        return origins

    def _shifted(self, times: pl.Series) -> pl.Series:
        shift = self.layout.rules.shift
        return times + _span(durations.signed(shift)) if shift else times

    def _parts(self, batch: RowBatch, role: str) -> pl.DataFrame:
        cells, given = batch.rows[role], self.layout.roles[role]
        if unit := self.layout.rules.elapsed:
            return self._elapsed(cells, unit, batch)
        if any(len(templates.parse(each)) > 2 for each in given):
            cells = texts_of(cells).str.replace(_BETWEEN_DATE_AND_CLOCK, " ")
        return self.clock.with_local_midnights(self._parse(cells, batch))

    def _parse(self, cells: pl.Series, batch: RowBatch) -> pl.DataFrame:
        rules = self.layout.rules
        day_first = self.reading.day_first if rules.day_first is None else rules.day_first
        parts = parse_times(cells, day_first, rules.time_format or ())
        orders, locate = parts["order"], locator(batch.rows)
        if rules.day_first is not None or not orders.count():
            return parts
        votes = votes_of(orders, cells.count())
        way, other = {True: ("day", "month"), False: ("month", "day"), None: (None, "")}[day_first]
        if way and not may_be_typos(votes.only[other], votes.only[way]):
            raise unclear_order(locate(orders == other))
        if way and votes.either and (is_doubtful := _may_be_swapped(batch.rows, parts)).any():
            raise unclear_order(locate(is_doubtful))
        example = locate(orders == "either") if votes.either else None
        batch.add_votes("dates", votes.model_copy(update={"way": way, "example": example}))
        return parts

    def _elapsed(self, cells: pl.Series, unit: str, batch: RowBatch) -> pl.DataFrame:
        """As the parts of times that count from 1970."""
        if cells.dtype == pl.Duration:
            amount = cells.dt.total_microseconds() / _UNITS[unit]
        elif unit == "hh:mm":
            clock = texts_of(cells).str.extract_groups(r"^(-?)(\d+)(?::([0-5]\d)(?::(\d\d))?)$")
            sign, *fields = clock.struct.unnest()
            hours, minutes, seconds = (each.cast(pl.Float64, strict=False) for each in fields)
            amount = hours * 3600 + minutes * 60 + seconds.fill_null(0)
            amount *= (sign + "1").cast(pl.Int8)
        else:
            notation = Notation.of(self.layout.rules, self.reading)
            amount = notation.read(cells, pl.Float64, locator(batch.rows))
            batch.add_votes(cells.name, notation.votes(cells, locator(batch.rows)))
        span = pl.lit((amount * _UNITS[unit]).round())
        span = pl.when(span.abs() < _FURTHEST).then(span.cast(pl.Int64, strict=False))
        spans = pl.select(span.cast(pl.Duration("us"))).to_series()
        is_whole = spans.to_physical() % _DAY == 0
        return parse_times(spans, None).with_columns(is_midnight=is_whole)

    def _with_dates(self, batch: RowBatch, role: str, parts: pl.DataFrame) -> pl.DataFrame:
        """Give each time that stands for a whole day the period of one."""
        if self.clock.leaning == "earliest":
            return parts
        period = pl.col("period")
        if self.precision == "time":
            return parts.with_columns(period=pl.when(period != "1d").then(period))
        is_date = self._are_dates(batch, role, parts)
        if is_date.any():
            is_finer = period.is_null() | (period == "1h")
            day = pl.lit("1d", PERIOD)
            parts = parts.with_columns(
                period=pl.when(is_finer & pl.lit(is_date)).then(day).otherwise(period)
            )
        if parts["wall"].count():
            is_timed = parts["period"].count() < parts["wall"].count()
            batch.precisions.add((role, "time" if is_timed else "date"))
        if is_date.any() and not self.precision:
            batch.precisions.add((role, "date"))
        return parts

    def _are_dates(self, batch: RowBatch, role: str, parts: pl.DataFrame) -> pl.Series:
        unit, is_midnight = self.layout.rules.elapsed, parts["is_midnight"]
        if self.precision == "date" and not unit:
            return parts["wall"].is_not_null()
        if self.precision or unit == "d":
            return is_midnight
        if self.find_dates is None:
            return is_midnight & self.reading.holds_dates.get(role, False)
        is_date = pl.repeat(False, len(parts), eager=True)
        if unit not in (None, "s", "ms") or not is_midnight.any():
            return is_date
        # Only a file that this batch casts doubt on is read again, to its end.
        counts = self._count_midnights(batch, role, parts)
        doubtful = counts.filter(pl.col("midnights") * 2 > pl.col("clocks"))
        for template in doubtful["template"].unique():
            files = doubtful.filter(template=template)["file"]
            urls = [url for url in files if template in self.find_dates(url, role)]
            of_template = self.layout.template_used(batch.rows, role) == template
            is_date |= batch.rows.select(pl.col("file").is_in(urls) & of_template).to_series()
        return is_date & is_midnight

    def _count_midnights(self, batch: RowBatch, role: str, parts: pl.DataFrame) -> pl.DataFrame:
        """By `file` and `template`, the cells that have `clocks`, and their `midnights`."""
        is_midnight = parts["is_midnight"]
        if self.layout.rules.elapsed:  # Unix times have midnights, and a stay's second 0 is none.
            is_far = parts["wall"].to_physical().abs() >= 365 * _DAY
            is_midnight = is_midnight.set((is_midnight & ~is_far).fill_null(False), None)
        template = self.layout.template_used(batch.rows, role)
        rows = batch.rows.select("file", template=template, is_midnight=is_midnight)
        counts = (
            pl.col("is_midnight").sum().alias("midnights"),
            pl.count("is_midnight").alias("clocks"),
        )
        if rows["file"][0] == rows["file"][-1] and len(self.layout.roles[role]) == 1:
            return rows.select(pl.first("file", "template"), *counts)  # Quicker than a group.
        return rows.group_by("file", "template").agg(counts)


def sample_of_times(layout: Layout, rows: pl.DataFrame, roles: Sequence[str]) -> CellSample:
    """The cells that show how these time roles are written."""
    rules, cells = layout.rules, [rows[role] for role in roles if role in rows]
    if not rules.elapsed:
        return CellSample(times=[] if rules.time_format else cells)
    origin = None if rules.time_format else _origin_cells(layout, rows)
    return CellSample(times=[] if origin is None else [origin], numbers=cells)


def _may_be_swapped(rows: pl.DataFrame, parts: pl.DataFrame) -> pl.Series:
    """The rows of each file whose dates would be a few days of one month in the other order.

    Such a file, as an extract of 1 to 10 March is, has no date that could show its own order.
    """
    either = pl.col("wall").filter(pl.col("order") == "either")
    is_one_day_of_several_months = (
        (either.dt.day().n_unique() == 1)
        & (either.dt.year().n_unique() == 1)
        & (either.dt.month().n_unique() >= _MONTHS_IN_DOUBT)
    )
    is_unproven = (pl.col("order") == "either").all()
    is_doubtful = (is_one_day_of_several_months & is_unproven).over("file")
    return parts.with_columns(rows["file"]).select(is_doubtful).to_series()


def _origin_cells(layout: Layout, rows: pl.DataFrame) -> pl.Series | None:
    cell = templates.evaluate(layout.rules.origin or (), rows.schema, layout.rules.markers)
    return None if cell is None else rows.with_columns(origin=cell)["origin"]


def _span(microseconds: int) -> pl.Series:
    return pl.Series([microseconds]).cast(pl.Duration("us"))
