"""When subjects were observed, and where the extract as a whole ends."""

from dataclasses import replace

import numpy as np
import polars as pl

from ehrscale import durations
from ehrscale.cohorts.timeline import ALWAYS, Moments, Timeline, earliest
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER
from ehrscale.schema import OBSERVATION_END, OBSERVATION_START

_DAY = durations.microseconds("1d")
# From 2050 on, an end such as 2099-12-31 or 9999-12-31 says that the subject is still enrolled.
_PLACEHOLDER_ENDS = int(np.datetime64("2050-01-01", "us").astype(np.int64))
_SHARE_OF_STRAY_ENDS = 0.005


class Periods:
    """Observation periods. Those that overlap, or that go on the next day, are one."""

    def __init__(self, timeline: Timeline) -> None:
        starts, ends = timeline.select(OBSERVATION_START), timeline.select(OBSERVATION_END)
        # A date is stored as the end of its day, but the whole first day was observed.
        starts = replace(starts, time=earliest(starts.time))
        begun = starts.count_by(starts.subject, starts.time - 1)
        self._starts = starts.where(begun <= ends.count_by(starts.subject, starts.time - _DAY - 1))
        begun = starts.count_by(ends.subject, ends.time + _DAY)
        self._ends = ends.where(begun <= ends.count_by(ends.subject, ends.time))

    def start(self, subject: Array, time: Array) -> Array:
        """Of the period that holds each time: NEVER outside any, and ALWAYS if none is given."""
        has_starts = self._starts.count_by(subject, np.full(len(time), NEVER)) > 0
        start = self._starts.last_time(subject, time)
        has_begun = start > self._ends.last_time(subject, time - 1)
        return np.where(has_begun, start, np.where(has_starts, NEVER, ALWAYS))

    def end(self, subject: Array, time: Array) -> Array:
        """Of the period that holds each time: NEVER while it goes on, and ALWAYS outside any."""
        end = self._ends.next_time(subject, time - 1)
        has_begun = self._starts.last_time(subject, time) > self._ends.last_time(subject, time - 1)
        lacks_start = self._starts.next_time(subject, time) > end
        return np.where(has_begun | lacks_start, end, ALWAYS)


def count_last_days(timeline: Timeline, ends: Moments | None) -> pl.DataFrame:
    """By `day`, how many `subjects` are last seen on it, and the latest such `time`.

    That is at the last of their `ends`, or without one at their last clinical event.
    """
    subject = np.arange(len(timeline.ids))
    ever = np.full(len(subject), NEVER)
    last = timeline.clinical.last_time(subject, ever)
    if ends is not None:
        end = ends.last_time(subject, ever)
        last = np.where((end > ALWAYS) & (end < _PLACEHOLDER_ENDS), end, last)
    times = pl.DataFrame({"time": last[last > ALWAYS]})
    return times.group_by(day=pl.col("time") // _DAY).agg(pl.max("time"), subjects=pl.len())


def merge_last_days(counts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(counts).group_by("day").agg(pl.max("time"), pl.sum("subjects"))


def end_of_extract(last_days: pl.DataFrame) -> int:
    """The latest time at which subjects are seen. A few mistyped dates do not move it."""
    latest_first = last_days.sort("day", descending=True)
    reached = pl.col("subjects").cum_sum() > _SHARE_OF_STRAY_ENDS * pl.sum("subjects")
    times = latest_first.filter(reached)["time"]
    return int(times[0]) if len(times) else NEVER
