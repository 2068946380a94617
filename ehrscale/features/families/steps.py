"""A lookback in equal steps, and what each step holds as items: a code, perhaps at a level."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from ehrscale.core.cells import Cells
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.spec import Count, Duration, Seed, Share, short_for
from ehrscale.features.base import Family, State
from ehrscale.features.families.aggregation import aggregate
from ehrscale.features.families.discretisers import (
    CUTS,
    MOST_LEVELS,
    AnyDiscretiser,
    Discretiser,
    cut_table,
)
from ehrscale.features.families.series import places_of
from ehrscale.features.families.windowed import MAX_WINDOWS, Windowed, check_steps
from ehrscale.features.history import History
from ehrscale.features.training import Sample, Training
from ehrscale.kernels.cells import count_rows
from ehrscale.kernels.jit import Array
from ehrscale.kernels.words import to_levels

Summary = Literal["mean", "sum", "last", "present"]
_SUMMARIES = ("mean", "sum", "last", "present")
_LEVELS = {2: ["low", "high"], 3: ["low", "middling", "high"]}
_LEVELS |= {4: ["very low", "low", "high", "very high"]}
_LEVELS |= {5: ["very low", *_LEVELS[3], "very high"]}


class Stepped(Family):
    """A family that looks back in equal steps."""

    lookback: Duration
    """How far back."""
    step: Duration
    """The length of a step."""

    most_steps: ClassVar[int] = MAX_WINDOWS

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        check_steps(self.lookback, self.step, self.most_steps)
        return self

    @cached_property
    def bins(self) -> dict[str, int]:
        """Nearest first."""
        return Windowed(lookback=self.lookback, step=self.step).lengths


@dataclass(frozen=True)
class Items:
    """In the order of their rows."""

    row: Array
    item: Array
    step: Array  # 0 is the oldest.


class Itemised(Stepped):
    """A family whose columns are patterns of items, learned with the labels."""

    aggregation: Annotated[dict[str, Summary], short_for("*", Summary)] = Field(default={})
    """A step's value: `mean` (the default), `sum`, `last`, or `present` to ignore values. One for
    all, or by glob."""
    discretiser: AnyDiscretiser = Discretiser()
    """How values are cut into levels. A method's name may stand alone."""
    support: Share
    """The share of either class that must have a pattern."""
    sample: Count = 20_000
    """Cuts come from about so many training rows."""
    seed: Seed = 0
    """Of that sample."""

    columns_are_codes = False

    @property
    def window_names(self) -> Sequence[str]:
        return [self.lookback]

    def check_codes(self, codes: pl.Series, place: str) -> None:
        super().check_codes(codes, place)
        require_matches(codes, list(self.aggregation), f"{place}.aggregation", "codes")
        for glob in (g for g in self.discretiser.cuts if not matches(codes, [f"{g}//*"]).any()):
            require_matches(codes, [glob], f"{place}.discretiser.cuts", "codes")

    def fewest(self, totals: Array) -> Array:
        """The rows of each class that make a pattern frequent."""
        return np.maximum(np.ceil(self.support * totals - 1e-9), 1).astype(np.int64)

    def fit_items(self, training: Training) -> tuple[dict[str, pl.DataFrame], Array]:
        """The `cuts` and the frequent `items`, and the number of negative and positive rows."""
        values = training.reduce(partial(self._values, training.share(self.sample)), pl.concat)
        cuts = self.discretiser.fit(values)
        counts, totals = training.reduce(partial(self._count, cuts), _add_counts)
        fewest, by_code = self.fewest(totals), counts.filter(level=-1)
        codes = self.common(
            by_code.with_columns(rows=pl.col("false") + pl.col("true")), training.rows
        )
        is_frequent = (pl.col("false") >= fewest[0]) | (pl.col("true") >= fewest[1])
        items = counts.filter(pl.col("level") >= 0, is_frequent).join(codes, on="code", how="semi")
        items = items.join(cuts, on="code", how="left").sort("code", "level")
        is_given = (own is not None for own in self.discretiser.given(items["code"]))
        named = map(_level_names, items["level"], items["cuts"].to_list(), is_given)
        names = pl.DataFrame(list(named), {"name": pl.String, "words": pl.String}, orient="row")
        levels = (pl.col("cuts").list.len() + 1).fill_null(1)
        items = items.select("code", "level", levels=levels).hstack(names)
        return {"cuts": cuts, "items": items}, totals

    def items_in(self, history: History, state: State) -> Iterator[Items]:
        """A batch has whole rows."""
        known = state["items"]
        number = places_of(known["code"], history.codes)
        item_of = np.full(
            (len(history.codes) + 1, known["levels"].to_numpy().max(initial=1)), -1, np.int32
        )
        item_of[number, known["level"]] = np.arange(len(known))
        chosen = history.chosen & history.codes.is_in(known["code"].implode())
        for cells, level in self._levels(replace(history, chosen=chosen), state["cuts"]):
            item = np.where(level >= 0, item_of[cells.code, level], -1)
            kept = item >= 0
            yield Items(cells.row[kept], item[kept], len(self.bins) - 1 - cells.window[kept])

    def probe_items(self) -> dict[str, pl.DataFrame]:
        items = {"code": ["event", "value", "value"], "level": [0, 0, 1], "levels": [1, 2, 2]}
        return {
            "cuts": pl.DataFrame([("value", [0.0])], CUTS, orient="row"),
            "items": pl.DataFrame(items | {"name": ["", "low", "high"], "words": ""}),
        }

    def _summaries(self, history: History) -> Iterator[tuple[Cells, Array]]:
        """Each step's value of each code, which is NaN if it has none or is to be taken plainly."""
        way = np.zeros(len(history.codes), np.int64)
        for glob, name in reversed(self.aggregation.items()):
            way[matches(history.codes, [glob]).to_numpy()] = _SUMMARIES.index(name)
        used, way = np.unique(np.append(way, 0), return_inverse=True)
        names = [_SUMMARIES[number] for number in used]
        for cells in aggregate(history, self.bins, names, disjoint=True):
            if "present" in names:
                cells.values[-1] = np.nan
            yield cells, cells.values[way[cells.code], np.arange(len(cells.row))]

    def _levels(self, history: History, cuts: pl.DataFrame) -> Iterator[tuple[Cells, Array]]:
        """A code with no cuts is plain, and has the level 0. A missing value has -1."""
        table = cut_table(cuts, history.codes)
        is_valued = history.codes.is_in(cuts["code"].implode()).to_numpy()
        for cells, values in self._summaries(history):
            level = to_levels(
                np.arange(len(values) + 1), values.astype(np.float64), cells.code, table
            )
            yield (
                cells,
                np.where(np.isnan(values) & is_valued[cells.code], -1, level.astype(np.int32)),
            )

    def _values(self, share: float, sample: Sample) -> pl.DataFrame:
        sample = sample.drawn(share, self.seed)
        frames = [pl.DataFrame(schema={"code": pl.String, "step": pl.UInt64, "value": pl.Float64})]
        for cells, values in self._summaries(sample.history):
            step = sample.keys[cells.row] + cells.window.astype(np.uint64)
            own = {
                "code": sample.history.codes.gather(cells.code),
                "step": step,
                "value": values.astype(np.float64),
            }
            frames.append(pl.DataFrame(own).drop_nans("value"))
        return pl.concat(frames)

    def _count(self, cuts: pl.DataFrame, sample: Sample) -> tuple[pl.DataFrame, Array]:
        """The rows of each class that have each item, and under the level -1 each code."""
        codes, width = sample.history.codes, MOST_LEVELS + 1
        counts = np.zeros((len(codes) * width, 2), np.int64)
        for cells, level in self._levels(sample.history, cuts):
            row, slot = cells.row[level >= 0], cells.code[level >= 0] * width
            count_rows(row, slot, sample.labels, counts)
            count_rows(row, slot + level[level >= 0] + 1, sample.labels, counts)
        seen = np.flatnonzero(counts.any(axis=1))
        found = {"code": codes.gather(seen // width), "level": seen % width - 1}
        table = pl.DataFrame(found | {"false": counts[seen, 0], "true": counts[seen, 1]})
        return table, np.bincount(sample.labels, minlength=2)


def item_names(items: pl.DataFrame, stored: pl.DataFrame | None = None) -> list[str]:
    """`pH[low]`; or, with the codes' descriptions, `pH low (under 7.3)`."""
    meanings = (
        dict(stored.select("code", "description").drop_nulls().rows()) if stored is not None else {}
    )
    rows = items.select("code", "name", "words").rows()
    if stored is None:
        return [f"{code}[{name}]" if name else code for code, name, _ in rows]
    return [f"{meanings.get(code, code)} {words}" for code, _, words in rows]


def _level_names(level: int, cuts: list[float] | None, is_given: bool) -> tuple[str, str]:
    """A level's name, and its words. An expert's second level of four may well be normal."""
    if not cuts:
        return "", "recorded"
    ends, count = [f"{cut:.{7 if is_given else 4}g}" for cut in cuts], len(cuts) + 1
    spans = [f"under {ends[0]}", *map(" to ".join, pairwise(ends)), f"{ends[-1]} or more"]
    word = _LEVELS[count][level] if count in _LEVELS else f"level {level + 1} of {count}"
    return (spans[level], spans[level]) if is_given else (word, f"{word} ({spans[level]})")


def _add_counts(parts: list[tuple[pl.DataFrame, Array]]) -> tuple[pl.DataFrame, Array]:
    counts = pl.concat(table for table, _ in parts).group_by("code", "level").sum()
    return counts, np.sum([totals for _, totals in parts], axis=0)
