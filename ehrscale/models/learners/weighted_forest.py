"""A random forest whose split candidates are drawn by weight at each node."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import polars as pl
from pydantic import Field

from ehrscale.core import durations
from ehrscale.core.errors import SpecError
from ehrscale.core.spec import Count
from ehrscale.kernels.jit import Array
from ehrscale.models import forests
from ehrscale.models.in_memory import Arrays, Prepared
from ehrscale.models.learners.trees import TreeModel


class WeightedForest(TreeModel, forests.Weighting):
    """A forest that draws columns by weight. A column's age is the far edge of its window or
    bin."""

    kind: Literal["weighted_forest"] = "weighted_forest"
    trees: Annotated[int, Field(ge=1, le=100_000)] = 500
    """How many."""
    max_columns: Count = 200_000

    label_types = ("boolean",)

    @property
    def shares(self) -> int:
        return len(forests.shares_of(self.trees))

    @property
    def has_pilot(self) -> bool:
        return self.weights == "learned"

    def arranged(self, data: Prepared) -> Prepared:
        return replace(data, rows=forests.as_table(data.rows, data.labels))

    def fit(self, data: Prepared, share: int) -> Arrays:
        weights = data.hint if self.has_pilot else self._by_age(data.sources)
        # The pilot's trees have other seeds, or each would be fitted to its own importances.
        seed = 2 * self.seed + (self.has_pilot and weights is None)
        found = dict(forests.grow(data.rows, weights, seed, forests.shares_of(self.trees)[share]))
        if weights is not None:
            del found["importance"]
            found["by_column"] = weights[:0] if share else weights
        return found

    def hint(self, data: Prepared, shares: Sequence[Arrays]) -> Array:
        columns = data.sources
        return self.learned(columns["code"], columns["window"], forests.importance_of(shares))

    def _by_age(self, columns: pl.DataFrame) -> Array:
        """A static fact weighs as the nearest bin, and an open-ended window as the furthest."""
        edges = columns["window"].str.extract(r"([\d.]+[a-z]+)$")
        if not edges.count():
            return np.ones(len(edges))
        lengths = {edge: durations.microseconds(edge) for edge in edges.drop_nulls().unique()}
        ages = edges.replace_strict(lengths, default=max(lengths.values())).to_numpy()
        weights = self.by_age(np.where(columns["window"] == "static", min(lengths.values()), ages))
        if not weights.any():
            raise SpecError("model.weights: every column has the weight 0. Cover their windows.")
        return weights
