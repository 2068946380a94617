"""What the rule learners share: binned rows, conditions, and rules as arrays and as words."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Annotated, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field
from scipy.sparse import csr_matrix

from ehrscale.kernels.jit import Array
from ehrscale.kernels.trees import Forest, count_bins
from ehrscale.models.in_memory import Arrays, Prepared
from ehrscale.models.learners.trees import TreeModel
from ehrscale.store.manifest import LearnedRule

_MOST_CUTS = 255


class Comparison(NamedTuple):
    column: int
    cut: int
    is_above: bool


Conditions = tuple[Comparison, ...]


@dataclass(frozen=True)
class Binned:
    """Each value as the number of its column's cuts that lie below it."""

    bins: Array
    cuts: list[Array]
    positive: Array

    @classmethod
    def of(cls, dense: Array, labels: Array) -> "Binned":
        bins, cuts = np.empty(dense.shape, np.uint8), []
        for number, column in enumerate(dense.T):
            distinct = np.unique(column).astype(np.float64)
            places = np.arange(len(distinct) - 1)
            if len(places) > _MOST_CUTS:
                marks = np.quantile(column, np.arange(_MOST_CUTS) / _MOST_CUTS, method="lower")
                places = np.unique(np.searchsorted(distinct[:-2], marks))
            cuts.append((distinct[places] + distinct[places + 1]) / 2)
            bins[:, number] = np.searchsorted(cuts[-1], column)
        return cls(bins, cuts, labels == 1)

    def sides(self, rows: Array) -> Array:
        """Below or above, by column, by cut: the negative and positive rows on that side."""
        width = max(map(len, self.cuts), default=0) + 2
        below = count_bins(self.bins, self.positive, rows, width).cumsum(axis=1)
        return np.stack([below[:, :-1], below[:, -1:] - below[:, :-1]])

    def meets(self, conditions: Conditions, rows: Array) -> Array:
        met = np.ones(len(rows), np.bool_)
        for column, cut, is_above in conditions:
            met &= (self.bins[rows, column] > cut) == is_above
        return met


class RuleLearner(TreeModel):
    """The first rule that a row meets gives its risk: that of the training rows which it took."""

    min_coverage: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The least share of the training rows that a rule covers."""

    label_types = ("boolean",)
    needs_dense = True
    is_rules = True

    @abstractmethod
    def learn(self, data: Binned, fewest: int) -> list[Conditions]:
        """Rules of which every row meets one."""

    def arranged(self, data: Prepared) -> Prepared:
        return replace(data, rows=Binned.of(data.rows.toarray(), data.labels))

    def fit(self, data: Prepared, share: int) -> Arrays:
        """The rules become a forest of one tree, in which a failed condition leads to the next."""
        binned, rows = data.rows, np.arange(len(data.labels))
        rules = self.learn(binned, max(ceil(self.min_coverage * len(rows) - 1e-9), 1))
        nodes, taken = list[tuple[float, ...]](), []
        for rule in (*filter(None, rules), ()):
            is_met, after = binned.meets(rule, rows), len(nodes) + len(rule) + 1
            taken.append((len(rule), is_met.sum(), binned.positive[rows[is_met]].sum()))
            risk, rows = taken[-1][2] / max(taken[-1][1], 1), rows[~is_met]
            for column, cut, is_above in rule:
                ways = (after, len(nodes) + 1) if is_above else (len(nodes) + 1, after)
                nodes.append((*ways, column, binned.cuts[column][cut], 0.0))
            nodes.append((-1, -1, 0, 0.0, risk))
        left, right, columns, thresholds, risks = np.array(nodes).T
        left, right, columns = (own.astype(np.int32) for own in (left, right, columns))
        value = np.column_stack([1 - risks, risks]).astype(np.float32)
        forest = Forest(np.array([len(nodes)]), left, right, columns, thresholds.copy(), value)
        return forest._asdict() | {"taken": np.array(taken)}

    @classmethod
    def facts(cls, arrays: Arrays, rows: csr_matrix, labels: Array) -> dict[str, float]:
        tested = arrays["column"][arrays["left"] >= 0]
        return {"rules": int((arrays["taken"][:, 1] > 0).sum()), "features_used": len(set(tested))}

    @classmethod
    def rules(cls, arrays: Arrays, columns: pl.DataFrame) -> list[LearnedRule]:
        found, node = [], 0
        for length, rows, cases in arrays["taken"].tolist():
            tests = [_in_words(arrays, columns, place) for place in range(node, node + length)]
            node += length + 1
            if rows:
                found.append(LearnedRule(conditions=tests, rows=rows, cases=cases))
        return found


def simplified(rule: Sequence[Comparison]) -> Conditions:
    """Of several limits on one side of a column, the last is the tightest."""
    return tuple({(each.column, each.is_above): each for each in rule}.values())


def _in_words(arrays: Arrays, columns: pl.DataFrame, node: int) -> str:
    number, is_above = int(arrays["column"][node]), arrays["right"][node] == node + 1
    if number >= len(columns):
        words = columns["words"][int(arrays["_flagged"][number - len(columns)])]
        return f"[{words}] is {'known' if is_above else 'missing'}"
    column = columns.row(number, named=True)
    if column["aggregation"] == "present":
        return f"{'' if is_above else 'not '}[{column['words']}]"
    threshold = arrays["threshold"][node]
    limit = f"{'above' if is_above else 'at most'} {threshold + arrays['_centre'][number]:.5g}"
    takes_missing = (
        column["empty"] is None and column["prevalence"] < 1 and (threshold < 0) == is_above
    )
    return f"[{column['words']}] is {limit}{' or missing' * bool(takes_missing)}"
