"""C4.5 (Quinlan 1993), with two-way splits."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
lazy from scipy.special import betaincinv, xlogy

from ehrscale.kernels.jit import Array
from ehrscale.models.learners.rules.base import RuleLearner
from ehrscale.models.learners.rules.conditions import Binned, Comparison, Conditions, simplified
from ehrscale.models.search_space import Range

_DEEPEST = 200
_PRUNING_ALLOWANCE = 0.1  # A simpler tree wins if it is expected to err at most so much more.


@dataclass(frozen=True)
class _Cut:
    """A tree. None stands for a leaf."""

    test: Comparison  # The rows that meet it go above.
    below: _Cut | None
    above: _Cut | None


class C45(RuleLearner):
    """A pruned C4.5 decision tree, whose leaves are given as rules in words."""

    kind: Literal["c45"] = "c45"
    confidence: Annotated[float, Field(gt=0, le=0.5)] = 0.25
    """The confidence level of the error estimates by which the tree is pruned. Lower it to prune
    more, and get fewer rules."""

    search_space = {
        "confidence": Range(low=0.01, high=0.5, log=True),
        "min_coverage": Range(low=0.002, high=0.1, log=True),
    }

    def learn(self, data: Binned, min_rows: int) -> list[Conditions]:
        rows = np.arange(len(data.positive))
        tree, _ = _grow(data, rows, min_rows, depth=0)
        return _paths(self._prune(data, tree, rows), ())

    def _prune(self, data: Binned, tree: _Cut | None, rows: Array) -> _Cut | None:
        """From the leaves up, a subtree gives way to a leaf or to its larger branch."""
        if tree is None:
            return None
        below, above = _divide(data, tree.test, rows)
        tree = _Cut(
            tree.test, self._prune(data, tree.below, below), self._prune(data, tree.above, above)
        )
        larger = tree.below if len(below) >= len(above) else tree.above
        as_leaf = self._expected_errors(data, None, rows)
        as_it_is = self._expected_errors(data, tree, rows)
        as_larger = self._expected_errors(data, larger, rows)
        if as_leaf <= min(as_it_is, as_larger) + _PRUNING_ALLOWANCE:
            return None
        if as_larger <= as_it_is + _PRUNING_ALLOWANCE:
            return self._prune(data, larger, rows)
        return tree

    def _expected_errors(self, data: Binned, tree: _Cut | None, rows: Array) -> float:
        """The sum, over the leaves, of the upper confidence limit of each one's errors."""
        if tree is not None:
            below, above = _divide(data, tree.test, rows)
            errors_below = self._expected_errors(data, tree.below, below)
            return errors_below + self._expected_errors(data, tree.above, above)
        errors = _leaf_errors(data, rows)
        return float(len(rows) * betaincinv(errors + 1, len(rows) - errors, 1 - self.confidence))


def _grow(data: Binned, rows: Array, min_rows: int, depth: int) -> tuple[_Cut | None, int]:
    """A tree and its training errors. A tree that errs as often as a leaf becomes that leaf."""
    as_leaf = _leaf_errors(data, rows)
    if not as_leaf or depth >= _DEEPEST:
        return None, as_leaf
    test = _best_split(data, rows, min_rows)
    if test is None:
        return None, as_leaf
    rows_below, rows_above = _divide(data, test, rows)
    below, errors_below = _grow(data, rows_below, min_rows, depth + 1)
    above, errors_above = _grow(data, rows_above, min_rows, depth + 1)
    if errors_below + errors_above >= as_leaf:
        return None, as_leaf
    return _Cut(test, below, above), errors_below + errors_above


def _best_split(data: Binned, rows: Array, min_rows: int) -> Comparison | None:
    """The split with the best gain ratio, among the columns with at least the average gain."""
    counts = data.class_counts(rows)
    sizes = counts.sum(axis=3)
    # A cut that divides these rows as the cut before it does is no new choice.
    is_allowed = (sizes.min(axis=0) >= min_rows) & (np.diff(sizes[0], prepend=0) > 0)
    if not is_allowed.any():
        return None
    gains = np.where(is_allowed, _bits(counts.sum(axis=0)) - _bits(counts).sum(axis=0), -np.inf)
    columns = np.arange(len(gains))
    cuts = gains.argmax(axis=1)
    # A column with many cuts has had many chances, and pays for them.
    gain = gains[columns, cuts] - np.log2(is_allowed.sum(axis=1).clip(1))
    is_useful = gain > 1e-9
    if not is_useful.any():
        return None
    is_candidate = is_useful & (gain >= gain[is_useful].mean() - 1e-3 * len(rows))
    gain_ratio = gain / _bits(sizes[:, columns, cuts].T).clip(1e-9)
    column = int(np.where(is_candidate, gain_ratio, 0).argmax())
    return Comparison(column, int(cuts[column]), is_above=True)


def _bits(counts: Array) -> Array:
    """The entropy of the last axis, times its sum."""
    total = counts.sum(axis=-1)
    return np.asarray((xlogy(total, total) - xlogy(counts, counts).sum(axis=-1)) / np.log(2))


def _leaf_errors(data: Binned, rows: Array) -> int:
    """How many of these rows are in their minority."""
    return int(np.bincount(data.positive[rows], minlength=2).min())


def _divide(data: Binned, test: Comparison, rows: Array) -> tuple[Array, Array]:
    """The rows below a split, and those above it."""
    is_above = data.meets((test,), rows)
    return rows[~is_above], rows[is_above]


def _paths(tree: _Cut | None, so_far: Conditions) -> list[Conditions]:
    """A rule for each leaf."""
    if tree is None:
        return [simplified(so_far)]
    opposite = tree.test._replace(is_above=False)
    return _paths(tree.above, (*so_far, tree.test)) + _paths(tree.below, (*so_far, opposite))
