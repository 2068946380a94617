"""The family `patterns`: mining on the cluster, and matching what was selected.

Patterns form a tree, in which a child adds one item to its parent, in the same step or a later one.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from ehrscale.core.cells import ENTRIES_PER_BATCH, Cells
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.spec import Count, Duration, Share
from ehrscale.features.base import Measure, State
from ehrscale.features.families.items import Itemised, item_names
from ehrscale.features.families.patterns.odds import Odds, PatternSelection
from ehrscale.features.history import History
from ehrscale.features.training import Sample, Training
from ehrscale.kernels import mining
from ehrscale.kernels.jit import Array
from ehrscale.kernels.mining import NEGATIVES, PARENT, POSITIVES, Bitmaps

_MINING_TASKS = 8  # Fixed, so that the order of patterns does not depend on the workers.
_MOST_BITMAP_BYTES = 500_000_000
# The columns of the kernel's tree, by the names that they have in the state's table `patterns`.
_STRUCTURE = ["parent", "item", "same_step"]
_TREE = [*_STRUCTURE, "positives", "negatives"]


class _BitsByClass(NamedTuple):
    """Items by steps by words of 64 rows."""

    positive: Array
    negative: Array


class Patterns(Itemised, PatternSelection):
    """Sequences such as "pH low, later lactate high" that tell the outcome. A feature is 1 if a
    row's steps hold the sequence, with any gaps."""

    kind: Literal["patterns"] = "patterns"
    lookback: Duration = "5d"
    step: Duration = "1d"
    support: Share = 0.08
    max_length: Annotated[int, Field(ge=1, le=100)] = 3
    """The most items in a pattern. An item is a code at a level, such as "pH low"."""
    max_patterns: Annotated[int, Field(ge=1, le=10**9)] = 5_000_000
    """If more patterns than this are frequent, the run stops and says what to change. It guards
    the workers' memory."""
    keep: Count | None = 1000
    """Of the selected patterns, keep at most this many as columns: those with the greatest χ²
    against the label. `null` keeps all."""

    most_steps = 64  # Matching gives each step one bit of a word.
    takes_levels = True

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.max_length == 1 and self.compares_with_parent:
            raise ValueError(
                f"the selection '{self.selection}' compares a pattern with a longer one. Raise "
                "`max_length`, or choose frequent, jep or threshold."
            )
        return self

    @property
    def measures(self) -> Sequence[Measure]:
        return [Measure("present", 0, "events")]

    def fit(self, training: Training) -> State:
        """Mine all the frequent patterns, select among them, and keep the strongest."""
        state, (negatives, positives) = self.fit_items(training)
        if not (positives and negatives):
            raise DataError("Every training row has the same label, so no pattern can tell it.")
        min_positives, min_negatives = self.min_counts(np.array([positives, negatives]))
        mine = partial(self._mine, (min_positives, min_negatives))
        subtrees = training.spread(mine, self._bitmaps(training, state), range(_MINING_TASKS))
        self._refuse_too_many(sum(map(len, subtrees)))
        tree = _join_trees(subtrees)

        odds = Odds.of(tree[:, POSITIVES], tree[:, NEGATIVES], positives, negatives, self.ci)
        selected = np.flatnonzero(self.selected(tree, odds))
        strongest_first = selected[np.argsort(-odds.chi2[selected], kind="stable")]
        kept = np.sort(strongest_first[: self.keep])
        sizes = {
            "mined": len(tree),
            "selected": len(selected),
            "positives": positives,
            "negatives": negatives,
        }
        return state | {"patterns": _with_ancestors(tree, kept), "sizes": pl.DataFrame([sizes])}

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        tree = np.array(state["patterns"].select(_STRUCTURE).to_numpy(), np.int32, order="C")
        is_kept = state["patterns"]["kept"].to_numpy()
        code_of_pattern = np.where(is_kept, is_kept.cumsum() - 1, -1).astype(np.int32)
        codes = kept_patterns(state)["code"]
        for items in self.items_in(history, state):
            entry = 0
            while entry < len(items.row):
                entry, row, code = mining.match(
                    items.row,
                    items.item,
                    items.step,
                    len(state["items"]),
                    tree,
                    code_of_pattern,
                    entry,
                    ENTRIES_PER_BATCH,
                )
                yield Cells.of(row, code, np.ones(len(row), np.float32), codes, self.window_names)

    def column_codes(self, known: pl.DataFrame, state: State) -> pl.DataFrame:
        patterns = kept_patterns(state, known)
        return patterns.select("code", "description")

    def facts(self, state: State) -> dict[str, float]:
        sizes = state["sizes"].row(0, named=True)
        lengths = kept_patterns(state)["length"].to_numpy()
        return {
            "frequent_patterns": sizes["mined"],
            "selected": sizes["selected"],
            "kept": len(lengths),
            "mean_length": float(lengths.sum() / max(len(lengths), 1)),
        }

    def made_up_state(self) -> State:
        tree = np.array([[-1, 0, 0, 1, 1], [0, 2, 1, 1, 1], [-1, 1, 0, 1, 1], [2, 2, 0, 1, 1]])
        return self.made_up_items() | {"patterns": _with_ancestors(tree, np.arange(4))}

    def _bitmaps(self, training: Training, state: State) -> Bitmaps:
        """One bit for each frequent item, step and training row. Every mining task gets all."""
        size = len(state["items"]) * len(self.bins) * training.rows // 8
        if size > _MOST_BITMAP_BYTES:
            raise SpecError(
                f"{len(state['items']):,} frequent items need {size / 1e9:.1f} GB of bitmaps. "
                "Raise the patterns' `support`, set `max_codes`, or take longer steps."
            )
        positive, negative = training.reduce(partial(self._sample_bits, state), _join_bits)
        bits = np.concatenate([positive, negative], axis=2)
        return Bitmaps(bits, positive_words=positive.shape[2])

    def _sample_bits(self, state: State, sample: Sample) -> _BitsByClass:
        labels = sample.labels
        position_in_class = np.where(labels, labels.cumsum(), (~labels).cumsum()) - 1
        bits_of_class = [
            np.zeros((len(state["items"]), len(self.bins), math.ceil(rows / 64)), np.uint64)
            for rows in np.bincount(labels, minlength=2)
        ]
        for items in self.items_in(sample.history, state):
            for label, bits in enumerate(bits_of_class):
                in_class = labels[items.row] == label
                position = position_in_class[items.row[in_class]]
                mining.set_bits(items.item[in_class], items.step[in_class], position, bits)
        negative, positive = bits_of_class
        return _BitsByClass(positive, negative)

    def _mine(self, min_counts: tuple[int, int], bitmaps: Bitmaps, task: int) -> Array:
        """The frequent patterns whose first item belongs to this task."""
        may_start = np.arange(len(bitmaps.bits)) % _MINING_TASKS == task
        # An array may arrive read-only on a worker, and numba would compile again for that.
        bitmaps = bitmaps._replace(bits=np.require(bitmaps.bits, requirements=["C", "W"]))
        subtree = mining.mine(bitmaps, may_start, min_counts, self.max_length, self.max_patterns)
        self._refuse_too_many(len(subtree))
        return subtree

    def _refuse_too_many(self, count: int) -> None:
        if count > self.max_patterns:
            raise SpecError(
                f"Over {self.max_patterns:,} patterns are frequent, so the search stopped. Raise "
                f"`support` (now {self.support:g}), lower `max_length` (now {self.max_length}), "
                "name fewer `codes`, or raise `max_patterns`."
            )


