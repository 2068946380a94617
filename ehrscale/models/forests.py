"""The weighted forest and the weights that go into it (Zhao and Henriksson 2016).

The `weighted` family and the `weighted_forest` learner share them.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import polars as pl
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError
from scipy.sparse import csr_matrix

from ehrscale.core import durations
from ehrscale.core.globs import matches
from ehrscale.core.spec import Duration, OneOrMore, Spec
from ehrscale.kernels.growth import SortedCells, grow_tree, make_urn
from ehrscale.kernels.hashing import hash_integers
from ehrscale.kernels.jit import Array
from ehrscale.kernels.trees import Forest

NamedWeights = Literal["reciprocal", "exponential", "linear", "uniform", "learned"]
WeightTable = dict[Duration, Annotated[float, Field(ge=0, le=1e12)]]

_TREES_PER_SHARE = 25


def _as_weights(given: Any) -> Any:
    """One message in place of a fault for each branch of the union."""
    try:
        return TypeAdapter(NamedWeights | WeightTable).validate_python(given)
    except ValidationError:
        raise ValueError(
            "give reciprocal, exponential, linear, uniform, learned, or a table of ages and "
            "weights from 0 to 1e12, as in {7d: 1, 30d: 0.5}."
        ) from None


class Weighting(Spec):
    """How much each bin of time weighs: by its age, or as learned from the labels."""

    weights: Annotated[NamedWeights | WeightTable, BeforeValidator(_as_weights)] = "reciprocal"
    """How a bin's weight falls with its age. `reciprocal` goes as one over the age, and strongly
    favours the last days. `exponential` halves with each `half_life`. `linear` falls evenly, and
    keeps more of the past. `uniform` ignores age, as a baseline. `learned` takes a forest's
    importances, for when you cannot say which times matter. Or give a table of ages and weights,
    such as `{7d: 1, 30d: 0.5}`."""
    half_life: Duration = "14d"
    """With `weights: exponential`, the time in which a weight halves."""
    granularity: Literal["all", "type", "time"] = "all"
    """With `weights: learned`, what gets a weight of its own: each code in each bin (`all`), each
    type of code in each bin (`type`), or each bin (`time`). Coarser weights need fewer rows."""
    types: dict[str, OneOrMore[str]] = Field(default={})
    """With `granularity: type`, each type's name and the globs of its codes, as in `{labs:
    "LAB//*"}`. Any other code's type is its part before `//`."""

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.weights != "exponential":
            idle["half_life"] = "`weights: exponential`"
        if self.weights != "learned":
            idle["granularity"] = "`weights: learned`"
        if self.granularity != "type":
            idle["types"] = "`granularity: type`"
        return idle

    def by_age(self, edges: Array) -> Array:
        """Weigh bins by their age.

        Args:
            edges: Each bin's far edge, in microseconds before the prediction time.

        Returns:
            A weight for each. On a curve the nearest bin has 1, and with `learned` all do.
        """
        if isinstance(self.weights, dict):
            table = [(durations.microseconds(age), weight) for age, weight in self.weights.items()]
            ages, weights = np.array(sorted(table)).reshape(-1, 2).T
            return np.append(weights, 0)[np.searchsorted(ages, edges)]
        past_nearest = edges - edges.min()
        if self.weights == "reciprocal":
            return np.asarray(edges.min() / edges)
        if self.weights == "exponential":
            return np.asarray(0.5 ** (past_nearest / durations.microseconds(self.half_life)))
        if self.weights == "linear":
            return np.asarray(1 - past_nearest / edges.max())
        return np.ones(len(edges))

    def code_groups(self, codes: pl.Series) -> pl.Series:
        """Name the group of codes with which each code shares its learned weights.

        Args:
            codes: Any codes, as text.

        Returns:
            For each, by `granularity`: the code itself, its type, or the empty string.
        """
        if self.granularity == "all":
            return codes
        if self.granularity == "time":
            return codes.str.head(0)
        prefix = codes.str.extract(r"(?s)^(.*?)//").fill_null("")
        named_types = [
            pl.when(matches(codes, globs)).then(pl.lit(name)) for name, globs in self.types.items()
        ]
        return pl.select(pl.coalesce(*named_types, prefix)).to_series()

    def learned_weights(self, codes: pl.Series, windows: pl.Series, importance: Array) -> Array:
        """Weigh each column by the mean importance of its group of codes in its window.

        Args:
            codes: Each column's code.
            windows: Each column's window or bin.
            importance: Each column's importance in a forest.

        Returns:
            A weight for each column. All are 1 if the forest made no split.
        """
        if not importance.any():
            return np.ones(len(importance))
        keys = pl.DataFrame({"codes": self.code_groups(codes), "window": windows})
        group = keys.select(pl.struct(pl.all()).rank("dense") - 1).to_series().to_numpy()
        group_means = np.bincount(group, importance) / np.bincount(group)
        return np.asarray(group_means[group])


