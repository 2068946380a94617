"""RIPPER (Cohen 1995): rules for the rarer class, chosen by minimum description length."""

from dataclasses import dataclass, replace
from math import log2
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
lazy from scipy.special import xlogy

from ehrscale.kernels.jit import Array
from ehrscale.models.learners.rules.base import RuleLearner
from ehrscale.models.learners.rules.conditions import Binned, Comparison, Conditions, simplified
from ehrscale.models.search_space import Range

_MOST_SURPLUS_BITS = 64


class Ripper(RuleLearner):
    """A short list of rules in words for the rarer class, learned by RIPPER."""

    kind: Literal["ripper"] = "ripper"
    optimisations: Annotated[int, Field(ge=0, le=20)] = 2
    """How many passes try to revise or replace each rule. 0 keeps the rules as first found, which
    is quicker."""

    search_space = {"min_coverage": Range(low=0.002, high=0.1, log=True)}

    def learn(self, data: Binned, min_rows: int) -> list[Conditions]:
        if data.positive.mean() > 0.5:
            data = replace(data, positive=~data.positive)
        search = _RuleSearch(data, min_rows, np.random.default_rng(self.seed))
        rules = search.add_rules([])
        for _ in range(self.optimisations):
            for position in range(len(rules)):
                rules[position] = search.best_variant(rules, position)
            rules = search.drop_rules(search.add_rules(rules))
        return [*map(simplified, rules), ()]


