"""A multilayer perceptron."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from scipy.sparse import csr_matrix
lazy from sklearn.neural_network import MLPClassifier, MLPRegressor

from ehrscale.core.spec import Count, OneOrMore
from ehrscale.kernels.jit import Array
from ehrscale.models.archive import Arrays
from ehrscale.models.in_memory import InMemory, Prepared
from ehrscale.models.learners.scikit import as_probabilities
from ehrscale.models.search_space import Range
from ehrscale.models.spec import Positive

_BATCH_ROWS = 64


class Perceptron(InMemory):
    """A dense neural network on any columns: scikit-learn's multilayer perceptron."""

    kind: Literal["perceptron"] = "perceptron"
    layers: Annotated[OneOrMore[Count], Field(min_length=1)] = (64,)
    """The number of units in each hidden layer, as in `[64, 16]`."""
    alpha: Positive = 1
    """The strength of the L2 penalty on the weights. Raise it if the network overfits."""
    learning_rate: Positive = 1e-3
    """The step size of the Adam optimiser. A higher one needs fewer epochs, and is less stable."""
    epochs: Count = 30
    """How many passes are made over the training rows. There is no early stopping."""

    search_space = {
        "alpha": Range(low=1e-3, high=30.0, log=True),
        "epochs": Range(low=5, high=100, log=True),
    }

    def fit(self, data: Prepared, share: int) -> Arrays:
        settings = {
            "hidden_layer_sizes": self.layers,
            "alpha": self.alpha,
            "learning_rate_init": self.learning_rate,
            "batch_size": min(_BATCH_ROWS, len(data.labels)),
            "random_state": np.random.RandomState(self.seed),  # A number would reseed each epoch.
        }
        arrays = {}
        if data.is_regression:
            mean = data.labels.mean()
            spread = data.labels.std() or 1
            arrays["range"] = np.array([mean, spread])
            model = MLPRegressor(**settings)
            for _ in range(self.epochs):
                model.partial_fit(data.rows, (data.labels - mean) / spread)
        else:
            classes = np.unique(data.labels)
            model = MLPClassifier(**settings)
            for _ in range(self.epochs):
                model.partial_fit(data.rows, data.labels, classes=classes)
        for layer, (weights, bias) in enumerate(zip(model.coefs_, model.intercepts_, strict=True)):
            arrays[f"weights_{layer}"] = weights
            arrays[f"bias_{layer}"] = bias
        return arrays

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        layer_count = sum(name.startswith("bias") for name in arrays)
        output = rows @ arrays["weights_0"] + arrays["bias_0"]
        for layer in range(1, layer_count):
            output = np.maximum(output, 0) @ arrays[f"weights_{layer}"] + arrays[f"bias_{layer}"]
        if "range" not in arrays:
            return as_probabilities(output)
        mean, spread = arrays["range"]
        return np.asarray(mean + spread * output)
