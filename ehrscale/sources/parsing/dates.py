"""Dates and times as files spell them. Polars parses them, by the tables of formats here.

`parse_times` is the way in. It takes the quickest path that fits: typed cells as they are, then
one common ISO format for the whole column, and otherwise each distinct text on its own.
"""

import re
from collections.abc import Sequence

import polars as pl

from ehrscale.core.schema import TIME
from ehrscale.sources.parsing.values import MIXED, texts_of
from ehrscale.sources.parsing.votes import leader
from ehrscale.store.records import Votes

# How long a cell lasts if it names no instant: an hour, a day, a month or a year.
PERIOD = pl.Enum(["1h", "1d", "1mo", "1y"])
# The orders of day and month that a date such as 13/01/2024 fits.
ORDER = pl.Enum(["day", "month", "either"])
# By the value of `day_first`, what that order is called in `ORDER` and in votes.
ORDER_NAMES = {True: "day", False: "month"}
_MICROSECONDS_PER_DAY = 86_400_000_000

# Nearly all large files have one of these. The key is a cell's length and its eleventh character.
_COMMON_FORMATS = {
    (10, ""): "%Y-%m-%d",
    (16, " "): "%Y-%m-%d %H:%M",
    (19, " "): "%Y-%m-%d %H:%M:%S",
    (19, "T"): "%Y-%m-%dT%H:%M:%S",
    (23, " "): "%Y-%m-%d %H:%M:%S%.3f",
    (26, " "): "%Y-%m-%d %H:%M:%S%.6f",
    (26, "T"): "%Y-%m-%dT%H:%M:%S%.6f",
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s)?"
# Any other cell is cut into its date, its clock and its zone.
_FIELDS = f"(?x)^{_WEEKDAY}"
_FIELDS += r"""
    (?P<date>
        \d{8} | \d{4}[-/.年]\s?\w+?[-/.月]\s?\d\d?日? | \d{4}\s\w+\s\d\d?
        | \d{4}-(?:\d\d|unk?)(?:-(?:unk?)?)? | .+?\d{4} | .*
    )
    (?:
        (?P<gap> [t\s,:_]*)
        (?P<clock> \d\d?[:.h]\d\d(?:[:.]\d\d(?:[.,:]\d+)?)? | \d{4}(?:\d\d(?:\.\d+)?)? | \d\d?)
        \s*(?:(?P<half> [ap])\.?m\.?)?
        \s*(?P<zone> z|utc|gmt | (?:utc|gmt)?(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?
    )?$"""
_YEAR = r"(1[89]|2[0-2])\d\d"  # A number that stands alone is a year only if it is a likely one.
# Each entry is a date's shape once its punctuation is spaces, its pattern and its period. The shape
# is checked first, because Polars is lenient about widths and would take 24-01-02 for the year 24.
_DATE_FORMATS = [
    (r"^\d{4} \d\d? \d\d?$", "%Y %m %d", "1d"),
    (r"^\d{8}$", "%Y%m%d", "1d"),
    (r"^\d\d? ?[a-z]+ ?\d{4}$", "%d %B %Y", "1d"),
    (r"^[a-z]+ \d\d? \d{4}$", "%B %d %Y", "1d"),
    (r"^\d{4} [a-z]+ \d\d?$", "%Y %B %d", "1d"),
    (rf"^{_YEAR} \d\d?$", "%Y %m", "1mo"),
    (rf"^\d\d? {_YEAR}$", "%m %Y", "1mo"),
    (r"^[a-z]+ ?\d{4}$", "%B %Y", "1mo"),
    (rf"^{_YEAR}$", "%Y", "1y"),
]
_DAY_AND_MONTH_SHAPE = r"^\d\d? \d\d? \d{4}$"
# By period, the text that completes a date, and the pattern for that text.
_TO_FIRST_DAY = {"1d": ("", ""), "1mo": ("|1", "|%d"), "1y": ("|1|1", "|%m|%d")}
_CLOCK_FORMATS = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"]