@dataclass(frozen=True)
class _RuleSearch:
    """RIPPER's steps. Rows are given by position, and `data.positive` marks the rarer class."""

    data: Binned
    min_rows: int
    random: np.random.Generator

    def add_rules(self, rules: list[Conditions]) -> list[Conditions]:
        """Add rules until one is wrong half the time, or the description grows too long."""
        least_bits = self._description_length(rules)
        rows = self._uncovered(rules)
        while self.data.positive[rows].any():
            growing, pruning = self._divide(rows)
            rule = self._prune(self._grow((), growing), pruning, by_accuracy=False)
            bits = self._description_length([*rules, rule])
            if not rule or not self._is_sound(rule, rows) or bits > least_bits + _MOST_SURPLUS_BITS:
                break
            rules = [*rules, rule]
            least_bits = min(least_bits, bits)
            rows = self._uncovered(rules)
        return rules

    def best_variant(self, rules: list[Conditions], position: int) -> Conditions:
        """One rule, its revision or its replacement: whichever describes the whole most briefly."""
        before, original, after = rules[:position], rules[position], rules[position + 1 :]
        rows = self._uncovered(before)
        growing, pruning = self._divide(rows)
        pruning = self._uncovered(after, pruning)
        variants = [original]
        for start in (original, ()):
            rule = self._prune(self._grow(start, growing), pruning, by_accuracy=True)
            if rule and self.data.meets(rule, rows).sum() >= self.min_rows:
                variants.append(rule)

        def bits_with(rule: Conditions) -> float:
            return self._description_length(self.drop_rules([*before, rule, *after]))

        return min(variants, key=bits_with)

    def drop_rules(self, rules: list[Conditions]) -> list[Conditions]:
        """Drop each rule, last first, that is unsound or does not shorten the description."""
        for position in reversed(range(len(rules))):
            without = rules[:position] + rules[position + 1 :]
            is_sound = self._is_sound(rules[position], self._uncovered(rules[:position]))
            if not is_sound or self._description_length(without) <= self._description_length(rules):
                rules = without
        return rules

    def _is_sound(self, rule: Conditions, rows: Array) -> bool:
        """Whether a rule covers enough of these rows, and is right on more than half of them."""
        is_right = self.data.positive[rows[self.data.meets(rule, rows)]]
        return len(is_right) >= self.min_rows and bool(is_right.mean() > 0.5)

    def _grow(self, rule: Conditions, rows: Array) -> Conditions:
        """Add the condition of greatest FOIL gain, for as long as it keeps enough of the class."""
        rows = rows[self.data.meets(rule, rows)]
        while len(rows) and self.data.cuts:
            counts = self.data.class_counts(rows)
            hits = counts[..., 1]
            precision_before = (self.data.positive[rows].sum() + 1) / (len(rows) + 1)
            gain = hits * np.log2((hits + 1) / (counts.sum(axis=3) + 1) / precision_before)
            side, column, cut = map(int, np.unravel_index(gain.argmax(), gain.shape))
            if gain.max() <= 1e-9 or hits[side, column, cut] < self.min_rows:
                break
            rule = (*rule, Comparison(column, cut, is_above=bool(side)))
            rows = rows[self.data.meets(rule, rows)]
        return rule

    def _prune(self, rule: Conditions, rows: Array, *, by_accuracy: bool) -> Conditions:
        """The best prefix of a rule, by its accuracy on these rows or by Laplace's precision."""
        if not rule:
            return rule
        positive = self.data.positive[rows]
        scores = []
        for length in range(1, len(rule) + 1):
            is_met = self.data.meets(rule[:length], rows)
            if by_accuracy:
                scores.append((is_met == positive).sum())
            else:
                scores.append((positive[is_met].sum() + 1) / (is_met.sum() + 2))
        return rule[: int(np.argmax(scores)) + 1]

    def _divide(self, rows: Array) -> tuple[Array, Array]:
        """Two thirds of each class to grow a rule on, and one third to prune it on."""
        shuffled = self.random.permutation(rows)
        by_class = shuffled[np.argsort(self.data.positive[shuffled], kind="stable")]
        is_for_pruning = np.arange(len(rows)) % 3 == 2
        return by_class[~is_for_pruning], by_class[is_for_pruning]

    def _uncovered(self, rules: list[Conditions], rows: Array | None = None) -> Array:
        """The rows that meet none of the rules: of those given, or else of all."""
        if rows is None:
            rows = np.arange(len(self.data.positive))
        for rule in rules:
            rows = rows[~self.data.meets(rule, rows)]
        return rows

    def _description_length(self, rules: list[Conditions]) -> float:
        """The bits that it takes to state the rules and their errors (Quinlan 1995)."""
        possible_conditions = sum(2 * len(cuts) for cuts in self.data.cuts)
        rule_bits = sum(_rule_bits(len(rule), possible_conditions) for rule in rules if rule)

        positive = self.data.positive
        rest = self._uncovered(rules)
        uncovered = len(rest)
        covered = len(positive) - uncovered
        false_negatives = int(positive[rest].sum())
        false_positives = covered - int(positive.sum()) + false_negatives
        # The larger side's errors are coded at their expected number, and the other's at its own.
        errors = false_positives + false_negatives
        prevalence = float(positive.mean())
        expected_positives: float = false_positives
        expected_negatives: float = false_negatives
        if covered > uncovered:
            expected_positives = errors * prevalence
        else:
            expected_negatives = errors * (1 - prevalence)
        return (
            rule_bits / 2  # Halved, since conditions are often redundant.
            + _subset_bits(covered, false_positives, expected_positives / max(covered, 1))
            + _subset_bits(uncovered, false_negatives, expected_negatives / max(uncovered, 1))
        )


def _rule_bits(length: int, possible_conditions: int) -> float:
    """The bits that state a rule's length, and which conditions it has."""
    length_bits = log2(length) + 2 * log2(max(log2(length), 1))
    return length_bits + _subset_bits(possible_conditions, length, length / possible_conditions)


def _subset_bits(size: int, chosen: int, chance: float) -> float:
    """The bits that pick out some items, where each is expected to be picked with this chance."""
    chance = min(max(chance, 1e-12), 1 - 1e-12)
    return float(-(xlogy(chosen, chance) + xlogy(size - chosen, 1 - chance)) / np.log(2))
