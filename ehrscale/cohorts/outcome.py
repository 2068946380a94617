"""Will an outcome follow an index event, within a horizon or before an ending event?"""

from datetime import date
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import BeforeValidator, model_validator

from ehrscale import durations
from ehrscale.cohorts.derived import Derived, Take, index_rows, stay_ends
from ehrscale.cohorts.funnel import Funnel
from ehrscale.cohorts.selectors import Events, Selector
from ehrscale.cohorts.timeline import ALWAYS, Timeline, earliest
from ehrscale.errors import SpecError
from ehrscale.globs import matches, require_matches
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER
from ehrscale.schema import DEATH_CODE, OBSERVATION_END, OBSERVATION_START
from ehrscale.spec import Duration, Signed, short_for

_MOST_ROWS_PER_PARTITION = 50_000_000
_DAY = durations.microseconds("1d")


def _as_follow_up(given: Any) -> Any:
    if isinstance(given, dict):
        return Selector.model_validate(given)
    if not isinstance(given, str) or given in ("complete", "last_event"):
        return given
    try:
        return date.fromisoformat(given)
    except ValueError:
        raise ValueError(
            "give `complete`, a last day such as 2024-12-31, {codes: ...} or `last_event`."
        ) from None


FollowUp = Annotated[
    Literal["complete", "last_event"] | date | Selector | None, BeforeValidator(_as_follow_up)
]


