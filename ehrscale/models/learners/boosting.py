"""Gradient-boosted trees. XGBoost is imported late, because that takes a second."""

import math
import os
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from scipy.sparse import csr_matrix
lazy import xgboost

from ehrscale.core.spec import Count, Share
from ehrscale.kernels.jit import Array
from ehrscale.models.learners.quantised import BYTES_PER_CELL, Quantised, Quantiser, on_all_workers
from ehrscale.models.predictor import Predictor
from ehrscale.models.search_space import Range
from ehrscale.models.spec import Learner, Positive
from ehrscale.models.streaming import Streaming
from ehrscale.models.targets import BooleanTarget, ClassTarget, NumberTarget, Target
from ehrscale.models.training import (
    ALL_ROWS,
    SHARE_FOR_MATRICES,
    OnRound,
    Size,
    Trained,
    TrainingData,
    Undersampling,
)

Penalty = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_MOST_ROUNDS_WITH_TUNING = 2000
_ROUNDS_WITHOUT_TUNING = 200
# The default learning rate is interpolated between these points. Few rows gain from tiny steps.
# Many rows do not overfit with larger ones, and would otherwise take thousands of rounds.
_RATE_BY_ROWS = {5000: 0.025, 10_000: 0.05, 100_000: 0.05, 400_000: 0.1, 1_600_000: 0.2}
_RATE_BY_ROWS_IF_UNDERSAMPLED = {60_000: 0.05, 120_000: 0.1, 400_000: 0.1, 1_600_000: 0.2}
# No label is cut to fewer rows than this. Few rows are quick to learn from, and each counts.
_FEWEST_UNDERSAMPLED_ROWS = 50_000
# With so many rows, coarser bins lose nothing that can be measured, and fit the processor's cache.
_ROWS_FOR_COARSE_BINS = 50_000
# Below this, threads mostly wait for each other, and on a busy machine they wait long.
_CELLS_WORTH_THREADS = 300_000
_OBJECTIVES: dict[type[Target], str] = {
    BooleanTarget: "binary:logistic",
    ClassTarget: "multi:softprob",
    NumberTarget: "reg:squarederror",
}
# All other options go to XGBoost under their own names.
_OURS = {"rounds", "early_stopping", "majority_ratio", "on_disk"}
_NOT_PASSED_ON = {*Learner.model_fields, *_OURS} - {"seed"}


