"""Will an outcome follow an index event, within a horizon or before an ending event?"""

from collections.abc import Callable, Sequence
from datetime import date
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import BeforeValidator, model_validator

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.derived import Coverage, Derived, Take, end_of_day, index_rows
from ehrscale.cohorts.observation import Periods
from ehrscale.cohorts.selectors import Events, Selector
from ehrscale.cohorts.stays import (
    drop_open_stays,
    drop_unpaired_stays,
    is_mostly_unpaired,
    refuse_stays_ended_by_death,
    starts_matching,
    stay_ends,
)
from ehrscale.cohorts.timeline import ALWAYS, DAY, Timeline, earliest
from ehrscale.core import durations
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.schema import DEATH_CODE, OBSERVATION_END
from ehrscale.core.spec import Duration, Signed, short_for
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER
from ehrscale.store.manifest import AttritionStep

_MOST_ROWS_PER_PARTITION = 50_000_000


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
    """What ends the index's stay, and with it the search and follow-up. An outcome at that instant
    counts. With `horizon`, the earlier end holds."""
    index_starts_stay: bool = True
    """Set it to `false` if a stay holds several index events, such as each lactate, and no event
    marks its start. Each then ends with the next `until`."""
    stay_start: Events | None = None
    """The latest such event begins the window `stay`; with `until`, by default the index. For
    readmission, it also tells a one-day stay's own admission from the next."""
    follow_up: FollowUp = None
    """Where records end: a last day, `{codes: ...}`, `complete` if no outcome can be missed, or
    `last_event`, which favours the sick. Required if there is neither `until` nor
    `OBSERVATION_END`."""
    on_death: Literal["negative", "positive", "leave_out"] = "negative"
    """A death in the window, with no outcome before it, is `negative`, or counts as `positive`.
    `leave_out` keeps only the survivors, whether or not the others had the outcome first."""

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if not (self.horizon or self.until):
            raise ValueError("say how long to look for the outcome: give `horizon` or `until`.")
        if self.step and not self.until:
            raise ValueError("`step` goes through a stay, so it needs `until`, which ends it.")
        if not (self.index_starts_stay or self.until):
            raise ValueError("`index_starts_stay` has no effect without `until`. Remove it.")
        gap, horizons = durations.signed(self.gap), (self.horizon or {}).values()
        if gap < 0 or any(durations.microseconds(horizon) <= gap for horizon in horizons):
            raise ValueError(
                "`gap` must lie between 0 and `horizon`: both count from the prediction."
            )
        return self

    @property
    def has_stays(self) -> bool:
        return bool(self.stay_start or self.until)

    def check_codes(self, codes: pl.Series) -> None:
        require_matches(codes, list(self.horizon or ()), "cohort.horizon", "codes")
        if not (self.until or self.follow_up or OBSERVATION_END in codes):
            raise SpecError(
                "cohort.follow_up: these records do not say how long each subject was observed, "
                "so no outcome could mean no data. Give the extract's last day (2024-12-31), "
                "an event that ends follow-up ({codes: ...}), or `complete` if every outcome "
                "would have been recorded. `last_event` is a guess that favours the sick."
            )

    def check_counts(self, attrition: Sequence[AttritionStep], positives: int) -> None:
        refuse_stays_ended_by_death(attrition, "until")
        if is_mostly_unpaired(attrition):
            raise DataError(
                "cohort.until: over a third of the stays start again before they end. If a stay "
                "holds several index events, name the event that starts it with `stay_start`, or "
                "if there is none set `index_starts_stay: false`. If stays overlap, narrow `index` "
                "and `until` to one kind of stay."
            )

    def outcome_in_words(self, describe: Callable[[str], str]) -> str:
        horizons = " or ".join(dict.fromkeys((self.horizon or {}).values()))
        limits = [f"within {horizons}"] if horizons else []
        if self.until:
            limits.append("before the stay ends")
        words = f"{self.outcome.described(describe)} {' and '.join(limits)}"
        return f"death or {words}" if self.on_death == "positive" else words

    def survey(self, codes: pl.Series, find_end: Callable[[Selector | None], int]) -> Coverage:
        has_periods = OBSERVATION_END in codes
        if isinstance(self.follow_up, date):
            end = end_of_day(self.follow_up)
        elif isinstance(self.follow_up, Selector):
            end = find_end(self.follow_up)
        elif self.follow_up == "last_event":
            end = find_end(None)
        elif has_periods and not self.follow_up:
            end = find_end(Selector(codes=OBSERVATION_END))
        else:
            end = NEVER
        return Coverage(has_periods, end, self._stay_starts(codes))

    def _stay_starts(self, codes: pl.Series) -> Selector | None:
        if not self.until:
            return None
        if not self.index_starts_stay:
            return self.stay_start
        return starts_matching(self.until, codes) or self.stay_start or self.index

    def find(self, timeline: Timeline, extract: Coverage) -> Candidates:
        funnel = self._candidates(timeline, extract)
        self.apply_rules(funnel, timeline)
        self._drop_those_past_the_extract(funnel, extract)
        self._drop_those_not_at_risk(funnel, timeline)
        self._label(funnel, timeline, extract)
        return funnel

    def find_stays(self, timeline: Timeline, extract: Coverage) -> Candidates:
        index, offset = timeline.select(self.index), durations.signed(self.offset)
        funnel = index_rows(f"index events: {self.index.in_words}", index, self.take)
        subject, start = funnel["subject"], funnel["index"]
        # Nobody predicts from an index event before it is known, or sees it from before it.
        time = (
            earliest(start) + offset if offset < 0 else np.maximum(start + offset, funnel["known"])
        )
        end = np.full(len(start), NEVER)
        if self.until:
            starts = timeline.select(extract.stay_starts) if extract.stay_starts else None
            end = stay_ends(starts, timeline.select(self.until), subject, start)
        funnel.add(time=time, end=end, horizon=self._horizons(timeline, funnel["position"]))
        if self.horizon:
            funnel.drop("no horizon is given for its code", pl.col("horizon") == NEVER)
        if self.until:
            drop_unpaired_stays(funnel)
        return funnel

    def _candidates(self, timeline: Timeline, extract: Coverage) -> Candidates:
        funnel = self.find_stays(timeline, extract)
        # A stay that goes on has a label only if its subject is followed to a horizon.
        is_followed = self.horizon and (self.follow_up or extract.has_periods) and not self.step
        if self.until and not is_followed:
            drop_open_stays(funnel, timeline, extract.open_from)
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

    def _step_through(self, funnel: Candidates, step: int) -> None:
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

    def _drop_those_past_the_extract(self, funnel: Candidates, extract: Coverage) -> None:
        """Only cases could be labelled there, so the calendar would predict the outcome."""
        if extract.end == NEVER:
            return
        # With a horizon the stay's end plays no part, since the outcome may be what ends it.
        closes = pl.col("time") + pl.col("horizon") if self.horizon else pl.col("end")
        last_day = np.datetime64(extract.end, "us").astype("datetime64[D]")
        funnel.drop(f"its window runs past the extract's end, {last_day}", closes > extract.end)

    def _drop_those_not_at_risk(self, funnel: Candidates, timeline: Timeline) -> None:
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

    def _label(self, funnel: Candidates, timeline: Timeline, extract: Coverage) -> None:
        subject, time = funnel["subject"], funnel["time"]
        opens = time + durations.signed(self.gap)
        closes = np.minimum(funnel["end"], time + funnel["horizon"])
        last_seen = self._last_seen(timeline, subject, time, extract)
        outcomes, index = timeline.select(self.outcome), funnel["index"]
        outcome = outcomes.next_time(subject, opens)
        only_own = outcomes.count(subject, index - 1, index) == self._own(timeline, subject, index)
        outcome = np.where(
            (outcome == index) & only_own, outcomes.next_time(subject, index), outcome
        )
        soonest = np.where(outcome < NEVER, earliest(outcome), NEVER)
        seen_until = np.minimum(closes, last_seen)
        positive = soonest <= seen_until
        death = timeline.select(DEATH_CODE).next_time(subject, time)
        # Observation often ends on the day of a death, at an earlier hour.
        dies = death <= np.minimum(closes, last_seen + DAY)
        undecided = timeline.undecided(self.outcome).count(subject, time, seen_until) > 0
        funnel.add(
            label=positive | (dies & (self.on_death == "positive")),
            label_end=closes,
            unsure=soonest <= opens,
            undecided=undecided & ~positive,
            outcome_time=np.where(positive, soonest, np.where(dies, earliest(death), NEVER)),
            maybe_dead=dies & ~positive & (earliest(death) <= time),
            dies=dies & ~(positive & (outcome >= death)),  # A death that is the outcome stays.
            censored=~(positive | dies) & (closes > last_seen),
            unobserved=last_seen < time,
        )
        if timeline.partial_codes:
            funnel.add(
                loose=timeline.spans(self.outcome, subject, opens)
                | timeline.spans(DEATH_CODE, subject, time)
                | (timeline.spans(self.outcome, subject, seen_until) & ~positive)
            )
        if self.follow_up or extract.has_periods:
            funnel.drop("outside follow-up", pl.col("unobserved"))
        funnel.drop("an outcome's date lies on both sides of the prediction", pl.col("unsure"))
        if timeline.partial_codes:
            funnel.drop("only a month or a year is known, which leaves it open", pl.col("loose"))
        funnel.drop("not at risk: died on the day of the prediction", pl.col("maybe_dead"))
        funnel.drop("a result is only a bound, which leaves the outcome open", pl.col("undecided"))
        if self.on_death == "leave_out":
            funnel.drop("died before the horizon", pl.col("dies"))
        funnel.drop("censored: follow-up ended before the horizon", pl.col("censored"))

    def _last_seen(
        self, timeline: Timeline, subject: Array, time: Array, extract: Coverage
    ) -> Array:
        """Where each subject's own follow-up ends."""
        if isinstance(self.follow_up, Selector):
            return timeline.select(self.follow_up).next_time(subject, np.full(len(time), ALWAYS))
        if self.follow_up == "last_event":
            return timeline.clinical.last_time(subject, np.full(len(time), NEVER))
        if extract.has_periods and not self.follow_up:
            return Periods(timeline).end(subject, time)
        return np.full(len(time), NEVER)
