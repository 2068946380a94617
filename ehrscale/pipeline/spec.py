"""The spec of a whole pipeline."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ehrscale.cohorts.base import AnyCohort
from ehrscale.errors import SpecError, unknown
from ehrscale.features.base import AnyFamily
from ehrscale.models.spec import AnyLearner
from ehrscale.schema import LabelType
from ehrscale.sources.base import AnySource
from ehrscale.spec import Name, OneOrMore, Spec
from ehrscale.subjects import BUCKETS

Stage = Literal["events", "cohort", "features", "model"]
STAGES: tuple[Stage, ...] = ("events", "cohort", "features", "model")


def _power_of_two(count: int) -> int:
    if count & (count - 1):
        raise ValueError(f"{count} is not a power of two. Try {1 << count.bit_length()}.")
    return count


class Fitted(Spec):
    """A stored version whose features and model are applied as they are."""

    version: str
    # At another hospital, an id that the fit also had is somebody else.
    other_subjects: bool = False


def _as_fitted(given: object) -> object:
    return {"version": given} if isinstance(given, str) else given


class Pipeline(Spec):
    name: Name
    events: AnySource
    cohort: AnyCohort | None = None
    features: dict[Name, AnyFamily] = Field(default={})
    model: AnyLearner | None = None
    comparators: OneOrMore[str] = ()
    fitted: Annotated[Fitted | None, BeforeValidator(_as_fitted)] = None
    partitions: Annotated[int, Field(ge=1, le=BUCKETS), AfterValidator(_power_of_two)] | None = None

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if self.fitted and (self.features or self.model):
            raise ValueError("`fitted` brings its own features and model. Remove these.")
        if self.fitted and self.cohort and self.cohort.makes_splits:
            raise ValueError(
                "with `fitted`, nothing is learned. Remove `cohort.splits` and its kin."
            )
        if (self.features or self.fitted) and not self.cohort:
            key = "fitted" if self.fitted else "features"
            raise ValueError(f"`{key}` needs a `cohort`, which says who is predicted when.")
        if self.model and not self.features:
            raise ValueError("`model` needs at least one block under `features`.")
        for name in self.comparators:
            if not self.cohort or name not in self.cohort.attributes:
                raise ValueError(
                    f"`comparators` names '{name}', which `cohort.attributes` does not."
                )
        return self

    def check_comparators(self, label_type: LabelType | None) -> None:
        if self.comparators and label_type != "boolean":
            raise SpecError("`comparators` needs labels that are true or false. Remove it.")

    def until(self, stage: Stage) -> "Pipeline":
        """The pipeline without the stages after this one."""
        if stage not in STAGES:
            raise SpecError(f"until: {unknown('stage', stage, STAGES)}")
        later: list[str] = list(STAGES[STAGES.index(stage) + 1 :])
        later += ["fitted"] if "features" in later else []
        later += ["comparators"] if later else []
        return Pipeline(**{key: getattr(self, key) for key in self.model_fields_set - set(later)})
