"""Binned training rows, and the conditions that rules put on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array
from ehrscale.kernels.trees import count_bins

_MOST_CUTS = 255  # So that a bin fits in a byte.


class Comparison(NamedTuple):
    """One condition of a rule.

    Attributes:
        column: The position of the column that it tests.
        cut: The position of the limit among that column's cuts.
        is_above: Whether a value must lie above the limit, or else at or below it.
    """

    column: int
    cut: int
    is_above: bool


# A rule, which a row meets if it meets them all. Every row meets the empty rule.
Conditions = tuple[Comparison, ...]


@dataclass(frozen=True)
class Binned:
    """Training rows, with each value replaced by its place among its column's cuts.

    Attributes:
        bins: Rows by columns: how many of the column's cuts lie below the value.
        cuts: For each column, the rising limits that a condition can use.
        positive: Whether each row has the outcome.
    """

    bins: Array
    cuts: list[Array]
    positive: Array

    @classmethod
    def of(cls, dense: Array, labels: Array) -> Binned:
        """Cut each column midway between its distinct values, or at quantiles if it has many.

        Args:
            dense: Rows by columns, with no missing value.
            labels: 0 or 1 for each row.

        Returns:
            The rows in bins.
        """
        bins = np.empty(dense.shape, np.uint8)
        cuts = [_cuts_of(column) for column in dense.T]
        for number, column in enumerate(dense.T):
            bins[:, number] = np.searchsorted(cuts[number], column)
        return cls(bins, cuts, labels == 1)

    def class_counts(self, rows: Array) -> Array:
        """Count the classes on either side of every cut.

        Args:
            rows: The positions of the rows to count.

        Returns:
            Counts by side (below, above), column, cut and class (negative, positive).
        """
        width = max(map(len, self.cuts), default=0) + 2
        cumulative = count_bins(self.bins, self.positive, rows, width).cumsum(axis=1)
        below = cumulative[:, :-1]
        return np.stack([below, cumulative[:, -1:] - below])

    def meets(self, conditions: Conditions, rows: Array) -> Array:
        """Test a rule.

        Args:
            conditions: The rule.
            rows: The positions of the rows to test.

        Returns:
            Whether each of those rows meets it.
        """
        is_met = np.ones(len(rows), np.bool_)
        for column, cut, is_above in conditions:
            is_met &= (self.bins[rows, column] > cut) == is_above
        return is_met


def simplified(rule: Sequence[Comparison]) -> Conditions:
    """Drop the conditions that later ones make needless.

    Args:
        rule: In the order in which it grew, so that each limit is tighter than those before it.

    Returns:
        The last limit on each side of each column.
    """
    return tuple({(test.column, test.is_above): test for test in rule}.values())


def _cuts_of(column: Array) -> Array:
    distinct = np.unique(column).astype(np.float64)
    below_cut = np.arange(len(distinct) - 1)
    if len(below_cut) > _MOST_CUTS:
        quantiles = np.quantile(column, np.arange(_MOST_CUTS) / _MOST_CUTS, method="lower")
        below_cut = np.unique(np.searchsorted(distinct[:-2], quantiles))
    return np.asarray((distinct[below_cut] + distinct[below_cut + 1]) / 2)
