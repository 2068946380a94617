"""The networks and their losses. Each turns a batch into `Outputs`.

Flax names a layer after the order in which it is constructed, and stored weights go by those
names. So that order must not change, even where layers are applied in another.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from platformdirs import user_cache_path
lazy from scipy.special import logit

from ehrscale.kernels.jit import Array
from ehrscale.models.learners.neural.batches import MiniBatch

# Otherwise every process would compile the networks again. The cache holds no data.
if not jax.config.values["jax_compilation_cache_dir"]:
    jax.config.update("jax_compilation_cache_dir", str(user_cache_path("ehrscale") / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class Outputs(NamedTuple):
    """What a network gives for each row. Compiling drops whichever the caller does not use.

    Attributes:
        loss: What early stopping judges.
        surrogate_loss: What training descends. It has the gradient of `loss`, and is cheaper.
        score: Higher means riskier, on any scale.
        decoded: An autoencoder's reconstruction, by row, window and code.
    """

    loss: jax.Array
    surrogate_loss: jax.Array
    score: jax.Array
    decoded: jax.Array


class PathwayModule(nn.Module):
    """A network whose first layer is shared by all windows.

    Attributes:
        codes: How many the input has.
        windows: How many each code has.
        width: The units of each hidden layer.
        reconstructs: Whether its `decoded` output means anything.
    """

    codes: int
    windows: int
    width: int

    reconstructs: ClassVar[bool] = False

    def by_window(self, batch: MiniBatch) -> jax.Array:
        """Apply the shared dense layer, visiting only the filled cells.

        Args:
            batch: Some rows.

        Returns:
            The layer's output before its activation, by row, window and unit.
        """
        weights = self.param("codes_in", nn.initializers.lecun_normal(), (self.codes, self.width))
        bias = self.param("bias_in", nn.initializers.zeros, (self.width,))
        slots = len(batch.positive) * self.windows
        sums = jax.ops.segment_sum(weights[batch.code] * batch.value[:, None], batch.slot, slots)
        return jnp.asarray(sums + bias).reshape(-1, self.windows, self.width)

    @nn.nowrap
    def set_initial_bias(self, variables: Any, class_means: Array, class_sizes: Array) -> None:
        """Adapt freshly drawn weights to the training rows, if the network needs that.

        Args:
            variables: The weights, which are changed in place.
            class_means: The mean input of the negative and of the positive rows, by column.
            class_sizes: How many rows each class has.
        """


class AutoencoderModule(PathwayModule):
    """Encodes a pathway and decodes it again. Its further settings are those of `Autoencoder`."""

    latent: int
    variant: str
    objective: str
    noise: float

    reconstructs: ClassVar[bool] = True

    @nn.compact
    def __call__(self, batch: MiniBatch, is_training: bool) -> Outputs:
        rows = len(batch.positive)
        inputs = jnp.zeros((rows * self.windows, self.codes))
        inputs = inputs.at[batch.slot, batch.code].add(batch.value)
        if is_training and self.variant == "denoising":
            batch = self._with_noise(batch, inputs)
        latent, divergence = self._encode(batch, is_training)
        logits = self._decode(latent).reshape(rows, -1)

        inputs = inputs.reshape(rows, -1)
        target = reconstruction_target(self.objective, inputs, batch.positive[:, None])
        decoded = nn.sigmoid(logits)
        loss = cross_entropy(target, logits) + divergence
        # This has the cross-entropy's gradient, and takes no logarithms.
        surrogate = (jax.lax.stop_gradient(decoded - target) * logits).sum(axis=1) + divergence
        return Outputs(
            loss=loss,
            surrogate_loss=surrogate,
            score=reconstruction_score(self.objective, inputs, logits),
            decoded=decoded.reshape(rows, self.windows, self.codes),
        )

    @nn.nowrap
    def set_initial_bias(self, variables: Any, class_means: Array, class_sizes: Array) -> None:
        """Start each code's output at its mean target. From 0, `filter` often collapses."""
        targets = reconstruction_target(self.objective, class_means, np.array([[False], [True]]))
        sums = class_sizes @ np.asarray(targets)
        mean = sums.reshape(-1, self.windows).mean(axis=1) / class_sizes.sum()
        variables["params"]["codes_out"]["bias"] = logit(mean.clip(0.001, 0.999)).astype("f4")

    def _encode(self, batch: MiniBatch, is_training: bool) -> tuple[jax.Array, jax.Array]:
        """Each row's latent vector, and its Kullback-Leibler divergence from the prior."""
        rows = len(batch.positive)
        across_windows = nn.Dense(self.width)
        hidden = nn.tanh(across_windows(nn.tanh(self.by_window(batch)).reshape(rows, -1)))
        latent = nn.Dense(self.latent)(hidden)
        if self.variant != "variational":
            return latent, jnp.zeros(rows)
        log_variance = nn.Dense(self.latent)(hidden)
        divergence = 0.5 * (latent**2 + jnp.exp(log_variance) - 1 - log_variance).sum(axis=1)
        if is_training:
            draws = jax.random.normal(self.make_rng("noise"), latent.shape)
            latent += jnp.exp(log_variance / 2) * draws
        return latent, divergence

    def _decode(self, latent: jax.Array) -> jax.Array:
        """The logit of each cell, by slot and code."""
        to_windows = nn.Dense(self.windows * self.width)
        from_latent = nn.Dense(self.width)
        hidden = nn.tanh(to_windows(nn.tanh(from_latent(latent))))
        return nn.Dense(self.codes, name="codes_out")(hidden.reshape(-1, self.width))

    def _with_noise(self, batch: MiniBatch, inputs: jax.Array) -> MiniBatch:
        """The batch with further entries, which turn a few random cells from x into 1 - x."""
        count = max(round(self.noise * inputs.size), 1)
        slot = jax.random.randint(self.make_rng("noise"), (count,), 0, inputs.shape[0])
        code = jax.random.randint(self.make_rng("noise"), (count,), 0, inputs.shape[1])
        return batch._replace(
            slot=jnp.append(batch.slot, slot),
            code=jnp.append(batch.code, code),
            value=jnp.append(batch.value, 1 - 2 * inputs[slot, code]),
        )


