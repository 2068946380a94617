"""The spec of a whole pipeline."""

from collections.abc import Container
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from ehrscale.cohorts.base import AnyCohort
from ehrscale.core.errors import SpecError, unknown_name_message
from ehrscale.core.locations import absolute
from ehrscale.core.plugins import load_plugin
from ehrscale.core.spec import Name, OneOrMore, Spec, short_for
from ehrscale.core.subjects import BUCKETS
from ehrscale.core.terms import LabelType, has_risk_labels
from ehrscale.features.base import AnyFamily
from ehrscale.models.spec import AnyLearner
from ehrscale.sources import Stored
from ehrscale.sources.base import AnySource

Stage = Literal["events", "cohort", "features", "model"]
STAGES: tuple[Stage, ...] = ("events", "cohort", "features", "model")


def _power_of_two(count: int) -> int:
    if count & (count - 1):
        raise ValueError(f"{count} is not a power of two. Try {1 << count.bit_length()}.")
    return count


def _loaded(plugin: object) -> str:
    """This key comes first, so that the others can name what its modules define."""
    name = absolute(plugin) if str(plugin).endswith(".py") else str(plugin)
    load_plugin(name)
    return name


def _require_events_or_features_from(schema: dict[str, Any]) -> None:
    """Tell editors what `Pipeline` checks for itself."""
    schema["required"].remove("events")
    schema["anyOf"] = [{"required": ["events"]}, {"required": ["features_from"]}]


class Fitted(Spec):
    """A stored version whose features and model are applied as they are."""

    version: str
    """The version to apply, as `NAME`, `NAME@N` or `NAME@TAG`. It may stand alone, as in
    `fitted: NAME@3`."""
    other_subjects: bool = False
    """Whether an id that the fit also had is somebody else here, as at another hospital. If not,
    such a subject keeps the split that it had in the fit."""


class Pipeline(Spec):
    """A pipeline file. A run ends at the last stage that it gives."""

    model_config = ConfigDict(json_schema_extra=_require_events_or_features_from)

    name: Name
    """Versions are numbered under this name. Letters, digits, `_`, `-` and `.`."""
    plugins: OneOrMore[Annotated[str, BeforeValidator(_loaded)]] = ()
    """Python files or installed modules with your own families, learners, cohorts or sources.
    Their code is run when the pipeline is read."""
    events: AnySource
    """Where the events come from."""
    cohort: AnyCohort | None = None
    """Who is predicted when, with which label."""
    features: dict[Name, AnyFamily] = Field(default={})
    """Blocks of features, by name."""
    model: AnyLearner | None = None
    """The learner to train on the features, and its settings."""
    comparators: OneOrMore[str] = ()
    """Attributes of the cohort that hold existing scores, to set the model against."""
    fitted: Annotated[Fitted | None, short_for("version", str)] = None
    """In place of `features` and `model`: a stored version to apply to this data."""
    features_from: str | None = None
    """In place of `events`, `cohort` and `features`: a stored version whose rows and features the
    `model` is trained on, as `NAME`, `NAME@N` or `NAME@TAG`."""
    partitions: Annotated[int, Field(ge=1, le=BUCKETS), AfterValidator(_power_of_two)] | None = None
    """How many partitions to divide the cohort into: a power of two. By default a partition holds
    up to about 3M events and 1M prediction rows. No result depends on it."""

    @model_validator(mode="before")
    @classmethod
    def _take_events_with_features(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("features_from") and "events" not in given:
            return given | {"events": {"format": "stored", "version": given["features_from"]}}
        return given

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if self.features_from:
            others = self.cohort or self.features or self.fitted or self.partitions
            if others or self.events != Stored(format="stored", version=self.features_from):
                raise ValueError(
                    "`features_from` brings its own events, cohort and features. Give only `model` "
                    "and `comparators` beside it."
                )
            if not self.model:
                raise ValueError("`features_from` needs a `model` to train on them.")
            return self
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
        self.check_comparator_names(self.cohort.attributes if self.cohort else ())
        return self

    def check_comparator_names(self, attributes: Container[str]) -> None:
        """Refuse a comparator that the cohort does not have.

        Args:
            attributes: The names of the cohort's attributes.
        """
        for name in self.comparators:
            if name not in attributes:
                raise SpecError(
                    f"`comparators` names '{name}', which `cohort.attributes` does not."
                )

    def check_comparators(self, label_type: LabelType | None) -> None:
        """Refuse comparators beside labels that an existing score cannot be judged by.

        Args:
            label_type: That of the cohort, once it is built.
        """
        if self.comparators and not has_risk_labels(label_type):
            raise SpecError("`comparators` needs labels that are true or false. Remove it.")

    def until(self, stage: Stage) -> Pipeline:
        """Cut the pipeline short.

        Args:
            stage: The last stage to keep: `events`, `cohort`, `features` or `model`.

        Returns:
            The pipeline without the stages after that.
        """
        if stage not in STAGES:
            raise SpecError(f"until: {unknown_name_message('stage', stage, STAGES)}")
        later: set[str] = set(STAGES[STAGES.index(stage) + 1 :])
        if "features" in later:
            later.add("fitted")
        if "model" in later:
            later |= {"comparators", "features_from"}
        return Pipeline(**{key: getattr(self, key) for key in self.model_fields_set - later})
