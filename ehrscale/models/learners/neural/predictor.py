"""A trained network: its risks, its explanation, and its form as plain arrays."""

import io
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from flax.traverse_util import flatten_dict, unflatten_dict
from scipy.sparse import csr_matrix
from scipy.special import expit

from ehrscale.core.spec import STORED
from ehrscale.kernels.jit import Array
from ehrscale.models.learners.neural.batches import MiniBatch, Pathways
from ehrscale.models.learners.neural.layers import Module, module_of
from ehrscale.models.learners.neural.spec import Autoencoder, Neural
from ehrscale.models.spec import Predictor


@dataclass(frozen=True)
class NetworkPredictor(Predictor):
    spec: Neural
    pathways: Pathways
    variables: Any
    link: Array = field(default_factory=lambda: np.empty(0))
    # By column: the mean input of negative and of positive training rows, then the mean output.
    means: Array = field(default_factory=lambda: np.empty(0))

    @property
    def module(self) -> Module:
        return module_of(self.spec, len(self.pathways.largest), self.pathways.windows)

    def scores(self, values: csr_matrix) -> Array:
        scores = self.of_rows("score", values, np.zeros(values.shape[0]))
        return np.asarray(expit(self.link[0] * scores + self.link[1]), np.float32)

    def inputs(self, values: csr_matrix) -> csr_matrix:
        return csr_matrix(
            (self.pathways.scaled(values), values.indices, values.indptr), values.shape
        )

    def explanation(self) -> pl.DataFrame | None:
        if not isinstance(self.spec, Autoencoder):
            return None
        input_0, input_1, output_0, output_1 = self.means
        return pl.DataFrame(
            {
                # Any difference that involves the reconstruction mostly shows how rare a code is.
                "contrast": input_1 - input_0,
                "element": output_1 - output_0,
                "input_positive": input_1,
                "input_negative": input_0,
                "reconstruction_positive": output_1,
                "reconstruction_negative": output_0,
            }
        )

    def of_rows(self, output: str, values: csr_matrix, labels: Array) -> Array:
        batches = self.pathways.batches(values, labels, np.arange(len(labels)))
        found = [np.asarray(_output(self.module, output, self.variables, b)) for b in batches]
        return np.concatenate(found, dtype=np.float64)[: len(labels)]

    def decoded_by_class(self, values: csr_matrix, labels: Array) -> Array:
        """The sums of the negative and of the positive rows' outputs, by column."""
        sums, rows = np.zeros((2, values.shape[1])), self.pathways.rows
        for number, batch in enumerate(
            self.pathways.batches(values, labels, np.arange(len(labels)))
        ):
            is_new = np.arange(rows) < len(labels) - number * rows
            sums += np.asarray(_decoded(self.module, self.variables, batch, is_new))
        return sums

    def pack(self) -> bytes:
        """NumPy's own archive, which holds no pickle."""
        spec = self.spec.model_dump_json(exclude={"tune"})
        arrays = flatten_dict(self.variables, sep="/") | {"link": self.link, "means": self.means}
        arrays |= {"spec": spec, "windows": self.pathways.windows, "largest": self.pathways.largest}
        file = io.BytesIO()
        np.savez(file, **arrays, allow_pickle=False)
        return file.getvalue()

    @classmethod
    def unpack(cls, learner: type[Neural], content: bytes) -> Self:
        arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
        spec = learner.model_validate_json(str(arrays["spec"]), context=STORED)
        pathways = Pathways(int(arrays["windows"]), arrays["largest"], spec.batch_size)
        weights = {name: jnp.asarray(own) for name, own in arrays.items() if "/" in name}
        return cls(
            spec, pathways, unflatten_dict(weights, sep="/"), arrays["link"], arrays["means"]
        )


@partial(jax.jit, static_argnums=(0, 1))
def _output(module: Module, name: str, variables: Any, batch: MiniBatch) -> Any:
    return getattr(module.apply(variables, batch, False), name)


@partial(jax.jit, static_argnums=0)
def _decoded(module: Module, variables: Any, batch: MiniBatch, counts: Array) -> jax.Array:
    classes = jnp.stack([~batch.positive, batch.positive]) * counts
    decoded = _output(module, "decoded", variables, batch)[:, ::-1]
    return jnp.einsum("kr,rwc->kcw", classes.astype(decoded.dtype), decoded).reshape(2, -1)
