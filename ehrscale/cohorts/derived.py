"""Cohorts that are found in the events, one partition at a time."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal, Self

import numpy as np
import polars as pl
from pydantic import AfterValidator, model_validator

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.base import Cohort, ColumnAttribute
from ehrscale.cohorts.observation import Periods
from ehrscale.cohorts.selectors import Rule, RuleList, Selector
from ehrscale.cohorts.timeline import ALWAYS, DAY, Moments, Timeline
from ehrscale.core import durations
from ehrscale.core.errors import DataError
from ehrscale.core.schema import BIRTH_CODE, OBSERVATION_END, TIME
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER
from ehrscale.store.manifest import AttritionStep

Take = Literal["first", "last", "every"]
_COUNTING = {"codes", "count", "within"}
_YEAR = durations.microseconds("365.25d")


@dataclass(frozen=True)
class Coverage:
    """What a cohort must know of the whole source before it looks at one partition."""

    has_periods: bool  # Whether it has observation periods.
    end: int  # The last time for which it has records, or NEVER.
    stay_starts: Selector | None  # Where its codes show what starts the cohort's stays.
    open_from: int = NEVER  # Of the stays that began from then on, many go on past its end.


def _first_day_first(days: tuple[date | None, date | None]) -> tuple[date | None, date | None]:
    if days[0] and days[1] and days[0] > days[1]:
        raise ValueError("give the earlier day first, as in [2015-01-01, 2020-12-31].")
    return days


class Derived(Cohort):
    """A cohort that is found in the events."""

    index_between: Annotated[tuple[date | None, date | None], AfterValidator(_first_day_first)] = (
        None,
        None,
    )
    """The first and the last day of an index: `[2015-01-01, 2020-12-31]`. `null` is no limit."""
    include: RuleList = ()
    """A row must meet all of these."""
    exclude: RuleList = ()
    """A row may meet none of these."""

    @model_validator(mode="after")
    def _check_attributes(self) -> Self:
        for name in (n for n, a in self.attributes.items() if isinstance(a, ColumnAttribute)):
            raise ValueError(
                f"attributes.{name} names a column, and this cohort has no table. Give "
                "{path: ..., value: ...} for a table's column, or {codes: ...} for an event."
            )
        return self

    @abstractmethod
    def find(self, timeline: Timeline, extract: Coverage) -> Candidates:
        """Rows of `subject`, `time`, `label`, `label_end` and perhaps `stay_start`."""

    def find_stays(self, timeline: Timeline, extract: Coverage) -> Candidates:
        """For a cohort of stays: rows with their `index` and `end`, the open ones among them."""
        raise NotImplementedError

    def survey(self, codes: pl.Series, find_end: Callable[[Selector | None], int]) -> Coverage:
        """`find_end` reads every partition, for the end of the extract by these ending events."""
        return Coverage(OBSERVATION_END in codes, NEVER, None)

    def rows(self, timeline: Timeline, extract: Coverage) -> Candidates:
        funnel = self.find(timeline, extract)
        times = [
            name for name in ("stay_start", "label_end", "outcome_time") if name in funnel.rows
        ]
        funnel.rows = funnel.rows.select(
            timeline.ids.gather(funnel["subject"]),
            pl.col("time").cast(TIME).alias("prediction_time"),
            "label",
            *(pl.when(pl.col(name) < NEVER).then(name).cast(TIME) for name in times),
        )
        funnel.subject = "subject_id"
        return funnel

    @property
    def has_stays(self) -> bool:
        return False

    def check_codes(self, codes: pl.Series) -> None:
        """Refuse what the source's codes show to be wrong."""

    def check_counts(self, attrition: Sequence[AttritionStep], positives: int) -> None:
        """Refuse what the whole cohort's counts show to be wrong."""

    def selectors(self) -> dict[str, Selector]:
        rules = {f"include.{i}": rule for i, rule in enumerate(self.include)}
        rules |= {f"exclude.{i}": rule for i, rule in enumerate(self.exclude)}
        own = {name: value for name, value in self if isinstance(value, Selector)}
        return own | {key: rule for key, rule in rules.items() if rule.codes} | super().selectors()

    def apply_rules(self, funnel: Candidates, timeline: Timeline) -> None:
        first, last = self.index_between
        if first:
            funnel.drop(f"index before {first}", pl.col("index") <= end_of_day(first) - DAY)
        if last:
            funnel.drop(f"index after {last}", pl.col("index") > end_of_day(last))
        for rule in self.include:
            funnel.drop(f"not included: needs {rule.in_words}", ~_holds(rule, funnel, timeline))
        for rule in self.exclude:
            funnel.drop(f"excluded: has {rule.in_words}", _holds(rule, funnel, timeline))


def index_rows(name: str, index: Moments, take: Take) -> Candidates:
    """A row for each index event. Those at one instant are one."""
    columns = {"subject": index.subject, "index": index.time, "known": index.known}
    rows = pl.DataFrame(columns | {"position": index.position})
    funnel = Candidates(
        name, rows.unique(["subject", "index"], keep="first", maintain_order=True), "subject"
    )
    if take != "every":
        subject = pl.col("subject")
        is_taken = subject.is_first_distinct() if take == "first" else subject.is_last_distinct()
        funnel.drop(f"not the subject's {take}", ~is_taken)
    return funnel


def end_of_day(day: date) -> int:
    return ((day - date(1970, 1, 1)).days + 1) * DAY - 1


def _holds(rule: Rule, funnel: Candidates, timeline: Timeline) -> Array:
    subject, time = funnel["subject"], funnel["time"]
    if rule.age:
        age = ages(timeline, subject, time)
        return rule.age.must_hold(age, age)
    if rule.history:
        observed = Periods(timeline).start(subject, time)
        first = timeline.clinical.next_time(subject, np.full(len(time), ALWAYS))
        born = timeline.select(BIRTH_CODE).last_time(subject, np.full(len(time), NEVER))
        since = np.maximum(np.where(observed > ALWAYS, observed, first), born)
        return np.asarray(since <= time - durations.microseconds(rule.history))
    if rule.within == "stay":
        if "stay_start" not in funnel.rows:
            raise DataError("cohort: `within: stay` needs stays. Give `until` or `stay_start`.")
        after = funnel["stay_start"] - 1
    elif rule.within == "all":
        after = np.full(len(time), ALWAYS - 1)
    else:
        after = time - durations.microseconds(rule.within)
    is_any = rule.events or (rule.codes == ("*",) and rule.model_fields_set <= _COUNTING)
    events = timeline.clinical if is_any else timeline.select(rule, static=True)
    return events.has_known(subject, after, time, rule.events or rule.count)


def ages(timeline: Timeline, subject: Array, time: Array) -> Array:
    """Whole years, as an age is stated: 65 until the 66th birthday. NaN with no birth."""
    born = timeline.select(BIRTH_CODE).last_time(subject, time)
    birth, now = (pl.Series(np.clip(t, -3000 * _YEAR, None)).cast(TIME).dt for t in (born, time))
    days = [part.month().cast(pl.Int32) * 32 + part.day() for part in (birth, now)]
    return np.where(born > ALWAYS, now.year() - birth.year() - (days[1] < days[0]), np.nan)
