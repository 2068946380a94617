"""Acute kidney injury by the creatinine criteria, as in Morid et al. 2020."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.derived import Take, index_rows
from ehrscale.cohorts.inputs import CohortSetup, Coverage, WholeSource
from ehrscale.cohorts.moments import Moments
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
from ehrscale.core.arrays import integers
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.globs import matches
from ehrscale.core.schema import DEATH_CODE
from ehrscale.core.spec import Duration
from ehrscale.core.times import ALWAYS, earliest
from ehrscale.core.vocabularies import icd_of
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER, kidney_injuries
from ehrscale.store.records import AttritionStep


@dataclass(frozen=True)
class _CreatinineUnit:
    rise: float  # A rise of so much within 48 hours is an injury.
    end_stage: float  # A first reading above this is end-stage disease.
    other_unit: str  # The pattern of a code that is in the other unit.


_UNITS = {
    "mg/dL": _CreatinineUnit(rise=0.3, end_stage=4.0, other_unit=r"(?i)mol/l$"),
    "umol/L": _CreatinineUnit(rise=26.5, end_stage=353.6, other_unit=r"(?i)mg/dl$"),
}
_END_STAGE_DIAGNOSES = {("icd10", "N186"), ("icd9", "5856")}


class AcuteKidneyInjury(StayBased):
    """One row for each stay, which is positive if creatinine shows kidney injury after the
    prediction. With no `admission`, a subject's whole record is one stay."""

    kind: Literal["acute_kidney_injury"] = "acute_kidney_injury"
    creatinine: Events
    """The events that are readings of serum creatinine, all in `unit`."""
    unit: Literal["mg/dL", "umol/L"] = "mg/dL"
    """The unit of the readings. In `mg/dL`, a rise of 0.3 is an injury and a first reading over 4
    is end-stage disease. In `umol/L`, those limits are 26.5 and 353.6."""
    admission: Events | None = None
    """The events that start a stay. By default, a subject's first clinical event."""
    discharge: Events | None = None
    """The events that end a stay. By default, a subject's last clinical event. Required with
    `admission`."""
    take: Take = "every"
    """Which stays give a row: `every` one, or each subject's `first` or `last`."""
    offset: Duration = "48h"
    """Predict so long after the admission."""
    baseline: Literal["preceding", "stay_min"] = "preceding"
    """A reading of 1.5 times this baseline counts as an injury. `preceding` is the lowest reading
    of the 7 days before. `stay_min` is the lowest of the whole stay, as in Morid et al. 2020, and
    takes a falling creatinine for injury."""
    end_stage: Events | None = None
    """The events that mean end-stage renal disease. A stay is left out if one is known by the
    prediction. By default, ICD N18.6 and 585.6."""

    def check_codes(self, codes: pl.Series) -> None:
        if self.admission and not self.discharge:
            raise SpecError("cohort.discharge is missing: a stay that has a start needs an end.")
        for code in codes.filter(matches(codes, self.creatinine.codes)):
            if re.search(_UNITS[self.unit].other_unit, code):
                raise SpecError(
                    f"cohort.creatinine: '{code}' is not in {self.unit}. Set cohort.unit, or name "
                    "only the codes of one unit."
                )

    def set_up(self, source: WholeSource) -> CohortSetup:
        setup = super().set_up(source)
        starts = starts_matching(self.discharge, source.codes) if self.discharge else None
        return replace(setup, has_stays=True, coverage=replace(setup.coverage, stay_starts=starts))

    def find_stays(self, timeline: Timeline, coverage: Coverage) -> Candidates:
        if self.admission:
            starts = timeline.select(self.admission)
        else:
            events = timeline.clinical
            is_subjects_first = np.diff(events.subject, prepend=-1) > 0
            starts = timeline.at(events.position[is_subjects_first])
        stays = index_rows("stays", starts, self.take)
        subject, start = stays["subject"], stays["index"]
        if self.discharge:
            if coverage.stay_starts:
                starts = timeline.select(coverage.stay_starts)
            end = stay_ends(starts, timeline.select(self.discharge), subject, start)
        else:
            end = timeline.last_clinical_time(subject)
        stays.add(stay_start=start, time=start + durations.microseconds(self.offset), end=end)
        drop_unpaired_stays(stays)
        return stays

    def derive(self, timeline: Timeline, coverage: Coverage) -> Candidates:
        stays = self.find_stays(timeline, coverage)
        drop_open_stays(stays, timeline, coverage.open_from)
        self.apply_rules(stays, timeline)
        self._drop_those_not_at_risk(stays, timeline)
        self._label(stays, timeline)
        return stays

    def check_counts(self, attrition: Sequence[AttritionStep], positives: int) -> None:
        refuse_stays_ended_by_death(attrition, "discharge")
        if is_mostly_unpaired(attrition):
            raise DataError(
                "cohort.discharge: over a third of the stays start again before they end. Narrow "
                "`admission` and `discharge` to one kind of stay."
            )

    def value_selectors(self) -> dict[str, Selector]:
        return super().value_selectors() | {"creatinine": self.creatinine}

    def outcome_in_words(self, describe: Callable[[str], str]) -> str:
        return f"acute kidney injury after the first {self.offset} of a stay"

    def _drop_those_not_at_risk(self, stays: Candidates, timeline: Timeline) -> None:
        died = timeline.select(DEATH_CODE).last_time(stays["subject"], stays["time"])
        stays.drop(f"died in the first {self.offset}", died > ALWAYS)
        stays.drop(f"left in the first {self.offset}", pl.col("end") <= pl.col("time"))
        known = timeline.as_it_stood(stays.rows, self._known_at_prediction)
        stays.add(**known.to_dict())
        stays.drop("end-stage renal disease: diagnosed", pl.col("is_diagnosed"))
        stays.drop(f"no creatinine reading in the first {self.offset}", ~pl.col("is_measured"))
        stays.drop(
            f"end-stage renal disease: over {_UNITS[self.unit].end_stage:g} {self.unit} at first",
            pl.col("starts_high"),
        )

    def _known_at_prediction(self, timeline: Timeline, stays: pl.DataFrame) -> pl.DataFrame:
        """What may rule a stay out. Nothing later counts: the injury may cause a diagnosis."""
        subject, time = integers(stays, "subject"), integers(stays, "time")
        before_stay = integers(stays, "stay_start") - 1
        ever = np.full(len(stays), ALWAYS)
        readings, values = self._readings(timeline)
        first = readings.after(subject, before_stay)
        # The appended entries serve the stays that have no reading.
        first_value = np.append(values, 0)[first].astype(np.float32)
        is_high = first_value > np.float32(_UNITS[self.unit].end_stage)
        return pl.DataFrame(
            {
                "is_diagnosed": self._end_stage_diagnoses(timeline).has_known(
                    subject, ever, time, 1
                ),
                "is_measured": readings.has_known(subject, before_stay, time, 1),
                "starts_high": is_high & (np.append(readings.known, NEVER)[first] <= time),
            }
        )

    def _label(self, stays: Candidates, timeline: Timeline) -> None:
        """Find each stay's onset, and drop the stays that have had it by the prediction."""
        unit = _UNITS[self.unit]
        readings, values = self._readings(timeline)
        subject = stays["subject"]
        # A stay's readings are those from `first` up to `stop`.
        first = readings.after(subject, stays["stay_start"] - 1)
        stop = readings.after(subject, stays["end"])
        whole_stay = self.baseline == "stay_min"
        baseline_from = first if whole_stay else readings.edges[subject]
        onset = kidney_injuries(
            readings.time, values, baseline_from, first, stop, unit.rise, whole_stay
        )
        # The appended entry serves the stays that have no onset.
        onset_time = np.append(readings.time, NEVER)[onset]
        stays.add(
            label=onset >= 0,
            outcome_time=np.where(onset >= 0, earliest(onset_time), NEVER),
            label_end=stays["end"],
        )
        stays.drop(f"injury in the first {self.offset}", pl.col("outcome_time") <= pl.col("time"))

    def _end_stage_diagnoses(self, timeline: Timeline) -> Moments:
        if self.end_stage:
            return timeline.select(self.end_stage)
        likely = timeline.codes.filter(timeline.codes.str.contains(r"(?i)(N18\.?6|585\.?6)$"))
        codes = [code for code in likely if icd_of(code, any_prefix=False) in _END_STAGE_DIAGNOSES]
        return (
            timeline.select(Selector(codes=codes)) if codes else timeline.at(np.empty(0, np.int64))
        )

    def _readings(self, timeline: Timeline) -> tuple[Moments, Array]:
        """The readings and their values.

        Those at one instant count as their mean, and a bound such as `>15` as its number.
        """
        events = timeline.select(self.creatinine)
        least, greatest = timeline.possible_values(events.position)
        rows = pl.DataFrame(
            {
                "subject": events.subject,
                "time": events.time,
                "position": events.position,
                "value": np.where(np.isfinite(least), least, greatest).astype(np.float64),
            }
        )
        rows = rows.filter(pl.col("value").is_not_nan(), pl.col("value") > 0)
        means = rows.group_by("subject", "time", maintain_order=True).agg(
            pl.col("position").first(), pl.col("value").mean()
        )
        return timeline.at(means["position"].to_numpy()), means["value"].to_numpy(writable=True)
