"""The base of all learners: their shared options, and the two methods that each must have."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, get_args

import polars as pl
from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from ehrscale.core.errors import SpecError, unknown_name_message
from ehrscale.core.spec import Count, Seed, Spec, is_built_in, one_of, short_for, stored_kind
from ehrscale.core.terms import LabelType
from ehrscale.models.calibration import CalibrationMethod, ThresholdCriterion
from ehrscale.models.predictor import Predictor
from ehrscale.models.search_space import Domain, Range, Tuning
from ehrscale.models.targets import Target, target_for
from ehrscale.models.training import Trained, Trainer
from ehrscale.store.parts import Parts
from ehrscale.store.records import Part

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_RiskOrCriterion = Annotated[float, Field(gt=0, lt=1)] | ThresholdCriterion

CATEGORICAL_LABELS: tuple[LabelType, ...] = ("boolean", "class")


def _as_threshold(given: Any) -> Any:
    """One message in place of a fault for each branch of the union."""
    try:
        return TypeAdapter(_RiskOrCriterion).validate_python(given)
    except ValidationError:
        raise ValueError("give a risk above 0 and below 1, or youden, f1 or gini.") from None


Threshold = Annotated[_RiskOrCriterion, BeforeValidator(_as_threshold)]


class Learner(Spec):
    """The keys that every model takes. `kind` names its learner."""

    kind: str
    max_columns: Count = 5000
    """The most feature columns that the model reads. It takes those that are filled in the most
    training rows. Lower it to save time and memory."""
    threshold: Threshold = "youden"
    """The risk from which `predicted_boolean_value` is true. Give a number, or have it chosen on
    the tuning rows. `youden` gives the best sum of sensitivity and specificity. `f1` gives the best
    F1, for when false alerts are costly. `gini` gives the two purest groups, as a tree would."""
    calibrate: CalibrationMethod | None = None
    """Correct the risks on the tuning rows, so that they match observed rates. `sigmoid` fits a
    slope and an intercept, and suits few rows. `isotonic` fits any rising curve, and needs about a
    thousand. `null` leaves the risks as they are."""
    tune: Annotated[Tuning | None, short_for("trials", Count)] = None
    """Search for better settings before the final fit. A number is short for so many `trials`."""
    seed: Seed = 0
    """Seeds every random choice in training and tuning, so that a run can be repeated."""

    # The ending of the stored model's file name.
    suffix: ClassVar[str]
    # The labels that it can learn.
    label_types: ClassVar[tuple[LabelType, ...]] = get_args(LabelType)
    # What `tune` varies if it is given no `space`.
    search_space: ClassVar[Mapping[str, Range]] = {}
    # Whether its predictor has `rules`. Such a model needs no column: it has one rule for all rows.
    gives_rules: ClassVar[bool] = False
    # Whether it gives risks by itself, and from the columns that any other learner would choose.
    can_join_ensemble: ClassVar[bool] = True

    @abstractmethod
    def train(self, trainer: Trainer) -> Part:
        """Fit a model and store it. This runs in the client, and sends the work to the workers.

        Args:
            trainer: Runs functions beside the training rows.

        Returns:
            The stored model, from `save`.
        """

    @classmethod
    @abstractmethod
    def load(cls, content: bytes, threads: int) -> Predictor:
        """Read a stored model.

        Args:
            content: The file that `train` stored.
            threads: How many its scoring may use.

        Returns:
            The model, ready to score rows.
        """

    @classmethod
    def loading_classes(cls, settings: Mapping[str, Any]) -> list[type[Learner]]:
        """List the learners whose code scores a stored model, for reuse keys.

        Args:
            settings: The model's, as its manifest holds them.

        Returns:
            This class, and those of any models that it holds.
        """
        return [cls]

    def save(self, parts: Parts, trained: Trained) -> Part:
        """Store a model, from a worker.

        Args:
            parts: The trainer's.
            trained: The model.

        Returns:
            Its file, whose `rows` are the model's rounds.
        """
        return parts.write_bytes("models", self.suffix, trained.content, rows=trained.rounds)

    def check_labels(self, label_type: LabelType) -> None:
        """Refuse labels that it cannot learn, before any work is done.

        Args:
            label_type: The cohort's.

        Raises:
            SpecError: If the learner, or an option that was set, does not suit these labels.
        """
        if label_type not in self.label_types:
            raise SpecError(f"model: {self.kind} cannot learn {label_type} labels. Try xgboost.")
        requested = self._requested_risk_options()
        if "threshold" in self.model_fields_set:
            requested.append("threshold")
        if requested and not target_for(label_type).predicts_risk:
            raise SpecError(f"model.{requested[0]} needs labels that are true or false. Remove it.")

    def choose_columns(self, columns: pl.DataFrame) -> pl.DataFrame:
        """Choose the model's inputs. Time and memory grow with them, and rare ones carry little.

        Args:
            columns: All the stored columns, with their `prevalence` in the training rows.

        Returns:
            The `max_columns` most prevalent, in their stored order.
        """
        rank = pl.col("prevalence").rank("ordinal", descending=True)
        return columns.filter((pl.col("prevalence") > 0) & (rank <= self.max_columns))

    @property
    def runs_users_code(self) -> bool:
        """Whether scoring its model runs code that a user can edit after the model is stored."""
        return not is_built_in(type(self))

    @property
    def stops_early(self) -> bool:
        """Whether training watches the tuning rows to know when to stop."""
        return False

    @property
    def chooses_threshold(self) -> bool:
        """Whether the threshold is to be found from data, and is not given as a number."""
        return isinstance(self.threshold, str)

    @property
    def adjusts_on_unseen_rows(self) -> bool:
        """Whether its risks or threshold are worth keeping some training rows back for.

        Calibration is, and so is a criterion that the user named. A default threshold is not.
        """
        return bool(self.calibrate or self._requested_risk_options())

    def options_needing_tuning_rows(self, target: Target) -> list[str]:
        """Name the options that the user set and that cannot do without tuning rows.

        With too few such rows these are errors, whereas a default is skipped.

        Args:
            target: What is predicted.

        Returns:
            Some of `calibrate`, `threshold` and `tune`, in that order.
        """
        options = self._requested_risk_options() if target.predicts_risk else []
        if self.tune and not self.tune.folds:
            options.append("tune")
        return options

    @property
    def tuning_space(self) -> Mapping[str, Domain]:
        """What tuning varies: `tune.space`, or else the `search_space` that the user left unset."""
        if self.tune and self.tune.space:
            return self.tune.space
        return {
            name: domain
            for name, domain in self.search_space.items()
            if name not in self.model_fields_set
        }

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Make a variant for a tuning trial.

        Args:
            settings: New values for some options. They are validated.

        Returns:
            A copy with those values and the same `tune`.
        """
        # `tune` is put back afterwards, since validating it makes variants in turn.
        given = {name: getattr(self, name) for name in self.model_fields_set - {"tune"}}
        variant = self.model_validate(given | dict(settings))
        return variant.model_copy(update={"tune": self.tune})

    def _requested_risk_options(self) -> list[str]:
        """Of the options that are fitted to a model's risks, those that the user set."""
        options = []
        if self.calibrate and "calibrate" in self.model_fields_set:
            options.append("calibrate")
        if self.chooses_threshold and "threshold" in self.model_fields_set:
            options.append("threshold")
        return options

    @model_validator(mode="after")
    def _check_tuning_space(self) -> Self:
        if not self.tune:
            return self
        if not self.tuning_space:
            raise ValueError("tune.space is missing, and this learner has none of its own.")
        tunable = [name for name in type(self).model_fields if name not in Learner.model_fields]
        for name, domain in self.tuning_space.items():
            if name not in tunable:
                raise ValueError(f"tune.space: {unknown_name_message('setting', name, tunable)}")
            values = (domain.low, domain.high) if isinstance(domain, Range) else domain
            if not values:
                raise ValueError(f"tune.space: {name} cannot be nothing.")
            for value in values:
                try:
                    self.with_settings({name: value})
                except ValidationError:
                    raise ValueError(f"tune.space: {name} cannot be {value}.") from None
        return self


AnyLearner = Annotated[SerializeAsAny[Learner], one_of(Learner, "kind")]


def learner_of(kind: str) -> type[Learner]:
    """Find the class that can load a stored model.

    Args:
        kind: As the model's spec records it.

    Returns:
        A built-in learner, or one from a plugin that has been loaded.

    Raises:
        StoreError: If there is neither.
    """
    return stored_kind(Learner, kind)
