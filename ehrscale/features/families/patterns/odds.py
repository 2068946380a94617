"""Odds ratios of patterns, and the ways to select by them."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ehrscale.core.spec import Spec
from ehrscale.kernels.jit import Array
from ehrscale.kernels.mining import NEGATIVES, PARENT, POSITIVES

IntervalMethod = Literal["miettinen", "woolf"]
_Z_95 = 1.96


@dataclass(frozen=True)
class Odds:
    """The evidence for each of some patterns.

    Attributes:
        ratio: The odds ratio of the outcome, with the pattern against without it.
        low: The lower end of its 95% interval.
        high: The upper end.
        chi2: The Mantel-Haenszel χ² of the pattern against the outcome.
    """

    ratio: Array
    low: Array
    high: Array
    chi2: Array

    @classmethod
    def of(cls, a: Array, b: Array, positives: int, negatives: int, ci: IntervalMethod) -> Odds:
        """Work out each pattern's two-by-two table. An empty cell of it counts as a half.

        Args:
            a: The positive rows that have each pattern.
            b: The negative rows that have it.
            positives: The number of all positive rows.
            negatives: The number of all negative rows.
            ci: How the interval is found.

        Returns:
            The evidence. A pattern that all rows have, or none, gets a ratio of 1 and a χ² of 0.
        """
        n = positives + negatives
        is_constant = np.isin(a + b, [0, n])
        a = np.clip(a, 0.5, positives - 0.5)
        b = np.clip(b, 0.5, negatives - 0.5)
        c = positives - a
        d = negatives - b
        ratio = np.where(is_constant, 1, a * d / (b * c))
        chi2 = (n - 1) * (a * d - b * c) ** 2 / ((a + b) * (c + d) * positives * negatives)
        log_error = np.sqrt(1 / a + 1 / b + 1 / c + 1 / d)
        if ci == "miettinen":
            test_based = np.abs(np.log(ratio)) / np.sqrt(chi2.clip(1e-300))
            log_error = np.where(chi2 > 0, test_based, log_error)
        factor = np.where(is_constant, np.inf, np.exp(_Z_95 * log_error))
        return cls(ratio, ratio / factor, ratio * factor, np.where(is_constant, 0.0, chi2))

    @property
    def risk(self) -> Array:
        """The odds ratio, rescaled to lie between 0 and 1. It is no probability."""
        return np.asarray(self.ratio / (1 + self.ratio))


class PatternSelection(Spec):
    """Which frequent patterns become columns. A pattern's parent lacks its last item."""

    selection: Literal["both", "differential", "intervals", "threshold", "jep", "frequent"] = "both"
    """Which frequent patterns become columns. `differential` keeps those whose last item changes
    the risk by much, `intervals` those whose 95% interval holds neither 1 nor any of the shorter
    pattern's, and `both`, the strictest, those that pass both tests. `threshold` keeps extreme
    odds ratios, `jep` the patterns that one class never has, and `frequent` all, for a learner
    that selects by itself."""
    extensions: Literal["all", "best"] = "best"
    """Of the selected patterns that extend the same shorter one, keep only the `best`, which
    changes the risk most, or keep `all`."""
    keep_parents: bool = True
    """When a pattern is selected for what its last item adds, also keep the shorter pattern that
    it extends."""
    odds_above: Annotated[float, Field(gt=1)] = 16
    """`selection: threshold` keeps a pattern whose odds ratio is over this, as a sign of risk."""
    odds_below: Annotated[float, Field(gt=0, lt=1)] = 0.08
    """`selection: threshold` keeps a pattern whose odds ratio is under this, as a sign of
    protection."""
    risk_rise: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """The selections `differential` and `both` keep a pattern whose last item raises the risk by
    more than this. The risk is OR / (1 + OR), for the odds ratio OR."""
    protection_rise: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """The selections `differential` and `both` keep a pattern whose last item lowers the risk by
    more than this. The risk is OR / (1 + OR), for the odds ratio OR."""
    ci: IntervalMethod = "miettinen"
    """How the 95% intervals of odds ratios are found for selection. `miettinen` follows
    Casanova et al. 2022. `woolf` gives wider ones, so that fewer patterns pass."""

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.selection != "threshold":
            idle |= dict.fromkeys(["odds_above", "odds_below"], "`selection: threshold`")
        if self.selection not in ("both", "differential"):
            needs = "the selection `differential` or `both`"
            idle |= dict.fromkeys(["risk_rise", "protection_rise"], needs)
        if not self.compares_with_parent:
            needs = "a selection that compares a pattern with its parent"
            idle |= dict.fromkeys(["extensions", "keep_parents"], needs)
        return idle

    @property
    def compares_with_parent(self) -> bool:
        """Whether the selection judges a pattern by what its last item adds."""
        return self.selection in ("both", "differential", "intervals")

    def selected(self, tree: Array, odds: Odds) -> Array:
        """Apply the selection.

        Args:
            tree: All the frequent patterns, as `kernels.mining.mine` gives them. A parent's
                children lie in the order of their items, which settles ties.
            odds: The evidence for each.

        Returns:
            A boolean for each pattern.
        """
        if self.selection == "frequent":
            return np.ones(len(tree), np.bool_)
        if self.selection == "jep":
            return np.asarray((tree[:, POSITIVES] == 0) | (tree[:, NEGATIVES] == 0))
        if self.selection == "threshold":
            return (odds.ratio > self.odds_above) | (odds.ratio < self.odds_below)
        return self._selected_against_parents(tree, odds)

    def _selected_against_parents(self, tree: Array, odds: Odds) -> Array:
        parent = tree[:, PARENT]
        risk_change = odds.risk - odds.risk[parent]
        passes = parent >= 0
        is_eligible = np.ones(len(tree), np.bool_)  # This holds for a kept parent too.
        if self.selection in ("both", "differential"):
            passes &= (risk_change > self.risk_rise) | (-risk_change > self.protection_rise)
        if self.selection in ("both", "intervals"):
            is_eligible = (odds.low > 1) | (odds.high < 1)
            differs = (odds.low > odds.high[parent]) | (odds.high < odds.low[parent])
            passes &= is_eligible & differs
        children = np.flatnonzero(passes)
        if self.extensions == "best":
            support = tree[children, POSITIVES] + tree[children, NEGATIVES]
            effect = np.abs(risk_change[children]).round(12)
            ranked = children[np.lexsort((-support, -effect))]
            _, first_of_parent = np.unique(parent[ranked], return_index=True)
            children = ranked[first_of_parent]
        chosen = np.zeros(len(tree), np.bool_)
        chosen[parent[children]] = self.keep_parents
        chosen[children] = True
        return chosen & is_eligible
