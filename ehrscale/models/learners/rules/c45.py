"""C4.5 (Quinlan 1993), with two-way splits."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from scipy.special import betaincinv, xlogy

from ehrscale.kernels.jit import Array
from ehrscale.models.learners.rules.base import (
    Binned,
    Comparison,
    Conditions,
    RuleLearner,
    simplified,
)
from ehrscale.models.spec import Range

_DEEPEST = 200


@dataclass(frozen=True)
class _Split:
    above: Comparison
    sides: tuple["_Split | None", "_Split | None"]  # None is a leaf.


class C45(RuleLearner):
    """A pruned tree, whose leaves are its rules."""

    kind: Literal["c45"] = "c45"
    confidence: Annotated[float, Field(gt=0, le=0.5)] = 0.25
    """The lower, the more is pruned."""

    search_space = {
        "confidence": Range(low=0.01, high=0.5, log=True),
        "min_coverage": Range(low=0.002, high=0.1, log=True),
    }

    def learn(self, data: Binned, fewest: int) -> list[Conditions]:
        rows = np.arange(len(data.positive))
        return _paths(self._prune(data, _grow(data, rows, fewest, 0)[0], rows), ())

    def _prune(self, data: Binned, tree: _Split | None, rows: Array) -> _Split | None:
        """From the leaves up, a subtree gives way to a leaf or to its larger branch."""
        if tree is None:
            return None
        low, high = parted = _parted(data, tree, rows)
        tree = _Split(
            tree.above,
            (self._prune(data, tree.sides[0], low), self._prune(data, tree.sides[1], high)),
        )
        larger = tree.sides[int(np.argmax([len(own) for own in parted]))]
        as_leaf, as_is, raised = (self._errors(data, own, rows) for own in (None, tree, larger))
        if as_leaf <= min(as_is, raised) + 0.1:
            return None
        return self._prune(data, larger, rows) if raised <= as_is + 0.1 else tree

    def _errors(self, data: Binned, tree: _Split | None, rows: Array) -> float:
        """At each leaf, the upper confidence limit of its errors."""
        if tree is not None:
            return sum(map(self._errors, [data] * 2, tree.sides, _parted(data, tree, rows)))
        wrong = _wrong(data, rows)
        return (
            float(len(rows) * betaincinv(wrong + 1, len(rows) - wrong, 1 - self.confidence))
            if len(rows)
            else 0
        )


def _grow(data: Binned, rows: Array, fewest: int, depth: int) -> tuple[_Split | None, int]:
    """A tree and its training errors. One that errs as often as a leaf is none."""
    wrong = _wrong(data, rows)
    above = _best_split(data, rows, fewest) if wrong and depth < _DEEPEST else None
    if above is None:
        return None, wrong
    is_above = data.meets((above,), rows)
    (low, a), (high, b) = (
        _grow(data, rows[own], fewest, depth + 1) for own in (~is_above, is_above)
    )
    return (_Split(above, (low, high)), a + b) if a + b < wrong else (None, wrong)


def _best_split(data: Binned, rows: Array, fewest: int) -> Comparison | None:
    """The best gain ratio, among the columns with at least the average gain."""
    sides = data.sides(rows)
    sizes = sides.sum(axis=3)
    is_allowed = (sizes.min(axis=0) >= fewest) & (np.diff(sizes[0], prepend=0) > 0)
    if not is_allowed.any():
        return None
    gains = np.where(is_allowed, _bits(sides.sum(axis=0)) - _bits(sides).sum(axis=0), -np.inf)
    cuts, columns = gains.argmax(axis=1), np.arange(len(gains))
    # A column with many cuts has had many chances, and pays for them.
    gain = gains[columns, cuts] - np.log2(is_allowed.sum(axis=1).clip(1))
    if not (is_useful := gain > 1e-9).any():
        return None
    is_good = is_useful & (gain >= gain[is_useful].mean() - 1e-3 * len(rows))
    column = int(np.where(is_good, gain / _bits(sizes[:, columns, cuts].T).clip(1e-9), 0).argmax())
    return Comparison(column, int(cuts[column]), is_above=True)


def _bits(counts: Array) -> Array:
    """The entropy of the last axis, times its sum."""
    total = counts.sum(axis=-1)
    return np.asarray((xlogy(total, total) - xlogy(counts, counts).sum(axis=-1)) / np.log(2))


def _wrong(data: Binned, rows: Array) -> int:
    return int(np.bincount(data.positive[rows], minlength=2).min())


def _parted(data: Binned, tree: _Split, rows: Array) -> tuple[Array, Array]:
    is_above = data.meets((tree.above,), rows)
    return rows[~is_above], rows[is_above]


def _paths(tree: _Split | None, before: Conditions) -> list[Conditions]:
    if tree is None:
        return [simplified(before)]
    below = tree.above._replace(is_above=False)
    return _paths(tree.sides[1], (*before, tree.above)) + _paths(tree.sides[0], (*before, below))
