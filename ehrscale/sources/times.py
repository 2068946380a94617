"""Times as files spell them, and the rules for dates and zones."""

from dataclasses import dataclass
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import polars as pl
from pydantic import AfterValidator

from ehrscale.errors import DataError
from ehrscale.schema import TIME

Precision = Literal["date", "time", "mixed"]  # In the last, every midnight is a date.

_COMMON_FORMATS = {
    (10, ""): "%Y-%m-%d",
    (16, " "): "%Y-%m-%d %H:%M",
    (19, " "): "%Y-%m-%d %H:%M:%S",
    (19, "T"): "%Y-%m-%dT%H:%M:%S",
    (26, " "): "%Y-%m-%d %H:%M:%S%.6f",
    (26, "T"): "%Y-%m-%dT%H:%M:%S%.6f",
}
_ANY_SPELLING = (
    r"^(?:(?P<y>\d{4})(?P<m>\d\d)(?P<d>\d\d)|(?P<sas_d>\d\d?)(?P<sas_m>[a-z]{3})(?P<sas_y>\d{4})"
    r"|(?P<a>\d+|[a-z]+)(?P<mark>[-/. ]) ?(?P<b>\d+|[a-z]+)[-/., ]+(?P<c>\d+))"
    r"(?:[t ,:]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"\s*(?P<half>am|pm)?"
    r"\s*(?P<zone>z|utc|gmt|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_MONTHS = {
    name[:length]: str(number)
    for number, name in enumerate(
        "january february march april may june july august september october november "  # noqa: SIM905
        "december".split(),
        1,
    )
    for length in (3, 4, 9)
}
_DAY_END = pl.duration(days=1, microseconds=-1)


def _known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"unknown time zone '{name}'. Write it as Europe/Paris or UTC.") from None
    return name


Timezone = Annotated[str, AfterValidator(_known_zone)]


@dataclass(frozen=True)
class Clock:
    """How one column's times are to be read."""

    day_first: bool | None
    timezone: str | None
    # An event counts from the latest moment that it could have been, and a prediction is
    # made at the earliest.
    leaning: Literal["latest", "earliest"]
    precision: Precision | None = None
    midnights_are_dates: bool = False

    @property
    def complaint(self) -> str:
        skipped = ", or the clocks skipped it for summer time" if self.timezone else ""
        return (
            f"is not a real date or time (write it as 2024-03-01 08:30, or set `elapsed` for a "
            f"number, or `time_format`){skipped}"
        )

    def read(self, cells: pl.Series, url: str) -> tuple[pl.Series, set[bool]]:
        """Times, null where unreadable, and whether they came with a zone, without, or both."""
        as_given = self.precision != "date" and not (self.timezone or self.midnights_are_dates)
        if cells.dtype == TIME and as_given:
            return cells, {False} if cells.count() else set()
        parts = parse_times(cells, self.day_first)
        if parts["needs_order"].any() and self.day_first is None:
            raise ambiguous_order(url)
        wall = pl.col("wall")
        if self.leaning == "latest" and self.precision != "time":
            is_date = pl.col("date_only") | (self.precision == "date")
            if self.midnights_are_dates:
                is_date |= wall == wall.dt.truncate("1d")
            if parts.select(is_date.any()).item():
                wall = pl.when(is_date).then(wall.dt.truncate("1d") + _DAY_END).otherwise(wall)
        unzoned = wall
        if self.timezone:
            local = wall.dt.replace_time_zone(
                self.timezone, ambiguous=self.leaning, non_existent="null"
            )
            unzoned = local.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        has_offset = parts["offset"].is_not_null().filter(parts["wall"].is_not_null())
        instant = pl.coalesce(wall - pl.col("offset"), unzoned) if has_offset.any() else unzoned
        zoned = {has or self.timezone is not None for has in has_offset.unique()}
        return parts.select(instant).to_series(), zoned


def formatted(cells: pl.Series, pattern: str) -> pl.Series:
    has_clock = any(mark in pattern for mark in ("%H", "%I", "%T", "%R"))
    return cells.cast(pl.String).str.strptime(TIME if has_clock else pl.Date, pattern, strict=False)


def ambiguous_order(place: str) -> DataError:
    return DataError(
        f"{place} has dates written like 01/02/2024, and it is not clear whether the day or the "
        "month comes first. Set `day_first: true` or `day_first: false`."
    )


