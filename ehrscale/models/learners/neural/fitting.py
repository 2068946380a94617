"""The training loop. Only the batch in hand is ever dense."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from scipy.sparse import csr_matrix
from scipy.special import expit, logit

from ehrscale.core.errors import DataError
from ehrscale.kernels.jit import Array
from ehrscale.models.calibration import fit_calibration
from ehrscale.models.learners.neural.batches import MiniBatch, Pathways, remembered
from ehrscale.models.learners.neural.layers import Module, module_of, target_of
from ehrscale.models.learners.neural.predictor import NetworkPredictor
from ehrscale.models.learners.neural.spec import Autoencoder, Neural
from ehrscale.models.spec import Feed, Trained

_MOST_EPOCHS_WITH_TUNING, _EPOCHS_WITHOUT_TUNING = 5000, 100
_DIVERGED = "model: training diverged. Lower model.learning_rate."
_ADAM = optax.scale_by_adam()


def fit(
    spec: Neural, windows: int, training: Feed, tuning: Feed | None, on_round: Callable[[], None]
) -> Trained:
    training, tuning = remembered(training), tuning and remembered(tuning)
    pathways = Pathways(windows, _largest(spec, windows, training), spec.batch_size)
    module = module_of(spec, len(pathways.largest), windows)
    inputs, sizes = _class_means(pathways, training)
    key, random = jax.random.key(spec.seed), np.random.default_rng(spec.seed)
    empty = csr_matrix((1, inputs.shape[1]), dtype=np.float32)
    variables = _start(module, key, next(pathways.batches(empty, np.zeros(1), np.arange(1))))
    if isinstance(spec, Autoencoder):  # From a bias of 0, the filter objective often collapses.
        mean = sizes @ np.asarray(target_of(spec.objective, inputs, np.c_[[False, True]]))
        mean = mean.reshape(-1, windows).mean(axis=1) / sizes.sum()
        variables["params"]["codes_out"]["bias"] = logit(mean.clip(0.001, 0.999)).astype("f4")
    state = variables, _ADAM.init(variables["params"])
    best, least, rounds = NetworkPredictor(spec, pathways, variables), np.inf, 0
    for epoch in range(
        spec.epochs or (_MOST_EPOCHS_WITH_TUNING if tuning else _EPOCHS_WITHOUT_TUNING)
    ):
        for values, labels in training():
            for batch in pathways.batches(values, labels, random.permutation(len(labels))):
                # Waiting for the last step keeps batches from piling up, and this one is ready.
                state = _step(module, jax.block_until_ready(state), batch, key, spec.learning_rate)
        on_round()
        now = replace(best, variables=state[0])
        loss = sum(now.of_rows("loss", *piece).sum() for piece in tuning()) if tuning else -epoch
        if loss < least:
            best, least, rounds = now, loss, epoch + 1
        elif epoch + 1 - rounds >= (spec.early_stopping or 0):
            break
    if not rounds:
        raise DataError(_DIVERGED)
    if isinstance(spec, Autoencoder):
        decoded = sum(best.decoded_by_class(*piece) for piece in training()) / sizes[:, None]
        best = replace(best, means=np.concatenate([inputs, decoded]).astype(np.float32))
    return Trained(replace(best, link=_link(best, training)).pack(), rounds)


@partial(jax.jit, static_argnums=0)
def _start(module: Module, key: jax.Array, batch: MiniBatch) -> Any:
    return module.init(key, batch, False)


@partial(jax.jit, static_argnums=0)
def _step(module: Module, state: Any, batch: MiniBatch, key: jax.Array, rate: float) -> Any:
    variables, moments = state

    def descent(weights: Any) -> tuple[jax.Array, Any]:
        rngs = {"noise": jax.random.fold_in(key, moments.count)}
        own = variables | {"params": weights}
        outputs: Any = module.apply(own, batch, True, rngs=rngs, mutable=["batch_stats"])
        return outputs[0].descent.mean(), outputs[1]

    gradient, statistics = jax.grad(descent, has_aux=True)(variables["params"])
    steps, moments = _ADAM.update(gradient, moments)
    weights = jax.tree.map(lambda weight, step: weight - rate * step, variables["params"], steps)
    return {"params": weights, **statistics}, moments


def _largest(spec: Neural, windows: int, training: Feed) -> Array:
    by_cell = np.max([values.max(axis=0).toarray() for values, _ in training()], axis=0)
    most = 1 if spec.scaling == "binary" else None
    return np.asarray(by_cell.reshape(-1, windows).max(axis=1).clip(1, most), np.float32)


def _class_means(pathways: Pathways, training: Feed) -> tuple[Array, Array]:
    """The mean input of the negative and of the positive rows, and their numbers."""
    sums, sizes = np.zeros((2, len(pathways.largest) * pathways.windows)), np.zeros(2)
    for values, labels in training():
        for label in (0, 1):
            own = values[labels == label]
            sums[label] += np.bincount(own.indices, pathways.scaled(own), sums.shape[1])
            sizes[label] += own.shape[0]
    return sums / sizes[:, None], sizes


def _link(fitted: NetworkPredictor, training: Feed) -> Array:
    """The slope and intercept that make log-odds of scores, which may be of any size."""
    pieces = [(fitted.of_rows("score", values, labels), labels) for values, labels in training()]
    scores, labels = (np.concatenate(own) for own in zip(*pieces, strict=True))
    if not np.isfinite(scores).all():
        raise DataError(_DIVERGED)
    centre, spread = scores.mean(), scores.std() or 1
    standard = expit((scores - centre) / spread)
    slope, intercept = fit_calibration("sigmoid", standard, labels > 0)["sigmoid"]
    return np.array([slope / spread, intercept - slope * centre / spread])
