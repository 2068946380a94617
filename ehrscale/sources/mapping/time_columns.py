"""A table's time columns: dates and times, or time elapsed since an origin."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from ehrscale.core import durations
from ehrscale.core.schema import TIME
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.mapping import templates
from ehrscale.sources.mapping.format_inference import CellSample
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.parsing.clock import Clock, Precision
from ehrscale.sources.parsing.dates import ORDER_NAMES, PERIOD, parse_times, votes_of
from ehrscale.sources.parsing.numbers import Notation
from ehrscale.sources.parsing.values import Locator, texts_of
from ehrscale.sources.parsing.votes import may_be_typos, unclear_order
from ehrscale.store.records import Reading

# A batch gains this column if some of its times are only a month or a year.
PERIOD_START = "start of a partial date"
# Given a file and a role, this gives the result of `templates_with_dates` for the whole file.
FindDates = Callable[[str, str], set[str]]

_DAY = durations.microseconds("1d")
# Ages are in years of the calendar's mean length.
_MICROSECONDS_PER = {
    unit: durations.microseconds(f"1{unit}") for unit in ("ms", "s", "min", "h", "d")
}
_MICROSECONDS_PER |= {"y": durations.microseconds("365.25d"), "hh:mm": _MICROSECONDS_PER["s"]}
_MAX_MICROSECONDS = 2.5e17  # From 1970, this reaches nearly to the year 9999.
# In `{date} {clock}`, a typed date brings its midnight along, and Excel gives a clock a date.
_BETWEEN_DATE_AND_CLOCK = r" (?:00:00:00(?:\.0+)? )?1899-12-3[01] | 00:00:00(?:\.0+)? "
# A column with this share of midnights holds dates. A twelve-hourly chart reaches only a half.
_SHARE_OF_MIDNIGHTS = 0.9
_MIN_SUSPECT_MONTHS = 3


@dataclass(frozen=True)
class TimeReader:
    """Reads the roles of a table that hold times.

    Attributes:
        layout: The table's templates and rules.
        clock: Its zone, and which end of a day, a month or a year is meant.
        reading: The order of day and month and the decimal mark that were inferred for it.
        precision: Whether its times are dates. With None, that is detected.
        find_dates: How to detect it for a whole file. With None, as for rows from memory, it
            goes by what `reading` says of the stored table.
    """

    layout: Layout
    clock: Clock
    reading: Reading
    precision: Precision | None = None
    find_dates: FindDates | None = None

    @property
    def unreadable_reason(self) -> str:
        """Why a time cannot be read, in words that follow "its time"."""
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
        """Parse one role's times.

        Args:
            batch: Rows that have the role. Their zones, precision and votes are noted in it, and
                it gains the column `PERIOD_START` if need be.
            role: Such as `time` or `stay_start`.

        Returns:
            The instants to store, with null where a cell is empty or unreadable.
        """
        rules = self.layout.rules
        cells = batch.rows[role]
        is_exact = self.precision == "time" and not (self.clock.timezone or rules.elapsed)
        if cells.dtype == TIME and is_exact:
            if cells.count():
                batch.zoned.add(False)
            return self._shifted(cells)

        parts = self._with_whole_days(batch, role, self._parts(batch, role))
        if rules.elapsed:
            elapsed = self.clock.wall_times(parts).to_physical().cast(pl.Duration("us"))
            return self._shifted(self.origins(batch) + elapsed)

        times, zoned = self.clock.instants(parts)
        batch.zoned |= zoned
        if role == "time" and parts["period"].max() in ("1mo", "1y"):
            starts, _ = replace(self.clock, leaning="earliest").instants(parts)
            is_partial = parts["period"].is_in(["1mo", "1y"])
            batch.rows = batch.rows.with_columns(
                pl.when(is_partial).then(self._shifted(starts)).alias(PERIOD_START)
            )
        return self._shifted(times)

    def templates_with_dates(self, batches: Iterable[RowBatch], role: str) -> set[str]:
        """Find the columns that hold dates, which databases export as midnights.

        Args:
            batches: All the rows of one file, with the role filled in.
            role: Such as `time`.

        Returns:
            Those of the role's templates whose times are nearly all midnights.
        """
        counts = [
            self._count_midnights(batch, role, self._parts(batch, role))
            for batch in batches
            if len(batch.rows)
        ]
        totals = pl.concat(counts).group_by("template").agg(pl.sum("midnights", "clocks"))
        are_dates = pl.col("midnights") >= _SHARE_OF_MIDNIGHTS * pl.col("clocks")
        return set(totals.filter(are_dates)["template"])

    def origins(self, batch: RowBatch) -> pl.Series:
        """Read the instants from which elapsed times count.

        Args:
            batch: Rows from the layout. The origins' zones and votes are noted in it.

        Returns:
            Each row's `origin`, or null if that is no date. With no such option, it is 1970.
        """
        cells = _origin_cells(self.layout, batch.rows)
        if cells is None:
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
        if not shift:
            return times
        return times + pl.Series([durations.signed_microseconds(shift)]).cast(pl.Duration("us"))

    def _parts(self, batch: RowBatch, role: str) -> pl.DataFrame:
        """A role's cells, in the form that `parse_times` gives."""
        cells = batch.rows[role]
        if unit := self.layout.rules.elapsed:
            return self._elapsed(cells, unit, batch)
        joins_columns = any(len(templates.parse(text)) > 2 for text in self.layout.roles[role])
        if joins_columns:
            cells = texts_of(cells).str.replace(_BETWEEN_DATE_AND_CLOCK, " ")
        return self.clock.with_local_midnights(self._parse(cells, batch))

    def _parse(self, cells: pl.Series, batch: RowBatch) -> pl.DataFrame:
        """Parse dates in the order that the pipeline gives, or else in the inferred one."""
        rules = self.layout.rules
        day_first = self.reading.day_first if rules.day_first is None else rules.day_first
        parts = parse_times(cells, day_first, rules.time_format or ())
        if rules.day_first is None and parts["order"].count():
            _check_inferred_order(batch, parts, cells.count(), day_first)
        return parts

    def _elapsed(self, cells: pl.Series, unit: str, batch: RowBatch) -> pl.DataFrame:
        """Elapsed times, as the parts of times that count from 1970."""
        if cells.dtype == pl.Duration:
            amount = cells.dt.total_microseconds() / _MICROSECONDS_PER[unit]
        elif unit == "hh:mm":
            amount = _seconds_of_clocks(texts_of(cells))
        else:
            notation = Notation.of(self.layout.rules, self.reading)
            amount = notation.read(cells, pl.Float64, Locator(batch.rows))
            batch.add_votes(cells.name, notation.votes(cells, Locator(batch.rows)))
        span = pl.lit((amount * _MICROSECONDS_PER[unit]).round())
        span = pl.when(span.abs() < _MAX_MICROSECONDS).then(span.cast(pl.Int64, strict=False))
        spans = pl.select(span.cast(pl.Duration("us"))).to_series()
        is_whole_day = spans.to_physical() % _DAY == 0
        return parse_times(spans, None).with_columns(is_midnight=is_whole_day)

    def _with_whole_days(self, batch: RowBatch, role: str, parts: pl.DataFrame) -> pl.DataFrame:
        """Set the period of each time that stands for a whole day, and note the precision."""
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
        """Which times stand for a whole day, although they are written with a clock."""
        unit = self.layout.rules.elapsed
        is_midnight = parts["is_midnight"]
        if self.precision == "date" and not unit:
            return parts["wall"].is_not_null()
        if self.precision or unit == "d":
            return is_midnight
        if self.find_dates is None:
            return is_midnight & self.reading.holds_dates.get(role, False)
        is_date = pl.repeat(False, len(parts), eager=True)
        if unit not in (None, "s", "ms") or not is_midnight.any():
            return is_date
        # A file is read again to its end only if most of its times in this batch are midnights.
        counts = self._count_midnights(batch, role, parts)
        doubtful = counts.filter(pl.col("midnights") * 2 > pl.col("clocks"))
        for template in doubtful["template"].unique():
            files = doubtful.filter(template=template)["file"]
            urls = [url for url in files if template in self.find_dates(url, role)]
            of_template = self.layout.template_used(batch.rows, role) == template
            is_date |= batch.rows.select(pl.col("file").is_in(urls) & of_template).to_series()
        return is_date & is_midnight

    def _count_midnights(self, batch: RowBatch, role: str, parts: pl.DataFrame) -> pl.DataFrame:
        """By `file` and `template`, how many cells have `clocks`, and how many are `midnights`."""
        is_midnight = parts["is_midnight"]
        if self.layout.rules.elapsed:
            # Unix times have true midnights, but second 0 of a stay is no sign of a date.
            is_far = parts["wall"].to_physical().abs() >= 365 * _DAY
            is_midnight = is_midnight.set((is_midnight & ~is_far).fill_null(False), None)
        template = self.layout.template_used(batch.rows, role)
        rows = batch.rows.select("file", template=template, is_midnight=is_midnight)
        counts = (
            pl.col("is_midnight").sum().alias("midnights"),
            pl.count("is_midnight").alias("clocks"),
        )
        if rows["file"][0] == rows["file"][-1] and len(self.layout.roles[role]) == 1:
            # There is only one group, and this is quicker than grouping.
            return rows.select(pl.first("file", "template"), *counts)
        return rows.group_by("file", "template").agg(counts)


