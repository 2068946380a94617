"""From what a cell says of a time to the instant that is stored: periods and zones."""

from dataclasses import dataclass
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import polars as pl
from pydantic import AfterValidator

# What a column holds. In a `mixed` one, each midnight is a date and all else is a time.
Precision = Literal["date", "time", "mixed"]


def _known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ValueError(f"unknown time zone '{name}'. Write it as Europe/Paris or UTC.") from None
    return name


Timezone = Annotated[str, AfterValidator(_known_zone)]


@dataclass(frozen=True)
class Clock:
    """Places parsed times on the time line.

    Attributes:
        timezone: The zone of times that have no offset. With None, they stay as written.
        leaning: Which end of a day, a month or an hour that the clocks repeat is meant. So that
            nothing is seen too early, events lean `latest` and predictions lean `earliest`.
    """

    timezone: str | None
    leaning: Literal["latest", "earliest"]

    def with_local_midnights(self, parts: pl.DataFrame) -> pl.DataFrame:
        """Recognise dates that were exported in UTC, such as 23:00 of the day before.

        Args:
            parts: From `parse_times`.

        Returns:
            The parts, with each time that is a midnight in `timezone` written as that midnight.
        """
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
        """Move each time to the start or the end of its period, as `leaning` says.

        Args:
            parts: From `parse_times`.

        Returns:
            Times on the wall clock. A period ends with its last microsecond.
        """
        if self.leaning == "earliest" or not parts["period"].count():
            return parts["wall"]
        wall = pl.col("wall")
        for period in parts["period"].drop_nulls().unique():
            end = pl.col("wall").dt.truncate(period).dt.offset_by(period)
            last = end - pl.duration(microseconds=1)
            wall = pl.when(pl.col("period") == period).then(last).otherwise(wall)
        return parts.select(wall).to_series()

    def instants(self, parts: pl.DataFrame) -> tuple[pl.Series, set[bool]]:
        """Turn parsed times into those that are stored.

        Args:
            parts: From `parse_times`.

        Returns:
            The times, in UTC if their zone is known, and null if they are unreadable or the
            clocks skipped them. Then a set that holds True if some had a known zone, and False
            if some had none.
        """
        wall = self.wall_times(parts)
        has_zone = self.timezone is not None
        instant = wall
        if self.timezone:
            local = wall.dt.replace_time_zone(
                self.timezone, ambiguous=self.leaning, non_existent="null"
            )
            instant = local.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        if not parts["offset"].count():
            zoned = {has_zone} if wall.count() else set()
            return instant, zoned
        offset_flags = parts["offset"].is_not_null().filter(wall.is_not_null()).unique()
        zoned = {has_offset or has_zone for has_offset in offset_flags}
        return (wall - parts["offset"]).fill_null(instant), zoned
