"""When subjects were observed, and where the extract as a whole ends."""

from dataclasses import replace

import numpy as np
import polars as pl

from ehrscale.cohorts.timeline import ALWAYS, DAY, Moments, Timeline, earliest
from ehrscale.core.schema import OBSERVATION_END, OBSERVATION_START
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER

# From 2050 on, an end such as 2099-12-31 or 9999-12-31 says that the subject is still enrolled.
_PLACEHOLDER_ENDS = int(np.datetime64("2050-01-01", "us").astype(np.int64))
_SHARE_OF_STRAY_ENDS = 0.005
_FEWEST_TO_SHOW_AN_END = 20


class Periods:
    """Observation periods. Those that overlap, or that go on the next day, are one."""

    def __init__(self, timeline: Timeline) -> None:
        starts, ends = timeline.select(OBSERVATION_START), timeline.select(OBSERVATION_END)
        # A date is stored as the end of its day, but the whole first day was observed.
        starts = replace(starts, time=earliest(starts.time))
        begun = starts.count_until(starts.subject, starts.time - 1)
        self._starts = starts.where(
            begun <= ends.count_until(starts.subject, starts.time - DAY - 1)
        )
        begun = starts.count_until(ends.subject, ends.time + DAY)
        self._ends = ends.where(begun <= ends.count_until(ends.subject, ends.time))

    def start(self, subject: Array, time: Array) -> Array:
        """Of the period that holds each time: NEVER outside any, and ALWAYS if none is given."""
        has_starts = self._starts.count_until(subject, np.full(len(time), NEVER)) > 0
        start = self._starts.last_time(subject, time)
        return np.where(self._is_running(subject, time), start, np.where(has_starts, NEVER, ALWAYS))

    def end(self, subject: Array, time: Array) -> Array:
        """Of the period that holds each time: NEVER while it goes on, and ALWAYS outside any."""
        end = self._ends.next_time(subject, time - 1)
        lacks_start = self._starts.next_time(subject, time) > end
        return np.where(self._is_running(subject, time) | lacks_start, end, ALWAYS)

    def _is_running(self, subject: Array, time: Array) -> Array:
        ended = self._ends.last_time(subject, time - 1)
        return np.asarray(self._starts.last_time(subject, time) > ended)


def count_last_days(timeline: Timeline, ends: Moments | None) -> pl.DataFrame:
    """By `day`, how many `subjects` are last seen on it, and the latest such `time`.

    Each is counted twice: by its last clinical event, and `as_stated` by the last of its `ends`,
    if it has one.
    """
    subject = np.arange(len(timeline.ids))
    ever = np.full(len(subject), NEVER)
    stated = last_event = timeline.clinical.last_time(subject, ever)
    if ends is not None:
        end = ends.last_time(subject, ever)
        stated = np.where((end > ALWAYS) & (end < _PLACEHOLDER_ENDS), end, last_event)
    times = pl.concat(
        pl.DataFrame({"time": last[last > ALWAYS]}).with_columns(as_stated=as_stated)
        for as_stated, last in ((True, stated), (False, last_event))
    )
    by_day = times.group_by("as_stated", day=pl.col("time") // DAY)
    return by_day.agg(pl.max("time"), subjects=pl.len())


def merge_last_days(counts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(counts).group_by("as_stated", "day").agg(pl.max("time"), pl.sum("subjects"))


def end_of_extract(last_days: pl.DataFrame) -> int:
    """The latest time at which subjects are seen.

    Enrolment may be planned past the extract. That shows as events that stop all at once, before
    the stated end, and then the extract ends with them.
    """
    events = last_days.filter(as_stated=False)
    stated, recorded = _latest(last_days.filter(as_stated=True)), _latest(events)
    if (reach := stated - recorded) <= DAY:
        return stated
    before, after = (
        events.filter(pl.col("time").is_between(start, start + reach, "right"))["subjects"].sum()
        for start in (recorded - reach, recorded)
    )
    return recorded if before >= _FEWEST_TO_SHOW_AN_END + 10 * after else stated


def _latest(last_days: pl.DataFrame) -> int:
    """A few mistyped dates do not move it."""
    latest_first = last_days.sort("day", descending=True)
    reached = pl.col("subjects").cum_sum() > _SHARE_OF_STRAY_ENDS * pl.sum("subjects")
    times = latest_first.filter(reached)["time"]
    return int(times[0]) if len(times) else NEVER