def sample_of_times(layout: Layout, rows: pl.DataFrame, roles: Sequence[str]) -> CellSample:
    """Pick the cells that show how a table writes its times.

    Args:
        layout: The table's templates and rules.
        rows: Some of its rows, with the roles filled in.
        roles: The roles that hold times.

    Returns:
        A sample for `infer_format`. Elapsed times are numbers in it, and their origins are times.
    """
    rules = layout.rules
    cells = [rows[role] for role in roles if role in rows]
    if not rules.elapsed:
        return CellSample(times=[] if rules.time_format else cells)
    origin = None if rules.time_format else _origin_cells(layout, rows)
    return CellSample(times=[] if origin is None else [origin], numbers=cells)


def _check_inferred_order(
    batch: RowBatch, parts: pl.DataFrame, filled: int, day_first: bool | None
) -> None:
    """Stop if a batch speaks against the inferred order, and otherwise note its votes."""
    orders = parts["order"]
    locate = Locator(batch.rows)
    votes = votes_of(orders, filled)
    order = None
    if day_first is not None:
        order = ORDER_NAMES[day_first]
        opposite = ORDER_NAMES[not day_first]
        if not may_be_typos(votes.only[opposite], votes.only[order]):
            raise unclear_order(locate(orders == opposite))
        if votes.either:
            is_suspect = _may_be_swapped(batch.rows, parts)
            if is_suspect.any():
                raise unclear_order(locate(is_suspect))
    example = locate(orders == "either") if votes.either else None
    batch.add_votes("dates", votes.model_copy(update={"way": order, "example": example}))


