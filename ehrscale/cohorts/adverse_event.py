"""An adverse drug event's ICD-10 code against its siblings (Bagattini et al. 2019)."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import numpy as np
import polars as pl
from pydantic import AfterValidator

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.derived import Coverage, Derived, index_rows
from ehrscale.cohorts.timeline import ALWAYS, Timeline, earliest
from ehrscale.core import durations
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.globs import matches
from ehrscale.core.spec import Count, OneOrMore, Signed
from ehrscale.core.vocabularies import icd_of, split_code
from ehrscale.kernels.timeline import NEVER
from ehrscale.store.manifest import AttritionStep


def _icd10(code: str) -> str:
    if not re.fullmatch(r"[A-Z]\d[0-9A-Z]\.?[0-9A-Z]{1,4}", code.upper()):
        raise ValueError(f"'{code}' is no ICD-10 code below a category. Write it as I95.2.")
    return code.upper()


class AdverseDrugEvent(Derived):
    """A subject with the target is positive, and one with only other codes of its category not."""

    kind: Literal["adverse_drug_event"] = "adverse_drug_event"
    target: Annotated[str, AfterValidator(_icd10)]
    """An ICD-10 code, such as `I95.2`."""
    codes: OneOrMore[str] | None = None
    """Globs of the diagnoses. By default, those with no prefix or one that suggests ICD."""
    take: Literal["first", "earliest", "last"] = "first"
    """Everybody's index is the `first` (or `earliest`) code of the category, or as in the paper
    the `last`."""
    gap: Signed = "0"
    """The prediction is so long, and one microsecond, before the index or its day."""
    min_positives: Count = 50
    """Fewer stop the run."""

    def check_codes(self, codes: pl.Series) -> None:
        targets, category = self._starting(codes, self.target), self._category(codes)
        if not targets.any() or not (category & ~targets).any():
            lacking = f"another code of {self.target[:3]}" if targets.any() else self.target
            raise SpecError(
                f"cohort.target: no event has {lacking}. Check the code, and set `codes` to a glob "
                "such as 'DX//*' if diagnoses have a prefix that does not suggest ICD."
            )

    def check_counts(self, attrition: Sequence[AttritionStep], positives: int) -> None:
        if positives < self.min_positives:
            raise DataError(
                f"The cohort has {positives:,} positives, too few to learn {self.target} from. "
                f"Choose another target, or lower cohort.min_positives (now {self.min_positives})."
            )

    def outcome_in_words(self, describe: Callable[[str], str]) -> str:
        return f"{self.target}, against other diagnoses of {self.target[:3]}"

    def defining(self, codes: pl.Series) -> list[str]:
        return [*super().defining(codes), *self.barred(codes)]

    def barred(self, codes: pl.Series) -> list[str]:
        parts = map(split_code, codes.filter(self._category(codes)))
        return sorted({f"{prefix}{leaf[:3]}*" for prefix, leaf in parts})

    def find(self, timeline: Timeline, extract: Coverage) -> Candidates:
        category = timeline.with_codes(self._category(timeline.codes))
        targets = timeline.with_codes(self._starting(timeline.codes, self.target))
        funnel = index_rows(
            f"diagnoses of {self.target[:3]}", category, "last" if self.take == "last" else "first"
        )
        first_target = targets.next_time(funnel["subject"], np.full(len(funnel.rows), ALWAYS))
        positive, index = first_target < NEVER, funnel["index"]
        time = earliest(index) - 1 - abs(durations.signed(self.gap))
        funnel.add(time=time, label=positive, label_end=index)
        self.apply_rules(funnel, timeline)
        return funnel

    def _category(self, codes: pl.Series) -> pl.Series:
        return self._starting(codes, self.target[:3])

    def _starting(self, codes: pl.Series, start: str) -> pl.Series:
        near = codes.filter(codes.str.to_uppercase().str.contains(start[:3], literal=True))
        found = [
            code
            for code in near.filter(matches(near, self.codes or ["*"]))
            if (icd := icd_of(code, any_prefix=self.codes is not None))
            if icd[0] == "icd10" and icd[1].startswith(start.replace(".", ""))
        ]
        return codes.is_in(found)
