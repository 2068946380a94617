"""The weighted forest and the weights that go into it (Zhao and Henriksson 2016)."""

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

TREES_PER_SHARE = 25
Curve = Literal["reciprocal", "exponential", "linear", "uniform", "learned"]
WeightTable = dict[Duration, Annotated[float, Field(ge=0, le=1e12)]]


def _as_weights(given: Any) -> Any:
    try:
        return TypeAdapter(Curve | WeightTable).validate_python(given)
    except ValidationError:
        raise ValueError(
            "give reciprocal, exponential, linear, uniform, learned, or a table of ages and "
            "weights from 0 to 1e12, as in {7d: 1, 30d: 0.5}."
        ) from None


class Weighting(Spec):
    """Weights by age, or learned at a granularity."""

    weights: Annotated[Curve | WeightTable, BeforeValidator(_as_weights)] = "reciprocal"
    """`reciprocal`, `exponential`, `linear`, `uniform`, `learned`, or a table of ages such as `{7d:
    1, 30d: 0.5}`."""
    half_life: Duration = "14d"
    """Of `exponential` weights."""
    granularity: Literal["all", "type", "time"] = "all"
    """Learned weights: one for each code and bin (`all`), for each `type` and bin, or for each bin
    (`time`)."""
    types: dict[str, OneOrMore[str]] = Field(default={})
    """Names with their globs. By default, a type is a code's part before `//`."""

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
        """The weight of each bin, by its far edge. The nearest has 1."""
        if isinstance(self.weights, dict):
            table = sorted((durations.microseconds(age), w) for age, w in self.weights.items())
            ages, weights = np.array(table).reshape(-1, 2).T
            return np.append(weights, 0)[np.searchsorted(ages, edges)]
        beyond = edges - edges.min()
        curves = {
            "reciprocal": edges.min() / edges,
            "exponential": 0.5 ** (beyond / durations.microseconds(self.half_life)),
            "linear": 1 - beyond / edges.max(),
        }
        return np.asarray(curves.get(self.weights, np.ones(len(edges))))

    def sharing(self, codes: pl.Series) -> pl.Series:
        """What each code shares its learned weights with."""
        if self.granularity != "type":
            return codes if self.granularity == "all" else codes.str.head(0)
        first_part = codes.str.extract(r"(?s)^(.*?)//").fill_null("")
        named = [pl.when(matches(codes, globs)).then(pl.lit(n)) for n, globs in self.types.items()]
        return pl.select(pl.coalesce(*named, first_part)).to_series()

    def learned(self, codes: pl.Series, windows: pl.Series, importance: Array) -> Array:
        """Each column's weight: the mean importance of its group."""
        if not importance.any():
            return np.ones(len(importance))
        groups = pl.DataFrame({"of": self.sharing(codes), "window": windows})
        group = groups.select(pl.struct(pl.all()).rank("dense") - 1).to_series().to_numpy()
        return np.asarray((np.bincount(group, importance) / np.bincount(group))[group])


def as_table(rows: Any, positive: Array) -> SortedCells:
    cells = csr_matrix(rows, dtype=np.float32, copy=True)
    cells.eliminate_zeros()
    # One integer sort: a float's bits, flipped like this, are in the order of its value.
    bits = cells.data.view(np.int32)
    keys = cells.indices.astype(np.int64) << 32 | (bits ^ (bits >> 31 | -(1 << 31))).view(np.uint32)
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
    return [
        range(first, min(first + TREES_PER_SHARE, trees))
        for first in range(0, trees, TREES_PER_SHARE)
    ]


def grow(table: SortedCells, weights: Array | None, seed: int, trees: range) -> Mapping[str, Array]:
    """These trees of a forest, as the arrays of a `Forest`, with their summed `importance`."""
    width = len(table.column_edges) - 1
    urn = make_urn(np.ones(width) if weights is None else np.array(weights, np.float64))
    seeds, importance = hash_integers((seed << 32) + np.array(trees)), np.zeros(width)
    grown = [grow_tree(table, urn, max(int(width**0.5), 1), own, importance) for own in seeds]
    joined = Forest(*map(np.concatenate, zip(*grown, strict=True)))
    return joined._asdict() | {"importance": importance[None]}


def importance_of(shares: Sequence[Mapping[str, Array]]) -> Array:
    total = np.concatenate([share["importance"] for share in shares]).sum(axis=0)
    return np.asarray(total / (total.sum() or 1))
