"""Cohorts that are found in the events, and the rules that include and exclude their rows.

While rows are being found, they hold plain integers, as a `Timeline` does: `subject` is a position
among the partition's subjects, and times are microseconds.
"""

from abc import abstractmethod
from datetime import date
from functools import partial
from typing import Annotated, Literal, Self

import numpy as np
import polars as pl
from pydantic import AfterValidator, model_validator

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.base import Cohort
from ehrscale.cohorts.inputs import CohortPartition, CohortSetup, Coverage, WholeSource
from ehrscale.cohorts.moments import Moments
from ehrscale.cohorts.observation import Periods
from ehrscale.cohorts.selectors import Rule, RuleList, Selector
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core import durations
from ehrscale.core.arrays import integers
from ehrscale.core.errors import DataError
from ehrscale.core.schema import OBSERVATION_END, TIME
from ehrscale.core.times import ALWAYS, DAY
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER

Take = Literal["first", "last", "every"]
_DayRange = tuple[date | None, date | None]
# Polars has no calendar for a time as early as ALWAYS.
_EARLIEST_DATE = -3000 * durations.microseconds("365.25d")


def _first_day_first(days: _DayRange) -> _DayRange:
    first, last = days
    if first and last and first > last:
        raise ValueError("give the earlier day first, as in [2015-01-01, 2020-12-31].")
    return days


class Derived(Cohort):
    """A cohort that is found in the events, with labels that are true or false."""

    index_between: Annotated[_DayRange, AfterValidator(_first_day_first)] = (None, None)
    """Keep only rows whose index event lies from the first of these days to the second:
    `[2015-01-01, 2020-12-31]`. `null` is no limit."""
    include: RuleList = ()
    """Keep only rows that meet all of these rules at their prediction time, as in
    `[{age: {min: 18}}, {history: 365d}]`."""
    exclude: RuleList = ()
    """Leave out rows that meet any of these rules at their prediction time, as in
    `{codes: "DX//C*", within: 365d}`."""

    @model_validator(mode="after")
    def _check_attributes(self) -> Self:
        if names := list(self.column_attributes):
            raise ValueError(
                f"attributes.{names[0]} names a column, and this cohort has no table. Give "
                "{path: ..., value: ...} for a table's column, or {codes: ...} for an event."
            )
        return self

    @abstractmethod
    def derive(self, timeline: Timeline, coverage: Coverage) -> Candidates:
        """Find and label one partition's rows. Start with `index_rows`, and call `apply_rules`.

        Args:
            timeline: The partition's events.
            coverage: How far the whole source's records reach.

        Returns:
            Rows of `subject`, `time` (of the prediction), `label` and `label_end`, and perhaps
            `stay_start` and `outcome_time`. NEVER stands for no time.
        """

    def set_up(self, source: WholeSource) -> CohortSetup:
        coverage = Coverage(has_periods=OBSERVATION_END in source.codes)
        return CohortSetup("boolean", coverage=coverage)

    def find_rows(self, partition: CohortPartition, setup: CohortSetup) -> Candidates:
        timeline = partition.timeline
        assert timeline
        candidates = self.derive(timeline, setup.coverage)
        other_times = [
            pl.when(pl.col(name) < NEVER).then(name).cast(TIME)
            for name in ("stay_start", "label_end", "outcome_time")
            if name in candidates.rows
        ]
        candidates.rows = candidates.rows.select(
            timeline.ids.gather(candidates["subject"]),
            pl.col("time").cast(TIME).alias("prediction_time"),
            "label",
            *other_times,
        )
        candidates.subject_column = "subject_id"
        return candidates

    def selectors(self) -> dict[str, Selector]:
        selectors = {key: setting for key, setting in self if isinstance(setting, Selector)}
        for key, rules in (("include", self.include), ("exclude", self.exclude)):
            selectors |= {f"{key}.{i}": rule for i, rule in enumerate(rules) if rule.codes}
        return selectors | super().selectors()

    def apply_rules(self, candidates: Candidates, timeline: Timeline) -> None:
        """Drop the rows that `index_between`, `include` and `exclude` leave out.

        Args:
            candidates: Rows with `subject`, `index` and `time`, and perhaps `stay_start`.
            timeline: The events of their partition.
        """
        first, last = self.index_between
        if first:
            candidates.drop(f"index before {first}", pl.col("index") <= end_of_day(first) - DAY)
        if last:
            candidates.drop(f"index after {last}", pl.col("index") > end_of_day(last))
        for rule in self.include:
            is_met = timeline.as_it_stood(candidates.rows, partial(_meets, rule))
            candidates.drop(f"not included: needs {rule.in_words}", ~is_met)
        for rule in self.exclude:
            is_met = timeline.as_it_stood(candidates.rows, partial(_meets, rule))
            candidates.drop(f"excluded: has {rule.in_words}", is_met)