class ClassifierModule(PathwayModule):
    """Gives a pathway's log-odds directly. Its further settings are those of `Network`."""

    layer: str
    dropout: float

    @nn.compact
    def __call__(self, batch: MiniBatch, is_training: bool) -> Outputs:
        hidden = self._regularised(nn.tanh(self.by_window(batch)), is_training)
        hidden = self._across_windows(hidden)
        logits = nn.Dense(1)(self._regularised(hidden, is_training))
        loss = cross_entropy(batch.positive[:, None], logits)
        return Outputs(loss=loss, surrogate_loss=loss, score=logits[:, 0], decoded=logits)

    def _across_windows(self, hidden: jax.Array) -> jax.Array:
        """One vector for each row, from one for each of its windows."""
        if self.layer == "dense":
            return nn.tanh(nn.Dense(self.width)(hidden.reshape(len(hidden), -1)))
        cell = nn.OptimizedLSTMCell if "lstm" in self.layer else nn.GRUCell
        directions = [hidden, hidden[:, ::-1]] if self.layer.startswith("bi") else [hidden]
        last_states = [jnp.asarray(nn.RNN(cell(self.width))(steps))[:, -1] for steps in directions]
        return jnp.hstack(last_states)

    def _regularised(self, hidden: jax.Array, is_training: bool) -> Any:
        hidden = nn.BatchNorm(use_running_average=not is_training, momentum=0.9)(hidden)
        dropout = nn.Dropout(self.dropout, rng_collection="noise")
        return dropout(hidden, deterministic=not is_training)


def cross_entropy(target: Any, logits: Any) -> jax.Array:
    """Compute the binary cross-entropy.

    Args:
        target: Values from 0 to 1.
        logits: The log-odds that are predicted for them.

    Returns:
        Its sum over the last axis.
    """
    return jnp.sum(nn.softplus(logits) - target * logits, axis=-1)


def reconstruction_target(objective: str, inputs: Any, positive: Any) -> jax.Array:
    """Say what an autoencoder should give back.

    Args:
        objective: `filter` or `inverse`.
        inputs: Scaled pathways, rows by cells.
        positive: Whether each row has the outcome, as one column.

    Returns:
        A positive row's input. For any other row, zeros (`filter`) or one minus its input.
    """
    negative_target = 1 - inputs if objective == "inverse" else 0
    return jnp.asarray(jnp.where(positive, inputs, negative_target))


def reconstruction_score(objective: str, inputs: Any, logits: Any) -> jax.Array:
    """Say how much an autoencoder has treated each row as one with the outcome.

    Args:
        objective: `filter` or `inverse`.
        inputs: Scaled pathways, rows by cells.
        logits: The decoder's output for them.

    Returns:
        The mean output (`filter`), or minus its mean cross-entropy with the input.
    """
    if objective == "filter":
        return jnp.mean(nn.sigmoid(logits), axis=-1)
    return -cross_entropy(inputs, logits) / int(inputs.shape[-1])