def parse_times(
    cells: pl.Series, day_first: bool | None, formats: Sequence[str] = ()
) -> pl.DataFrame:
    """Parse a column of dates or times.

    Args:
        cells: Text, typed times, or a mix of the two.
        day_first: Whether 01/02/2024 is in February. With None, a date is read in whichever
            order fits, and with the day first if both do.
        formats: `strptime` patterns. If there are any, the only other spelling that is read is
            ISO 8601.

    Returns:
        The parts of each cell, in these columns:

        - `wall`: the start of its period on the wall clock, or null if it is unreadable.
        - `offset`: its UTC offset, or null if it has none.
        - `period`: one of `PERIOD`, or null for an instant.
        - `order`: one of `ORDER`, or null if the order of day and month is not in question.
        - `is_midnight`: whether its clock shows 00:00, or null if it has no clock.
    """
    if cells.dtype in (pl.Datetime, pl.Date, pl.Duration) or not cells.count():
        return _of_typed(cells)
    texts = texts_of(cells).alias("cell")
    if formats and cells.dtype == MIXED:
        is_typed = cells.struct["is_time"].fill_null(False)
        typed = parse_times(texts, day_first)
        written = parse_times(texts, day_first, formats)
        return pl.DataFrame([part.zip_with(is_typed, written[part.name]) for part in typed])
    parts = None if formats else _of_common_format(texts)
    if parts is not None:
        return parts
    distinct = texts.unique()
    parts = _of_any_spelling(distinct, day_first)
    if formats:
        parts = _of_formats(distinct, formats, parts)
    by_text = parts.with_columns(distinct)
    return texts.to_frame().join(by_text, on="cell", how="left", maintain_order="left").drop("cell")


def count_orders(cells: pl.Series) -> Votes:
    """Count what a column shows of the order of day and month.

    Args:
        cells: As for `parse_times`.

    Returns:
        How many fit only the day first, only the month first, or either.
    """
    orders = parse_times(cells, None)["order"]
    return votes_of(orders, cells.count())


def votes_of(orders: pl.Series, cells: int) -> Votes:
    """Do as `count_orders` does, for a column that is already parsed.

    Args:
        orders: The `order` from `parse_times`.
        cells: How many of the column's cells are filled.

    Returns:
        The counts, which are empty if the order is in question for no cell.
    """
    if not orders.count():
        return Votes()
    only = {order: int((orders == order).sum()) for order in ORDER_NAMES.values()}
    return Votes(only=only, either=int((orders == "either").sum()), cells=cells)


def infer_day_first(votes: Votes) -> bool | None:
    """Choose the order that the most dates show.

    Args:
        votes: From `count_orders`.

    Returns:
        A value for `day_first`, which is None if no date shows an order.
    """
    order = leader(votes)
    return None if order is None else order == ORDER_NAMES[True]


def with_year_first(texts: pl.Series, day_first: bool) -> pl.Series:
    """Reorder dates such as 01/02/2024, so that they can be read in only one way.

    This parses nothing. It is for a joined table's columns, which may yet be read as times, codes
    or text, and which must keep their clocks, zones and precision as written.

    Args:
        texts: Any texts. Those that start with no such date stay as they are.
        day_first: The order in which they are written.

    Returns:
        The texts, with `01/02/2024 8:30` as `2024-02-01 8:30` if the day is first.
    """
    date = rf"(?i)^({_WEEKDAY})" + r"(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4})(\D|$)"
    return texts.str.replace(date, "${1}$4-$3-$2$5" if day_first else "${1}$4-$2-$3$5")


