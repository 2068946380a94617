"""Will an outcome follow an index event, within a horizon or before an ending event?

A row's window opens after its prediction time plus `gap`, and closes at its horizon or at the end
of its stay. No rule here keeps a row with the outcome and drops its twin without.
"""

from collections.abc import Callable, Sequence
from datetime import date
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import BeforeValidator, model_validator

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.derived import Take, end_of_day, index_rows
from ehrscale.cohorts.inputs import CohortSetup, Coverage, WholeSource
from ehrscale.cohorts.observation import Periods, find_end_of_extract
from ehrscale.cohorts.selectors import Events, Selector
from ehrscale.cohorts.stay_based import StayBased
from ehrscale.cohorts.stays import (
    drop_open_stays,
    drop_unpaired_stays,
    is_mostly_unpaired,
    refuse_stays_ended_by_death,
    starts_matching,
    stay_ends,
)
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core import durations
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.schema import DEATH_CODE, OBSERVATION_END
from ehrscale.core.spec import Duration, SignedDuration, short_for
from ehrscale.core.times import ALWAYS, DAY, day_of, earliest
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER
from ehrscale.store.records import AttritionStep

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


class Outcome(StayBased):
    """One row for each index event, which is positive if an outcome follows in time."""

    kind: Literal["outcome"] = "outcome"
    index: Events
    """The events that each give a row, such as discharges. An index event is never its own
    outcome."""
    outcome: Events
    """The events that make a row positive, if one lies in its window."""
    take: Take = "every"
    """Which index events give a row: `every` one, or each subject's `first` or `last`. They are
    chosen before `include` and `exclude` apply."""
    offset: SignedDuration = "0"
    """Predict so long after the index event, and not before that is known. `-1us` hides an index
    event that would give the answer away."""
    step: Duration | None = None
    """Predict again every so often, until the stay ends. It needs `until`."""
    gap: SignedDuration = "0"
    """Leave out rows whose outcome, or the end of whose stay, comes within so long of the
    prediction."""
    horizon: Annotated[dict[str, Duration] | None, short_for("*", Duration)] = None
    """The outcome counts up to so long after the prediction. It may differ by the index event's
    code, as in `{"DRUG//A*": 90d, "*": 30d}`, where the first match holds."""
    until: Events | None = None
    """The events that end the index event's stay, and with it the window and the follow-up. An
    outcome at that instant counts. With `horizon`, the earlier end holds."""
    index_starts_stay: bool = True
    """Whether each index event starts a stay. Set it to `false` if a stay holds several, such as
    each lactate, and no event marks its start. Each then ends with the next `until`."""
    stay_start: Events | None = None
    """The events that start a stay. The latest one begins the window `stay`; with `until`, the
    index event does by default. For readmission, this also tells a one-day stay's own admission
    from the next."""
    follow_up: FollowUp = None
    """Where the records end: the extract's last day, `{codes: ...}` for an event that ends a
    subject's follow-up, `complete` if no outcome can be missed, or `last_event`, which favours the
    sick. Required if there is neither `until` nor `OBSERVATION_END`."""
    on_death: Literal["negative", "positive", "leave_out"] = "negative"
    """What a death in the window means, with no outcome before it: the row is `negative`, or death
    counts as the outcome and it is `positive`. `leave_out` keeps only the survivors, whether or not
    the others had the outcome first."""

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if not (self.horizon or self.until):
            raise ValueError("say how long to look for the outcome: give `horizon` or `until`.")
        if self.step and not self.until:
            raise ValueError("`step` goes through a stay, so it needs `until`, which ends it.")
        if not (self.index_starts_stay or self.until):
            raise ValueError("`index_starts_stay` has no effect without `until`. Remove it.")
        gap = durations.signed_microseconds(self.gap)
        horizons = (self.horizon or {}).values()
        if gap < 0 or any(durations.microseconds(horizon) <= gap for horizon in horizons):
            raise ValueError(
                "`gap` must lie between 0 and `horizon`: both count from the prediction."
            )
        return self

    def check_codes(self, codes: pl.Series) -> None:
        require_matches(codes, list(self.horizon or ()), "cohort.horizon", "codes")
        if not (self.until or self.follow_up or OBSERVATION_END in codes):
            raise SpecError(
                "cohort.follow_up: these records do not say how long each subject was observed, "
                "so no outcome could mean no data. Give the extract's last day (2024-12-31), "
                "an event that ends follow-up ({codes: ...}), or `complete` if every outcome "
                "would have been recorded. `last_event` is a guess that favours the sick."
            )

    def set_up(self, source: WholeSource) -> CohortSetup:
        coverage = Coverage(
            has_periods=OBSERVATION_END in source.codes,
            end=self._end_of_extract(source),
            stay_starts=self._stay_starts(source.codes),
        )
        has_stays = bool(self.stay_start or self.until)
        return CohortSetup("boolean", has_stays, coverage)

    def find_stays(self, timeline: Timeline, coverage: Coverage) -> Candidates:
        origin = f"index events: {self.index.in_words}"
        candidates = index_rows(origin, timeline.select(self.index), self.take)
        subject, index = candidates["subject"], candidates["index"]
        offset = durations.signed_microseconds(self.offset)
        if offset < 0:  # An index with only a date may lie anywhere in its day.
            time = earliest(index) + offset
        else:  # Nobody predicts from an index event before it is known.
            time = np.maximum(index + offset, candidates["known"])
        if self.until:
            starts = timeline.select(coverage.stay_starts) if coverage.stay_starts else None
            end = stay_ends(starts, timeline.select(self.until), subject, index)
        else:
            end = np.full(len(index), NEVER)
        candidates.add(time=time, end=end, horizon=self._horizons(timeline, candidates["position"]))
        if self.horizon:
            candidates.drop("no horizon is given for its code", pl.col("horizon") == NEVER)
        if self.until:
            drop_unpaired_stays(candidates)
        return candidates

    def derive(self, timeline: Timeline, coverage: Coverage) -> Candidates:
        candidates = self.find_stays(timeline, coverage)
        # An open stay has a label only if its subject is followed to a horizon.
        is_followed = self.horizon and (self.follow_up or coverage.has_periods) and not self.step
        if self.until and not is_followed:
            drop_open_stays(candidates, timeline, coverage.open_from)
        if self.step:
            self._repeat_through_stays(candidates, durations.microseconds(self.step))
        self._add_stay_starts(candidates, timeline)
        self.apply_rules(candidates, timeline)
        self._drop_those_past_the_extract(candidates, coverage)
        self._drop_those_not_at_risk(candidates, timeline)
        self._label(candidates, timeline, coverage)
        self._drop_those_with_unknown_labels(candidates, coverage)
        return candidates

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

    def _end_of_extract(self, source: WholeSource) -> int:
        if isinstance(self.follow_up, date):
            return end_of_day(self.follow_up)
        if isinstance(self.follow_up, Selector):
            return find_end_of_extract(source.scan, self.follow_up)
        if self.follow_up == "last_event":
            return find_end_of_extract(source.scan, None)
        if self.follow_up is None and OBSERVATION_END in source.codes:
            return find_end_of_extract(source.scan, Selector(codes=OBSERVATION_END))
        return NEVER

    def _stay_starts(self, codes: pl.Series) -> Selector | None:
        """The events to pair with `until`."""
        if not self.until:
            return None
        if not self.index_starts_stay:
            return self.stay_start
        return starts_matching(self.until, codes) or self.stay_start or self.index

    def _horizons(self, timeline: Timeline, position: Array) -> Array:
        """The horizon of each index event, or NEVER if no glob matches its code."""
        by_code = np.full(len(timeline.codes), NEVER)
        for glob, horizon in reversed((self.horizon or {}).items()):  # So the first match wins.
            by_code[matches(timeline.codes, [glob]).to_numpy()] = durations.microseconds(horizon)
        return np.take(by_code, timeline.code[position])

    def _repeat_through_stays(self, candidates: Candidates, step: int) -> None:
        count = ((pl.col("end") - pl.col("time") + step - 1) // step).clip(1)
        if candidates.rows.select(count.sum()).item() > _MOST_ROWS_PER_PARTITION:
            raise SpecError(
                f"cohort.step: {self.step} gives over {_MOST_ROWS_PER_PARTITION:,} rows in one "
                "partition. Take longer steps, or raise `partitions`."
            )
        rows = candidates.rows.with_columns(step=pl.int_ranges(count)).explode("step")
        rows = rows.with_columns(pl.col("time") + pl.col("step") * step)
        candidates.rows = rows.unique(["subject", "time"], keep="last", maintain_order=True)
        candidates.note(f"a prediction every {self.step}")

    def _add_stay_starts(self, candidates: Candidates, timeline: Timeline) -> None:
        if self.stay_start:
            starts = timeline.select(self.stay_start)
            began = starts.last_time(candidates["subject"], candidates["time"])
            candidates.add(stay_start=began)
            candidates.drop("no start of a stay before it", began == ALWAYS)
        elif self.until:
            candidates.add(stay_start=np.minimum(candidates["index"], candidates["time"]))

    def _drop_those_past_the_extract(self, candidates: Candidates, coverage: Coverage) -> None:
        """Only cases could be labelled there, so the calendar would predict the outcome."""
        if coverage.end == NEVER:
            return
        # With a horizon the stay's end plays no part, since the outcome may be what ends it.
        closes = pl.col("time") + pl.col("horizon") if self.horizon else pl.col("end")
        rule = f"its window runs past the extract's end, {day_of(coverage.end)}"
        candidates.drop(rule, closes > coverage.end)

    def _drop_those_not_at_risk(self, candidates: Candidates, timeline: Timeline) -> None:
        died = timeline.select(DEATH_CODE).last_time(candidates["subject"], candidates["time"])
        candidates.drop("not at risk: dead", died > ALWAYS)

        outcomes = timeline.select(self.outcome)
        gap = durations.signed_microseconds(self.gap)
        subject, index, time = candidates["subject"], candidates["index"], candidates["time"]
        opens = time + gap
        after_index = outcomes.count(subject, index, opens)
        at_index = np.where(index <= opens, self._outcomes_at_index(timeline, subject, index), 0)
        # With a negative offset, the prediction comes before the index.
        before_index = outcomes.count(subject, time - 1, np.minimum(opens, index - 1))
        candidates.drop(
            f"not at risk: outcome by {'the end of the gap' if gap else 'then'}",
            after_index + at_index + before_index > 0,
        )
        if self.until:
            has_ended = pl.col("end") <= pl.col("time") + gap
            candidates.drop(f"not at risk: {self.until.in_words} came first", has_ended)

    def _outcomes_at_index(self, timeline: Timeline, subject: Array, index: Array) -> Array:
        """Count the outcomes at each index's instant, but for the index and its stay's start."""
        outcomes = timeline.select(self.outcome)
        indices = timeline.select(self.index)
        both = timeline.at(np.intersect1d(outcomes.position, indices.position, assume_unique=True))
        count = outcomes.count(subject, index - 1, index) - both.count(subject, index - 1, index)
        if self.stay_start != self.outcome:
            return np.asarray(count)
        # This is readmission. If each admission so far has had its discharge, then one at the
        # instant of this discharge began this very stay.
        ever = np.full(len(index), ALWAYS)
        all_ended = outcomes.count(subject, ever, index) <= indices.count(subject, ever, index)
        return np.where(all_ended, 0, count)

    def _next_outcome(self, candidates: Candidates, timeline: Timeline, opens: Array) -> Array:
        """The stored time of each row's first outcome after `opens`, or NEVER."""
        outcomes = timeline.select(self.outcome)
        subject, index = candidates["subject"], candidates["index"]
        outcome = outcomes.next_time(subject, opens)
        is_index = (outcome == index) & (self._outcomes_at_index(timeline, subject, index) == 0)
        return np.where(is_index, outcomes.next_time(subject, index), outcome)

    def _label(self, candidates: Candidates, timeline: Timeline, coverage: Coverage) -> None:
        """Add the label, and a column for each reason why it may not be known."""
        subject, time = candidates["subject"], candidates["time"]
        opens = time + durations.signed_microseconds(self.gap)
        closes = np.minimum(candidates["end"], time + candidates["horizon"])
        last_seen = self._last_seen(timeline, subject, time, coverage)
        seen_until = np.minimum(closes, last_seen)

        outcome = self._next_outcome(candidates, timeline, opens)
        soonest = np.where(outcome < NEVER, earliest(outcome), NEVER)
        positive = soonest <= seen_until
        death = timeline.select(DEATH_CODE).next_time(subject, time)
        # Observation often ends on the day of a death, at an earlier hour.
        dies = death <= np.minimum(closes, last_seen + DAY)
        death_time = np.where(dies, earliest(death), NEVER)
        death_is_outcome = positive & (outcome >= death)
        has_open_bound = timeline.undecided(self.outcome).count(subject, time, seen_until) > 0
        candidates.add(
            label=positive | dies if self.on_death == "positive" else positive,
            label_end=closes,
            outcome_time=np.where(positive, soonest, death_time),
            unobserved=last_seen < time,
            outcome_may_be_past=soonest <= opens,
            death_may_be_past=~positive & (death_time <= time),
            only_a_bound=has_open_bound & ~positive,
            dies=dies & ~death_is_outcome,
            censored=~(positive | dies) & (closes > last_seen),
        )
        if timeline.partial_codes:
            candidates.add(
                only_month_or_year=timeline.straddles(self.outcome, subject, opens)
                | timeline.straddles(DEATH_CODE, subject, time)
                | (timeline.straddles(self.outcome, subject, seen_until) & ~positive)
            )

    def _drop_those_with_unknown_labels(self, candidates: Candidates, coverage: Coverage) -> None:
        """Drop rows by the columns that `_label` adds."""

        def drop(column: str, rule: str) -> None:
            candidates.drop(rule, pl.col(column))

        if self.follow_up or coverage.has_periods:
            drop("unobserved", "outside follow-up")
        drop("outcome_may_be_past", "an outcome's date lies on both sides of the prediction")
        if "only_month_or_year" in candidates.rows:
            drop("only_month_or_year", "only a month or a year is known, which leaves it open")
        drop("death_may_be_past", "not at risk: died on the day of the prediction")
        drop("only_a_bound", "a result is only a bound, which leaves the outcome open")
        if self.on_death == "leave_out":
            drop("dies", "died before the horizon")
        drop("censored", "censored: follow-up ended before the horizon")

    def _last_seen(
        self, timeline: Timeline, subject: Array, time: Array, coverage: Coverage
    ) -> Array:
        """Where each subject's own follow-up ends."""
        if isinstance(self.follow_up, Selector):
            return timeline.select(self.follow_up).first_ever(subject)
        if self.follow_up == "last_event":
            return timeline.last_clinical_time(subject)
        if coverage.has_periods and not self.follow_up:
            return Periods(timeline).end(subject, time)
        return np.full(len(time), NEVER)