class XGBoost(Streaming):
    """Gradient-boosted trees that are shallow, learn slowly and sample their columns, as suits wide
    and sparse data. Classes are not reweighted, so risks stay calibrated."""

    kind: Literal["xgboost"] = "xgboost"
    rounds: Count | None = None
    """The most boosting rounds, each of which adds a tree. By default 2,000, or 200 without early
    stopping."""
    early_stopping: Count | None = 50
    learning_rate: Share | None = None
    """How much of each tree's correction is kept. A lower rate overfits less and needs more rounds.
    By default 0.025 up to 5,000 training rows, 0.05 from 10,000 to 100,000, and 0.2 at 1.6M.
    Where `majority_ratio` has left rows out, it reaches 0.1 at 120,000."""
    max_depth: Annotated[int, Field(ge=1, le=12)] = 4
    """The most splits between a tree's root and a leaf. Deeper trees find interactions of more
    columns, and need more rows."""
    min_child_weight: Penalty = 1
    """The least total weight (hessian) of a leaf, where a row with the risk p weighs p(1 - p).
    Raise it against leaves that fit a few rows."""
    majority_ratio: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = 4
    """With labels that are true or false, learn from about so many rows of the commoner label for
    each row of the rarer, but from at least 50,000. They are drawn at random, and risks are
    corrected for the draw. `null` learns from every row, which takes longer."""
    subsample: Share | None = None
    """The share of the training rows that is drawn for each tree. By default 0.8, or 1 where
    `majority_ratio` has left rows out."""
    colsample_bytree: Share | None = None
    """The share of the columns that is drawn for each tree. By default 0.2, but at least 50
    columns."""
    colsample_bynode: Share = 1
    """The share of a tree's columns that is drawn for each split."""
    reg_lambda: Penalty = 10
    """The L2 penalty on the leaves' values. Raise it to shrink small leaves more."""
    reg_alpha: Penalty = 0
    """The L1 penalty on the leaves' values. Raise it to set weak leaves to 0."""
    gamma: Penalty = 0
    """The least fall in the loss for which a split is made. Raise it for smaller trees."""
    max_bin: Annotated[int, Field(ge=2, le=1024)] | None = None
    """The most bins into which a column's values are sorted. More allow finer cuts, and are
    slower. By default 64, and 32 from 50,000 training rows."""
    scale_pos_weight: Positive | None = None
    """How many negative rows a positive row counts for, in training and in early stopping.
    Anything but 1 skews the risks, so use it with `calibrate`."""

    on_disk: bool | None = None
    """Keep the training matrix in a temporary folder (`TMPDIR`, or a worker's local directory),
    which is slower but saves memory. By default, only if it needs over 35% of the memory limit."""

    suffix = "ubj"  # XGBoost's binary JSON.
    is_collective = True
    search_space = {
        "max_depth": Range(low=2, high=8),
        "learning_rate": Range(low=0.02, high=0.3, log=True),
        "min_child_weight": Range(low=0.5, high=20, log=True),
        "colsample_bytree": Range(low=0.05, high=1, log=True),
        "reg_lambda": Range(low=0.3, high=100, log=True),
    }

    def fit(self, data: TrainingData, on_round: OnRound) -> Trained:
        undersampling = self._undersampling(data.size)
        quantiser = self._quantiser(data, undersampling)
        rows = partial(data.undersampled, undersampling)
        on_disk = self.on_disk
        if on_disk is None:
            needed = quantiser.size.cells * BYTES_PER_CELL
            on_disk = needed > data.resources.memory * SHARE_FOR_MATRICES
        if on_disk:
            with TemporaryDirectory(prefix="ehrscale-", dir=data.resources.folder) as folder:
                quantiser = replace(quantiser, on_disk_at=os.path.join(folder, "matrix"))
                return self._boost(data, quantiser.quantise(rows, data.tuning, room=0), on_round)
        name = quantiser, undersampling, bool(data.tuning)
        quantised = data.cache.find(name)
        if not on_all_workers(quantised is not None):
            # The rows may borrow what the cache has left of its own share.
            share = SHARE_FOR_MATRICES * data.resources.memory
            room = share + (share - data.cache.size)
            quantised = quantiser.quantise(rows, data.tuning, room)
            data.cache.keep(name, quantised, quantised.size)
        return self._boost(data, quantised, on_round)

    @classmethod
    def load(cls, content: bytes, threads: int) -> Predictor:
        return BoosterPredictor(
            xgboost.Booster({"nthread": threads}, model_file=bytearray(content))
        )

    def _undersampling(self, size: Size) -> Undersampling:
        negatives, positives = size.rows - size.positives, size.positives
        if not (self.majority_ratio and positives and negatives):
            return ALL_ROWS
        most = max(self.majority_ratio * min(negatives, positives), _FEWEST_UNDERSAMPLED_ROWS)
        return Undersampling(min(most / negatives, 1), min(most / positives, 1))

    def _max_bin(self, size: Size) -> int:
        return self.max_bin or (32 if size.rows >= _ROWS_FOR_COARSE_BINS else 64)

    def _log_odds(self, size: Size) -> float:
        """Those from which boosting starts, on rows of this size."""
        positives = size.positives * (self.scale_pos_weight or 1)
        return math.log(positives / (size.rows - size.positives))

    def _quantiser(self, data: TrainingData, undersampling: Undersampling) -> Quantiser:
        size = undersampling.applied_to(data.size)
        return Quantiser(
            size,
            self._max_bin(data.size),
            data.resources.threads,
            # A draw by label only shifts every row's log-odds, all by the same amount. Training
            # starts from the shifted odds and scoring from the true ones, so risks are right.
            margin=None if undersampling == ALL_ROWS else self._log_odds(size),
            positive_weight=(self.scale_pos_weight or 1) if data.size.positives else 1,
            on_disk_at=None,
        )

    def _boost(self, data: TrainingData, quantised: Quantised, on_round: OnRound) -> Trained:
        class Reporter(xgboost.callback.TrainingCallback):
            def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
                on_round()
                return False

        threads = data.resources.threads if data.size.cells >= _CELLS_WORTH_THREADS else 1
        watched = [(quantised.tuning, "tuning")] if data.tuning else []
        booster = xgboost.train(
            self._parameters(data.target, data.size, quantised.distinct_columns)
            | {"nthread": threads},
            quantised.training,
            self.rounds or (_MOST_ROUNDS_WITH_TUNING if watched else _ROUNDS_WITHOUT_TUNING),
            evals=watched,
            early_stopping_rounds=self.early_stopping if watched else None,
            callbacks=[Reporter()],
            verbose_eval=False,
        )
        if watched:
            booster = booster[: booster.best_iteration + 1]
        return Trained(bytes(booster.save_raw("ubj")), booster.num_boosted_rounds())

    def _parameters(self, target: Target, size: Size, distinct_columns: int) -> dict[str, Any]:
        parameters = self.model_dump(exclude=_NOT_PASSED_ON, exclude_none=True)
        del parameters["kind"]  # A spec's dump has it even when it is excluded.
        # Sampling pays among many alike columns. Among few, it hides the one that matters.
        parameters.setdefault("colsample_bytree", min(max(0.2, 50 / distinct_columns), 1))
        parameters["max_bin"] = self._max_bin(size)
        is_undersampled = self._undersampling(size) != ALL_ROWS
        rates = _RATE_BY_ROWS_IF_UNDERSAMPLED if is_undersampled else _RATE_BY_ROWS
        rate = np.interp(size.rows, list(rates), list(rates.values()))
        parameters.setdefault("learning_rate", rate.item())
        parameters.setdefault("subsample", 1 if is_undersampled else 0.8)
        if is_undersampled:
            parameters["base_score"] = 1 / (1 + math.exp(-self._log_odds(size)))
        if target.output_count > 1:
            parameters["num_class"] = target.output_count
        return parameters | {"objective": _OBJECTIVES[type(target)], "tree_method": "hist"}


@dataclass(frozen=True)
class BoosterPredictor(Predictor):
    """A trained XGBoost model.

    Attributes:
        booster: The `xgboost.Booster`.
    """

    booster: Any

    def scores(self, values: csr_matrix) -> Array:
        return np.asarray(self.booster.inplace_predict(values))

    def contributions(self, values: csr_matrix) -> Array:
        with_intercept = self.booster.predict(xgboost.DMatrix(values), pred_contribs=True)
        return np.asarray(with_intercept)[..., :-1]