def index_rows(origin: str, events: Moments, take: Take) -> Candidates:
    """Make a row of each index event. A subject's events at one instant count as one.

    Args:
        origin: What the events are, as the first line of the counts.
        events: The index events.
        take: Which of each subject's rows to keep.

    Returns:
        Rows of `subject`, `index` (the event's time), `known` (when it was known) and `position`
        (among all events), in order of subject and time.
    """
    rows = pl.DataFrame(
        {
            "subject": events.subject,
            "index": events.time,
            "known": events.known,
            "position": events.position,
        }
    )
    rows = rows.unique(["subject", "index"], keep="first", maintain_order=True)
    candidates = Candidates(origin, rows, subject_column="subject")
    if take != "every":
        subject = pl.col("subject")
        is_taken = subject.is_first_distinct() if take == "first" else subject.is_last_distinct()
        candidates.drop(f"not the subject's {take}", ~is_taken)
    return candidates


def end_of_day(day: date) -> int:
    """Find a day's last microsecond, which is how a date is stored.

    Args:
        day: A day in the zone of the stored times.

    Returns:
        Microseconds since 1970.
    """
    return ((day - date(1970, 1, 1)).days + 1) * DAY - 1


def ages(timeline: Timeline, rows: pl.DataFrame) -> pl.Series:
    """Work out ages as they are stated: 65 until the 66th birthday.

    Args:
        timeline: The partition's events.
        rows: Each row's `subject`, and the `time` at which to take the age.

    Returns:
        Whole years, or NaN with no birth by then.
    """
    time = integers(rows, "time")
    born = timeline.born(integers(rows, "subject"), time)
    birth_year, birthday = _year_and_day(born)
    year, day = _year_and_day(time)
    return pl.Series(np.where(born > ALWAYS, year - birth_year - (day < birthday), np.nan))


def _year_and_day(times: Array) -> tuple[pl.Series, pl.Series]:
    """Each time's year, and a number that orders the days of any year alike."""
    dates = pl.Series(np.clip(times, _EARLIEST_DATE, None)).cast(TIME).dt
    return dates.year(), dates.month().cast(pl.Int32) * 32 + dates.day()


def _meets(rule: Rule, timeline: Timeline, rows: pl.DataFrame) -> pl.Series:
    """Whether each row meets a rule, by what is known at its prediction time."""
    subject, time = integers(rows, "subject"), integers(rows, "time")
    if rule.age:
        age = ages(timeline, rows).to_numpy()
        return pl.Series(rule.age.must_hold(age, age))
    if rule.history:
        since = _start_of_history(timeline, subject, time)
        return pl.Series(since <= time - durations.microseconds(rule.history))
    if rule.within == "stay":
        if "stay_start" not in rows:
            raise DataError("cohort: `within: stay` needs stays. Give `until` or `stay_start`.")
        after = integers(rows, "stay_start") - 1
    elif rule.within == "all":
        after = np.full(len(time), ALWAYS - 1)
    else:
        after = time - durations.microseconds(rule.within)
    events = timeline.clinical if rule.counts_any_event else timeline.select(rule, static=True)
    return pl.Series(events.has_known(subject, after, time, rule.events or rule.count))


def _start_of_history(timeline: Timeline, subject: Array, time: Array) -> Array:
    """The start of the observation period, or else the first known event, but not before birth."""
    period_start = Periods(timeline).start(subject, time)
    first_event = timeline.clinical.first_known_time(subject, time)
    born = timeline.born(subject, time)
    return np.asarray(np.maximum(np.where(period_start > ALWAYS, period_start, first_event), born))
