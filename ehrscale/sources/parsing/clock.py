"""From what a cell says of a time to the instant that is stored: periods and zones."""

from dataclasses import dataclass
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import polars as pl
from pydantic import AfterValidator

Precision = Literal["date", "time", "mixed"]  # In the last, every midnight is a date.


def _known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"unknown time zone '{name}'. Write it as Europe/Paris or UTC.") from None
    return name


Timezone = Annotated[str, AfterValidator(_known_zone)]


@dataclass(frozen=True)
class Clock:
    """Where one column's times are placed. It takes the parts that `parse_times` gives."""

    timezone: str | None
    # An event counts from the latest moment that it could have been, and a prediction is
    # made at the earliest.
    leaning: Literal["latest", "earliest"]

    def with_local_midnights(self, parts: pl.DataFrame) -> pl.DataFrame:
        """A date that was exported in UTC, as 23:00 of the day before, is a midnight again."""
        if not (self.timezone and parts["offset"].count()):
            return parts
        utc = (pl.col("wall") - pl.col("offset")).dt.replace_time_zone("UTC")
        local = utc.dt.convert_time_zone(self.timezone).dt.replace_time_zone(None)
        is_local = (local == local.dt.truncate("1d")).fill_null(False)
        return parts.with_columns(
            wall=pl.when(is_local).then(local).otherwise("wall"),
            offset=pl.when(~is_local).then("offset"),
            is_midnight=pl.col("is_midnight") | is_local,
        )

    def wall_times(self, parts: pl.DataFrame) -> pl.Series:
        """Each time on the wall clock, at the end or the start of its period."""
        if self.leaning == "earliest" or not parts["period"].count():
            return parts["wall"]
        wall = pl.col("wall")
        for period in parts["period"].drop_nulls().unique():
            end = pl.col("wall").dt.truncate(period).dt.offset_by(period)
            last = end - pl.duration(microseconds=1)
            wall = pl.when(pl.col("period") == period).then(last).otherwise(wall)
        return parts.select(wall).to_series()

    def instants(self, parts: pl.DataFrame) -> tuple[pl.Series, set[bool]]:
        """Times, null where unreadable, and whether they came with a zone, without, or both."""
        wall = instant = self.wall_times(parts)
        if self.timezone:
            local = wall.dt.replace_time_zone(
                self.timezone, ambiguous=self.leaning, non_existent="null"
            )
            instant = local.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        if not parts["offset"].count():
            return instant, {self.timezone is not None} if wall.count() else set()
        has_offset = parts["offset"].is_not_null().filter(wall.is_not_null())
        zoned = {has or self.timezone is not None for has in has_offset.unique()}
        return (wall - parts["offset"]).fill_null(instant), zoned
