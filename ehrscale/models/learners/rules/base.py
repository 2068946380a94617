"""What the rule learners share: a list of rules as stored arrays, and as words."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Annotated, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field
from scipy.sparse import csr_matrix

from ehrscale.kernels.jit import Array
from ehrscale.kernels.trees import Forest
from ehrscale.models.archive import Arrays
from ehrscale.models.in_memory import Prepared
from ehrscale.models.learners.rules.conditions import Binned, Conditions
from ehrscale.models.learners.trees import TreeModel
from ehrscale.store.results import LearnedRule


class RuleLearner(TreeModel):
    """The first rule that a row meets gives its risk: the outcome's rate in the training rows that
    the rule took."""

    min_coverage: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The least share of the training rows that a rule must cover. Raise it for fewer and more
    general rules."""

    label_types = ("boolean",)
    needs_dense = True
    gives_rules = True

    @abstractmethod
    def learn(self, data: Binned, min_rows: int) -> list[Conditions]:
        """Find the rules.

        Args:
            data: The training rows.
            min_rows: How many of them a rule must cover.

        Returns:
            Rules in the order in which to try them. Every row meets at least one.
        """

    def arrange(self, data: Prepared) -> Prepared:
        return replace(data, rows=Binned.of(data.rows.toarray(), data.labels))

    def fit(self, data: Prepared, share: int) -> Arrays:
        # Without the allowance for rounding, 0.07 of 100 rows would be 8.
        min_rows = max(ceil(self.min_coverage * len(data.labels) - 1e-9), 1)
        rules = [rule for rule in self.learn(data.rows, min_rows) if rule]
        return _as_arrays([*rules, ()], data.rows)

    @classmethod
    def facts(cls, arrays: Arrays, rows: csr_matrix, labels: Array) -> dict[str, float]:
        rows_taken = arrays["taken"][:, 1]
        columns_tested = arrays["column"][arrays["left"] >= 0]
        return {"rules": int((rows_taken > 0).sum()), "features_used": len(set(columns_tested))}

    @classmethod
    def rules(cls, arrays: Arrays, columns: pl.DataFrame) -> list[LearnedRule]:
        rules = []
        first = 0
        for length, rows, cases in arrays["taken"].tolist():
            conditions = [_in_words(arrays, columns, node) for node in range(first, first + length)]
            first += length + 1
            if rows:
                rules.append(LearnedRule(conditions=conditions, rows=rows, cases=cases))
        return rules


class _Node(NamedTuple):
    """A condition, or with no children the leaf at the end of a rule."""

    left: int = -1
    right: int = -1
    column: int = 0
    threshold: float = 0.0
    risk: float = 0.0


def _as_arrays(rules: Sequence[Conditions], data: Binned) -> Arrays:
    """The rules as a `Forest` of one tree, in which a failed condition leads to the next rule.

    `taken` has a row for each rule: its length, and the training rows and cases that it took.
    """
    nodes: list[_Node] = []
    taken = []
    remaining = np.arange(len(data.positive))
    for rule in rules:
        next_rule = len(nodes) + len(rule) + 1
        for column, cut, is_above in rule:
            next_node = len(nodes) + 1
            left, right = (next_rule, next_node) if is_above else (next_node, next_rule)
            nodes.append(_Node(left, right, column, data.cuts[column][cut]))
        is_met = data.meets(rule, remaining)
        rows = is_met.sum()
        cases = data.positive[remaining[is_met]].sum()
        nodes.append(_Node(risk=cases / max(rows, 1)))
        taken.append((len(rule), rows, cases))
        remaining = remaining[~is_met]
    forest = Forest(
        sizes=np.array([len(nodes)]),
        left=np.array([node.left for node in nodes], np.int32),
        right=np.array([node.right for node in nodes], np.int32),
        column=np.array([node.column for node in nodes], np.int32),
        threshold=np.array([node.threshold for node in nodes], np.float64),
        value=np.array([(1 - node.risk, node.risk) for node in nodes], np.float32),
    )
    return forest._asdict() | {"taken": np.array(taken)}


def _in_words(arrays: Arrays, columns: pl.DataFrame, node: int) -> str:
    """One condition, in the column's own units."""
    position = int(arrays["column"][node])
    is_above = arrays["right"][node] == node + 1
    if position >= len(columns):  # An indicator of whether a value was there.
        words = columns["words"][int(arrays["_flagged"][position - len(columns)])]
        return f"[{words}] is {'known' if is_above else 'missing'}"
    column = columns.row(position, named=True)
    subject = f"[{column['words']}]"
    if column["aggregation"] == "present":
        return subject if is_above else f"not {subject}"
    threshold = arrays["threshold"][node]
    limit = threshold + arrays["_centre"][position]
    condition = f"{subject} is {'above' if is_above else 'at most'} {limit:.5g}"
    # Columns are centred, and a missing value is 0 among them.
    may_be_missing = column["empty"] is None and column["prevalence"] < 1
    if may_be_missing and (threshold < 0) == is_above:
        return f"{condition} or missing"
    return condition
