"""Odds ratios of patterns, and the ways to select by them."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ehrscale.core.spec import Spec
from ehrscale.kernels.jit import Array
from ehrscale.kernels.mining import NEGATIVES, PARENT, POSITIVES

Interval = Literal["miettinen", "woolf"]
_Z = 1.96


@dataclass(frozen=True)
class Odds:
    ratio: Array
    low: Array
    high: Array
    chi2: Array

    @classmethod
    def of(cls, a: Array, b: Array, positives: int, negatives: int, ci: Interval) -> "Odds":
        """`a` positive and `b` negative rows have the pattern. An empty cell becomes a half."""
        n = positives + negatives
        tells_nothing = np.isin(a + b, [0, n])
        a, b = np.clip(a, 0.5, positives - 0.5), np.clip(b, 0.5, negatives - 0.5)
        c, d = positives - a, negatives - b
        ratio = np.where(tells_nothing, 1, a * d / (b * c))
        chi2 = (n - 1) * (a * d - b * c) ** 2 / ((a + b) * (c + d) * positives * negatives)
        error = np.sqrt(1 / a + 1 / b + 1 / c + 1 / d)
        if ci == "miettinen":
            error = np.where(chi2 > 0, np.abs(np.log(ratio)) / np.sqrt(chi2.clip(1e-300)), error)
        spread = np.where(tells_nothing, np.inf, np.exp(_Z * error))
        return cls(ratio, ratio / spread, ratio * spread, chi2 * ~tells_nothing)

    @property
    def risk(self) -> Array:
        """The odds ratio, rescaled to lie between 0 and 1. It is no probability."""
        return np.asarray(self.ratio / (1 + self.ratio))


class Selecting(Spec):
    """Which frequent patterns become columns."""

    selection: Literal["both", "differential", "intervals", "threshold", "jep", "frequent"] = "both"
    """`frequent`, `jep`, `threshold`, `differential`, `intervals`, or `both` of the last two."""
    extensions: Literal["all", "best"] = "best"
    """For the last three: keep each parent's `best` extension, or `all`."""
    keep_parents: bool = True
    """And the parent too."""
    odds_above: Annotated[float, Field(gt=1)] = 16
    """`threshold` keeps an odds ratio over this."""
    odds_below: Annotated[float, Field(gt=0, lt=1)] = 0.08
    """It also keeps one under this."""
    risk_rise: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """`differential` keeps a risk that is over that of the parent by this."""
    protection_rise: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """It also keeps one that is under it by this."""
    ci: Interval = "miettinen"
    """Intervals by `miettinen`, as in the paper, or the wider ones of `woolf`."""

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if self.selection != "threshold":
            idle |= dict.fromkeys(["odds_above", "odds_below"], "`selection: threshold`")
        if self.selection not in ("both", "differential"):
            needs = "the selection `differential` or `both`"
            idle |= dict.fromkeys(["risk_rise", "protection_rise"], needs)
        if self.selection not in ("both", "differential", "intervals"):
            needs = "a selection that compares a pattern with its parent"
            idle |= dict.fromkeys(["extensions", "keep_parents"], needs)
        return idle

    def selected(self, tree: Array, odds: Odds) -> Array:
        """Which patterns of a whole frequent tree. A parent's children lie in item order."""
        parent, support = tree[:, PARENT], tree[:, POSITIVES] + tree[:, NEGATIVES]
        if self.selection == "frequent":
            return np.ones(len(tree), np.bool_)
        if self.selection == "jep":
            return np.asarray((tree[:, POSITIVES] == 0) | (tree[:, NEGATIVES] == 0))
        if self.selection == "threshold":
            return (odds.ratio > self.odds_above) | (odds.ratio < self.odds_below)
        change = odds.risk - odds.risk[parent]
        qualifies, may_stand = parent >= 0, np.ones(len(tree), np.bool_)
        if self.selection != "intervals":
            qualifies &= (change > self.risk_rise) | (-change > self.protection_rise)
        if self.selection != "differential":
            may_stand = (odds.low > 1) | (odds.high < 1)
            qualifies &= may_stand & (
                (odds.low > odds.high[parent]) | (odds.high < odds.low[parent])
            )
        children = np.flatnonzero(qualifies)
        if self.extensions == "best":
            ranked = children[np.lexsort((-support[children], -np.abs(change[children]).round(12)))]
            children = ranked[np.unique(parent[ranked], return_index=True)[1]]
        chosen = np.zeros(len(tree), np.bool_)
        chosen[parent[children]] = self.keep_parents
        chosen[children] = True
        return chosen & may_stand
