"""Gradient-boosted trees.

XGBoost reads an absent sparse cell as missing and a dense 0 as a value, so it is given
sparse rows always. It is imported late, because that takes a second.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import numpy as np
import polars as pl
from pydantic import Field
from scipy.sparse import csr_matrix, vstack

from ehrscale.core.spec import Count, Share
from ehrscale.kernels.jit import Array
from ehrscale.models.spec import (
    Feed,
    Learner,
    Predictor,
    Range,
    Resources,
    Size,
    Streaming,
    Target,
    Trained,
)

Penalty = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_MOST_ROUNDS_WITH_TUNING = 2000
_ROUNDS_WITHOUT_TUNING = 200
# Few rows gain from tiny steps. Many need none to keep from overfitting, and would take thousands.
_RATE_BY_ROWS = (5000, 10_000, 100_000, 400_000, 1_600_000), (0.025, 0.05, 0.05, 0.1, 0.2)
# Below this, threads mostly wait for each other, and on a busy machine they wait long.
_CELLS_WORTH_THREADS = 300_000
# XGBoost keeps a sparse matrix twice, by rows and by columns.
_BYTES_PER_CELL = 13
_SHARE_FOR_THE_MATRIX = 0.35
_OBJECTIVES = {
    "boolean": "binary:logistic",
    "class": "multi:softprob",
    "number": "reg:squarederror",
}


class XGBoost(Streaming):
    """Shallow, slow, column-sampled trees. Classes are not reweighted, so risks stay calibrated."""

    kind: Literal["xgboost"] = "xgboost"
    rounds: Count | None = None
    """The most trees. By default 2,000, or 200 without early stopping."""
    early_stopping: Count | None = 50
    learning_rate: Share | None = None
    """By default 0.025 up to 5,000 training rows, 0.05 from 10,000 to 100,000, and 0.2 at 1.6M."""
    max_depth: Annotated[int, Field(ge=1, le=12)] = 4
    """Of a tree."""
    min_child_weight: Penalty = 1
    """The least hessian of a leaf."""
    subsample: Share = 0.8
    """The share of rows that a tree sees."""
    colsample_bytree: Share | None = None
    """The share of columns that a tree sees. By default 0.2, but at least 50 columns."""
    colsample_bynode: Share = 1
    """The share of those that a split sees."""
    reg_lambda: Penalty = 10
    """The L2 penalty on leaves."""
    reg_alpha: Penalty = 0
    """The L1 penalty."""
    gamma: Penalty = 0
    """The least gain of a split."""
    max_bin: Annotated[int, Field(ge=2, le=1024)] = 64
    """The most bins of a column."""
    scale_pos_weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The weight of a positive row."""

    on_disk: bool | None = None
    """Keep the matrix in a temporary folder (`TMPDIR`, or a worker's local directory). By default,
    if it needs over 35% of the memory limit."""

    suffix = "ubj"  # XGBoost's binary JSON.
    search_space = {
        "max_depth": Range(low=2, high=8),
        "learning_rate": Range(low=0.02, high=0.3, log=True),
        "min_child_weight": Range(low=0.5, high=20, log=True),
        "colsample_bytree": Range(low=0.05, high=1, log=True),
        "reg_lambda": Range(low=0.3, high=100, log=True),
    }

    def train(
        self,
        target: Target,
        columns: pl.DataFrame,
        size: Size,
        training: Feed,
        tuning: Feed | None,
        resources: Resources,
        on_round: Callable[[], None],
    ) -> Trained:
        """Train on streamed batches. Inside a collective, each member feeds its own share."""
        too_large = size.cells * _BYTES_PER_CELL > resources.memory * _SHARE_FOR_THE_MATRIX
        if not (too_large if self.on_disk is None else self.on_disk):
            return self._train(target, size, training, tuning, resources.threads, on_round, None)
        with TemporaryDirectory(prefix="ehrscale-", dir=resources.folder) as folder:
            cache = os.path.join(folder, "matrix")
            return self._train(target, size, training, tuning, resources.threads, on_round, cache)

    def _train(
        self,
        target: Target,
        size: Size,
        training: Feed,
        tuning: Feed | None,
        threads: int,
        on_round: Callable[[], None],
        cache: str | None,
    ) -> Trained:
        import xgboost

        class Batches(xgboost.DataIter):
            def __init__(self) -> None:
                super().__init__(cache_prefix=cache, on_host=False)
                self.reset()

            def reset(self) -> None:
                self._batches = _at_least_one(training(), size.columns)

            def next(self, input_data: Callable[..., None]) -> bool:
                batch = next(self._batches, None)
                if batch:
                    input_data(data=batch[0], label=batch[1])
                return batch is not None

        class Reporter(xgboost.callback.TrainingCallback):
            def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
                on_round()
                return False

        kind = xgboost.ExtMemQuantileDMatrix if cache else xgboost.QuantileDMatrix
        rows = kind(Batches(), max_bin=self.max_bin, nthread=threads)
        if size.cells < _CELLS_WORTH_THREADS:
            threads = 1
        watched = []
        if tuning:
            # Scoring a sparse QuantileDMatrix each round takes ten times as long as the round.
            values, labels = zip(*_at_least_one(tuning(), size.columns), strict=True)
            matrix = xgboost.DMatrix(vstack(values), np.concatenate(labels), nthread=threads)
            watched.append((matrix, "tuning"))
            del values
        booster = xgboost.train(
            self._parameters(target, size) | {"nthread": threads},
            rows,
            self.rounds or (_MOST_ROUNDS_WITH_TUNING if tuning else _ROUNDS_WITHOUT_TUNING),
            evals=watched,
            early_stopping_rounds=self.early_stopping if tuning else None,
            callbacks=[Reporter()],
            verbose_eval=False,
        )
        if tuning:
            booster = booster[: booster.best_iteration + 1]
        return Trained(bytes(booster.save_raw("ubj")), booster.num_boosted_rounds())

    def _parameters(self, target: Target, size: Size) -> dict[str, Any]:
        ours = {*Learner.model_fields, "rounds", "early_stopping", "on_disk"} - {"seed"}
        parameters = self.model_dump(exclude=ours, exclude_none=True)
        del parameters["kind"]  # A spec always shows its tag.
        # Sampling pays among many alike columns. Among few, it hides the one that matters.
        parameters.setdefault("colsample_bytree", min(max(0.2, 50 / size.columns), 1))
        parameters.setdefault("learning_rate", np.interp(size.rows, *_RATE_BY_ROWS).item())
        if target.label_type == "class":
            parameters["num_class"] = len(target.classes)
        return parameters | {"objective": _OBJECTIVES[target.label_type], "tree_method": "hist"}

    @classmethod
    def load(cls, content: bytes, threads: int) -> Predictor:
        import xgboost

        return Boosted(xgboost.Booster({"nthread": threads}, model_file=bytearray(content)))


@dataclass(frozen=True)
class Boosted(Predictor):
    booster: Any

    def scores(self, values: csr_matrix) -> Array:
        return np.asarray(self.booster.inplace_predict(values))

    def contributions(self, values: csr_matrix) -> Array:
        import xgboost

        return np.asarray(self.booster.predict(xgboost.DMatrix(values), pred_contribs=True))[
            ..., :-1
        ]


def _at_least_one(
    batches: Iterator[tuple[csr_matrix, Array]], width: int
) -> Iterator[tuple[csr_matrix, Array]]:
    """A member of a collective with no batch at all would fail every member."""
    yield next(batches, (csr_matrix((0, width), dtype=np.float32), np.empty(0)))
    yield from batches