def _seconds_of_clocks(texts: pl.Series) -> pl.Series:
    """Read `hh:mm` and `hh:mm:ss`, which may be negative and may exceed 24 hours."""
    clock = texts.str.extract_groups(r"^(-?)(\d+)(?::([0-5]\d)(?::(\d\d))?)$")
    minus, *fields = clock.struct.unnest()
    hours, minutes, seconds = (digits.cast(pl.Float64, strict=False) for digits in fields)
    sign = (minus + "1").cast(pl.Int8)
    return (hours * 3600 + minutes * 60 + seconds.fill_null(0)) * sign


def _may_be_swapped(rows: pl.DataFrame, parts: pl.DataFrame) -> pl.Series:
    """Mark the files whose dates would be a few days of one month, if read in the other order.

    An extract of 1 to 10 March has no date that shows its order. Read wrongly, it gives the
    third day of ten different months.
    """
    either = pl.col("wall").filter(pl.col("order") == "either")
    is_one_day_of_several_months = (
        (either.dt.day().n_unique() == 1)
        & (either.dt.year().n_unique() == 1)
        & (either.dt.month().n_unique() >= _MIN_SUSPECT_MONTHS)
    )
    is_unproven = (pl.col("order") == "either").all()
    is_doubtful = (is_one_day_of_several_months & is_unproven).over("file")
    return parts.with_columns(rows["file"]).select(is_doubtful).to_series()


def _origin_cells(layout: Layout, rows: pl.DataFrame) -> pl.Series | None:
    cell = templates.evaluate(layout.rules.origin or (), rows.schema, layout.rules.markers)
    return None if cell is None else rows.with_columns(origin=cell)["origin"]
