"""Learners that hold their training rows in one process, and are stored as plain arrays."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.terms import LabelType
from ehrscale.kernels.jit import Array
from ehrscale.models.archive import Arrays, pack_arrays, unpack_arrays
from ehrscale.models.predictor import Predictor
from ehrscale.models.preparation import Preparation
from ehrscale.models.spec import Learner
from ehrscale.models.targets import Target, target_for
from ehrscale.models.training import Size, Trained, Trainer, TrainingData
from ehrscale.store.parts import Parts
from ehrscale.store.records import Part
from ehrscale.store.results import LearnedRule

_SHARE_OF_MEMORY = 0.6
# The rows are held as read, as prepared, by columns, and as the library copies them.
_BYTES_PER_FILLED_CELL = 48
_BYTES_PER_DENSE_CELL = 24
# With more than this share of cells filled, scikit-learn is faster on dense rows.
_DENSE_FROM = 0.05


@dataclass(frozen=True)
class Prepared:
    """Training rows with no missing value, centred and perhaps scaled.

    Attributes:
        rows: The values of `columns`, and then indicators of which were there. A sparse matrix, a
            dense array, or whatever else the learner's `arrange` makes of them.
        labels: A float for each row: 0 or 1, the position of a class, or a number.
        target: What is predicted.
        columns: A row for each stored column that the model reads.
        preparation: How the stored values became these.
    """

    rows: Any
    labels: Array
    target: Target
    columns: pl.DataFrame
    preparation: Preparation

    @property
    def source_columns(self) -> pl.DataFrame:
        """The stored column behind each column of `rows`, indicators included."""
        return pl.concat([self.columns, self.columns[self.preparation.flagged]])

    @property
    def is_regression(self) -> bool:
        """Whether the labels are numbers."""
        return not self.target.is_categorical


class InMemory(Learner):
    """A learner that needs only `fit`, which gives arrays, and `predict`, which reads them."""

    # Whether columns are scaled to about unit variance, as well as centred.
    scaled: ClassVar[bool] = True
    # Whether `fit` always gets dense rows. Otherwise it must take both forms.
    needs_dense: ClassVar[bool] = False

    suffix = "npz"

    @abstractmethod
    def fit(self, data: Prepared, share: int) -> Arrays:
        """Learn a model, or one share of it, on a worker.

        Args:
            data: All the training rows.
            share: Which of `shares` to fit, from 0.

        Returns:
            Arrays of one or more dimensions, by name. Those of several shares are joined along
            their first axis. Names that start with `_` are kept for ehrscale.
        """

    @classmethod
    @abstractmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        """Apply a stored model.

        Args:
            arrays: What `fit` gave. The learner's settings are not at hand here.
            rows: Prepared as the training rows were, and always sparse.

        Returns:
            Rows by outputs: a probability for each class, or one number. For boolean labels, the
            last column is the risk.
        """

    @classmethod
    def facts(cls, arrays: Arrays, rows: csr_matrix, labels: Array) -> dict[str, float]:
        """Give further figures for a run's summary.

        Args:
            arrays: What `fit` gave.
            rows: A sample of the held-out rows, prepared.
            labels: Their labels, as numbers.

        Returns:
            The figures by name.
        """
        return {}

    @classmethod
    def rules(cls, arrays: Arrays, columns: pl.DataFrame) -> list[LearnedRule]:
        """Put the model into words, if the learner `gives_rules`.

        Args:
            arrays: What `fit` gave.
            columns: The model's columns, each with its description in `words`.

        Returns:
            The rules in the order in which they are tried.
        """
        return []

    @property
    def shares(self) -> int:
        """How many parts of the model can be fitted side by side."""
        return 1

    def check_size(self, size: Size, memory: int) -> None:
        """Refuse training rows that are too many, before they are read.

        Args:
            size: Their estimated size.
            memory: The worker's limit, in bytes.

        Raises:
            SpecError: If they would not fit.
        """
        needed = _BYTES_PER_FILLED_CELL * size.cells
        if self.needs_dense:
            needed += _BYTES_PER_DENSE_CELL * size.rows * size.columns
        if needed > _SHARE_OF_MEMORY * memory:
            raise SpecError(
                f"model: {self.kind} holds its training rows in memory, and {size.rows:,} rows of "
                f"{size.columns:,} columns need about {needed / _SHARE_OF_MEMORY / 1e9:.1f} GB "
                f"where a worker has {memory / 1e9:.1f}. Lower model.max_columns, or use xgboost, "
                "which streams."
            )

    def arrange(self, data: Prepared) -> Prepared:
        """Put the rows into the form that `fit` works on, once for all shares.

        Args:
            data: With sparse rows.

        Returns:
            By default the same, with dense rows if they are needed or faster.
        """
        height, width = data.rows.shape
        if self.needs_dense or data.rows.nnz > _DENSE_FROM * height * width:
            return replace(data, rows=data.rows.toarray())
        return data

    def train(self, trainer: Trainer) -> Part:
        save = partial(self._save_shares, trainer.parts)
        return trainer.fan_out(self._prepare, self.fit, self.shares, save)

    @classmethod
    def load(cls, content: bytes, threads: int) -> Predictor:
        return _ArrayPredictor(cls, unpack_arrays(content))

    def _prepare(self, data: TrainingData) -> Prepared:
        self.check_size(data.size, data.resources.memory)
        values, labels = data.read_all()
        if data.target.is_categorical and len(set(labels)) < len(data.target.class_names):
            raise DataError(
                "A class is so rare that no row of it is left to train on. Merge classes."
            )
        preparation = Preparation.fit(values, data.columns, scaled=self.scaled)
        rows = preparation.apply(values)
        return self.arrange(Prepared(rows, labels, data.target, data.columns, preparation))

    def _save_shares(self, parts: Parts, data: Prepared, shares: Sequence[Arrays]) -> Part:
        fitted = {name: np.concatenate([share[name] for share in shares]) for name in shares[0]}
        preparation = {f"_{name}": array for name, array in data.preparation._asdict().items()}
        content = pack_arrays({"_label_type": data.target.label_type, **fitted, **preparation})
        return self.save(parts, Trained(content))


def stored_target(arrays: Arrays) -> Target:
    """Find out what a stored model predicts.

    Args:
        arrays: As `predict` gets them.

    Returns:
        The target, without the names of its classes.
    """
    return target_for(cast(LabelType, str(arrays["_label_type"])))


@dataclass(frozen=True)
class _ArrayPredictor(Predictor):
    """Prepares rows, and hands them to a learner's class methods."""

    learner: type[InMemory]
    arrays: Arrays

    def scores(self, values: csr_matrix) -> Array:
        scores = self.learner.predict(self.arrays, self._prepared(values)).astype(np.float32)
        return stored_target(self.arrays).shape_scores(scores)

    def facts(self, values: csr_matrix, labels: Array) -> dict[str, float]:
        return self.learner.facts(self.arrays, self._prepared(values), labels)

    def rules(self, columns: pl.DataFrame) -> list[LearnedRule]:
        return self.learner.rules(self.arrays, columns)

    def weights(self) -> Array | None:
        if "by_column" not in self.arrays:
            return None
        weights = self.arrays["by_column"]
        return weights[: len(weights) - len(self.arrays["_flagged"])]  # The indicators come last.

    def _prepared(self, values: csr_matrix) -> csr_matrix:
        preparation = Preparation(*(self.arrays[f"_{name}"] for name in Preparation._fields))
        return preparation.apply(values)
