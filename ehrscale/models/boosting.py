"""Gradient-boosted trees.

XGBoost reads an absent sparse cell as missing and a dense 0 as a value, so it is given
sparse rows always. It is imported late, because that takes a second.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from scipy.sparse import csr_matrix, vstack

from ehrscale.kernels.jit import Array
from ehrscale.models.spec import Learner, Target

Feed = Callable[[], Iterator[tuple[csr_matrix, Array]]]
Share = Annotated[float, Field(gt=0, le=1)]
Penalty = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_MOST_ROUNDS_WITH_TUNING = 2000
_ROUNDS_WITHOUT_TUNING = 200
# Below this, threads mostly wait for each other, and on a busy machine they wait long.
_CELLS_WORTH_THREADS = 300_000
_OBJECTIVES = {
    "boolean": "binary:logistic",
    "class": "multi:softprob",
    "number": "reg:squarederror",
}


@dataclass(frozen=True)
class Trees:
    """A trained model in XGBoost's own binary JSON, which runs no code when it is loaded."""

    content: bytes
    rounds: int


class XGBoost(Learner):
    """Shallow, slow, column-sampled trees. Classes are not reweighted, so risks stay calibrated."""

    kind: Literal["xgboost"] = "xgboost"
    rounds: Annotated[int, Field(ge=1)] | None = None
    early_stopping: Annotated[int, Field(ge=1)] | None = 50
    learning_rate: Share = 0.05
    max_depth: Annotated[int, Field(ge=1, le=12)] = 4
    min_child_weight: Penalty = 1
    subsample: Share = 0.8
    colsample_bytree: Share | None = None
    colsample_bynode: Share = 1
    reg_lambda: Penalty = 10
    reg_alpha: Penalty = 0
    gamma: Penalty = 0
    max_bin: Annotated[int, Field(ge=2, le=1024)] = 64
    scale_pos_weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None

    def train(
        self,
        target: Target,
        width: int,
        training: Feed,
        tuning: Feed | None,
        threads: int,
        on_round: Callable[[], None],
    ) -> Trees:
        """Train on streamed batches. Inside a collective, each member feeds its own share."""
        import xgboost

        class Batches(xgboost.DataIter):
            def __init__(self, feed: Feed) -> None:
                super().__init__()
                self._feed = feed
                self.reset()

            def reset(self) -> None:
                self._batches = _at_least_one(self._feed(), width)

            def next(self, input_data: Callable[..., None]) -> bool:
                batch = next(self._batches, None)
                if batch:
                    input_data(data=batch[0], label=batch[1])
                return batch is not None

        class Reporter(xgboost.callback.TrainingCallback):
            def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
                on_round()
                return False

        rows = xgboost.QuantileDMatrix(Batches(training), max_bin=self.max_bin, nthread=threads)
        if rows.num_nonmissing() < _CELLS_WORTH_THREADS:
            threads = 1
        watched = []
        if tuning:
            # Scoring a sparse QuantileDMatrix each round takes ten times as long as the round.
            values, labels = zip(*_at_least_one(tuning(), width), strict=True)
            matrix = xgboost.DMatrix(vstack(values), np.concatenate(labels), nthread=threads)
            watched.append((matrix, "tuning"))
            del values
        booster = xgboost.train(
            self._parameters(target, width) | {"nthread": threads},
            rows,
            self.rounds or (_MOST_ROUNDS_WITH_TUNING if tuning else _ROUNDS_WITHOUT_TUNING),
            evals=watched,
            early_stopping_rounds=self.early_stopping if tuning else None,
            callbacks=[Reporter()],
            verbose_eval=False,
        )
        if tuning:
            booster = booster[: booster.best_iteration + 1]
        return Trees(bytes(booster.save_raw("ubj")), booster.num_boosted_rounds())

    def _parameters(self, target: Target, width: int) -> dict[str, Any]:
        ours = {*Learner.model_fields, "rounds", "early_stopping"} - {"seed"}
        parameters = self.model_dump(exclude=ours, exclude_none=True)
        del parameters["kind"]  # A spec always shows its tag.
        # Sampling pays among many alike columns. Among few, it hides the one that matters.
        parameters.setdefault("colsample_bytree", min(max(0.2, 50 / width), 1))
        if target.label_type == "class":
            parameters["num_class"] = len(target.classes)
        return parameters | {"objective": _OBJECTIVES[target.label_type], "tree_method": "hist"}


def load_booster(content: bytes, threads: int) -> Any:
    import xgboost

    return xgboost.Booster({"nthread": threads}, model_file=bytearray(content))


def _at_least_one(
    batches: Iterator[tuple[csr_matrix, Array]], width: int
) -> Iterator[tuple[csr_matrix, Array]]:
    """A member of a collective with no batch at all would fail every member."""
    yield next(batches, (csr_matrix((0, width), dtype=np.float32), np.empty(0)))
    yield from batches
