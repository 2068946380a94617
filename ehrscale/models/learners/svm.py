"""Support vector machines."""

from typing import Literal

import numpy as np
from scipy.sparse import csr_matrix
lazy from sklearn.metrics.pairwise import rbf_kernel
lazy from sklearn.svm import SVC, LinearSVC

from ehrscale.kernels.jit import Array
from ehrscale.models.archive import Arrays, sparse_from_arrays, sparse_to_arrays
from ehrscale.models.calibration import CalibrationMethod
from ehrscale.models.in_memory import InMemory, Prepared
from ehrscale.models.learners.scikit import (
    fit_linear,
    in_chunks,
    predict_linear,
    refuse_too_many_pairs,
)
from ehrscale.models.search_space import Range
from ehrscale.models.spec import CATEGORICAL_LABELS, Positive
from ehrscale.models.training import Size


class Svm(InMemory):
    """A support vector machine for each class against the rest. Its margins become risks by
    calibration."""

    kind: Literal["svm"] = "svm"
    kernel: Literal["rbf", "linear"] = "rbf"
    """The shape of the boundary between classes. `rbf` can curve, and takes up to 100,000 training
    rows. `linear` is flat, and much faster for many rows or columns."""
    c: Positive | None = None
    """The inverse of the penalty's strength: lower it for a smoother model. By default 1, or with
    `kernel: linear`, 1 over the number of columns."""
    calibrate: CalibrationMethod | None = "sigmoid"

    label_types = CATEGORICAL_LABELS
    search_space = {"c": Range(low=1e-4, high=100.0, log=True)}
    can_join_ensemble = False  # Members are not calibrated, so its scores would be no risks.

    def check_size(self, size: Size, memory: int) -> None:
        super().check_size(size, memory)
        if self.kernel == "rbf":
            refuse_too_many_pairs(self.kind, size, "Set `kernel: linear`")

    def fit(self, data: Prepared, share: int) -> Arrays:
        if self.kernel == "rbf":
            return self._fit_rbf(data)
        model = LinearSVC(C=self.c or 1 / data.rows.shape[1], random_state=self.seed)
        return fit_linear(model, data.rows, data.labels)

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        if "gamma" not in arrays:
            return predict_linear(arrays, rows)
        support = sparse_from_arrays("support", arrays, rows.shape[1]).astype(np.float64)
        kernels = (rbf_kernel(chunk, support, arrays["gamma"][0]) for chunk in in_chunks(rows))
        return np.concatenate([predict_linear(arrays, kernel) for kernel in kernels])

    def _fit_rbf(self, data: Prepared) -> Arrays:
        """A linear model of each row's kernel with the support vectors of all the machines."""
        row_count = len(data.labels)
        gamma = row_count / max(csr_matrix(data.rows).power(2).sum(dtype=np.float64), 1)
        class_count = len(data.target.class_names)
        positive_classes = range(class_count) if class_count > 2 else [1]
        weights = np.zeros((len(positive_classes), row_count))
        bias = np.zeros(len(positive_classes))
        for machine, label in enumerate(positive_classes):
            model = SVC(C=self.c or 1, gamma=gamma).fit(data.rows, data.labels == label)
            weights[machine, model.support_] = csr_matrix(model.dual_coef_).toarray()
            bias[machine] = model.intercept_[0]
        support = np.flatnonzero(weights.any(axis=0))
        return {
            "weights": weights[:, support],
            "bias": bias,
            "gamma": np.array([gamma]),
            **sparse_to_arrays("support", data.rows[support]),
        }
