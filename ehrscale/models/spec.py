"""What all learners' specs share, and how labels become numbers and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import polars as pl
from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationError, model_validator
from scipy.sparse import csr_matrix

from ehrscale.core.errors import SpecError, unknown
from ehrscale.core.schema import LabelType
from ehrscale.core.spec import Count, Seed, Spec, one_of, short_for, stored_kind
from ehrscale.kernels.jit import Array
from ehrscale.models.calibration import Method, Optimum
from ehrscale.store.manifest import LearnedRule

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Feed = Callable[[], Iterator[tuple[csr_matrix, Array]]]

CLASSES: tuple[LabelType, ...] = ("boolean", "class")


class Range(Spec):
    """The values that tuning draws from."""

    low: int | float
    """The least."""
    high: int | float
    """The greatest."""
    log: bool = False
    """Draw on the log scale."""

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.low > self.high or (self.log and self.low <= 0):
            raise ValueError("`low` must lie below `high`, and with `log` above 0.")
        return self


def _as_values(given: Any) -> Any:
    return Range.model_validate(given) if isinstance(given, dict) else given


class Tuning(Spec):
    """A search with Optuna, which needs the `tune` extra. A number is short for `trials`."""

    trials: Count = 20
    """How many settings to try."""
    folds: Annotated[int, Field(ge=2, le=20)] | None = None
    """Judge by so many folds of the training rows, and not by the tuning rows."""
    space: dict[str, Annotated[Range | tuple[Any, ...], BeforeValidator(_as_values)]] = Field(
        default={}
    )
    """By setting, a list or a range. By default, the learner's main settings that you have not
    set."""


class Predictor(ABC):
    @abstractmethod
    def scores(self, values: csr_matrix) -> Array:
        """A risk or a number for each row, or a row of risks for class labels."""

    def facts(self, values: csr_matrix, labels: Array) -> dict[str, float]:
        """Numbers about the model, or about how it does on these rows."""
        return {}

    def rules(self, columns: pl.DataFrame) -> list[LearnedRule]:
        """The model itself, if it is a few rules. The columns have their `words`."""
        return []

    def weights(self) -> Array | None:
        """Each column's weight, if the model draws columns by weight."""
        return None

    def contributions(self, values: csr_matrix) -> Array | None:
        """What each cell adds to its row's log-odds, if the model can say."""
        return None

    def inputs(self, values: csr_matrix) -> csr_matrix:
        """The cells on the scale of its explanation."""
        return values

    def explanation(self) -> pl.DataFrame | None:
        """What the model expects of each column in either class, if it can say."""
        return None