def kept_patterns(state: State, known_codes: pl.DataFrame | None = None) -> pl.DataFrame:
    """Name the patterns that have columns.

    Args:
        state: What `Patterns.fit` returned.
        known_codes: The `code` and `description` of the events' codes, for the descriptions.

    Returns:
        Their rows of the table `patterns`, with a `code` such as `a & b < c`, a `description`
        such as "a with b, later c", and their `length` in items.
    """
    names = item_names(state["items"])
    words = item_names(state["items"], known_codes)
    rows: list[tuple[str, str, int]] = []
    for parent, item, same_step in state["patterns"].select(_STRUCTURE).rows():
        if parent < 0:
            rows.append((names[item], words[item], 1))
            continue
        code, description, length = rows[parent]
        sign, link = (" & ", " with ") if same_step else (" < ", ", later ")
        rows.append((code + sign + names[item], description + link + words[item], length + 1))
    schema = {"code": pl.String, "description": pl.String, "length": pl.Int64}
    return state["patterns"].hstack(pl.DataFrame(rows, schema, orient="row")).filter("kept")


def _join_bits(parts: list[_BitsByClass]) -> _BitsByClass:
    return _BitsByClass(
        positive=np.concatenate([part.positive for part in parts], axis=2),
        negative=np.concatenate([part.negative for part in parts], axis=2),
    )


def _join_trees(subtrees: list[Array]) -> Array:
    """Put the tasks' trees end to end, and number the parents to match."""
    tree = np.concatenate(subtrees)
    start = 0
    for subtree in subtrees:
        parents = tree[start : start + len(subtree), PARENT]
        parents[parents >= 0] += start
        start += len(subtree)
    return tree


def _with_ancestors(tree: Array, kept: Array) -> pl.DataFrame:
    """The part of the tree that leads to the kept patterns, since matching goes through it."""
    needed = newest = kept
    while len(newest):
        newest = np.setdiff1d(tree[newest, PARENT], np.append(needed, -1))
        needed = np.union1d(needed, newest)
    pruned = tree[needed]
    parents = pruned[:, PARENT]
    pruned[:, PARENT] = np.where(parents < 0, -1, np.searchsorted(needed, parents))
    return pl.DataFrame(dict(zip(_TREE, pruned.T, strict=True)) | {"kept": np.isin(needed, kept)})
