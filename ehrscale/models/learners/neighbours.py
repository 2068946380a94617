"""k-nearest neighbours."""

from typing import Literal

import numpy as np
from scipy.sparse import csr_matrix
lazy from sklearn.neighbors import KNeighborsRegressor

from ehrscale.core.spec import Count
from ehrscale.kernels.jit import Array
from ehrscale.models.archive import Arrays, sparse_from_arrays, sparse_to_arrays
from ehrscale.models.in_memory import InMemory, Prepared
from ehrscale.models.learners.scikit import refuse_too_many_pairs
from ehrscale.models.search_space import Range
from ehrscale.models.training import Size


class NearestNeighbours(InMemory):
    """The mean label of the most similar training rows. The stored model holds those rows."""

    kind: Literal["nearest_neighbours"] = "nearest_neighbours"
    neighbours: Count = 25
    """How many of the nearest training rows are averaged. More give smoother risks, which a rare
    outcome needs."""

    search_space = {"neighbours": Range(low=3, high=200, log=True)}

    def check_size(self, size: Size, memory: int) -> None:
        super().check_size(size, memory)
        refuse_too_many_pairs(self.kind, size, "Use another learner")

    def fit(self, data: Prepared, share: int) -> Arrays:
        votes = data.labels[:, None]
        if not data.is_regression:
            # With a column of 0 and 1 for each class, the neighbours' means are probabilities.
            votes = votes == np.arange(data.labels.max() + 1)
        count = np.array([min(self.neighbours, len(votes))])
        return {"votes": votes, "neighbours": count, **sparse_to_arrays("rows", data.rows)}

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        model = KNeighborsRegressor(int(arrays["neighbours"][0]), algorithm="brute")
        model.fit(sparse_from_arrays("rows", arrays, rows.shape[1]), arrays["votes"])
        return np.asarray(model.predict(rows))
