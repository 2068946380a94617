"""Learners that hold their training rows in one process, and are stored as plain arrays."""

import io
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.core.errors import SpecError
from ehrscale.kernels.jit import Array
from ehrscale.models.preparation import Preparation
from ehrscale.models.spec import Learner, Predictor, Size, Target
from ehrscale.store.manifest import LearnedRule

Arrays = Mapping[str, Array]

_SHARE_OF_MEMORY = 0.6
# The rows as read, as prepared, by columns, and as the library copies them.
_BYTES_PER_CELL = 48
_DENSE_FROM = 0.05


@dataclass(frozen=True)
class Prepared:
    rows: Any  # Sparse, or dense where that is faster or needed.
    labels: Array
    target: Target
    columns: pl.DataFrame  # Those of presence follow these.
    preparation: Preparation
    hint: Array | None = None  # From the pilot.

    @property
    def sources(self) -> pl.DataFrame:
        """The stored column behind each of the rows' own."""
        return pl.concat([self.columns, self.columns[self.preparation.flagged]])

    @property
    def is_regression(self) -> bool:
        return self.target.label_type == "number"


class InMemory(Learner):
    """`fit` gives arrays, from which `predict` gives a column for each class, or one number."""

    scaled: ClassVar[bool] = True
    needs_dense: ClassVar[bool] = False
    suffix = "npz"

    @property
    def shares(self) -> int:
        """How many parts of it can be fitted side by side."""
        return 1

    @property
    def has_pilot(self) -> bool:
        """Whether it is fitted twice: first to find a `hint`, and then with it."""
        return False

    def hint(self, data: Prepared, shares: Sequence[Arrays]) -> Array:
        raise NotImplementedError

    def arranged(self, data: Prepared) -> Prepared:
        """The rows in the form that all shares work on."""
        rows = data.rows
        is_dense = self.needs_dense or rows.nnz > _DENSE_FROM * rows.shape[0] * rows.shape[1]
        return replace(data, rows=rows.toarray()) if is_dense else data

    @classmethod
    def facts(cls, arrays: Arrays, rows: csr_matrix, labels: Array) -> dict[str, float]:
        return {}

    @classmethod
    def rules(cls, arrays: Arrays, columns: pl.DataFrame) -> list[LearnedRule]:
        return []

    @abstractmethod
    def fit(self, data: Prepared, share: int) -> Arrays: ...

    @classmethod
    @abstractmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array: ...

    def check(self, size: Size, memory: int) -> None:
        dense = 24 * size.rows * size.columns * self.needs_dense
        if (needed := _BYTES_PER_CELL * size.cells + dense) > _SHARE_OF_MEMORY * memory:
            raise SpecError(
                f"model: {self.kind} holds its training rows in memory, and {size.rows:,} rows of "
                f"{size.columns:,} columns need about {needed / _SHARE_OF_MEMORY / 1e9:.1f} GB "
                f"where a worker has {memory / 1e9:.1f}. Lower model.max_columns, or use xgboost, "
                "which streams."
            )

    def prepare(
        self, values: csr_matrix, labels: Array, target: Target, columns: pl.DataFrame
    ) -> Prepared:
        preparation = Preparation.fit(values, columns, scaled=self.scaled)
        return self.arranged(
            Prepared(preparation.apply(values), labels, target, columns, preparation)
        )

    def pack(self, data: Prepared, shares: Sequence[Arrays]) -> bytes:
        """NumPy's own archive, with the shares end to end. It holds no pickle."""
        joined = {name: np.concatenate([each[name] for each in shares]) for name in shares[0]}
        content: Any = joined | {f"_{k}": v for k, v in data.preparation._asdict().items()}
        file = io.BytesIO()
        np.savez(file, _label_type=data.target.label_type, **content, allow_pickle=False)
        return file.getvalue()

    @classmethod
    def load(cls, content: bytes, threads: int) -> Predictor:
        return _Loaded(cls, dict(np.load(io.BytesIO(content), allow_pickle=False)))


@dataclass(frozen=True)
class _Loaded(Predictor):
    learner: type[InMemory]
    arrays: Arrays

    def facts(self, values: csr_matrix, labels: Array) -> dict[str, float]:
        return self.learner.facts(self.arrays, self._prepared(values), labels)

    def rules(self, columns: pl.DataFrame) -> list[LearnedRule]:
        return self.learner.rules(self.arrays, columns)

    def weights(self) -> Array | None:
        """After the columns' own weights come those of their flags for missing values."""
        found = self.arrays.get("by_column")
        return None if found is None else found[: len(found) - len(self.arrays["_flagged"])]

    def _prepared(self, values: csr_matrix) -> csr_matrix:
        return Preparation(*(self.arrays[f"_{name}"] for name in Preparation._fields)).apply(values)

    def scores(self, values: csr_matrix) -> Array:
        scores = self.learner.predict(self.arrays, self._prepared(values)).astype(np.float32)
        return scores if self.arrays["_label_type"] == "class" else scores[:, -1]


def sparse_arrays(name: str, rows: Any) -> Arrays:
    matrix = csr_matrix(rows)
    return {f"{name}_{part}": getattr(matrix, part) for part in ("data", "indices", "indptr")}


def sparse_from(name: str, arrays: Arrays, width: int) -> csr_matrix:
    data, indices, ends = (arrays[f"{name}_{part}"] for part in ("data", "indices", "indptr"))
    return csr_matrix((data, indices, ends), (len(ends) - 1, width))
