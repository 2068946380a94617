"""An adverse drug event's ICD-10 code against its siblings (Bagattini et al. 2019)."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import polars as pl
from pydantic import AfterValidator

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.derived import Derived, Take, index_rows
from ehrscale.cohorts.inputs import Coverage
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core import durations
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.globs import matches
from ehrscale.core.spec import Count, OneOrMore, SignedDuration
from ehrscale.core.times import earliest
from ehrscale.core.vocabularies import icd_of, split_code
from ehrscale.kernels.timeline import NEVER
from ehrscale.store.records import AttritionStep


def _icd10(code: str) -> str:
    if not re.fullmatch(r"[A-Z]\d[0-9A-Z]\.?[0-9A-Z]{1,4}", code.upper()):
        raise ValueError(f"'{code}' is no ICD-10 code below a category. Write it as I95.2.")
    return code.upper()


class AdverseDrugEvent(Derived):
    """One row for each subject with a diagnosis in the target's three-character category. It is
    positive if the subject ever has the target, and negative with only other codes of the
    category."""

    kind: Literal["adverse_drug_event"] = "adverse_drug_event"
    target: Annotated[str, AfterValidator(_icd10)]
    """The ICD-10 code of the adverse event, such as `I95.2`. Longer codes below it count too."""
    codes: OneOrMore[str] | None = None
    """Globs of the codes that are diagnoses, such as `DX//*`. By default, those with no prefix or
    one that suggests ICD."""
    take: Literal["first", "earliest", "last"] = "first"
    """Which diagnosis of the category is a subject's index. With `first` (or `earliest`), the
    length of a history says nothing of the label. `last` is as in Bagattini et al. 2019."""
    gap: SignedDuration = "0"
    """Predict so long, and one microsecond, before the index, or before its day if it has only a
    date."""
    min_positives: Count = 50
    """Stop the run if fewer subjects than this have the target."""

    @property
    def category(self) -> str:
        """The target's first three characters, such as `I95`."""
        return self.target[:3]

    def check_codes(self, codes: pl.Series) -> None:
        is_target = self._is_under(codes, self.target)
        is_sibling = self._is_under(codes, self.category) & ~is_target
        if not (is_target.any() and is_sibling.any()):
            lacking = f"another code of {self.category}" if is_target.any() else self.target
            raise SpecError(
                f"cohort.target: no event has {lacking}. Check the code, and set `codes` to a glob "
                "such as 'DX//*' if diagnoses have a prefix that does not suggest ICD."
            )

    def derive(self, timeline: Timeline, coverage: Coverage) -> Candidates:
        diagnoses = timeline.with_codes(self._is_under(timeline.codes, self.category))
        targets = timeline.with_codes(self._is_under(timeline.codes, self.target))
        take: Take = "last" if self.take == "last" else "first"
        candidates = index_rows(f"diagnoses of {self.category}", diagnoses, take)
        index = candidates["index"]
        candidates.add(
            time=earliest(index) - 1 - abs(durations.signed_microseconds(self.gap)),
            label=targets.first_ever(candidates["subject"]) < NEVER,
            label_end=index,
        )
        self.apply_rules(candidates, timeline)
        return candidates

    def check_counts(self, attrition: Sequence[AttritionStep], positives: int) -> None:
        if positives < self.min_positives:
            raise DataError(
                f"The cohort has {positives:,} positives, too few to learn {self.target} from. "
                f"Choose another target, or lower cohort.min_positives (now {self.min_positives})."
            )

    def defining_globs(self, codes: pl.Series) -> list[str]:
        return [*super().defining_globs(codes), *self.barred_globs(codes)]

    def barred_globs(self, codes: pl.Series) -> list[str]:
        in_category = codes.filter(self._is_under(codes, self.category))
        return sorted({f"{prefix}{leaf[:3]}*" for prefix, leaf in map(split_code, in_category)})

    def outcome_in_words(self, describe: Callable[[str], str]) -> str:
        return f"{self.target}, against other diagnoses of {self.category}"

    def _is_under(self, codes: pl.Series, ancestor: str) -> pl.Series:
        """Whether each code is a diagnosis at or below an ICD-10 code of the category."""
        # Only the few codes that could match are parsed.
        likely = codes.filter(codes.str.to_uppercase().str.contains(self.category, literal=True))
        below = []
        for code in likely.filter(matches(likely, self.codes or ["*"])):
            system, leaf = icd_of(code, any_prefix=self.codes is not None) or ("", "")
            if system == "icd10" and leaf.startswith(ancestor.replace(".", "")):
                below.append(code)
        return codes.is_in(below)
