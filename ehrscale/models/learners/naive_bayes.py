"""Naive Bayes, with normal densities or kernel estimates."""

from typing import Literal

import numpy as np
from scipy.sparse import csr_matrix
lazy from scipy.special import softmax
lazy from sklearn.naive_bayes import GaussianNB

from ehrscale.kernels.jit import Array
from ehrscale.models.archive import Arrays
from ehrscale.models.in_memory import InMemory, Prepared
from ehrscale.models.learners.scikit import in_chunks
from ehrscale.models.preparation import MOST_STANDARD_DEVIATIONS
from ehrscale.models.search_space import Range
from ehrscale.models.spec import CATEGORICAL_LABELS, Positive

# Kernel estimates are tabulated at these points, which span all prepared values.
_GRID = np.linspace(-MOST_STANDARD_DEVIATIONS, MOST_STANDARD_DEVIATIONS, 121)


class NaiveBayes(InMemory):
    """Naive Bayes: each column's density in each class, combined as if columns were independent."""

    kind: Literal["naive_bayes"] = "naive_bayes"
    density: Literal["gaussian", "kernel"] = "gaussian"
    """How a column's values are described within a class. `gaussian` fits a normal curve, and needs
    few rows. `kernel` smooths the observed values, and suits counts and skewed measurements."""
    smoothing: Positive = 0.05
    """Added to each column's variance within a class, where columns are scaled to a variance of
    about 1. Raise it so that nearly constant columns count for less."""

    label_types = CATEGORICAL_LABELS
    needs_dense = True
    search_space = {"smoothing": Range(low=1e-3, high=2.0, log=True)}

    def fit(self, data: Prepared, share: int) -> Arrays:
        model = GaussianNB(var_smoothing=0).fit(data.rows, data.labels)
        arrays = {"prior": np.log(model.class_prior_), "mean": model.theta_}
        if self.density == "gaussian":
            return arrays | {"variance": model.var_ + self.smoothing}
        tables = np.empty((*model.theta_.shape, len(_GRID)), np.float32)
        for label, size in enumerate(model.class_count_):
            points = _on_grid(data.rows[data.labels == label])
            # Silverman's rule of thumb.
            bandwidths = np.sqrt(1.12 * model.var_[label] * size**-0.4 + self.smoothing)
            for column, bandwidth in enumerate(bandwidths):
                tables[label, column] = _log_density(points[:, column], size, bandwidth)
        return arrays | {"tables": tables}

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        likelihoods = [_log_likelihoods(arrays, chunk.toarray()) for chunk in in_chunks(rows)]
        joint = np.hstack(likelihoods).T + arrays["prior"]
        log_odds = joint - joint.max(axis=1, keepdims=True)
        # Correlated columns make it far too sure, and in float32 such risks would all be 0 or 1.
        # So log-odds below -5 are drawn in, in a way that keeps their order.
        drawn_in = -5 - np.log(-4 - log_odds.clip(max=-5))
        return np.asarray(softmax(np.where(log_odds < -5, drawn_in, log_odds), axis=1))


def _log_density(points: Array, size: float, bandwidth: float) -> Array:
    """A Gaussian kernel estimate at each grid point, up to a constant, and never quite 0."""
    shares = np.bincount(points, minlength=len(_GRID)) / size
    is_seen = shares > 0
    kernels = np.exp(-0.5 * ((_GRID[:, None] - _GRID[is_seen]) / bandwidth) ** 2) / bandwidth
    return np.asarray(np.log(kernels @ shares[is_seen] + 0.01 / size))


def _log_likelihoods(arrays: Arrays, dense: Array) -> list[Array]:
    """For each class, every row's log-likelihood."""
    if "tables" in arrays:
        cells = np.arange(dense.shape[1]), _on_grid(dense)
        return [table[cells].sum(axis=1, dtype=np.float64) for table in arrays["tables"]]
    return [
        -0.5 * ((dense - mean) ** 2 / variance + np.log(variance)).sum(axis=1)
        for mean, variance in zip(arrays["mean"], arrays["variance"], strict=True)
    ]


def _on_grid(dense: Array) -> Array:
    """The position of each value's nearest grid point."""
    return np.asarray(np.rint((dense - _GRID[0]) / (_GRID[1] - _GRID[0])), np.intp)