def parse_by_pattern(texts: pl.Series, pattern: str) -> pl.DataFrame:
    """Parse texts by one `strptime` pattern.

    Args:
        texts: The cells.
        pattern: Its fields decide whether the result is an instant, a day, a month or a year.

    Returns:
        Parts as from `parse_times`, which are null for a text that does not fit.

    Raises:
        polars.exceptions.PolarsError: If the pattern is invalid.
    """
    pattern = pattern.replace(".%f", "%.f")  # To Polars, %f alone is a count of nanoseconds.
    fields = set(re.findall(r"%[-_0:#.\d]*([A-Za-z+])", pattern))
    if "Z" in fields:
        raise pl.exceptions.ComputeError("%Z would ignore the zone: use %z, or set `timezone`")
    period = _period_of_fields(fields)
    if fields & set("z+"):
        parts = _of_zoned_pattern(texts, pattern)
    elif period is None:
        parts = _parts(texts.str.strptime(TIME, pattern, strict=False))
    else:
        days = pl.select(_first_day(pl.lit(texts), pattern, period)).to_series()
        parts = _parts(days.cast(TIME), period)
    # %Y would take 13/06/24 for the year 24.
    return parts.select(pl.when(pl.col("wall").dt.year() >= 1000).then(pl.all()))


def _period_of_fields(fields: set[str]) -> str | None:
    """The period that a pattern with these letters gives, or None if it has a clock."""
    if fields & set("HIklTRrsXc"):
        return None
    if fields & set("dejFDxvuwaA"):
        return "1d"
    return "1mo" if fields & set("mbBh") else "1y"


def _of_zoned_pattern(texts: pl.Series, pattern: str) -> pl.DataFrame:
    utc = texts.str.strptime(pl.Datetime("us", "UTC"), pattern, strict=False)
    utc = utc.dt.replace_time_zone(None)
    wall = utc
    if pattern.endswith("z"):  # Only the wall clock shows whether a time is a midnight.
        without_zone = texts.str.replace(r"(?:Z|[+-]\d\d:?(?:\d\d)?)$", "")
        wall = without_zone.str.strptime(TIME, re.sub(r"%[:#]*z$", "", pattern), strict=False)
    offset = wall - utc
    return _parts(wall.set(offset.is_null(), None), offset=offset)


def _parts(
    wall: pl.Series, period: str | None = None, **given: pl.Expr | pl.Series
) -> pl.DataFrame:
    """The parts of times that all have one period. Those `given` replace the defaults."""
    is_midnight = pl.col("wall").to_physical() % _MICROSECONDS_PER_DAY == 0
    parts: dict[str, pl.Expr | pl.Series] = {
        "offset": pl.lit(None, pl.Duration("us")),
        "period": pl.lit(period, PERIOD),
        "order": pl.lit(None, ORDER),
        "is_midnight": pl.lit(None, pl.Boolean) if period else is_midnight,
    }
    return wall.to_frame("wall").with_columns(**parts | given)


def _of_typed(cells: pl.Series) -> pl.DataFrame:
    if isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone:
        wall = cells.dt.replace_time_zone(None).cast(TIME)
        utc = cells.dt.convert_time_zone("UTC").dt.replace_time_zone(None).cast(TIME)
        return _parts(wall, offset=wall - utc)
    if cells.dtype == pl.Duration:  # Elapsed times count from 1970, and have no midnights.
        return _parts(cells.dt.total_microseconds().cast(TIME), is_midnight=pl.lit(False))
    if not cells.count():
        return _parts(pl.Series(dtype=TIME).clear(len(cells)))
    period = "1d" if cells.dtype == pl.Date else None
    return _parts(cells.cast(TIME, strict=False), period=period)


def _of_common_format(texts: pl.Series) -> pl.DataFrame | None:
    """The parts of a column whose cells all have one of `_COMMON_FORMATS`, or else None."""
    sample = texts.drop_nulls()[0]
    pattern = _COMMON_FORMATS.get((len(sample), sample[10:11]))
    if not pattern:
        return None
    wall = texts.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
    if wall.null_count() > texts.null_count() or (texts.str.len_bytes() != len(sample)).any():
        return None
    return _parts(wall, "1d" if len(sample) == 10 else None)


