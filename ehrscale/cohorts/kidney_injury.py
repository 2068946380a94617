"""Acute kidney injury by the creatinine criteria, as in Morid et al. 2020."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import polars as pl

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.derived import Coverage, Derived, Take, index_rows
from ehrscale.cohorts.selectors import Events, Selector
from ehrscale.cohorts.stays import (
    drop_open_stays,
    drop_unpaired_stays,
    is_mostly_unpaired,
    refuse_stays_ended_by_death,
    starts_matching,
    stay_ends,
)
from ehrscale.cohorts.timeline import ALWAYS, Moments, Timeline, earliest
from ehrscale.core import durations
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.globs import matches
from ehrscale.core.schema import DEATH_CODE
from ehrscale.core.spec import Duration
from ehrscale.core.vocabularies import icd_of
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER, kidney_injuries
from ehrscale.store.manifest import AttritionStep

# The rise that is an injury, and the level at admission that is end-stage disease.
_LIMITS = {"mg/dL": (0.3, 4.0), "umol/L": (26.5, 353.6)}
_END_STAGE = {("icd10", "N186"), ("icd9", "5856")}
_MOLAR, _BY_MASS = re.compile(r"(?i)mol/l$"), re.compile(r"(?i)mg/dl$")


class AcuteKidneyInjury(Derived):
    """With no `admission`, a subject's whole record is one stay."""

    kind: Literal["acute_kidney_injury"] = "acute_kidney_injury"
    creatinine: Events
    """Its readings."""
    unit: Literal["mg/dL", "umol/L"] = "mg/dL"
    """`mg/dL`, or `umol/L` with limits of 26.5 and 353.6."""
    admission: Events | None = None
    """What starts a stay. By default, the first clinical event."""
    discharge: Events | None = None
    """What ends it. By default, the last."""
    take: Take = "every"
    """`every` stay, or each subject's `first` or `last`."""
    offset: Duration = "48h"
    """The prediction is so long after the admission."""
    baseline: Literal["preceding", "stay_min"] = "preceding"
    """`preceding` is the lowest reading of the 7 days before. `stay_min` is the paper's, and takes
    a falling creatinine for injury."""
    end_stage: Events | None = None
    """End-stage renal disease, if known by the prediction. By default, ICD N18.6 and 585.6."""

    @property
    def has_stays(self) -> bool:
        return True

    def check_codes(self, codes: pl.Series) -> None:
        if self.admission and not self.discharge:
            raise SpecError("cohort.discharge is missing: a stay that has a start needs an end.")
        other = _MOLAR if self.unit == "mg/dL" else _BY_MASS
        for code in filter(other.search, codes.filter(matches(codes, self.creatinine.codes))):
            raise SpecError(
                f"cohort.creatinine: '{code}' is not in {self.unit}. Set cohort.unit, or name "
                "only the codes of one unit."
            )

    def check_counts(self, attrition: Sequence[AttritionStep], positives: int) -> None:
        refuse_stays_ended_by_death(attrition, "discharge")
        if is_mostly_unpaired(attrition):
            raise DataError(
                "cohort.discharge: over a third of the stays start again before they end. Narrow "
                "`admission` and `discharge` to one kind of stay."
            )

    def outcome_in_words(self, describe: Callable[[str], str]) -> str:
        return f"acute kidney injury after the first {self.offset} of a stay"

    def measured(self) -> dict[str, Selector]:
        return super().measured() | {"creatinine": self.creatinine}

    def survey(self, codes: pl.Series, find_end: Callable[[Selector | None], int]) -> Coverage:
        starts = self.discharge and starts_matching(self.discharge, codes)
        return replace(super().survey(codes, find_end), stay_starts=starts)

    def find(self, timeline: Timeline, extract: Coverage) -> Candidates:
        funnel = self.find_stays(timeline, extract)
        drop_open_stays(funnel, timeline, extract.open_from)
        self.apply_rules(funnel, timeline)
        died = timeline.select(DEATH_CODE).last_time(funnel["subject"], funnel["time"])
        funnel.drop(f"died in the first {self.offset}", died > ALWAYS)
        funnel.drop(f"left in the first {self.offset}", pl.col("end") <= pl.col("time"))
        # A later diagnosis, or a later reading, may be a consequence of the injury.
        ever = np.full(len(funnel.rows), ALWAYS)
        diagnosed = self._end_stage(timeline).has_known(funnel["subject"], ever, funnel["time"], 1)
        funnel.drop("end-stage renal disease: diagnosed", diagnosed)

        readings, values = self._readings(timeline)
        subject, (rise, end_stage) = funnel["subject"], _LIMITS[self.unit]
        first = readings.after(subject, funnel["stay_start"] - 1)
        stop = readings.after(subject, funnel["end"])
        whole_stay = self.baseline == "stay_min"
        reach = first if whole_stay else readings.edges[subject]
        onset = kidney_injuries(readings.time, values, reach, first, stop, rise, whole_stay)
        times = np.append(readings.time, NEVER)
        is_high = np.append(values, 0)[first].astype(np.float32) > np.float32(end_stage)
        funnel.add(
            measured=readings.has_known(subject, funnel["stay_start"] - 1, funnel["time"], 1),
            high=is_high & (np.append(readings.known, NEVER)[first] <= funnel["time"]),
            label=onset >= 0,
            outcome_time=np.where(onset >= 0, earliest(times[onset]), NEVER),
            label_end=funnel["end"],
        )
        funnel.drop(f"no creatinine reading in the first {self.offset}", ~pl.col("measured"))
        funnel.drop(
            f"end-stage renal disease: over {end_stage:g} {self.unit} at first", pl.col("high")
        )
        funnel.drop(f"injury in the first {self.offset}", pl.col("outcome_time") <= pl.col("time"))
        return funnel

    def find_stays(self, timeline: Timeline, extract: Coverage) -> Candidates:
        if self.admission:
            starts = timeline.select(self.admission)
        else:
            events = timeline.clinical
            starts = timeline.at(events.position[np.diff(events.subject, prepend=-1) > 0])
        funnel = index_rows("stays", starts, self.take)
        subject, start = funnel["subject"], funnel["index"]
        if self.discharge:
            starts = timeline.select(extract.stay_starts) if extract.stay_starts else starts
            end = stay_ends(starts, timeline.select(self.discharge), subject, start)
        else:
            end = timeline.clinical.last_time(subject, np.full(len(start), NEVER))
        funnel.add(stay_start=start, time=start + durations.microseconds(self.offset), end=end)
        drop_unpaired_stays(funnel)
        return funnel

    def _end_stage(self, timeline: Timeline) -> Moments:
        if self.end_stage:
            return timeline.select(self.end_stage)
        near = timeline.codes.filter(timeline.codes.str.contains(r"(?i)(N18\.?6|585\.?6)$"))
        found = [code for code in near if icd_of(code, any_prefix=False) in _END_STAGE]
        return timeline.with_codes(timeline.codes.is_in(found))

    def _readings(self, timeline: Timeline) -> tuple[Moments, Array]:
        """Those at one instant count as their mean, and a bound such as `>15` as its number."""
        every = timeline.select(self.creatinine)
        least, greatest = timeline.possible_values(every.position)
        columns = {"subject": every.subject, "time": every.time, "position": every.position}
        rows = pl.DataFrame(
            columns | {"value": np.where(np.isfinite(least), least, greatest).astype(np.float64)}
        )
        rows = rows.filter(pl.col("value").is_not_nan(), pl.col("value") > 0)
        means = rows.group_by("subject", "time", maintain_order=True).agg(
            pl.col("position").first(), pl.col("value").mean()
        )
        return timeline.at(means["position"].to_numpy()), means["value"].to_numpy(writable=True)
