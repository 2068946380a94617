"""A trained network: its risks, its explanation, and its form as plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from flax.traverse_util import flatten_dict, unflatten_dict
from scipy.sparse import csr_matrix
lazy from scipy.special import expit

from ehrscale.kernels.jit import Array
from ehrscale.models.archive import Arrays, pack_arrays
from ehrscale.models.learners.neural.batches import MiniBatch, Pathways
from ehrscale.models.learners.neural.layers import PathwayModule
from ehrscale.models.predictor import Predictor


@dataclass(frozen=True)
class NetworkPredictor(Predictor):
    """A network with its weights.

    Attributes:
        module: The architecture.
        pathways: The shape and scale of its input.
        variables: Flax's nested weights and batch statistics.
        link: The slope and intercept that turn its scores into log-odds. Empty during training.
        means: For an autoencoder, four rows by column: the mean input of the negative and of the
            positive training rows, and then the mean output of each.
    """

    module: PathwayModule
    pathways: Pathways
    variables: Any
    link: Array = field(default_factory=lambda: np.empty(0))
    means: Array = field(default_factory=lambda: np.empty(0))

    def scores(self, values: csr_matrix) -> Array:
        raw = self.outputs("score", values, np.zeros(values.shape[0]))
        slope, intercept = self.link
        return np.asarray(expit(slope * raw + intercept), np.float32)

    def inputs(self, values: csr_matrix) -> csr_matrix:
        scaled = self.pathways.scaled(values)
        return csr_matrix((scaled, values.indices, values.indptr), values.shape)

    def explanation(self) -> pl.DataFrame | None:
        if not self.module.reconstructs:
            return None
        input_negative, input_positive, output_negative, output_positive = self.means
        return pl.DataFrame(
            {
                # Any difference that involves the reconstruction mostly shows how rare a code is.
                "contrast": input_positive - input_negative,
                "element": output_positive - output_negative,
                "input_positive": input_positive,
                "input_negative": input_negative,
                "reconstruction_positive": output_positive,
                "reconstruction_negative": output_negative,
            }
        )

    def outputs(self, name: Literal["score", "loss"], values: csr_matrix, labels: Array) -> Array:
        """Run the network on some rows.

        Args:
            name: Which of its `Outputs` to compute.
            values: Rows as they are stored.
            labels: 0 or 1 for each. Only the loss depends on them.

        Returns:
            One number for each row, in float64.
        """
        outputs = [
            np.asarray(_output(self.module, name, self.variables, batch))
            for batch in self.pathways.batches(values, labels, np.arange(len(labels)))
        ]
        return np.concatenate(outputs, dtype=np.float64)[: len(labels)]

    def decoded_by_class(self, values: csr_matrix, labels: Array) -> Array:
        """Add up an autoencoder's reconstructions of some rows.

        Args:
            values: Rows as they are stored.
            labels: 0 or 1 for each.

        Returns:
            The sum over the negative rows and that over the positive, by column.
        """
        sums = np.zeros((2, values.shape[1]))
        size = self.pathways.batch_size
        batches = self.pathways.batches(values, labels, np.arange(len(labels)))
        for number, batch in enumerate(batches):
            is_counted = number * size + np.arange(size) < len(labels)  # The rest fill up a batch.
            sums += np.asarray(_decoded_by_class(self.module, self.variables, batch, is_counted))
        return sums

    def pack(self, spec: str) -> bytes:
        """Write the model as an archive of arrays.

        Args:
            spec: The learner's settings as JSON, from which the architecture is built again.

        Returns:
            The file's content. The weights' names have a `/` in them, and no others do.
        """
        others = {
            "link": self.link,
            "means": self.means,
            "spec": spec,
            "windows": self.pathways.windows,
            "largest": self.pathways.largest,
        }
        return pack_arrays(flatten_dict(self.variables, sep="/") | others)

    @classmethod
    def from_arrays(
        cls, arrays: Arrays, build_module: Callable[[int, int], PathwayModule], batch_size: int
    ) -> Self:
        """Read back what `pack` wrote.

        Args:
            arrays: The archive.
            build_module: Makes the architecture for so many codes and windows.
            batch_size: The one that it was trained with.

        Returns:
            The trained network.
        """
        pathways = Pathways(int(arrays["windows"]), arrays["largest"], batch_size)
        weights = {name: jnp.asarray(array) for name, array in arrays.items() if "/" in name}
        return cls(
            module=build_module(pathways.codes, pathways.windows),
            pathways=pathways,
            variables=unflatten_dict(weights, sep="/"),
            link=arrays["link"],
            means=arrays["means"],
        )


@partial(jax.jit, static_argnums=(0, 1))
def _output(module: PathwayModule, name: str, variables: Any, batch: MiniBatch) -> Any:
    return getattr(module.apply(variables, batch, is_training=False), name)


@partial(jax.jit, static_argnums=0)
def _decoded_by_class(
    module: PathwayModule, variables: Any, batch: MiniBatch, is_counted: Array
) -> jax.Array:
    in_class = jnp.stack([~batch.positive, batch.positive]) * is_counted
    # Stored columns run code by code, with the newest window first.
    decoded = _output(module, "decoded", variables, batch)[:, ::-1]
    return jnp.einsum("kr,rwc->kcw", in_class.astype(decoded.dtype), decoded).reshape(2, -1)