def sorted_cells(rows: Any, positive: Array) -> SortedCells:
    """Sort training rows once, into the form from which every tree is grown.

    Args:
        rows: A sparse or dense matrix, in which an absent cell is 0.
        positive: Whether each row has the outcome.

    Returns:
        The cells that are not 0, by column and value.
    """
    cells = csr_matrix(rows, dtype=np.float32, copy=True)
    cells.eliminate_zeros()
    # With the column in the high bits and the value in the low, one integer sort does for both.
    keys = cells.indices.astype(np.int64) << 32 | _sortable_bits(cells.data)
    order = np.argsort(keys, kind="stable")
    by_row = np.empty(len(order), np.uint32)
    by_row[order] = np.arange(len(order))
    columns = cells.indices.astype(np.uint32)
    return SortedCells(
        column_edges=np.append(0, np.bincount(columns, minlength=cells.shape[1]).cumsum()),
        row=np.repeat(np.arange(cells.shape[0], dtype=np.uint32), np.diff(cells.indptr))[order],
        column=columns[order],
        value=cells.data[order],
        row_edges=cells.indptr.astype(np.int64),
        by_row=by_row,
        column_by_row=columns,
        positive=np.array(positive, np.bool_),
    )


def shares_of(trees: int) -> list[range]:
    """Divide a forest into tasks of a fixed size, so that any number of workers grows the same.

    Args:
        trees: The size of the forest.

    Returns:
        The numbers of each task's trees.
    """
    return [
        range(first, min(first + _TREES_PER_SHARE, trees))
        for first in range(0, trees, _TREES_PER_SHARE)
    ]


def grow(table: SortedCells, weights: Array | None, seed: int, trees: range) -> Mapping[str, Array]:
    """Grow some trees of a forest.

    Args:
        table: From `sorted_cells`.
        weights: How likely each column is to be tried for a split. None makes them equal.
        seed: The forest's.
        trees: Their numbers in the forest, from which each takes its own seed.

    Returns:
        The arrays of a `Forest`, and under `importance` one row of summed Gini importances.
    """
    width = len(table.column_edges) - 1
    urn = make_urn(np.ones(width) if weights is None else np.array(weights, np.float64))
    candidates = max(int(width**0.5), 1)
    importance = np.zeros(width)
    seeds = hash_integers((seed << 32) + np.array(trees))
    grown = [grow_tree(table, urn, candidates, tree_seed, importance) for tree_seed in seeds]
    forest = Forest(*map(np.concatenate, zip(*grown, strict=True)))
    return forest._asdict() | {"importance": importance[None]}


def importance_of(shares: Sequence[Mapping[str, Array]]) -> Array:
    """Add up a forest's Gini importances.

    Args:
        shares: What `grow` gave for each share of its trees.

    Returns:
        Each column's part of the total. All are 0 if no tree made a split.
    """
    total = np.concatenate([share["importance"] for share in shares]).sum(axis=0)
    return np.asarray(total / (total.sum() or 1))


def _sortable_bits(values: Array) -> Array:
    """Unsigned integers in the order of some float32 values.

    A negative value has all its bits flipped, and any other only its sign bit.
    """
    bits = values.view(np.int32)
    return np.asarray((bits ^ (bits >> 31 | -(1 << 31))).view(np.uint32))
