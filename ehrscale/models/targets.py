"""What a model predicts: a risk, one of several classes, or a number.

A target knows all that depends on the type of the labels, so other code asks it and does not
test `label_type`. A new type of label needs a class here, its column in `core/schema.py`, a way to
read it in `sources/mapping/labels.py`, its metrics in `evaluation/metrics.py`, and an objective in
each learner that is to learn it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import polars as pl

from ehrscale.core.schema import LABEL_COLUMNS, LABEL_DTYPES
from ehrscale.core.terms import LabelType, has_risk_labels
from ehrscale.kernels.jit import Array


@dataclass(frozen=True)
class Target(ABC):
    """The type of a model's labels, and how they become numbers and back.

    Attributes:
        classes: The classes of the training rows, sorted. Empty unless the labels are classes.
        label_type: The name under which a store records this type.
        is_categorical: Whether labels take one of a few values, so that rows can be counted by
            label and a classifier learns them.
        metrics: Every metric that an evaluation holds, in the order in which it holds them.
        default_metric: What ranks models in tuning and in studies, unless another is named.
        unitless_metric: A metric whose scale is the same for all data, with 1 as its best.
        subgroup_metrics: The two that a report shows for each subgroup.
    """

    classes: list[str] = field(default_factory=list)

    label_type: ClassVar[LabelType]
    is_categorical: ClassVar[bool]
    metrics: ClassVar[tuple[str, ...]]
    default_metric: ClassVar[str]
    unitless_metric: ClassVar[str]
    subgroup_metrics: ClassVar[tuple[str, ...]]

    @classmethod
    def from_classes(cls, classes: Sequence[str]) -> Target:
        """Make a target of this type for some training rows.

        Args:
            classes: Their distinct labels, sorted.

        Returns:
            The target, which keeps them only if its labels are classes.
        """
        return cls()

    @property
    def predicts_risk(self) -> bool:
        """Whether a score is the probability of one outcome. Thresholds, calibration, alerts and
        comparators all need that."""
        return has_risk_labels(self.label_type)

    @property
    def label_column(self) -> str:
        """The column that holds the label in a MEDS label file and in predictions."""
        return LABEL_COLUMNS[self.label_type]

    @property
    def label_dtype(self) -> pl.DataType:
        """The type of `label_column`."""
        return LABEL_DTYPES[self.label_type]

    @property
    def class_names(self) -> list[str]:
        """The name of each encoded label, from 0 upwards. Empty if labels are not categorical."""
        return self.classes

    @property
    def output_count(self) -> int:
        """How many scores a model gives for each row."""
        return 1

    def is_known(self, labels: pl.Expr) -> pl.Expr:
        """Select the labels that a model can predict.

        Args:
            labels: As a cohort stores them.

        Returns:
            A condition that is false only for a class that training never saw.
        """
        return pl.lit(True)

    def count_informative_rows(self, rows_by_label: Sequence[int]) -> int:
        """Count the informative rows, to judge whether there are enough.

        Args:
            rows_by_label: How many rows have each label, in any order. Labels that are not
                categorical may be counted together.

        Returns:
            The rows outside the most common class, or for numbers half of all rows.
        """
        return sum(sorted(rows_by_label)[:-1])

    def encode(self, labels: pl.Series) -> Array:
        """Turn labels into numbers.

        Args:
            labels: As a cohort stores them, with no nulls.

        Returns:
            A float64 for each. A class is its position in `classes`, or -1 if it is unseen.
        """
        return labels.cast(pl.Float64).to_numpy()

    def ideal_scores(self, encoded: Array) -> list[Array]:
        """Give the scores of a model that is always right.

        Args:
            encoded: As `encode` gives them.

        Returns:
            An array for each output, with a value for each row.
        """
        return [encoded]

    def shape_scores(self, scores: Array) -> Array:
        """Give scores their usual shape.

        Args:
            scores: Flat, or with a row for each example. Of two columns for a risk, the last
                is the probability of true.

        Returns:
            A score for each row, or for class labels a row of them.
        """
        return scores[:, -1] if scores.ndim == 2 else scores

    @abstractmethod
    def predictions(self, scores: Array, threshold: float) -> dict[str, Array | pl.Series]:
        """Turn scores into the columns of a table of predictions.

        Args:
            scores: As a predictor gives them.
            threshold: The risk from which the prediction is true. Other targets ignore it.

        Returns:
            The columns by name, with the predicted value first.
        """


class BooleanTarget(Target):
    """Labels that are true or false. A score is the probability of true."""

    label_type = "boolean"
    is_categorical = True
    metrics = (
        "auroc",
        "auprc",
        "accuracy",
        "sensitivity",
        "specificity",
        "precision",
        "f1",
        "mcc",
        "brier",
        "calibration_slope",
        "observed_over_expected",
    )
    default_metric = "auroc"
    unitless_metric = "auroc"
    subgroup_metrics = ("auroc", "observed_over_expected")

    @property
    def class_names(self) -> list[str]:
        return ["false", "true"]

    def predictions(self, scores: Array, threshold: float) -> dict[str, Array | pl.Series]:
        return {
            "predicted_boolean_value": scores.astype(np.float64) >= threshold,
            "predicted_boolean_probability": scores,
        }


class ClassTarget(Target):
    """Labels that name one of several classes. A row has a probability for each class."""

    label_type = "class"
    is_categorical = True
    metrics = ("auroc", "auprc", "accuracy")
    default_metric = "auroc"
    unitless_metric = "auroc"
    subgroup_metrics = ("auroc", "accuracy")

    @classmethod
    def from_classes(cls, classes: Sequence[str]) -> Target:
        return cls(list(classes))

    @property
    def output_count(self) -> int:
        return len(self.classes)

    def is_known(self, labels: pl.Expr) -> pl.Expr:
        return labels.is_in(self.classes)

    def encode(self, labels: pl.Series) -> Array:
        positions = labels.cast(pl.Enum(self.classes), strict=False).to_physical()
        return super().encode(positions.cast(pl.Int32).fill_null(-1))

    def ideal_scores(self, encoded: Array) -> list[Array]:
        return [encoded == position for position in range(len(self.classes))]

    def shape_scores(self, scores: Array) -> Array:
        return scores if scores.ndim == 2 else scores.reshape(-1, len(self.classes))

    def predictions(self, scores: Array, threshold: float) -> dict[str, Array | pl.Series]:
        scores = self.shape_scores(scores)
        most_likely = pl.Series(self.classes).gather(np.argmax(scores, axis=1))
        probabilities = {f"probability_{name}": scores[:, i] for i, name in enumerate(self.classes)}
        return {"predicted_categorical_value": most_likely, **probabilities}


class NumberTarget(Target):
    """Labels that are numbers. A score is the predicted number."""

    label_type = "number"
    is_categorical = False
    metrics = ("rmse", "mae", "r2")
    default_metric = "rmse"
    unitless_metric = "r2"
    subgroup_metrics = ("rmse", "mae")

    def count_informative_rows(self, rows_by_label: Sequence[int]) -> int:
        # Numbers tell about as much as two classes of equal size.
        return sum(rows_by_label) // 2

    def predictions(self, scores: Array, threshold: float) -> dict[str, Array | pl.Series]:
        return {"predicted_float_value": scores}


_TARGETS: dict[LabelType, type[Target]] = {
    "boolean": BooleanTarget,
    "class": ClassTarget,
    "number": NumberTarget,
}


def target_for(label_type: LabelType, classes: Sequence[str] = ()) -> Target:
    """Make the target for a stored label type.

    Args:
        label_type: As a cohort or a model records it.
        classes: The distinct training labels, sorted. Only class labels keep them. Leave them
            out to ask only about the type, such as for its metrics.

    Returns:
        A `BooleanTarget`, a `ClassTarget` or a `NumberTarget`.

    Example:
        `target_for(model.label_type, model.classes).predictions(scores, model.threshold)`
    """
    return _TARGETS[label_type].from_classes(classes)
