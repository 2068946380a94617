"""What each step of a lookback holds, as items. `patterns` and `intervals` are made of these.

An item is a code at one level of its values, such as "pH low". A code with no values is one item.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field

from ehrscale.core.cells import Cells
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.spec import Count, Seed, Share, short_for
from ehrscale.features.base import State
from ehrscale.features.families.aggregation import aggregate
from ehrscale.features.families.discretisers import (
    CUTS,
    MOST_LEVELS,
    AnyDiscretiser,
    Discretiser,
    cut_table,
)
from ehrscale.features.families.series import positions_among
from ehrscale.features.families.steps import Stepped
from ehrscale.features.history import History
from ehrscale.features.selection import common_codes
from ehrscale.features.training import Sample, Training
from ehrscale.kernels.cells import count_rows
from ehrscale.kernels.jit import Array
from ehrscale.kernels.words import to_levels

StepAggregation = Literal["mean", "sum", "last", "present"]
_STEP_AGGREGATIONS = ("mean", "sum", "last", "present")  # The default is first.
_ANY_LEVEL = -1  # In counts of rows, it stands for the code at whatever level.
_LEVEL_NAMES = {
    2: ["low", "high"],
    3: ["low", "middling", "high"],
    4: ["very low", "low", "high", "very high"],
    5: ["very low", "low", "middling", "high", "very high"],
}


@dataclass(frozen=True)
class Items:
    """The items that some whole rows have, one entry for each, in the order of the rows.

    Attributes:
        row: A position among the history's rows.
        item: A position in the table `items` of the block's state.
        step: The step that holds the item. 0 is the oldest.
    """

    row: Array
    item: Array
    step: Array


class _ItemCounts(NamedTuple):
    table: pl.DataFrame  # `code`, `level`, and the `negatives` and `positives` that have it.
    class_sizes: Array  # The numbers of negative and of positive rows.


class Itemised(Stepped):
    """A family whose columns are patterns of items, learned with the labels."""

    aggregation: Annotated[dict[str, StepAggregation], short_for("*", StepAggregation)] = Field(
        default={}
    )
    """How a code's values within one step become one value: their `mean` (the default), their
    `sum` (for doses and outputs), the `last`, or `present` to ignore values. Give one for all
    codes, or a mapping by glob such as `{Urine: sum}`."""
    discretiser: AnyDiscretiser = Discretiser()
    """How a step's value is cut into levels such as low and high: a method's name, or `{method,
    levels, cuts}`."""
    support: Share
    """A pattern is frequent if this share of the positive training rows, or of the negative ones,
    has it. A lower share finds rarer patterns, and takes much longer."""
    sample: Count = 20_000
    """The cuts between levels are learned from about this many training rows."""
    seed: Seed = 0
    """Seeds the sample of training rows from which cuts are learned."""

    columns_are_codes = False

    @property
    def window_names(self) -> Sequence[str]:
        return [self.lookback]

    def check_codes(self, codes: pl.Series, place: str) -> None:
        super().check_codes(codes, place)
        require_matches(codes, list(self.aggregation), f"{place}.aggregation", "codes")
        for glob in self.discretiser.cuts:
            matches_with_unit = matches(codes, [f"{glob}//*"]).any()
            if not matches_with_unit:
                require_matches(codes, [glob], f"{place}.discretiser.cuts", "codes")

    def min_counts(self, class_sizes: Array) -> Array:
        """Turn `support` into numbers of rows.

        Args:
            class_sizes: The number of training rows in each class.

        Returns:
            For each class, the fewest of its rows that make a pattern frequent.
        """
        # The slack keeps a limit as typed: 0.07 * 100 is a little over 7.
        return np.maximum(np.ceil(self.support * class_sizes - 1e-9), 1).astype(np.int64)

    def fit_items(self, training: Training) -> tuple[dict[str, pl.DataFrame], Array]:
        """Learn the cuts in one pass, and find the frequent items in another.

        Args:
            training: Passes over the training rows.

        Returns:
            The state, and the numbers of negative and of positive rows. The state has `cuts`, and
            `items` with each one's `code`, `level`, the code's number of `levels`, and the level's
            short `name` and longer `words`.
        """
        share = training.share(self.sample)
        cuts = self.discretiser.fit(training.reduce(partial(self._sample_values, share), pl.concat))
        counts, class_sizes = training.reduce(partial(self._count_items, cuts), _add_counts)

        negatives, positives = pl.col("negatives"), pl.col("positives")
        by_code = counts.filter(level=_ANY_LEVEL).with_columns(rows=negatives + positives)
        min_negatives, min_positives = self.min_counts(class_sizes)
        is_frequent = (negatives >= min_negatives) | (positives >= min_positives)
        items = (
            counts.filter(pl.col("level") != _ANY_LEVEL, is_frequent)
            .join(common_codes(self, by_code, training.rows), on="code", how="semi")
            .join(cuts, on="code", how="left")
            .sort("code", "level")
        )
        return {"cuts": cuts, "items": self._with_level_names(items)}, class_sizes

    def items_in(self, history: History, state: State) -> Iterator[Items]:
        """Find the frequent items in each step of each row.

        Args:
            history: Rows and events.
            state: What `fit_items` learned.

        Yields:
            Batches of whole rows, in order.
        """
        frequent = state["items"]
        most_levels = frequent["levels"].to_numpy().max(initial=1)
        # By code and level. The extra last row takes the items whose code this history lacks.
        item_of = np.full((len(history.codes) + 1, most_levels), -1, np.int32)
        code = positions_among(frequent["code"], history.codes)
        item_of[code, frequent["level"]] = np.arange(len(frequent))
        chosen = history.chosen & history.codes.is_in(frequent["code"].implode())
        for cells, level in self._step_levels(replace(history, chosen=chosen), state["cuts"]):
            item = np.where(level >= 0, item_of[cells.code, level], -1)
            kept = item >= 0
            yield Items(cells.row[kept], item[kept], len(self.bins) - 1 - cells.window[kept])

    def made_up_items(self) -> dict[str, pl.DataFrame]:
        """Make up the part of `made_up_state` that `fit_items` would learn.

        Returns:
            Three items: the code `event`, and the code `value` below and above 0.
        """
        items = {
            "code": ["event", "value", "value"],
            "level": [0, 0, 1],
            "levels": [1, 2, 2],
            "name": ["", "low", "high"],
            "words": "",
        }
        cuts = pl.DataFrame([("value", [0.0])], CUTS, orient="row")
        return {"cuts": cuts, "items": pl.DataFrame(items)}

    def _step_values(self, history: History) -> Iterator[tuple[Cells, Array]]:
        """An entry for each row, code and step, with its value. NaN is none, or one to ignore."""
        choice = np.zeros(len(history.codes), np.int64)
        for glob, name in reversed(self.aggregation.items()):  # The first glob to match wins.
            choice[matches(history.codes, [glob]).to_numpy()] = _STEP_AGGREGATIONS.index(name)
        # Only the aggregations in use are computed. The appended default keeps that list filled.
        used, measure_of_code = np.unique(np.append(choice, 0), return_inverse=True)
        names = [_STEP_AGGREGATIONS[number] for number in used]
        for cells in aggregate(history, self.bins, names, disjoint=True):
            if "present" in names:
                cells.values[names.index("present")] = np.nan
            yield cells, cells.values[measure_of_code[cells.code], np.arange(len(cells.row))]

    def _step_levels(self, history: History, cuts: pl.DataFrame) -> Iterator[tuple[Cells, Array]]:
        """The entries' levels. A code with no cuts has only 0. A missing value of others has -1."""
        table = cut_table(cuts, history.codes)
        has_cuts = history.codes.is_in(cuts["code"].implode()).to_numpy()
        for cells, values in self._step_values(history):
            edges = np.arange(len(values) + 1)  # Each value is a series of its own.
            level = to_levels(edges, values.astype(np.float64), cells.code, table)
            is_missing = np.isnan(values) & has_cuts[cells.code]
            yield cells, np.where(is_missing, -1, level.astype(np.int32))

    def _sample_values(self, share: float, sample: Sample) -> pl.DataFrame:
        """The steps' values in a share of the rows, as `Discretiser.fit` takes them."""
        sample = sample.drawn(share, self.seed)
        frames = [pl.DataFrame(schema={"code": pl.String, "step": pl.UInt64, "value": pl.Float64})]
        for cells, values in self._step_values(sample.history):
            columns = {
                "code": sample.history.codes.gather(cells.code),
                "step": sample.keys[cells.row] + cells.window.astype(np.uint64),
                "value": values.astype(np.float64),
            }
            frames.append(pl.DataFrame(columns).drop_nans("value"))
        return pl.concat(frames)

    def _count_items(self, cuts: pl.DataFrame, sample: Sample) -> _ItemCounts:
        """The rows of each class that have each item, and each code at any level."""
        codes = sample.history.codes
        slots_per_code = 1 + MOST_LEVELS  # The first is for any level.
        counts = np.zeros((len(codes) * slots_per_code, 2), np.int64)
        for cells, level in self._step_levels(sample.history, cuts):
            has_level = level >= 0
            row = cells.row[has_level]
            first_slot = cells.code[has_level] * slots_per_code
            count_rows(row, first_slot, sample.labels, counts)
            count_rows(row, first_slot + level[has_level] + 1, sample.labels, counts)
        seen = np.flatnonzero(counts.any(axis=1))
        columns = {
            "code": codes.gather(seen // slots_per_code),
            "level": seen % slots_per_code - 1,
            "negatives": counts[seen, 0],
            "positives": counts[seen, 1],
        }
        return _ItemCounts(pl.DataFrame(columns), np.bincount(sample.labels, minlength=2))

    def _with_level_names(self, items: pl.DataFrame) -> pl.DataFrame:
        is_fixed = [cuts is not None for cuts in self.discretiser.fixed_cuts(items["code"])]
        rows = list(
            map(_name_level, items["level"], items["cuts"].to_list(), is_fixed, strict=True)
        )
        names = pl.DataFrame(rows, {"name": pl.String, "words": pl.String}, orient="row")
        levels = (pl.col("cuts").list.len() + 1).fill_null(1)
        return items.select("code", "level", levels=levels).hstack(names)


def item_names(items: pl.DataFrame, known_codes: pl.DataFrame | None = None) -> list[str]:
    """Name items, briefly or in words.

    Args:
        items: The table `items` of a block's state.
        known_codes: `code` and `description`, if words are wanted.

    Returns:
        For each item a name such as `pH[low]`, or words such as "Blood pH low (under 7.3)".
    """
    if known_codes is None:
        return [f"{code}[{name}]" if name else code for code, name in items["code", "name"].rows()]
    descriptions = dict(known_codes.select("code", "description").drop_nulls().rows())
    return [
        f"{descriptions.get(code, code)} {words}" for code, words in items["code", "words"].rows()
    ]


def _name_level(level: int, cuts: list[float] | None, is_fixed: bool) -> tuple[str, str]:
    """A level's short name, and its words."""
    if not cuts:
        return "", "recorded"
    digits = 7 if is_fixed else 4
    ends = [f"{cut:.{digits}g}" for cut in cuts]
    spans = [f"under {ends[0]}", *map(" to ".join, pairwise(ends)), f"{ends[-1]} or more"]
    span = spans[level]
    if is_fixed:
        # Words such as "low" would mislead: an expert's second level of four may well be normal.
        return span, span
    if len(spans) in _LEVEL_NAMES:
        name = _LEVEL_NAMES[len(spans)][level]
    else:
        name = f"level {level + 1} of {len(spans)}"
    return name, f"{name} ({span})"


def _add_counts(parts: list[_ItemCounts]) -> _ItemCounts:
    table = pl.concat(part.table for part in parts).group_by("code", "level").sum()
    return _ItemCounts(table, np.sum([part.class_sizes for part in parts], axis=0))