def _of_formats(texts: pl.Series, patterns: Sequence[str], general: pl.DataFrame) -> pl.DataFrame:
    """Read by the user's patterns. An ISO 8601 text that fits none keeps its `general` parts."""
    is_iso = texts.str.contains(r"^\d{4}(-\d\d?-\d|-\d\d$|$)")
    parts = general.select(pl.when(is_iso).then(pl.all()))
    attempts = [parse_by_pattern(texts, pattern) for pattern in patterns]
    for attempt in attempts:
        fits = attempt["wall"].is_not_null()
        parts = pl.DataFrame([column.zip_with(fits, parts[column.name]) for column in attempt])
    # A text that two patterns read differently is unreadable.
    walls = [pl.lit(attempt["wall"]) for attempt in attempts]
    agree = pl.min_horizontal(walls).eq_missing(pl.max_horizontal(walls))
    return parts.select(pl.when(agree).then(pl.all()))


def _of_any_spelling(texts: pl.Series, day_first: bool | None) -> pl.DataFrame:
    """Cut each text into `_FIELDS`, parse its date and its clock apart, and add them up."""
    lower = texts.str.strip_chars().str.to_lowercase().str.replace_all(r"\s+", " ")
    fields = lower.str.extract_groups(_FIELDS).struct.unnest()
    # There are far fewer dates and clocks than there are pairs of them.
    fields = fields.join(_dates(fields, day_first), "date", "left", maintain_order="left")
    fields = fields.join(
        _clocks(fields), ["clock", "half"], "left", nulls_equal=True, maintain_order="left"
    )

    # A clock after a month or a year is ignored. With no gap between them, the cell is unreadable.
    has_clock = pl.col("clock").is_not_null() & ((pl.col("period") == "1d") | (pl.col("gap") == ""))
    since_midnight = pl.when(has_clock).then("since_midnight").otherwise(pl.duration(days=0))
    # Only a clock such as that of 20240113083000 needs no gap before it.
    is_compact = pl.col("date").str.contains(rf"^{_YEAR}\d{{4}}$")
    is_compact &= pl.col("clock").str.contains(r"^\d{4}")
    takes_clock = (pl.col("period") == "1d") & ((pl.col("gap") != "") | is_compact)
    wall = pl.when(~has_clock | takes_clock).then(pl.col("day") + since_midnight)

    # SDTM writes a time that is known to the hour as 2024-01-13T08.
    is_hour = (pl.col("clock").str.len_bytes() < 3) & pl.col("half").is_null()
    period = pl.when(~has_clock).then("period").when(is_hour).then(pl.lit("1h"))

    zone = pl.col("hours", "minutes").cast(pl.Int64, strict=False).fill_null(0)
    minutes = pl.col("hours") * 60 + pl.col("minutes")
    signed = pl.when(pl.col("sign") == "-").then(-minutes).otherwise(minutes)
    return fields.with_columns(zone).select(
        wall=wall,
        offset=pl.when(pl.col("zone").is_not_null()).then(pl.duration(minutes=signed)),
        period=pl.when(wall.is_not_null()).then(period).cast(PERIOD),
        order=pl.col("order").cast(ORDER),
        is_midnight=pl.when(has_clock & wall.is_not_null()).then(since_midnight == pl.duration()),
    )


