"""The family: mining on the cluster, and matching what was selected."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from ehrscale.core.cells import ENTRIES_PER_BATCH, Cells
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.spec import Count, Duration, Share
from ehrscale.features.base import Measure, State
from ehrscale.features.families.patterns.odds import Odds, Selecting
from ehrscale.features.families.patterns.panels import pattern_panels
from ehrscale.features.families.steps import Itemised, item_names
from ehrscale.features.history import History
from ehrscale.features.panels import Panel, ReportedBlock
from ehrscale.features.training import Sample, Training
from ehrscale.kernels import mining
from ehrscale.kernels.jit import Array
from ehrscale.kernels.mining import NEGATIVES, PARENT, POSITIVES, Bitmaps

_SHARES = 8
_MOST_BITMAP_BYTES = 500_000_000
_TREE = ["parent", "item", "same_step", "positives", "negatives"]


class Patterns(Itemised, Selecting):
    """Whether a row's steps contain a sequence of itemsets, with any gaps between them."""

    kind: Literal["patterns"] = "patterns"
    lookback: Duration = "5d"
    step: Duration = "1d"
    support: Share = 0.08
    max_length: Annotated[int, Field(ge=1, le=100)] = 3
    """The most items in a pattern."""
    max_patterns: Annotated[int, Field(ge=1, le=10**9)] = 5_000_000
    """With more frequent patterns, the search stops and says what to change."""
    keep: Count | None = 1000
    """The most columns, by χ². `null` keeps all that are selected."""

    most_steps = 64
    takes_levels = True

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.max_length == 1 and self.selection in ("both", "differential", "intervals"):
            raise ValueError(
                f"the selection '{self.selection}' compares a pattern with a longer one. Raise "
                "`max_length`, or choose frequent, jep or threshold."
            )
        return self

    @property
    def measures(self) -> Sequence[Measure]:
        return [Measure("present", 0, "events")]

    def fit(self, training: Training) -> State:
        state, (negatives, positives) = self.fit_items(training)
        if not (positives and negatives):
            raise DataError("Every training row has the same label, so no pattern can tell it.")
        size = len(state["items"]) * len(self.bins) * training.rows // 8
        if size > _MOST_BITMAP_BYTES:
            raise SpecError(
                f"{len(state['items']):,} frequent items need {size / 1e9:.1f} GB of bitmaps. "
                "Raise the patterns' `support`, set `max_codes`, or take longer steps."
            )
        by_class = training.reduce(partial(self._bitmaps, state), _joined)
        bitmaps = Bitmaps(np.concatenate(by_class[::-1], axis=2), by_class[1].shape[2])
        fewest = self.fewest(np.array([positives, negatives]))
        tree = self._whole(training.spread(partial(self._mine, fewest), bitmaps, range(_SHARES)))
        odds = Odds.of(tree[:, POSITIVES], tree[:, NEGATIVES], positives, negatives, self.ci)
        selected = np.flatnonzero(self.selected(tree, odds))
        kept = np.sort(selected[np.argsort(-odds.chi2[selected], kind="stable")[: self.keep]])
        sizes = {
            "mined": len(tree),
            "selected": len(selected),
            "positives": positives,
            "negatives": negatives,
        }
        return state | {"patterns": _with_ancestors(tree, kept), "sizes": pl.DataFrame([sizes])}

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        patterns, is_kept = state["patterns"], state["patterns"]["kept"].to_numpy()
        tree = np.ascontiguousarray(patterns.select(_TREE[:3]).to_numpy(), np.int32).copy()
        output = np.where(is_kept, is_kept.cumsum() - 1, -1).astype(np.int32)
        codes = _names(state)["code"]
        for items in self.items_in(history, state):
            entry = 0
            while entry < len(items.row):
                entry, row, code = mining.match(
                    items.row,
                    items.item,
                    items.step,
                    len(state["items"]),
                    tree,
                    output,
                    entry,
                    ENTRIES_PER_BATCH,
                )
                yield Cells.of(row, code, np.ones(len(row), np.float32), codes, self.window_names)

    def known_codes(self, stored: pl.DataFrame, state: State) -> pl.DataFrame:
        return _names(state, super().known_codes(stored, state)).select("code", "description")

    def facts(self, state: State) -> dict[str, float]:
        sizes, lengths = state["sizes"].row(0, named=True), _names(state)["length"].to_numpy()
        return {
            "frequent_patterns": sizes["mined"],
            "selected": sizes["selected"],
            "kept": len(lengths),
            "mean_length": float(lengths.sum() / max(len(lengths), 1)),
        }

    def probe_state(self) -> State:
        tree = np.array([[-1, 0, 0, 1, 1], [0, 2, 1, 1, 1], [-1, 1, 0, 1, 1], [2, 2, 0, 1, 1]])
        return self.probe_items() | {"patterns": _with_ancestors(tree, np.arange(4))}

    def in_words(self, column: Mapping[str, Any]) -> str:
        return str(column["description"])

    def panels(self, block: ReportedBlock) -> Iterator[Panel]:
        return pattern_panels(block, _names(block.state), self.ci)

    def _bitmaps(self, state: State, sample: Sample) -> list[Array]:
        """Those of the negative rows, and those of the positive."""
        labels, shape = sample.labels, (len(state["items"]), len(self.bins))
        place = np.where(labels, labels.cumsum(), (~labels).cumsum()) - 1
        found = [
            np.zeros((*shape, -(-n // 64)), np.uint64) for n in np.bincount(labels, minlength=2)
        ]
        for items in self.items_in(sample.history, state):
            for label, bits in enumerate(found):
                own = labels[items.row] == label
                mining.set_bits(items.item[own], items.step[own], place[items.row[own]], bits)
        return found

    def _mine(self, fewest: Array, bitmaps: Bitmaps, share: int) -> Array:
        firsts = np.arange(len(bitmaps.bits)) % _SHARES == share
        bitmaps = bitmaps._replace(bits=np.require(bitmaps.bits, requirements=["C", "W"]))
        found = mining.mine(
            bitmaps, firsts, (fewest[0], fewest[1]), self.max_length, self.max_patterns
        )
        self._refuse_too_many(len(found))
        return found

    def _whole(self, shares: list[Array]) -> Array:
        self._refuse_too_many(sum(map(len, shares)))
        tree, start = np.concatenate(shares), 0
        for share in shares:
            tree[start : start + len(share), PARENT] += start * (share[:, PARENT] >= 0)
            start += len(share)
        return tree

    def _refuse_too_many(self, count: int) -> None:
        if count > self.max_patterns:
            raise SpecError(
                f"Over {self.max_patterns:,} patterns are frequent, so the search stopped. Raise "
                f"`support` (now {self.support:g}), lower `max_length` (now {self.max_length}), "
                "name fewer `codes`, or raise `max_patterns`."
            )


def _joined(parts: list[list[Array]]) -> list[Array]:
    return [np.concatenate(own, axis=2) for own in zip(*parts, strict=True)]


def _with_ancestors(tree: Array, kept: Array) -> pl.DataFrame:
    """The part of the tree that leads to these patterns."""
    needed = above = kept
    while len(above := np.setdiff1d(tree[above, PARENT], np.append(needed, -1))):
        needed = np.union1d(needed, above)
    own = tree[needed]
    own[:, PARENT] = np.where(own[:, PARENT] < 0, -1, np.searchsorted(needed, own[:, PARENT]))
    return pl.DataFrame(dict(zip(_TREE, own.T, strict=True)) | {"kept": np.isin(needed, kept)})


def _names(state: State, stored: pl.DataFrame | None = None) -> pl.DataFrame:
    """The kept patterns, each with its `code`, its `description` and its `length`."""
    short, words = item_names(state["items"]), item_names(state["items"], stored)
    found: list[tuple[str, str, int]] = []
    for parent, item, is_same in state["patterns"].select(_TREE[:3]).rows():
        code, description, length = found[parent] if parent >= 0 else ("", "", 0)
        marks = ("", "") if parent < 0 else (" & ", " with ") if is_same else (" < ", ", later ")
        found.append(
            (code + marks[0] + short[item], description + marks[1] + words[item], length + 1)
        )
    schema = {"code": pl.String, "description": pl.String, "length": pl.Int64}
    return state["patterns"].hstack(pl.DataFrame(found, schema, orient="row")).filter("kept")