class Learner(Spec):
    """Any model. `kind` names its learner."""

    kind: str
    max_columns: Count = 5000
    """Use so many of the columns that most training rows fill."""
    threshold: Annotated[float, Field(gt=0, lt=1)] | Optimum = "youden"
    """The risk from which `predicted_boolean_value` is true. Or it is chosen on the tuning rows:
    for the best sum of sensitivity and specificity (`youden`), the best `f1`, or the least
    impurity (`gini`)."""
    calibrate: Method | None = None
    """`sigmoid` or `isotonic`."""
    tune: Annotated[Tuning | None, short_for("trials", Count)] = None
    """Search for better settings."""
    seed: Seed = 0
    """Of all its draws."""

    suffix: ClassVar[str]
    is_rules: ClassVar[bool] = False  # Then with no columns it predicts the majority.
    label_types: ClassVar[tuple[LabelType, ...]] = (*CLASSES, "number")
    search_space: ClassVar[Mapping[str, Range]] = {}

    @model_validator(mode="after")
    def _check_space(self) -> Self:
        own = [name for name in type(self).model_fields if name not in Learner.model_fields]
        for name, values in self.space.items() if self.tune else ():
            if name not in own:
                raise ValueError(f"tune.space: {unknown('setting', name, own)}")
            ends = (values.low, values.high) if isinstance(values, Range) else values
            for value in ends or ["nothing"]:
                try:
                    self.changed({name: value, "tune": None})
                except ValidationError:
                    raise ValueError(f"tune.space: {name} cannot be {value}.") from None
        if self.tune and not self.space:
            raise ValueError("tune.space is missing, and this learner has none of its own.")
        return self

    @classmethod
    @abstractmethod
    def load(cls, content: bytes, threads: int) -> Predictor: ...

    @property
    def stops_early(self) -> bool:
        return False

    @property
    def space(self) -> Mapping[str, Range | tuple[Any, ...]]:
        """What tuning varies. Of the learner's own space, a setting that is given stays."""
        free = {k: v for k, v in self.search_space.items() if k not in self.model_fields_set}
        return self.tune.space if self.tune and self.tune.space else free

    def changed(self, settings: Mapping[str, Any]) -> Self:
        given = {name: getattr(self, name) for name in self.model_fields_set - {"tune"}}
        checked = self.model_validate(given | {k: v for k, v in settings.items() if k != "tune"})
        return checked.model_copy(update={"tune": self.tune})

    def counts(self, name: str) -> bool:
        """Whether a setting takes only whole numbers."""
        return "float" not in str(type(self).model_fields[name].annotation)

    def check_labels(self, label_type: LabelType) -> None:
        if label_type not in self.label_types:
            raise SpecError(f"model: {self.kind} cannot learn {label_type} labels. Try xgboost.")
        asked = self.needs_reserve("boolean", as_asked=True)
        for key in (key for key in asked if key != "tune" and label_type != "boolean"):
            raise SpecError(f"model.{key} needs labels that are true or false. Remove it.")

    def needs_reserve(self, label_type: LabelType, *, as_asked: bool = False) -> list[str]:
        """The settings that need rows which the model has not learned from."""
        needs = {"calibrate": self.calibrate, "threshold": isinstance(self.threshold, str)}
        needs = needs if label_type == "boolean" else {}
        needs["tune"] = bool(self.tune and not self.tune.folds)
        return [k for k, v in needs.items() if v and (k in self.model_fields_set or not as_asked)]

    @property
    def takes_a_reserve(self) -> bool:
        """Whether it is worth training on fewer rows to calibrate it or to choose its threshold."""
        return bool(self.calibrate) or "threshold" in self.needs_reserve("boolean", as_asked=True)

    def choose_columns(self, columns: pl.DataFrame) -> pl.DataFrame:
        """The columns that most training rows fill, in their stored order.

        A learner's time and memory grow with its columns, and rare ones carry little.
        """
        rank = pl.col("prevalence").rank("ordinal", descending=True)
        return columns.filter((pl.col("prevalence") > 0) & (rank <= self.max_columns))


AnyLearner = Annotated[SerializeAsAny[Learner], one_of(Learner, "kind")]


def learner_of(kind: str) -> type[Learner]:
    """The class of a stored model."""
    return stored_kind(Learner, kind)


@dataclass(frozen=True)
class Trained:
    content: bytes  # In a format that runs no code when it is loaded.
    rounds: int


class Streaming(Learner):
    """A learner that reads its rows in batches, as often as it needs."""

    early_stopping: Count | None
    """Stop after so many rounds with no gain on the tuning rows, and keep the best. `null` turns it
    off."""

    is_collective: ClassVar[bool] = True  # Or else one worker reads every partition.

    @property
    def stops_early(self) -> bool:
        return self.early_stopping is not None

    @abstractmethod
    def train(
        self,
        target: "Target",
        columns: pl.DataFrame,
        size: "Size",
        training: Feed,
        tuning: Feed | None,
        resources: "Resources",
        on_round: Callable[[], None],
    ) -> Trained: ...


@dataclass(frozen=True)
class Resources:
    threads: int
    memory: int  # The process's limit, in bytes.
    folder: str | None = None  # For what does not fit in it.


@dataclass(frozen=True)
class Size:
    """Estimates of the training data."""

    rows: int  # Of all members together.
    columns: int
    cells: float  # Of one member.


@dataclass(frozen=True)
class Target:
    label_type: LabelType
    classes: list[str]  # Those of the training rows, for class labels.

    def encode(self, labels: pl.Series) -> Array:
        """Labels as numbers. A class that training never saw is -1."""
        if self.label_type == "class":
            positions = labels.cast(pl.Enum(self.classes), strict=False).to_physical()
            labels = positions.cast(pl.Int32).fill_null(-1)
        return labels.cast(pl.Float64).to_numpy()

    def predictions(self, scores: Array, threshold: float) -> dict[str, Array | pl.Series]:
        if self.label_type == "boolean":
            return {
                "predicted_boolean_value": scores.astype(np.float64) >= threshold,
                "predicted_boolean_probability": scores,
            }
        if self.label_type == "number":
            return {"predicted_float_value": scores}
        scores = scores.reshape(-1, len(self.classes))
        return {
            "predicted_categorical_value": pl.Series(self.classes).gather(
                np.argmax(scores, axis=1)
            ),
            **{f"probability_{name}": scores[:, i] for i, name in enumerate(self.classes)},
        }
