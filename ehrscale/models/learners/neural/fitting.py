"""The training loop. A network reads each row as a pathway: a matrix of codes by windows.

Only the batch in hand is ever dense.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import optax
from scipy.sparse import csr_matrix
lazy from scipy.special import expit

from ehrscale.core.errors import DataError
from ehrscale.kernels.jit import Array
from ehrscale.models.calibration import fit_calibration
from ehrscale.models.learners.neural.batches import MiniBatch, Pathways, cached_if_small
from ehrscale.models.learners.neural.layers import PathwayModule
from ehrscale.models.learners.neural.predictor import NetworkPredictor
from ehrscale.models.training import Feed, OnRound, Trained

_MOST_EPOCHS_WITH_TUNING = 5000
_EPOCHS_WITHOUT_TUNING = 100
_DIVERGED = "model: training diverged. Lower model.learning_rate."
_ADAM = optax.scale_by_adam()


class _LoopSettings(Protocol):
    """What the loop needs of a learner. `Neural` has these, and explains them."""

    @property
    def seed(self) -> int: ...
    @property
    def scaling(self) -> str: ...
    @property
    def batch_size(self) -> int: ...
    @property
    def learning_rate(self) -> float: ...
    @property
    def epochs(self) -> int | None: ...
    @property
    def early_stopping(self) -> int | None: ...
    def build_module(self, codes: int, windows: int) -> PathwayModule: ...
    def model_dump_json(self, *, exclude: set[str]) -> str: ...


class _TrainingState(NamedTuple):
    variables: Any
    moments: Any  # Adam's, with its count of steps.


def fit(
    spec: _LoopSettings, windows: int, training: Feed, tuning: Feed | None, on_round: OnRound
) -> Trained:
    """Train a network with Adam.

    Args:
        spec: The learner.
        windows: How many columns each code has.
        training: The rows to learn from, with labels of 0 or 1.
        tuning: The rows whose loss chooses the epoch to keep. With None, the last is kept.
        on_round: Called after each epoch.

    Returns:
        The network, with the link from its scores to risks.

    Raises:
        DataError: If training diverges.
    """
    training = cached_if_small(training)
    if tuning:
        tuning = cached_if_small(tuning)
    pathways = Pathways(windows, _count_divisors(spec, windows, training), spec.batch_size)
    module = spec.build_module(pathways.codes, windows)
    mean_inputs, class_sizes = _class_means(pathways, training)
    variables = _initial_variables(module, jax.random.key(spec.seed), _blank_batch(pathways))
    module.set_initial_bias(variables, mean_inputs, class_sizes)

    untrained = NetworkPredictor(module, pathways, variables)
    network, epochs = _run_epochs(spec, untrained, training, tuning, on_round)

    if module.reconstructs:
        sums = sum(network.decoded_by_class(values, labels) for values, labels in training())
        # Four rows: each class's mean input, and then each class's mean reconstruction.
        means = np.concatenate([mean_inputs, sums / class_sizes[:, None]])
        network = replace(network, means=means.astype(np.float32))
    network = replace(network, link=_fit_link(network, training))
    return Trained(network.pack(spec.model_dump_json(exclude={"tune"})), epochs)


def _run_epochs(
    spec: _LoopSettings,
    network: NetworkPredictor,
    training: Feed,
    tuning: Feed | None,
    on_round: OnRound,
) -> tuple[NetworkPredictor, int]:
    """The network after its best epoch, and the number of that epoch, from 1."""
    key = jax.random.key(spec.seed)
    random = np.random.default_rng(spec.seed)
    state = _TrainingState(network.variables, _ADAM.init(network.variables["params"]))
    most_epochs = spec.epochs or (_MOST_EPOCHS_WITH_TUNING if tuning else _EPOCHS_WITHOUT_TUNING)
    patience = spec.early_stopping or 0
    best = network
    best_epoch = 0
    least_loss = np.inf
    for epoch in range(1, most_epochs + 1):
        for values, labels in training():
            for batch in network.pathways.batches(values, labels, random.permutation(len(labels))):
                # JAX runs ahead of the device. Waiting here keeps batches from piling up.
                jax.block_until_ready(state)
                state = _step(network.module, state, batch, key, spec.learning_rate)
        on_round()
        network = replace(network, variables=state.variables)
        if not tuning:
            best = network
            best_epoch = epoch
        elif (loss := _total_loss(network, tuning)) < least_loss:
            best = network
            best_epoch = epoch
            least_loss = loss
        elif epoch - best_epoch >= patience:
            break
    if not best_epoch:  # Every loss was NaN or infinite.
        raise DataError(_DIVERGED)
    return best, best_epoch


def _total_loss(network: NetworkPredictor, rows: Feed) -> float:
    return float(sum(network.outputs("loss", values, labels).sum() for values, labels in rows()))


@partial(jax.jit, static_argnums=0)
def _initial_variables(module: PathwayModule, key: jax.Array, batch: MiniBatch) -> Any:
    return module.init(key, batch, is_training=False)


@partial(jax.jit, static_argnums=0)
def _step(
    module: PathwayModule, state: _TrainingState, batch: MiniBatch, key: jax.Array, rate: float
) -> _TrainingState:
    def mean_loss(weights: Any) -> tuple[jax.Array, Any]:
        result: Any = module.apply(
            state.variables | {"params": weights},
            batch,
            is_training=True,
            rngs={"noise": jax.random.fold_in(key, state.moments.count)},
            mutable=["batch_stats"],
        )
        outputs, statistics = result
        return outputs.surrogate_loss.mean(), statistics

    weights = state.variables["params"]
    gradient, statistics = jax.grad(mean_loss, has_aux=True)(weights)
    steps, moments = _ADAM.update(gradient, state.moments)
    weights = jax.tree.map(lambda weight, step: weight - rate * step, weights, steps)
    return _TrainingState({"params": weights, **statistics}, moments)


def _blank_batch(pathways: Pathways) -> MiniBatch:
    """A batch of empty rows, from which Flax takes the layers' shapes."""
    empty = csr_matrix((1, pathways.codes * pathways.windows), dtype=np.float32)
    return next(pathways.batches(empty, np.zeros(1), np.arange(1)))