class Outcome(Derived):
    """Whether an outcome follows an index event."""

    kind: Literal["outcome"] = "outcome"
    index: Events
    """The events that give a row. One is never its own outcome."""
    outcome: Events
    """The events that make it positive."""
    take: Take = "every"
    """`every` index event, or each subject's `first` or `last`, chosen before any rule."""
    offset: Signed = "0"
    """The prediction time t is so long after the index, and not before the index is known. `-1us`
    hides an index that would give the answer away."""
    step: Duration | None = None
    """Predict again every so often, until the stay ends."""
    gap: Signed = "0"
    """Rows whose outcome, or end, comes within so long of t are left out."""
    horizon: Annotated[dict[str, Duration] | None, short_for("*", Duration)] = None
    """The outcome counts up to so long after t. By index code: `{"DRUG//A*": 90d, "*": 30d}`, where
    the first match holds."""
    until: Events | None = None
    """The first such event from the index on ends the stay, the search and follow-up. An outcome at
    that instant counts. With `horizon`, the earlier end holds."""
    stay_start: Events | None = None
    """The latest such event begins the window `stay`; with `until`, by default the index. For
    readmission, it also tells a one-day stay's own admission from the next."""
    follow_up: FollowUp = None
    """Where records end: a last day, `{codes: ...}`, `complete` if no outcome can be missed, or
    `last_event`, which favours the sick. Required if there is neither `until` nor
    `OBSERVATION_END`."""
    on_death: Literal["leave_out", "negative", "positive"] = "leave_out"
    """`leave_out`, `negative` or `positive`, for a death before the horizon with no outcome."""

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if not (self.horizon or self.until):
            raise ValueError("say how long to look for the outcome: give `horizon` or `until`.")
        if self.step and not self.until:
            raise ValueError("`step` goes through a stay, so it needs `until`, which ends it.")
        gap, horizons = durations.signed(self.gap), (self.horizon or {}).values()
        if gap < 0 or any(durations.microseconds(horizon) <= gap for horizon in horizons):
            raise ValueError(
                "`gap` must lie between 0 and `horizon`: both count from the prediction."
            )
        return self

    @property
    def has_stays(self) -> bool:
        return bool(self.stay_start or self.until)

    def check(self, codes: pl.Series, positives: int | None) -> None:
        require_matches(codes, list(self.horizon or ()), "cohort.horizon", "codes")
        if not (self.until or self.follow_up or OBSERVATION_END in codes):
            raise SpecError(
                "cohort.follow_up: these records do not say how long each subject was observed, "
                "so no outcome could mean no data. Give the extract's last day (2024-12-31), "
                "an event that ends follow-up ({codes: ...}), or `complete` if every outcome "
                "would have been recorded. `last_event` is a guess that favours the sick."
            )

    def find(self, timeline: Timeline, followed: bool) -> Funnel:
        funnel = self._candidates(timeline)
        self.apply_rules(funnel, timeline)
        self._drop_those_not_at_risk(funnel, timeline)
        self._label(funnel, timeline, followed)
        return funnel

    def _candidates(self, timeline: Timeline) -> Funnel:
        index, offset = timeline.select(self.index), durations.signed(self.offset)
        funnel = index_rows(f"index events: {self.index.in_words}", index, self.take)
        subject, start = funnel["subject"], funnel["index"]
        # Nobody predicts from an index event before it is known, or sees it from before it.
        time = (
            earliest(start) + offset if offset < 0 else np.maximum(start + offset, funnel["known"])
        )
        end = np.full(len(start), NEVER)
        if self.until:
            end = stay_ends(index, timeline.select(self.until), subject, start)
        funnel.add(time=time, end=end, horizon=self._horizons(timeline, funnel["position"]))
        if self.horizon:
            funnel.drop("no horizon is given for its code", pl.col("horizon") == NEVER)
        if self.step:
            self._step_through(funnel, durations.microseconds(self.step))
        if self.stay_start:
            began = timeline.select(self.stay_start).last_time(funnel["subject"], funnel["time"])
            funnel.add(stay_start=began)
            funnel.drop("no start of a stay before it", began == ALWAYS)
        elif self.until:
            funnel.add(stay_start=np.minimum(funnel["index"], funnel["time"]))
        return funnel

    def _horizons(self, timeline: Timeline, position: Array) -> Array:
        by_code = np.full(len(timeline.codes), NEVER)
        for glob, horizon in reversed((self.horizon or {}).items()):
            by_code[matches(timeline.codes, [glob]).to_numpy()] = durations.microseconds(horizon)
        return np.take(by_code, timeline.code[position])

    def _step_through(self, funnel: Funnel, step: int) -> None:
        funnel.drop("its stay has no end", pl.col("end") == NEVER)
        count = ((pl.col("end") - pl.col("time") + step - 1) // step).clip(1)
        if funnel.rows.select(count.sum()).item() > _MOST_ROWS_PER_PARTITION:
            raise SpecError(
                f"cohort.step: {self.step} gives over {_MOST_ROWS_PER_PARTITION:,} rows in one "
                "partition. Take longer steps, or raise `partitions`."
            )
        steps = funnel.rows.with_columns(step=pl.int_ranges(count)).explode("step")
        steps = steps.with_columns(pl.col("time") + pl.col("step") * step)
        funnel.rows = steps.unique(["subject", "time"], keep="last", maintain_order=True)
        funnel.note(f"a prediction every {self.step}")

    def _drop_those_not_at_risk(self, funnel: Funnel, timeline: Timeline) -> None:
        outcomes, gap = timeline.select(self.outcome), durations.signed(self.gap)
        died = timeline.select(DEATH_CODE).last_time(funnel["subject"], funnel["time"])
        funnel.drop("not at risk: dead", died > ALWAYS)
        subject, index, closed = funnel["subject"], funnel["index"], funnel["time"] + gap
        at_index = outcomes.count(subject, index - 1, index) - self._own(timeline, subject, index)
        happened = outcomes.count(subject, index, closed) + at_index * (index <= closed)
        happened += outcomes.count(subject, funnel["time"] - 1, np.minimum(closed, index - 1))
        funnel.drop(
            f"not at risk: outcome by {'the end of the gap' if gap else 'then'}", happened > 0
        )
        if self.until:
            ended = pl.col("end") <= pl.col("time") + gap
            funnel.drop(f"not at risk: {self.until.in_words} came first", ended)

    def _own(self, timeline: Timeline, subject: Array, index: Array) -> Array:
        """How many outcomes at the index's instant are the index itself, or start its stay."""
        outcomes, indices = timeline.select(self.outcome), timeline.select(self.index)
        both = timeline.at(np.intersect1d(outcomes.position, indices.position, assume_unique=True))
        own = both.count(subject, index - 1, index)
        if self.stay_start == self.outcome:
            ever = np.full(len(index), ALWAYS)
            all_ended = outcomes.count(subject, ever, index) <= indices.count(subject, ever, index)
            own = np.where(all_ended, outcomes.count(subject, index - 1, index), own)
        return own

    def _label(self, funnel: Funnel, timeline: Timeline, followed: bool) -> None:
        subject, time = funnel["subject"], funnel["time"]
        opens = time + durations.signed(self.gap)
        closes = np.minimum(funnel["end"], time + funnel["horizon"])
        last_seen = self._last_seen(timeline, subject, time, followed)
        outcomes, index = timeline.select(self.outcome), funnel["index"]
        outcome = outcomes.next_time(subject, opens)
        only_own = outcomes.count(subject, index - 1, index) == self._own(timeline, subject, index)
        outcome = np.where(
            (outcome == index) & only_own, outcomes.next_time(subject, index), outcome
        )
        soonest = np.where(outcome < NEVER, earliest(outcome), NEVER)
        death = timeline.select(DEATH_CODE).next_time(subject, time)
        positive = soonest <= np.minimum(np.minimum(closes, last_seen), NEVER - 1)
        dies = ~positive & (death <= np.minimum(np.minimum(closes, last_seen), NEVER - 1))
        funnel.add(
            label=positive | (dies & (self.on_death == "positive")),
            label_end=np.where(closes < NEVER, closes, np.minimum(outcome, death)),
            unsure=soonest <= opens,
            outcome_time=np.where(positive, outcome, np.where(dies, death, NEVER)),
            dies=dies,
            censored=~(positive | dies) & ((closes > last_seen) | (closes >= NEVER)),
            unobserved=last_seen < time,
        )
        if self.follow_up or followed:
            funnel.drop("outside follow-up", pl.col("unobserved"))
        funnel.drop("an outcome's date lies on both sides of the prediction", pl.col("unsure"))
        if self.on_death == "leave_out":
            funnel.drop("died before the horizon", pl.col("dies"))
        funnel.drop("censored: follow-up ended before the horizon", pl.col("censored"))

    def _last_seen(self, timeline: Timeline, subject: Array, time: Array, followed: bool) -> Array:
        end = self.follow_up
        if isinstance(end, Selector):
            return timeline.select(end).next_time(subject, np.full(len(time), ALWAYS))
        if isinstance(end, date):
            return np.full(len(time), ((end - date(1970, 1, 1)).days + 1) * _DAY - 1)
        if end == "last_event":
            return timeline.clinical.last_time(subject, np.full(len(time), NEVER))
        if end == "complete" or not followed:
            return np.full(len(time), NEVER)
        starts, ends = timeline.select(OBSERVATION_START), timeline.select(OBSERVATION_END)
        period_end = ends.next_time(subject, time - 1)
        # A period that begins before the next end has not begun yet.
        begun = starts.last_time(subject, time) > ends.last_time(subject, time - 1)
        is_inside = (period_end < NEVER) & (begun | (starts.next_time(subject, time) > period_end))
        return np.where(is_inside, period_end, ALWAYS)
