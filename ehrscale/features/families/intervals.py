"""Frequent arrangements of intervals, as in KarmaLego (Moskovitch and Shahar 2015).

Successive steps with the same item merge into an interval. A pattern is a list of intervals with
the relation of each to every earlier one. Patterns form a tree, in which a child adds one interval.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Literal

import numpy as np
import polars as pl
from pydantic import Field

from ehrscale.core.cells import ENTRIES_PER_BATCH, Cells
from ehrscale.core.errors import SpecError
from ehrscale.core.spec import Duration, Share
from ehrscale.features.base import Measure, State
from ehrscale.features.families.discretisers import AnyDiscretiser, Discretiser
from ehrscale.features.families.items import Itemised, Items, item_names
from ehrscale.features.history import History
from ehrscale.features.training import Sample, Training
from ehrscale.kernels.intervals import RELATIONS, IntervalArrays, PatternTree, visit_instances
from ehrscale.kernels.jit import Array

_MOST_SLOTS = 30_000_000
# The table `patterns` of the state. `parent` is a row of it, or -1. `within` is a pattern's slot
# among those of its parent: its last item, followed by its relations as digits in base 3.
_PATTERNS = {"parent": pl.Int64, "within": pl.Int64, "length": pl.Int64}


class Intervals(Itemised):
    """Frequent arrangements of intervals in which a code stays at one level, such as "pulse high
    overlaps pressure low". A feature is the mean duration, in steps, of a pattern's instances."""

    kind: Literal["intervals"] = "intervals"
    lookback: Duration = "48h"
    step: Duration = "2h"
    discretiser: AnyDiscretiser = Discretiser(method="sax", levels=4)
    support: Share = 0.6
    max_length: Annotated[int, Field(ge=1, le=6)] = 3
    """The most intervals in a pattern. Each one more takes another pass over the training rows."""

    @property
    def measures(self) -> Sequence[Measure]:
        return [Measure("duration", 0, "events")]

    def fit(self, training: Training) -> State:
        """Make one pass for each length, which counts every extension of the frequent patterns."""
        state, class_sizes = self.fit_items(training)
        item_count = len(state["items"])
        singles = [(-1, item, 1) for item in range(item_count)]
        patterns = pl.DataFrame(singles, _PATTERNS, orient="row")
        for length in range(2, self.max_length + 1):
            tree = _tree(patterns, item_count, length)
            count_slots = partial(self._count_slots, state, tree)
            counts = training.reduce(count_slots, partial(np.sum, axis=0))
            is_frequent = (counts >= self.min_counts(class_sizes)).any(axis=1)
            new_slots = np.flatnonzero(is_frequent & (tree.child < 0))
            patterns = pl.concat([patterns, _patterns_in_slots(patterns, tree, new_slots, length)])
        return state | {"patterns": patterns}

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        tree = _tree(state["patterns"], len(state["items"]), self.max_length)
        codes = pl.Series(_pattern_names(state), dtype=pl.String)
        no_labels = np.empty(0, np.bool_)
        no_counts = np.empty((0, 2), np.int32)
        for row, pattern, duration in self._visit(history, state, tree, no_labels, no_counts):
            yield Cells.of(row, pattern, duration, codes, self.window_names)

    def column_codes(self, known: pl.DataFrame, state: State) -> pl.DataFrame:
        words = _pattern_names(state, known)
        return pl.DataFrame({"code": _pattern_names(state), "description": words}, known.schema)

    def facts(self, state: State) -> dict[str, float]:
        return {"frequent_patterns": len(state["patterns"])}

    def made_up_state(self) -> State:
        patterns = [(-1, 0, 1), (-1, 1, 1)]
        if self.max_length > 1:
            # The first item, followed by each of the three items in each of the three relations.
            patterns += [(0, within, 2) for within in range(9)]
        return self.made_up_items() | {"patterns": pl.DataFrame(patterns, _PATTERNS, orient="row")}

    def _count_slots(self, state: State, tree: PatternTree, sample: Sample) -> Array:
        """Slots by classes: the rows that have each extension of each pattern."""
        counts = np.zeros((len(tree.child), 2), np.int32)
        for _ in self._visit(sample.history, state, tree, sample.labels, counts):
            pass
        return counts

    def _visit(
        self, history: History, state: State, tree: PatternTree, labels: Array, counts: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Batches of rows, patterns and mean durations. With `labels`, it adds to `counts` too."""
        for items in self.items_in(history, state):
            intervals = _merge_steps(items)
            entry = 0
            while entry < len(intervals.row):
                entry, row, pattern, duration = visit_instances(
                    intervals, tree, labels, counts, entry, ENTRIES_PER_BATCH
                )
                yield row, pattern, duration


def _merge_steps(items: Items) -> IntervalArrays:
    """Adjacent steps with one item become an interval, whose end is the step after its last."""
    step_count = int(items.step.max(initial=0)) + 2
    item_count = int(items.item.max(initial=0)) + 1
    # Both sorts pack their columns into one key, which is several times as fast as np.lexsort.
    key = (items.row.astype(np.int64) * item_count + items.item) * step_count + items.step
    order = np.argsort(key)
    row, item, step = items.row[order], items.item[order], items.step[order]

    is_boundary = np.ones(len(row) + 1, np.bool_)
    is_boundary[1:-1] = (np.diff(row) != 0) | (np.diff(item) != 0) | (np.diff(step) != 1)
    is_first, is_last = is_boundary[:-1], is_boundary[1:]
    row, item = row[is_first], item[is_first]
    start, end = step[is_first], step[is_last] + 1

    key = ((row.astype(np.int64) * step_count + start) * step_count + end) * item_count + item
    order = np.argsort(key)
    return IntervalArrays(row[order], start[order], end[order], item[order])


def _tree(patterns: pl.DataFrame, item_count: int, max_length: int) -> PatternTree:
    """Give slots to the root, and then to each pattern that is shorter than `max_length`."""
    lengths = patterns["length"].to_numpy()
    widths = np.where(lengths < max_length, item_count * 3**lengths, 0)
    slot_count = item_count + widths.sum()
    if slot_count > _MOST_SLOTS:
        raise SpecError(
            f"{len(patterns):,} patterns of intervals are too many to extend. Raise `support`, "
            "lower `max_length`, or name fewer `codes`."
        )
    first_slot = np.where(widths > 0, item_count + widths.cumsum() - widths, -1)
    first_slot = np.append(first_slot, 0)  # The root is last, so the parent -1 finds it.
    child = np.full(slot_count, -1, np.int32)
    child[first_slot[patterns["parent"]] + patterns["within"].to_numpy()] = np.arange(len(patterns))
    return PatternTree(first_slot, child)


def _patterns_in_slots(
    shorter: pl.DataFrame, tree: PatternTree, slots: Array, length: int
) -> pl.DataFrame:
    """The patterns that these slots stand for. Their parents are one interval shorter."""
    parents = np.flatnonzero(shorter["length"] == length - 1)
    parent = parents[np.searchsorted(tree.first_slot[parents], slots, "right") - 1]
    columns = {
        "parent": parent,
        "within": slots - tree.first_slot[parent],
        "length": np.full(len(slots), length),
    }
    return pl.DataFrame(columns, _PATTERNS)


def _pattern_names(state: State, known_codes: pl.DataFrame | None = None) -> list[str]:
    """Names such as `A (before) B (before, overlaps) C`, in words if codes are described."""
    items = item_names(state["items"], known_codes)
    names: list[str] = []
    for parent, within, length in state["patterns"].rows():
        item, digits = divmod(within, 3 ** (length - 1))
        if length == 1:
            names.append(items[item])
            continue
        relations = [RELATIONS[digits // 3**power % 3] for power in reversed(range(length - 1))]
        names.append(f"{names[parent]} ({', '.join(relations)}) {items[item]}")
    return names
