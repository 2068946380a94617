"""Frequent arrangements of intervals of one level: the KarmaLego baseline."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import polars as pl
from pydantic import Field

from ehrscale.core.cells import ENTRIES_PER_BATCH, Cells
from ehrscale.core.errors import SpecError
from ehrscale.core.spec import Duration, Share
from ehrscale.features.base import Measure, State
from ehrscale.features.families.discretisers import AnyDiscretiser, Discretiser
from ehrscale.features.families.steps import Itemised, Items, item_names
from ehrscale.features.history import History
from ehrscale.features.training import Sample, Training
from ehrscale.kernels import intervals as kernel
from ehrscale.kernels.jit import Array

_MOST_SLOTS = 30_000_000
# `within` is a pattern's slot among those of its parent: its last symbol, and its relations.
_PATTERNS = {"parent": pl.Int64, "within": pl.Int64, "length": pl.Int64}


class Intervals(Itemised):
    """A feature is the mean duration, in steps, of a pattern's instances."""

    kind: Literal["intervals"] = "intervals"
    lookback: Duration = "48h"
    step: Duration = "2h"
    discretiser: AnyDiscretiser = Discretiser(method="sax", levels=4)
    support: Share = 0.6
    max_length: Annotated[int, Field(ge=1, le=6)] = 3
    """The most intervals in a pattern."""

    @property
    def measures(self) -> Sequence[Measure]:
        return [Measure("duration", 0, "events")]

    def fit(self, training: Training) -> State:
        """One pass for each length, in which every frequent pattern is extended."""
        state, totals = self.fit_items(training)
        symbols = len(state["items"])
        patterns = pl.DataFrame(
            [(-1, symbol, 1) for symbol in range(symbols)], _PATTERNS, orient="row"
        )
        for length in range(2, self.max_length + 1):
            tree = _tree(patterns, symbols, length)
            counts = training.reduce(
                partial(self._count_slots, state, tree), partial(np.sum, axis=0)
            )
            slots = np.flatnonzero((counts >= self.fewest(totals)).any(axis=1) & (tree.child < 0))
            parents = np.flatnonzero(patterns["length"] == length - 1)
            parent = parents[np.searchsorted(tree.first_slot[parents], slots, "right") - 1]
            longer = {
                "parent": parent,
                "within": slots - tree.first_slot[parent],
                "length": np.full(len(slots), length),
            }
            patterns = pl.concat([patterns, pl.DataFrame(longer, _PATTERNS)])
        return state | {"patterns": patterns}

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        tree = _tree(state["patterns"], len(state["items"]), self.max_length)
        codes = pl.Series(_names(state), dtype=pl.String)
        nothing = np.empty(0, np.bool_), np.empty((0, 2), np.int32)
        for row, code, means in self._visit(history, state, tree, *nothing):
            yield Cells.of(row, code, means, codes, self.window_names)

    def known_codes(self, stored: pl.DataFrame, state: State) -> pl.DataFrame:
        words = _names(state, super().known_codes(stored, state))
        return pl.DataFrame({"code": _names(state), "description": words}, stored.schema)

    def facts(self, state: State) -> dict[str, float]:
        return {"frequent_patterns": len(state["patterns"])}

    def probe_state(self) -> State:
        pairs = [(0, within, 2) for within in range(9)] * (self.max_length > 1)
        patterns = pl.DataFrame([(-1, 0, 1), (-1, 1, 1), *pairs], _PATTERNS, orient="row")
        return self.probe_items() | {"patterns": patterns}

    def in_words(self, column: Mapping[str, Any]) -> str:
        return f"Steps of {self.step} spanned by: {column['description']}"

    def _count_slots(self, state: State, tree: kernel.Tree, sample: Sample) -> Array:
        counts = np.zeros((len(tree.child), 2), np.int32)
        for _ in self._visit(sample.history, state, tree, sample.labels, counts):
            pass
        return counts

    def _visit(
        self, history: History, state: State, tree: kernel.Tree, labels: Array, counts: Array
    ) -> Iterator[list[Array]]:
        for items in self.items_in(history, state):
            intervals, entry = merged(items), 0
            while entry < len(intervals.row):
                entry, *found = kernel.visit_instances(
                    intervals, tree, labels, counts, entry, ENTRIES_PER_BATCH
                )
                yield found


def merged(items: Items) -> kernel.IntervalArrays:
    """Adjacent steps with one item become an interval, whose end is the step after its last."""
    steps, symbols = int(items.step.max(initial=0)) + 2, int(items.item.max(initial=0)) + 1
    # One key sorts several times as fast as np.lexsort.
    order = np.argsort((items.row.astype(np.int64) * symbols + items.item) * steps + items.step)
    row, item, step = items.row[order], items.item[order], items.step[order]
    opens = np.ones(len(row) + 1, np.bool_)
    opens[1:-1] = (np.diff(row) != 0) | (np.diff(item) != 0) | (np.diff(step) != 1)
    columns = row[opens[:-1]], step[opens[:-1]], step[opens[1:]] + 1, item[opens[:-1]]
    row, start, end, item = columns
    order = np.argsort(((row.astype(np.int64) * steps + start) * steps + end) * symbols + item)
    return kernel.IntervalArrays(*(column[order] for column in columns))


def _tree(patterns: pl.DataFrame, symbols: int, longest: int) -> kernel.Tree:
    lengths = patterns["length"].to_numpy()
    widths = np.where(lengths < longest, symbols * 3**lengths, 0)
    if symbols + widths.sum() > _MOST_SLOTS:
        raise SpecError(
            f"{len(patterns):,} patterns of intervals are too many to extend. Raise `support`, "
            "lower `max_length`, or name fewer `codes`."
        )
    first_slot = np.append(np.where(widths > 0, symbols + widths.cumsum() - widths, -1), 0)
    child = np.full(symbols + widths.sum(), -1, np.int32)
    child[first_slot[patterns["parent"]] + patterns["within"].to_numpy()] = np.arange(len(patterns))
    return kernel.Tree(first_slot, child)


def _names(state: State, stored: pl.DataFrame | None = None) -> list[str]:
    """The intervals in order, each after its relations to those before it."""
    items, names = item_names(state["items"], stored), list[str]()
    for parent, within, length in state["patterns"].rows():
        symbol, related = divmod(within, 3 ** (length - 1))
        relations = [
            kernel.RELATIONS[related // 3**place % 3] for place in reversed(range(length - 1))
        ]
        names.append(
            f"{names[parent]} ({', '.join(relations)}) {items[symbol]}"
            if relations
            else items[symbol]
        )
    return names