def _dates(fields: pl.DataFrame, day_first: bool | None) -> pl.DataFrame:
    """Each distinct `date`, with its first `day`, its `period` and the `order` that it fits."""
    dates = fields.select("date").unique().with_columns(words=_date_words(pl.col("date")))

    def if_shaped(shape: str) -> pl.Expr:
        return pl.when(pl.col("words").str.contains(shape)).then("words")

    attempts = {
        "day_first": _first_day(if_shaped(_DAY_AND_MONTH_SHAPE), "%d %m %Y", "1d"),
        "month_first": _first_day(if_shaped(_DAY_AND_MONTH_SHAPE), "%m %d %Y", "1d"),
    }
    days = []
    periods = []
    for shape, pattern, period in _DATE_FORMATS:
        attempts[pattern] = _first_day(if_shaped(shape), pattern, period)
        days.append(pl.col(pattern))
        periods.append(pl.when(pl.col(pattern).is_not_null()).then(pl.lit(period)))

    by_day = pl.col("day_first")
    by_month = pl.col("month_first")
    if day_first is None:
        ordered = pl.coalesce(by_day, by_month)
    else:
        ordered = by_day if day_first else by_month
    # Dates with dots put the day first in every country, so they do unless told otherwise.
    is_dotted = pl.col("date").str.contains(".", literal=True) & (day_first is not False)
    order = (
        pl.when(is_dotted | by_day.eq_missing(by_month))
        .then(None)
        .when(by_month.is_null())
        .then(pl.lit("day"))
        .when(by_day.is_null())
        .then(pl.lit("month"))
        .otherwise(pl.lit("either"))
    )
    return dates.with_columns(**attempts).select(
        "date",
        day=pl.coalesce(pl.when(is_dotted).then(by_day).otherwise(ordered), *days).cast(TIME),
        period=pl.coalesce(*periods, pl.lit("1d")),
        order=order,
    )


def _date_words(date: pl.Expr) -> pl.Expr:
    """A date with single spaces for its punctuation: `13th-sept-2024` becomes `13 sep 2024`."""
    # Trials write an unknown day or month as UN, UNK or a dash. With no month, a day says nothing.
    words = date.str.replace(r"^\w+\Wunk?\W(\d{4})$|^(\d{4})(?:---|\Wunk?\W).*", "$1$2")
    words = words.str.replace(r"^\d{4}\.\d+$", "")  # 2024.5 is a number, and not a month.
    words = words.str.replace_all(r"[-/.,\s年月日]+|\bunk?\b", " ")
    words = words.str.replace(r"(\d)(?:st|nd|rd|th) ", "$1 ").str.replace(r"sept\b", "sep")
    return words.str.replace_all(" +", " ").str.strip_chars()


def _first_day(text: pl.Expr, pattern: str, period: str) -> pl.Expr:
    """Parse a date. Polars needs a whole one, so a month or a year is given its first day."""
    suffix, suffix_pattern = _TO_FIRST_DAY[period]
    return (text + suffix).str.to_date(pattern + suffix_pattern, strict=False)


def _clocks(fields: pl.DataFrame) -> pl.DataFrame:
    """Each distinct `clock` and `half` of the day, with its time `since_midnight`."""
    clocks = fields.select("clock", "half").unique()
    # 083000, 08.30.00 and 8h30 are all given colons, and an hour alone its minutes.
    text = (
        pl.concat_str("clock", pl.col("half") + "m", separator=" ", ignore_nulls=True)
        .str.replace(r"^(\d\d?)( .m)?$", "$1:00$2")
        .str.replace(r"^(\d\d?)[:.h]?(\d\d)[:.]?(\d\d)[.,:](\d+)", "$1:$2:$3.$4")
        .str.replace(r"^(\d\d?)[:.h]?(\d\d)[:.]?(\d\d)( .m)?$", "$1:$2:$3$4")
        .str.replace(r"^(\d\d?)[.h]?(\d\d)( .m)?$", "$1:$2$3")
    )
    time = pl.coalesce(
        pl.col("text").str.to_time(pattern, strict=False) for pattern in _CLOCK_FORMATS
    )
    since_midnight = (time.to_physical() // 1000).cast(pl.Duration("us"))
    is_day_end = pl.col("text").str.contains(r"^24:00(:00(\.0+)?)?$")
    return clocks.with_columns(text=text).select(
        "clock",
        "half",
        since_midnight=pl.when(is_day_end).then(pl.duration(days=1)).otherwise(since_midnight),
    )
