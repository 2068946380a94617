"""Penalised logistic regression."""

from typing import Annotated, Literal

from pydantic import Field
from scipy.sparse import csr_matrix
lazy from sklearn.linear_model import LogisticRegression

from ehrscale.kernels.jit import Array
from ehrscale.models.archive import Arrays
from ehrscale.models.in_memory import InMemory, Prepared
from ehrscale.models.learners.scikit import fit_linear, predict_linear
from ehrscale.models.search_space import Range
from ehrscale.models.spec import CATEGORICAL_LABELS, Positive


class Logistic(InMemory):
    """Penalised logistic regression, on scaled columns."""

    kind: Literal["logistic"] = "logistic"
    c: Positive | None = None
    """The inverse of the penalty's strength: lower it to shrink the coefficients more. By default,
    10 over the number of columns and at most 1, or the square root of that with an `l1_ratio`."""
    l1_ratio: Annotated[float, Field(ge=0, le=1)] = 0
    """The mix of penalties. 0 is ridge, which keeps every column. 1 is lasso, which drops many and
    is slower to fit. Values between give an elastic net."""

    label_types = CATEGORICAL_LABELS
    search_space = {"c": Range(low=1e-4, high=10.0, log=True)}

    def fit(self, data: Prepared, share: int) -> Arrays:
        default_c = min(10 / data.rows.shape[1], 1)
        if self.l1_ratio:
            default_c **= 0.5
        model = LogisticRegression(
            alpha=1 / (self.c or default_c),
            l1_ratio=self.l1_ratio,
            solver="saga" if self.l1_ratio else "lbfgs",
            max_iter=500,
            random_state=self.seed,
        )
        return fit_linear(model, data.rows, data.labels)

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        return predict_linear(arrays, rows)
