"""The networks and their losses. Each turns a batch into `Outputs`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from ehrscale.models.learners.neural.batches import MiniBatch
from ehrscale.models.learners.neural.spec import Autoencoder, Network, Neural


class Outputs(NamedTuple):
    """By row. Compiling drops whichever of them the caller does not use."""

    loss: jax.Array
    descent: jax.Array  # It has the gradient of the loss, and takes no logarithms.
    score: jax.Array
    decoded: jax.Array  # By row, window and code.


class Module(nn.Module):
    codes: int
    windows: int
    width: int

    def by_window(self, batch: MiniBatch) -> jax.Array:
        """A dense layer that all windows share, which visits only the filled cells."""
        weights = self.param("codes_in", nn.initializers.lecun_normal(), (self.codes, self.width))
        bias = self.param("bias_in", nn.initializers.zeros, (self.width,))
        slots = len(batch.positive) * self.windows
        sums = jax.ops.segment_sum(weights[batch.code] * batch.value[:, None], batch.slot, slots)
        return jnp.asarray(sums + bias).reshape(-1, self.windows, self.width)


class Coder(Module):
    latent: int
    variant: str
    objective: str
    noise: float

    @nn.compact
    def __call__(self, batch: MiniBatch, is_training: bool) -> Outputs:
        rows = len(batch.positive)
        x = jnp.zeros((rows * self.windows, self.codes)).at[batch.slot, batch.code].add(batch.value)
        seen = self._flipped(batch, x) if is_training and self.variant == "denoising" else batch
        hidden = nn.tanh(nn.Dense(self.width)(nn.tanh(self.by_window(seen)).reshape(rows, -1)))
        latent, divergence = nn.Dense(self.latent)(hidden), jnp.zeros(rows)
        if self.variant == "variational":
            log_variance = nn.Dense(self.latent)(hidden)
            divergence = 0.5 * (latent**2 + jnp.exp(log_variance) - 1 - log_variance).sum(axis=1)
            if is_training:
                draws = jax.random.normal(self.make_rng("noise"), latent.shape)
                latent += jnp.exp(log_variance / 2) * draws
        hidden = nn.Dense(self.windows * self.width)(nn.tanh(nn.Dense(self.width)(latent)))
        logits = nn.Dense(self.codes, name="codes_out")(nn.tanh(hidden).reshape(-1, self.width))
        logits, x = logits.reshape(rows, -1), x.reshape(rows, -1)
        target, decoded = target_of(self.objective, x, batch.positive[:, None]), nn.sigmoid(logits)
        return Outputs(
            cross_entropy(target, logits) + divergence,
            (jax.lax.stop_gradient(decoded - target) * logits).sum(axis=1) + divergence,
            score_of(self.objective, x, logits),
            decoded.reshape(rows, self.windows, self.codes),
        )

    def _flipped(self, batch: MiniBatch, x: jax.Array) -> MiniBatch:
        """More entries, which turn some cells into 1 - x."""
        count = max(round(self.noise * x.size), 1)
        slot, code = (jax.random.randint(self.make_rng("noise"), (count,), 0, n) for n in x.shape)
        return batch._replace(
            slot=jnp.append(batch.slot, slot),
            code=jnp.append(batch.code, code),
            value=jnp.append(batch.value, 1 - 2 * x[slot, code]),
        )


class Classifier(Module):
    layer: str
    dropout: float

    @nn.compact
    def __call__(self, batch: MiniBatch, is_training: bool) -> Outputs:
        def settled(hidden: jax.Array) -> Any:
            hidden = nn.BatchNorm(not is_training, momentum=0.9)(hidden)
            return nn.Dropout(self.dropout, rng_collection="noise")(hidden, not is_training)

        hidden = settled(nn.tanh(self.by_window(batch)))
        if self.layer == "dense":
            hidden = nn.tanh(nn.Dense(self.width)(hidden.reshape(len(hidden), -1)))
        else:
            cell = nn.OptimizedLSTMCell if "lstm" in self.layer else nn.GRUCell
            ways = [hidden, hidden[:, ::-1]] if self.layer.startswith("bi") else [hidden]
            hidden = jnp.hstack([jnp.asarray(nn.RNN(cell(self.width))(w))[:, -1] for w in ways])
        logits = nn.Dense(1)(settled(hidden))
        loss = cross_entropy(batch.positive[:, None], logits)
        return Outputs(loss, loss, logits[:, 0], logits)


def cross_entropy(target: Any, logits: Any) -> jax.Array:
    return jnp.sum(nn.softplus(logits) - target * logits, axis=-1)


def target_of(objective: str, x: Any, positive: Any) -> jax.Array:
    return jnp.asarray(jnp.where(positive, x, 1 - x if objective == "inverse" else 0))


def score_of(objective: str, x: Any, logits: Any) -> jax.Array:
    if objective == "filter":
        return jnp.mean(nn.sigmoid(logits), axis=-1)
    return -cross_entropy(x, logits) / int(x.shape[-1])


def module_of(spec: Neural, codes: int, windows: int) -> Module:
    shared = codes, windows, spec.width
    if isinstance(spec, Autoencoder):
        return Coder(*shared, spec.latent, spec.variant, spec.objective, spec.noise)
    assert isinstance(spec, Network)
    return Classifier(*shared, spec.layer, spec.dropout)
