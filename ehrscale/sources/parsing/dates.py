"""Dates and times as files spell them. Polars parses them, by the tables of formats here."""

import re
from collections.abc import Sequence

import polars as pl

from ehrscale.core.schema import TIME
from ehrscale.sources.parsing.values import MIXED, texts_of
from ehrscale.store.manifest import Votes

# What a cell gives where it gives no instant, as Polars writes such lengths.
PERIOD = pl.Enum(["1h", "1d", "1mo", "1y"])
# The orders of day and month that a date such as 13/01/2024 fits.
ORDER = pl.Enum(["day", "month", "either"])
_MICROSECONDS_PER_DAY = 86_400_000_000

# Nearly all large files have one of these, by its length and its eleventh character.
_COMMON_FORMATS = {
    (10, ""): "%Y-%m-%d",
    (16, " "): "%Y-%m-%d %H:%M",
    (19, " "): "%Y-%m-%d %H:%M:%S",
    (19, "T"): "%Y-%m-%dT%H:%M:%S",
    (23, " "): "%Y-%m-%d %H:%M:%S%.3f",
    (26, " "): "%Y-%m-%d %H:%M:%S%.6f",
    (26, "T"): "%Y-%m-%dT%H:%M:%S%.6f",
}
# Any other cell is cut into its date, its clock and its zone.
_PIECES = r"""(?x)^
    (?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s)?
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
# A date's shape, once its marks are spaces, and how it is read. The parser is lenient about
# widths, and would take 24-01-02 for the year 24.
_YEAR = r"(1[89]|2[0-2])\d\d"  # A number that stands alone is a year only if it is a likely one.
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
_ORDERED = r"^\d\d? \d\d? \d{4}$"
_CLOCK_FORMATS = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"]


def parse_times(
    cells: pl.Series, day_first: bool | None, formats: Sequence[str] = ()
) -> pl.DataFrame:
    """What each cell says.

    Parameters: with `day_first` None, a date is read in whichever order fits. `formats` are
    `strptime` patterns, beside which only ISO 8601 is read, as typed dates are written.

    Returns `wall`, the start of its period on the wall clock, or null if it is unreadable; its
    UTC `offset`; its `period`; the `order` that it fits; and whether its clock `is_midnight`.
    """
    if cells.dtype in (pl.Datetime, pl.Date, pl.Duration) or not cells.count():
        return _of_typed(cells)
    texts = texts_of(cells).alias("cell")
    if formats and cells.dtype == MIXED:
        is_typed = cells.struct["is_time"].fill_null(False)
        typed, written = parse_times(texts, day_first), parse_times(texts, day_first, formats)
        return pl.DataFrame([part.zip_with(is_typed, written[part.name]) for part in typed])
    if not formats and (parts := _of_common_format(texts)) is not None:
        return parts
    distinct = texts.unique()
    parts = _of_any_spelling(distinct, day_first)
    if formats:
        parts = _of_formats(distinct, formats, parts)
    known = parts.with_columns(distinct)
    return texts.to_frame().join(known, on="cell", how="left", maintain_order="left").drop("cell")


def count_orders(cells: pl.Series) -> Votes:
    """How many cells fit only the day first, only the month first, or either."""
    orders = parse_times(cells, None)["order"]
    return votes_of(orders, cells.count())


def votes_of(orders: pl.Series, cells: int) -> Votes:
    """The count of the `order` that `parse_times` gave for so many filled cells."""
    if not orders.count():
        return Votes()
    only = {order: int((orders == order).sum()) for order in ("day", "month")}
    return Votes(only=only, either=int((orders == "either").sum()), cells=cells)


def as_iso(texts: pl.Series, day_first: bool) -> pl.Series:
    """The texts, with each date such as 01/02/2024 written as 2024-02-01."""
    iso = "$3-$2-$1$4" if day_first else "$3-$1-$2$4"
    return texts.str.replace(r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})(\D|$)", iso)


def formatted(texts: pl.Series, pattern: str) -> pl.DataFrame:
    """The parts of texts that fit a `strptime` pattern. Polars raises if that is no pattern."""
    pattern = pattern.replace(".%f", "%.f")  # To Polars, %f alone is a count of nanoseconds.
    fields = set(re.findall(r"%[-_0:#.\d]*([A-Za-z+])", pattern))
    if "Z" in fields:
        raise pl.exceptions.ComputeError("%Z would ignore the zone: use %z, or set `timezone`")
    if fields & set("z+"):
        utc = texts.str.strptime(pl.Datetime("us", "UTC"), pattern, strict=False)
        written = texts.str.replace(r"(?:Z|[+-]\d\d:?(?:\d\d)?)$", "")
        wall = utc = utc.dt.replace_time_zone(None)
        if pattern.endswith("z"):  # The wall clock shows whether it is a midnight.
            wall = written.str.strptime(TIME, re.sub(r"%[:#]*z$", "", pattern), strict=False)
        offset = wall - utc
        parts = _parts(wall.set(offset.is_null(), None), offset=offset)
    elif fields & set("HIklTRrsXc"):
        parts = _parts(texts.str.strptime(TIME, pattern, strict=False))
    else:
        period = "1d" if fields & set("dejFDxvuwaA") else "1mo" if fields & set("mbBh") else "1y"
        days = pl.select(_first_day(pl.lit(texts), pattern, period)).to_series()
        parts = _parts(days.cast(TIME), period)
    # %Y would take 13/06/24 for the year 24.
    return parts.select(pl.when(pl.col("wall").dt.year() >= 1000).then(pl.all()))


def _parts(
    wall: pl.Series, period: str | None = None, **given: pl.Expr | pl.Series
) -> pl.DataFrame:
    """Of times that all have one period, and otherwise the parts that are `given`."""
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
    sample = texts.drop_nulls()[0]
    if not (pattern := _COMMON_FORMATS.get((len(sample), sample[10:11]))):
        return None
    wall = texts.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
    if wall.null_count() > texts.null_count() or (texts.str.len_bytes() != len(sample)).any():
        return None
    return _parts(wall, "1d" if len(sample) == 10 else None)


def _of_formats(texts: pl.Series, patterns: Sequence[str], general: pl.DataFrame) -> pl.DataFrame:
    is_iso = texts.str.contains(r"^\d{4}(-\d\d?-\d|-\d\d$|$)")
    parts = general.select(pl.when(is_iso).then(pl.all()))
    readings = [formatted(texts, pattern) for pattern in patterns]
    for reading in readings:
        fits = reading["wall"].is_not_null()
        parts = pl.DataFrame([column.zip_with(fits, parts[column.name]) for column in reading])
    # Patterns that both fit, and disagree, have read nothing.
    walls = [pl.lit(reading["wall"]) for reading in readings]
    agree = pl.min_horizontal(walls).eq_missing(pl.max_horizontal(walls))
    return parts.select(pl.when(agree).then(pl.all()))


def _of_any_spelling(texts: pl.Series, day_first: bool | None) -> pl.DataFrame:
    lower = texts.str.strip_chars().str.to_lowercase().str.replace_all(r"\s+", " ")
    pieces = lower.str.extract_groups(_PIECES).struct.unnest()
    # There are far fewer dates and clocks than there are pairs of them.
    pieces = pieces.join(_dates(pieces, day_first), "date", "left", maintain_order="left")
    pieces = pieces.join(
        _clocks(pieces), ["clock", "half"], "left", nulls_equal=True, maintain_order="left"
    )
    # A clock says nothing without its day.
    has_clock = pl.col("clock").is_not_null() & ((pl.col("period") == "1d") | (pl.col("gap") == ""))
    since_midnight = pl.when(has_clock).then("since_midnight").otherwise(pl.duration(days=0))
    # Only a clock such as that of 20240113083000 needs no gap before it.
    is_compact = pl.col("date").str.contains(rf"^{_YEAR}\d{{4}}$") & pl.col("clock").str.contains(
        r"^\d{4}"
    )
    takes_clock = (pl.col("period") == "1d") & ((pl.col("gap") != "") | is_compact)
    wall = pl.when(~has_clock | takes_clock).then(pl.col("day") + since_midnight)
    # SDTM writes a time that is known to the hour as 2024-01-13T08.
    is_hour = (pl.col("clock").str.len_bytes() < 3) & pl.col("half").is_null()
    zone = pl.col("hours", "minutes").cast(pl.Int64, strict=False).fill_null(0)
    minutes = pl.col("hours") * 60 + pl.col("minutes")
    signed = pl.when(pl.col("sign") == "-").then(-minutes).otherwise(minutes)
    period = pl.when(~has_clock).then("period").when(is_hour).then(pl.lit("1h"))
    return pieces.with_columns(zone).select(
        wall=wall,
        offset=pl.when(pl.col("zone").is_not_null()).then(pl.duration(minutes=signed)),
        period=pl.when(wall.is_not_null()).then(period).cast(PERIOD),
        order=pl.col("order").cast(ORDER),
        is_midnight=pl.when(has_clock & wall.is_not_null()).then(since_midnight == pl.duration()),
    )


def _dates(pieces: pl.DataFrame, day_first: bool | None) -> pl.DataFrame:
    """Each distinct `date`, with its first `day`, its `period` and the `order` that it fits."""
    dates = pieces.select("date").unique()
    # Trials write an unknown day or month as UN, UNK or a dash. With no month, a day says nothing.
    words = pl.col("date").str.replace(r"^\w+\Wunk?\W(\d{4})$|^(\d{4})(?:---|\Wunk?\W).*", "$1$2")
    words = words.str.replace(r"^\d{4}\.\d+$", "")  # That is a number, and no month.
    words = words.str.replace_all(r"[-/.,\s年月日]+|\bunk?\b", " ")
    words = words.str.replace(r"(\d)(?:st|nd|rd|th) ", "$1 ").str.replace(r"sept\b", "sep")
    dates = dates.with_columns(words=words.str.replace_all(" +", " ").str.strip_chars())

    def shaped(shape: str) -> pl.Expr:
        return pl.when(pl.col("words").str.contains(shape)).then("words")

    dates = dates.with_columns(
        day_first=_first_day(shaped(_ORDERED), "%d %m %Y", "1d"),
        month_first=_first_day(shaped(_ORDERED), "%m %d %Y", "1d"),
        **{pattern: _first_day(shaped(s), pattern, period) for s, pattern, period in _DATE_FORMATS},
    )
    by_day, by_month = pl.col("day_first"), pl.col("month_first")
    # Dates with dots put the day first everywhere.
    is_dotted = pl.col("date").str.contains(".", literal=True) & (day_first is not False)
    ordered = {None: pl.coalesce(by_day, by_month), True: by_day, False: by_month}[day_first]
    order = (
        pl.when(is_dotted | by_day.eq_missing(by_month))
        .then(None)
        .when(by_month.is_null())
        .then(pl.lit("day"))
        .when(by_day.is_null())
        .then(pl.lit("month"))
        .otherwise(pl.lit("either"))
    )
    days = [pl.col(pattern) for _, pattern, _ in _DATE_FORMATS]
    periods = [pl.when(pl.col(f).is_not_null()).then(pl.lit(p)) for _, f, p in _DATE_FORMATS]
    return dates.select(
        "date",
        day=pl.coalesce(pl.when(is_dotted).then(by_day).otherwise(ordered), *days).cast(TIME),
        period=pl.coalesce(*periods, pl.lit("1d")),
        order=order,
    )


def _first_day(text: pl.Expr, pattern: str, period: str) -> pl.Expr:
    """The parser needs a whole date, so a month or a year is given its first day."""
    first, fields = {"1d": ("", ""), "1mo": ("|1", "|%d"), "1y": ("|1|1", "|%m|%d")}[period]
    return (text + first).str.to_date(pattern + fields, strict=False)


def _clocks(pieces: pl.DataFrame) -> pl.DataFrame:
    """Each distinct `clock` and `half` of the day, with its time `since_midnight`."""
    clocks = pieces.select("clock", "half").unique()
    # 083000, 08.30.00 and 8h30 are all given colons, and an hour alone its minutes.
    text = (
        pl.concat_str("clock", pl.col("half") + "m", separator=" ", ignore_nulls=True)
        .str.replace(r"^(\d\d?)( .m)?$", "$1:00$2")
        .str.replace(r"^(\d\d?)[:.h]?(\d\d)[:.]?(\d\d)[.,:](\d+)", "$1:$2:$3.$4")
        .str.replace(r"^(\d\d?)[:.h]?(\d\d)[:.]?(\d\d)( .m)?$", "$1:$2:$3$4")
        .str.replace(r"^(\d\d?)[.h]?(\d\d)( .m)?$", "$1:$2$3")
    )
    time = pl.coalesce(pl.col("text").str.to_time(f, strict=False) for f in _CLOCK_FORMATS)
    since_midnight = (time.to_physical() // 1000).cast(pl.Duration("us"))
    is_day_end = pl.col("text").str.contains(r"^24:00(:00(\.0+)?)?$")
    return clocks.with_columns(text=text).select(
        "clock",
        "half",
        since_midnight=pl.when(is_day_end).then(pl.duration(days=1)).otherwise(since_midnight),
    )