def parse_times(cells: pl.Series, day_first: bool | None) -> pl.DataFrame:
    """The time on the `wall` clock, its UTC `offset`, `date_only` and `needs_order`."""
    cell = pl.col("cell")
    frame = cells.alias("cell").to_frame()
    plain = {
        "offset": pl.lit(None, pl.Duration("us")),
        "date_only": pl.lit(cells.dtype == pl.Date),
        "needs_order": pl.lit(False),
    }
    if isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone:
        wall = cell.dt.replace_time_zone(None).cast(TIME)
        utc = cell.dt.convert_time_zone("UTC").dt.replace_time_zone(None).cast(TIME)
        return frame.with_columns(wall=wall, **plain | {"offset": wall - utc})
    if cells.dtype == pl.Duration:  # Elapsed times count from 1970.
        return frame.with_columns(wall=cell.dt.total_microseconds().cast(TIME), **plain)
    if cells.dtype in (pl.Datetime, pl.Date, pl.Null) or cells.null_count() == len(cells):
        return frame.with_columns(wall=cell.cast(TIME, strict=False), **plain)

    frame = frame.cast(pl.String)
    sample = frame["cell"].drop_nulls()[0]
    if common := _COMMON_FORMATS.get((len(sample), sample[10:11])):
        # The parser is lenient about widths, and would take 24-01-02 for the year 24.
        shaped = pl.when(cell.str.len_bytes() == len(sample)).then(cell)
        wall = shaped.str.to_datetime(common, time_unit="us", strict=False, cache=False)
        parts = frame.with_columns(wall=wall, **plain | {"date_only": pl.lit(len(sample) == 10)})
        if parts["wall"].null_count() == cells.null_count():
            return parts
    spellings = _parse_any(frame.unique(), day_first)
    return frame.join(spellings, on="cell", how="left", maintain_order="left")


def _parse_any(frame: pl.DataFrame, day_first: bool | None) -> pl.DataFrame:
    text = pl.col("cell").str.strip_chars().str.to_lowercase()
    fields = frame.with_columns(text.str.extract_groups(_ANY_SPELLING).struct.unnest())
    a, b, c, half = pl.col("a"), pl.col("b"), pl.col("c"), pl.col("half")
    year_first = a.str.contains(r"^\d{4}$")
    month_named_first, month_named_second = a.str.contains("[a-z]"), b.str.contains("[a-z]")
    # Dates with dots put the day first everywhere.
    dotted = (pl.col("mark") == ".") & (day_first is not False)
    needs_order = ~(year_first | month_named_first | month_named_second | dotted)
    month_first = month_named_first | (needs_order & (not day_first))

    def either(compact: str, otherwise: pl.Expr) -> pl.Expr:
        return pl.coalesce(compact, f"sas_{compact}", otherwise)

    year = either("y", pl.when(year_first).then(a).otherwise(c))
    month = either("m", pl.when(month_first).then(a).otherwise(b)).replace(_MONTHS)
    day = either("d", pl.when(year_first).then(c).when(month_first).then(b).otherwise(a))
    hour = pl.col("hour").cast(pl.Int64, strict=False)
    hour = pl.when(half.is_null()).then(hour).when(hour <= 12).then(hour % 12 + (half == "pm") * 12)
    iso = pl.format(
        "{}-{}-{} {}:{}:{}.{}",
        # A year of two digits has no century, so it stays unreadable.
        pl.when(year.str.len_bytes() == 4).then(year),
        month.str.zfill(2),
        day.str.zfill(2),
        pl.when(pl.col("hour").is_null()).then(0).otherwise(hour).cast(pl.String).str.zfill(2),
        pl.col("minute").fill_null("00"),
        pl.col("second").fill_null("00"),
        pl.col("fraction").fill_null("").str.pad_end(6, "0").str.head(6),
    )
    zone = pl.col("zone_hour", "zone_minute").cast(pl.Int64, strict=False).fill_null(0)
    minutes = pl.col("zone_hour") * 60 + pl.col("zone_minute")
    signed = pl.when(pl.col("sign") == "-").then(-minutes).otherwise(minutes)
    return fields.with_columns(zone).select(
        "cell",
        wall=iso.str.to_datetime("%Y-%m-%d %H:%M:%S%.6f", time_unit="us", strict=False),
        offset=pl.when(pl.col("zone").is_not_null()).then(pl.duration(minutes=signed)),
        date_only=pl.col("hour").is_null(),
        needs_order=needs_order & (c.str.len_bytes() == 4),
    )
