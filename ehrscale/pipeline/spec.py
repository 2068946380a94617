"""The spec of a whole pipeline."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, SerializeAsAny, model_validator

from ehrscale.cohorts import Cohort, Labels
from ehrscale.features.base import AnyFamily
from ehrscale.models import Learner, XGBoost
from ehrscale.sources import Source
from ehrscale.spec import Name, Spec, one_of
from ehrscale.subjects import BUCKETS

Stage = Literal["events", "cohort", "features", "model"]
STAGES: tuple[Stage, ...] = ("events", "cohort", "features", "model")


def _power_of_two(count: int) -> int:
    if count & (count - 1):
        raise ValueError(f"{count} is not a power of two. Try {1 << count.bit_length()}.")
    return count


class Pipeline(Spec):
    name: Name
    events: Annotated[SerializeAsAny[Source], one_of(Source, "format")]
    cohort: Annotated[Labels | None, one_of(Cohort, "kind")] = None
    features: dict[Name, AnyFamily] = Field(default={})
    model: Annotated[XGBoost | None, one_of(Learner, "kind")] = None
    partitions: Annotated[int, Field(ge=1, le=BUCKETS), AfterValidator(_power_of_two)] | None = None

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if self.features and not self.cohort:
            raise ValueError("`features` needs a `cohort`, which says who is predicted when.")
        if self.model and not self.features:
            raise ValueError("`model` needs at least one block under `features`.")
        return self

    def until(self, stage: Stage) -> "Pipeline":
        """The pipeline without the stages after this one."""
        later = STAGES[STAGES.index(stage) + 1 :]
        return Pipeline(**{key: getattr(self, key) for key in self.model_fields_set - set(later)})
