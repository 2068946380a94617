"""When subjects were observed, and where the extract as a whole ends."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from ehrscale.cohorts.inputs import PartitionScan
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.schema import OBSERVATION_END, OBSERVATION_START
from ehrscale.core.times import ALWAYS, DAY, earliest
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER

# From 2050 on, an end such as 2099-12-31 or 9999-12-31 says that the subject is still enrolled.
_FIRST_PLACEHOLDER_END = int(np.datetime64("2050-01-01", "us").astype(np.int64))
_SHARE_OF_STRAY_ENDS = 0.005
# A small data set is allowed so many strays, as long as they are no more than this share.
_FEW_STRAYS, _SHARE_OF_FEW_STRAYS = 2, 0.02
_FEWEST_TO_SHOW_AN_END = 20


class Periods:
    """A partition's observation periods. Those that overlap, or go on the next day, are one."""

    def __init__(self, timeline: Timeline) -> None:
        starts = timeline.select(OBSERVATION_START)
        ends = timeline.select(OBSERVATION_END)
        # A date is stored as the end of its day, but the whole first day was observed.
        starts = replace(starts, time=earliest(starts.time))

        # A start counts only if every earlier period had ended over a day before it.
        begun = starts.count_until(starts.subject, starts.time - 1)
        ended = ends.count_until(starts.subject, starts.time - DAY - 1)
        self._starts = starts.where(begun <= ended)

        # An end counts only if no other period is running, or begins within a day.
        begun = starts.count_until(ends.subject, ends.time + DAY)
        ended = ends.count_until(ends.subject, ends.time)
        self._ends = ends.where(begun <= ended)

    def start(self, subject: Array, time: Array) -> Array:
        """Find the start of the period that holds each time.

        Args:
            subject: For each row, its subject's position.
            time: For each row, a time in microseconds.

        Returns:
            The start, or NEVER outside any period, or ALWAYS for a subject with no starts.
        """
        has_starts = self._starts.count_until(subject, np.full(len(time), NEVER)) > 0
        outside = np.where(has_starts, NEVER, ALWAYS)
        start = self._starts.last_time(subject, time)
        return np.where(self._is_running(subject, time), start, outside)

    def end(self, subject: Array, time: Array) -> Array:
        """Find the end of the period that holds each time. A period may lack its start.

        Args:
            subject: For each row, its subject's position.
            time: For each row, a time in microseconds.

        Returns:
            The end, or NEVER while the period goes on, or ALWAYS outside any period.
        """
        end = self._ends.next_time(subject, time - 1)
        lacks_start = self._starts.next_time(subject, time) > end
        return np.where(self._is_running(subject, time) | lacks_start, end, ALWAYS)

    def _is_running(self, subject: Array, time: Array) -> Array:
        ended = self._ends.last_time(subject, time - 1)
        return np.asarray(self._starts.last_time(subject, time) > ended)


def find_end_of_extract(scan: PartitionScan, ends: Selector | None) -> int:
    """Find the latest time at which subjects are seen. A few mistyped dates do not move it.

    Args:
        scan: The pass over all partitions that this takes.
        ends: The events that state where a subject's records end. For a subject without one, and
            for all if this is None, the last clinical event stands in.

    Returns:
        The time in microseconds, or NEVER if no subject has a timed event.
    """
    return scan(partial(_count_last_days, ends), _merge_last_days, _end_of_extract)


def _count_last_days(ends: Selector | None, timeline: Timeline) -> pl.DataFrame:
    """By `day`, how many `subjects` are last seen on it, and the latest such `time`.

    Each is counted twice: by its last clinical event, and `as_stated` by the last of its `ends`.
    """
    subject = np.arange(len(timeline.ids))
    # A registry goes on reporting deaths long after the other records have ended.
    stated = last_event = timeline.last_clinical_time(subject, counts_death=False)
    if ends:
        end = timeline.select(ends).last_ever(subject)
        stated = np.where((end > ALWAYS) & (end < _FIRST_PLACEHOLDER_END), end, last_event)
    times = pl.concat(
        pl.DataFrame({"time": last[last > ALWAYS]}).with_columns(as_stated=as_stated)
        for as_stated, last in ((True, stated), (False, last_event))
    )
    by_day = times.group_by("as_stated", day=pl.col("time") // DAY)
    return by_day.agg(pl.max("time"), subjects=pl.len())


def _merge_last_days(counts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(counts).group_by("as_stated", "day").agg(pl.max("time"), pl.sum("subjects"))


def _end_of_extract(last_days: pl.DataFrame) -> int:
    """The stated end, unless the events stop all at once before it.

    They do so where enrolment is planned past the extract, which then ends with the events.
    """
    last_events = last_days.filter(as_stated=False)
    stated = _latest_but_for_strays(last_days.filter(as_stated=True))
    recorded = _latest_but_for_strays(last_events)
    lag = stated - recorded
    if lag <= DAY:
        return stated
    before = _subjects_last_seen(last_events, after=recorded - lag, until=recorded)
    since = _subjects_last_seen(last_events, after=recorded, until=stated)
    stop_at_once = before >= _FEWEST_TO_SHOW_AN_END + 10 * since
    return recorded if stop_at_once else stated


def _subjects_last_seen(last_days: pl.DataFrame, *, after: int, until: int) -> int:
    between = last_days.filter(pl.col("time").is_between(after, until, "right"))
    return int(between["subjects"].sum())


def _latest_but_for_strays(last_days: pl.DataFrame) -> int:
    latest_first = last_days.sort("day", descending=True)
    subjects = int(last_days["subjects"].sum())
    strays = max(_SHARE_OF_STRAY_ENDS * subjects, min(_FEW_STRAYS, _SHARE_OF_FEW_STRAYS * subjects))
    times = latest_first.filter(pl.col("subjects").cum_sum() > strays)["time"]
    return int(times[0]) if len(times) else NEVER
