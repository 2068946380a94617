"""What all learners' specs share, and how labels become numbers and back."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import polars as pl
from pydantic import Field

from ehrscale.kernels.jit import Array
from ehrscale.schema import LabelType
from ehrscale.spec import Seed, Spec


class Learner(Spec):
    kind: str
    max_columns: Annotated[int, Field(ge=1)] = 5000
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    seed: Seed = 0

    def choose_columns(self, columns: pl.DataFrame) -> pl.DataFrame:
        """The columns that most training rows fill, in their stored order.

        A learner's time and memory grow with its columns, and rare ones carry little.
        """
        rank = pl.col("prevalence").rank("ordinal", descending=True)
        return columns.filter((pl.col("prevalence") > 0) & (rank <= self.max_columns))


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
                "predicted_boolean_value": scores >= threshold,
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
