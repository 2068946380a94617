"""RIPPER (Cohen 1995): rules for the rarer class, kept as short as their description allows."""

from dataclasses import dataclass, replace
from math import log2
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from scipy.special import xlogy

from ehrscale.kernels.jit import Array
from ehrscale.models.learners.rules.base import (
    Binned,
    Comparison,
    Conditions,
    RuleLearner,
    simplified,
)
from ehrscale.models.spec import Range

_MOST_SURPLUS_BITS = 64


class Ripper(RuleLearner):
    """Rules for the rarer class."""

    kind: Literal["ripper"] = "ripper"
    optimisations: Annotated[int, Field(ge=0, le=20)] = 2
    """How often the rules are revised."""

    search_space = {"min_coverage": Range(low=0.002, high=0.1, log=True)}

    def learn(self, data: Binned, fewest: int) -> list[Conditions]:
        if data.positive.mean() > 0.5:
            data = replace(data, positive=~data.positive)
        search = _Search(data, fewest, np.random.default_rng(self.seed))
        rules = search.cover([])
        for _ in range(self.optimisations):
            for place in range(len(rules)):
                rules[place] = search.improved(rules, place)
            rules = search.reduced(search.cover(rules))
        return [*map(simplified, rules), ()]


@dataclass(frozen=True)
class _Search:
    data: Binned
    fewest: int
    random: np.random.Generator

    def cover(self, rules: list[Conditions]) -> list[Conditions]:
        """Add rules until one is wrong half the time, or the description grows too long."""
        least = self._bits(rules)
        while self.data.positive[rows := self._left_by(rules)].any():
            growing, pruning = self._divided(rows)
            rule = self._pruned(self._grown((), growing), pruning, by_accuracy=False)
            is_right, bits = (
                self.data.positive[rows[self.data.meets(rule, rows)]],
                self._bits([*rules, rule]),
            )
            if (
                not rule
                or len(is_right) < self.fewest
                or is_right.mean() <= 0.5
                or bits > least + _MOST_SURPLUS_BITS
            ):
                break
            rules, least = [*rules, rule], min(least, bits)
        return rules

    def improved(self, rules: list[Conditions], place: int) -> Conditions:
        """The rule, its revision or its replacement: whichever describes the whole most briefly."""
        rows = self._left_by(rules[:place])
        growing, pruning = self._divided(rows)
        pruning = self._left_by(rules[place + 1 :], pruning)
        others = [
            self._pruned(self._grown(start, growing), pruning, by_accuracy=True)
            for start in (rules[place], ())
        ]
        choices = [
            rules[place],
            *(r for r in others if r and self.data.meets(r, rows).sum() >= self.fewest),
        ]
        return min(
            choices,
            key=lambda r: self._bits(self.reduced([*rules[:place], r, *rules[place + 1 :]])),
        )

    def reduced(self, rules: list[Conditions]) -> list[Conditions]:
        """Without each rule, last first, that does not pay for itself."""
        for place in reversed(range(len(rules))):
            rows, without = self._left_by(rules[:place]), rules[:place] + rules[place + 1 :]
            is_right = self.data.positive[rows[self.data.meets(rules[place], rows)]]
            if (
                len(is_right) < self.fewest
                or is_right.mean() <= 0.5
                or self._bits(without) <= self._bits(rules)
            ):
                rules = without
        return rules

    def _grown(self, rule: Conditions, rows: Array) -> Conditions:
        """Add the condition of greatest FOIL gain, while it keeps enough of the class."""
        while len(rows := rows[self.data.meets(rule, rows)]) and self.data.cuts:
            sides = self.data.sides(rows)
            hits, before = sides[..., 1], (self.data.positive[rows].sum() + 1) / (len(rows) + 1)
            gain = hits * np.log2((hits + 1) / (sides.sum(axis=3) + 1) / before)
            side, column, cut = map(int, np.unravel_index(gain.argmax(), gain.shape))
            if gain.max() <= 1e-9 or hits[side, column, cut] < self.fewest:
                break
            rule = (*rule, Comparison(column, cut, bool(side)))
        return rule

    def _pruned(self, rule: Conditions, rows: Array, *, by_accuracy: bool) -> Conditions:
        """The best start of the rule, by its precision or by the accuracy of all rules."""
        positive, worth = self.data.positive[rows], []
        for length in range(1, len(rule) + 1):
            is_met = self.data.meets(rule[:length], rows)
            precision = (positive[is_met].sum() + 1) / (is_met.sum() + 2)
            worth.append((is_met == positive).sum() if by_accuracy else precision)
        return rule[: int(np.argmax(worth)) + 1] if rule else rule

    def _divided(self, rows: Array) -> tuple[Array, Array]:
        """Two thirds to grow on and one to prune on, of each class."""
        shuffled = self.random.permutation(rows)
        ordered = shuffled[np.argsort(self.data.positive[shuffled], kind="stable")]
        is_pruning = np.arange(len(rows)) % 3 == 2
        return ordered[~is_pruning], ordered[is_pruning]

    def _left_by(self, rules: list[Conditions], rows: Array | None = None) -> Array:
        rows = np.arange(len(self.data.positive)) if rows is None else rows
        for rule in rules:
            rows = rows[~self.data.meets(rule, rows)]
        return rows

    def _bits(self, rules: list[Conditions]) -> float:
        """The length of the rules and of their exceptions (Quinlan 1995)."""
        possible = sum(2 * len(cuts) for cuts in self.data.cuts)
        theory = sum(
            log2(k) + 2 * log2(max(log2(k), 1)) + _subset_bits(possible, k, k / possible)
            for k in map(len, filter(None, rules))
        )
        positive, left = self.data.positive, self._left_by(rules)
        covered, missed = len(positive) - len(left), int(positive[left].sum())
        false, rate = covered - int(positive.sum()) + missed, float(positive.mean())
        expected = (false + missed) * (rate if covered > len(left) else 1 - rate)
        within, without = (expected, missed) if covered > len(left) else (false, expected)
        exceptions = _subset_bits(covered, false, within / max(covered, 1))
        return (
            theory / 2 + exceptions + _subset_bits(len(left), missed, without / max(len(left), 1))
        )


def _subset_bits(size: int, chosen: int, chance: float) -> float:
    chance = min(max(chance, 1e-12), 1 - 1e-12)
    return float(-(xlogy(chosen, chance) + xlogy(size - chosen, 1 - chance)) / np.log(2))