def _count_divisors(spec: _LoopSettings, windows: int, training: Feed) -> Array:
    """What each code's counts are divided by. Dividing by 1 and cutting off makes them binary."""
    by_column = np.max([values.max(axis=0).toarray() for values, _ in training()], axis=0)
    by_code = by_column.reshape(-1, windows).max(axis=1)
    if spec.scaling == "binary":
        return np.ones(len(by_code), np.float32)
    return np.asarray(np.maximum(by_code, 1), np.float32)


def _class_means(pathways: Pathways, training: Feed) -> tuple[Array, Array]:
    """The mean input of the negative and of the positive rows, and how many there are of each."""
    width = pathways.codes * pathways.windows
    sums = np.zeros((2, width))
    sizes = np.zeros(2)
    for values, labels in training():
        for label in (0, 1):
            rows = values[labels == label]
            sums[label] += np.bincount(rows.indices, pathways.scaled(rows), width)
            sizes[label] += rows.shape[0]
    return sums / sizes[:, None], sizes


def _fit_link(network: NetworkPredictor, training: Feed) -> Array:
    """The slope and intercept that turn a network's scores, of any size, into log-odds."""
    all_scores, all_labels = [], []
    for values, labels in training():
        all_scores.append(network.outputs("score", values, labels))
        all_labels.append(labels)
    scores = np.concatenate(all_scores)
    if not np.isfinite(scores).all():
        raise DataError(_DIVERGED)
    centre = scores.mean()
    spread = scores.std() or 1
    as_risks = expit((scores - centre) / spread)
    calibration = fit_calibration("sigmoid", as_risks, np.concatenate(all_labels) > 0)
    slope, intercept = calibration["sigmoid"]
    return np.array([slope / spread, intercept - slope * centre / spread])
