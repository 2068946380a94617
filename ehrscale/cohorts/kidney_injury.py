"""Acute kidney injury by the creatinine criteria, as in Morid et al. 2020."""

import re
from typing import Literal

import numpy as np
import polars as pl

from ehrscale import durations
from ehrscale.cohorts.derived import Derived, Take, index_rows, stay_ends
from ehrscale.cohorts.funnel import Funnel
from ehrscale.cohorts.selectors import Events
from ehrscale.cohorts.timeline import ALWAYS, Moments, Timeline, earliest
from ehrscale.errors import SpecError
from ehrscale.globs import matches
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER, kidney_injuries
from ehrscale.schema import DEATH_CODE
from ehrscale.spec import Duration
from ehrscale.vocabularies import icd_of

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
    """End-stage renal disease. By default, ICD N18.6 and 585.6."""

    @property
    def has_stays(self) -> bool:
        return True

    def check(self, codes: pl.Series, positives: int | None) -> None:
        if self.admission and not self.discharge:
            raise SpecError("cohort.discharge is missing: a stay that has a start needs an end.")
        other = _MOLAR if self.unit == "mg/dL" else _BY_MASS
        for code in filter(other.search, codes.filter(matches(codes, self.creatinine.codes))):
            raise SpecError(
                f"cohort.creatinine: '{code}' is not in {self.unit}. Set cohort.unit, or name "
                "only the codes of one unit."
            )

    def find(self, timeline: Timeline, followed: bool) -> Funnel:
        funnel = self._stays(timeline)
        self.apply_rules(funnel, timeline)
        died = timeline.select(DEATH_CODE).last_time(funnel["subject"], funnel["time"])
        funnel.drop(f"died in the first {self.offset}", died > ALWAYS)
        funnel.drop(f"left in the first {self.offset}", pl.col("end") <= pl.col("time"))
        diagnosed = self._end_stage(timeline).last_time(funnel["subject"], funnel["end"])
        funnel.drop("end-stage renal disease: diagnosed", diagnosed > ALWAYS)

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
            readings=stop - first,
            high=is_high & (times[first] <= funnel["time"]),
            label=onset >= 0,
            onset=np.where(onset >= 0, earliest(times[onset]), NEVER),
            label_end=funnel["end"],
        )
        funnel.drop("fewer than two creatinine readings", pl.col("readings") < 2)
        funnel.drop(
            f"end-stage renal disease: over {end_stage:g} {self.unit} at first", pl.col("high")
        )
        funnel.drop(f"injury in the first {self.offset}", pl.col("onset") <= pl.col("time"))
        return funnel

    def _stays(self, timeline: Timeline) -> Funnel:
        if self.admission:
            starts = timeline.select(self.admission)
        else:
            events = timeline.clinical
            starts = timeline.at(events.position[np.diff(events.subject, prepend=-1) > 0])
        funnel = index_rows("stays", starts, self.take)
        subject, start = funnel["subject"], funnel["index"]
        if self.discharge:
            end = stay_ends(starts, timeline.select(self.discharge), subject, start)
        else:
            end = timeline.clinical.last_time(subject, np.full(len(start), NEVER))
        funnel.add(stay_start=start, time=start + durations.microseconds(self.offset), end=end)
        funnel.drop("its stay has no end", pl.col("end") == NEVER)
        return funnel

    def _end_stage(self, timeline: Timeline) -> Moments:
        if self.end_stage:
            return timeline.select(self.end_stage)
        near = timeline.codes.filter(timeline.codes.str.contains(r"(?i)(N18\.?6|585\.?6)$"))
        found = [code for code in near if icd_of(code, any_prefix=False) in _END_STAGE]
        return timeline.with_codes(timeline.codes.is_in(found))

    def _readings(self, timeline: Timeline) -> tuple[Moments, Array]:
        """Those at one instant count as their mean."""
        every = timeline.select(self.creatinine)
        columns = {"subject": every.subject, "time": every.time, "position": every.position}
        rows = pl.DataFrame(columns | {"value": timeline.value[every.position].astype(np.float64)})
        rows = rows.filter(pl.col("value").is_not_nan(), pl.col("value") > 0)
        means = rows.group_by("subject", "time", maintain_order=True).agg(
            pl.col("position").first(), pl.col("value").mean()
        )
        return timeline.at(means["position"].to_numpy()), means["value"].to_numpy(writable=True)
