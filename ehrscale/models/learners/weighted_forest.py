"""A random forest whose split candidates are drawn by weight at each node."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field

from ehrscale.core import durations
from ehrscale.core.errors import SpecError
from ehrscale.core.spec import Count
from ehrscale.kernels.growth import SortedCells
from ehrscale.kernels.jit import Array
from ehrscale.models import forests
from ehrscale.models.archive import Arrays
from ehrscale.models.in_memory import Prepared
from ehrscale.models.learners.trees import TreeModel
from ehrscale.models.training import Trainer, TrainingData
from ehrscale.store.records import Part


class _WeightedCells(NamedTuple):
    """The `rows` from which this learner grows its trees."""

    cells: SortedCells
    weights: Array


class WeightedForest(TreeModel, forests.Weighting):
    """A random forest that tries some columns more often than others, by their age or by learned
    weights. A column's age is the far edge of its window or bin."""

    kind: Literal["weighted_forest"] = "weighted_forest"
    trees: Annotated[int, Field(ge=1, le=100_000)] = 500
    """How many trees to grow. More give steadier risks, and take longer. With `weights: learned`, a
    first forest of the same size finds the weights."""
    max_columns: Count = 200_000

    label_types = ("boolean",)

    @property
    def shares(self) -> int:
        return len(forests.shares_of(self.trees))

    def train(self, trainer: Trainer) -> Part:
        if self.weights != "learned":
            return super().train(trainer)
        weights = trainer.fan_out(
            self._prepare, self._fit_uniform, self.shares, self._learn_weights
        )
        prepare = partial(self._prepare_with, weights)
        save = partial(self._save_shares, trainer.parts)
        return trainer.fan_out(prepare, self.fit, self.shares, save)

    def arrange(self, data: Prepared) -> Prepared:
        cells = forests.sorted_cells(data.rows, data.labels)
        return replace(data, rows=_WeightedCells(cells, self._age_weights(data.source_columns)))

    def fit(self, data: Prepared, share: int) -> Arrays:
        cells, weights = data.rows
        trees = forests.shares_of(self.trees)[share]
        arrays = dict(forests.grow(cells, weights, 2 * self.seed, trees))
        del arrays["importance"]
        # The shares' arrays are joined, so only the first holds the weights.
        arrays["by_column"] = weights if share == 0 else weights[:0]
        return arrays

    def _fit_uniform(self, data: Prepared, share: int) -> Arrays:
        """A share of the first forest, from whose importances the weights are learned."""
        # With the same seeds, each final tree would be fitted to importances from its own sample.
        seed = 2 * self.seed + 1
        return forests.grow(data.rows.cells, None, seed, forests.shares_of(self.trees)[share])

    def _learn_weights(self, data: Prepared, shares: Sequence[Arrays]) -> Array:
        columns = data.source_columns
        return self.learned_weights(
            columns["code"], columns["window"], forests.importance_of(shares)
        )

    def _prepare_with(self, weights: Array, data: TrainingData) -> Prepared:
        prepared = self._prepare(data)
        return replace(prepared, rows=_WeightedCells(prepared.rows.cells, weights))

    def _age_weights(self, columns: pl.DataFrame) -> Array:
        """A static fact weighs as the nearest bin, and an open-ended window as the furthest."""
        far_edges = columns["window"].str.extract(r"([\d.]+[a-z]+)$")
        if self.weights == "learned" or not far_edges.count():
            return np.ones(len(columns))
        lengths = {edge: durations.microseconds(edge) for edge in far_edges.drop_nulls().unique()}
        ages = far_edges.replace_strict(lengths, default=max(lengths.values())).to_numpy()
        weights = self.by_age(np.where(columns["window"] == "static", min(lengths.values()), ages))
        if not weights.any():
            raise SpecError("model.weights: every column has the weight 0. Cover their windows.")
        return weights
