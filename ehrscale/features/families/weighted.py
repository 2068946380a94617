"""Counts in which an event weighs by its age, or as a forest has learned."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator
from scipy.sparse import csr_matrix, vstack

from ehrscale.core import durations
from ehrscale.core.cells import ENTRIES_PER_BATCH, Cells
from ehrscale.core.globs import require_matches
from ehrscale.core.spec import Count, Duration, OneOrMore, Seed
from ehrscale.features.base import Family, Measure, State
from ehrscale.features.families.aggregation import aggregate
from ehrscale.features.families.series import positions_among
from ehrscale.features.families.windowed import MAX_WINDOWS
from ehrscale.features.history import History
from ehrscale.features.training import Sample, Training
from ehrscale.kernels.growth import SortedCells
from ehrscale.kernels.jit import Array
from ehrscale.kernels.weighting import weigh_events
from ehrscale.models import forests

_DAY = durations.microseconds("1d")
_DEFAULT_BINS = tuple(f"{days}d" for days in (1, 2, 3, 4, 5, 6, 7, 14, 21, 30, 60, 90))


class _BinnedCounts(NamedTuple):
    """The sampled rows of one partition."""

    counts: csr_matrix  # A column for each of `codes` and each bin, code by code.
    codes: pl.Series
    labels: Array


class Weighted(Family, forests.Weighting):
    """One column for each code: its counts in some bins of time, each times a weight, added up."""

    kind: Literal["weighted"] = "weighted"
    bins: Annotated[OneOrMore[Duration], Field(min_length=1, max_length=MAX_WINDOWS)] = (
        _DEFAULT_BINS
    )
    """The far edges of the bins, counted back from the prediction time. Each bin has one weight,
    and events beyond the last edge do not count."""
    per_day: bool = False
    """Use one bin for each day, up to the last edge of `bins`."""
    trees: Annotated[int, Field(ge=1, le=100_000)] = 500
    """The number of trees in the forest that finds `weights: learned`."""
    sample: Annotated[int, Field(ge=2)] = 20_000
    """Weights are learned from about this many training rows. With `granularity: all`, a code
    that those rows lack gets no column."""
    rows_per_subject: Count | None = 100
    """Of those rows, at most so many are of one subject, since the rows of a long stay are much
    alike. A revision of its events starts the count again. `null` sets no limit."""
    seed: Seed = 0
    """Seeds the sample of rows and the forest from which weights are learned."""

    takes_levels = True

    @model_validator(mode="before")
    @classmethod
    def _tabulate(cls, given: Any) -> Any:
        """Turn a function of the age in days into a table of weights, which can be stored."""
        if not isinstance(given, dict) or not callable(given.get("weights")):
            return given
        curve = given["weights"]
        lengths = cls.model_validate(given | {"weights": "uniform"}).lengths
        return given | {"weights": {name: curve(age / _DAY) for name, age in lengths.items()}}

    @model_validator(mode="after")
    def _check_bins(self) -> Self:
        days = max(map(durations.microseconds, self.bins)) / _DAY
        if self.per_day and not (days.is_integer() and days <= MAX_WINDOWS):
            raise ValueError(
                f"`per_day` needs a last bin of whole days, and at most {MAX_WINDOWS:,}."
            )
        if not self.by_age(self._edges).any():
            raise ValueError("every bin has the weight 0. Let `weights` cover the bins.")
        return self

    def check_codes(self, codes: pl.Series, place: str) -> None:
        super().check_codes(codes, place)
        for name, globs in self.types.items():
            require_matches(codes, globs, f"{place}.types.{name}", "codes")

    @cached_property
    def lengths(self) -> dict[str, int]:
        """Each bin's far edge, as a duration and in microseconds, nearest first."""
        names = {durations.microseconds(edge): edge for edge in self.bins}
        if self.per_day:
            names = {days * _DAY: f"{days}d" for days in range(1, max(names) // _DAY + 1)}
        return {names[length]: length for length in sorted(names)}

    @property
    def window_names(self) -> Sequence[str]:
        return list(self.lengths)[-1:]

    @property
    def measures(self) -> Sequence[Measure]:
        return [Measure("weighted", 0, "events")]

    @property
    def needs_values(self) -> bool:
        return False

    @property
    def learns(self) -> bool:
        return self.weights == "learned"

    def fit(self, training: Training) -> State:
        """Weigh each code and bin by its importance in a forest on the binned counts."""
        parts = training.reduce(partial(self._count, training.share(self.sample)), _chained)
        codes = pl.concat(part.codes for part in parts).unique().sort()
        bin_count = len(self.lengths)
        importance = np.zeros(0)
        if len(codes):
            labels = np.concatenate([part.labels for part in parts])
            table = forests.sorted_cells(_stacked(parts, codes, bin_count), labels)
            grow = partial(_grow_for_importance, self.seed)
            grown = training.spread(grow, table, forests.shares_of(self.trees))
            importance = forests.importance_of(grown)
        column_codes = codes.gather(np.repeat(np.arange(len(codes)), bin_count))
        column_bins = pl.Series(np.tile(np.arange(bin_count), len(codes)))
        weights = {
            "of": self.code_groups(column_codes),
            "bin": column_bins,
            "weight": self.learned_weights(column_codes, column_bins, importance),
        }
        return {"weights": pl.DataFrame(weights).unique(["of", "bin"]).sort("of", "bin")}

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        groups, weights = self.weight_table(state)
        if self.learns:
            group_of_code = positions_among(self.code_groups(history.codes), groups)
        else:
            group_of_code = np.zeros(len(history.codes), np.int32)
        group_of_code[~history.chosen.to_numpy()] = -1
        events = history.events
        rows = history.rows
        edges = self._edges
        next_row = 0
        while next_row < len(rows.time):
            next_row, row, code, sums = weigh_events(
                events, rows, group_of_code, edges, weights, next_row, ENTRIES_PER_BATCH
            )
            yield Cells.of(row, code, sums, history.codes, self.window_names)

    def made_up_state(self) -> State:
        bins = np.arange(len(self.lengths))
        group = self.code_groups(pl.Series(["value"]))[0]
        return {"weights": pl.DataFrame({"of": group, "bin": bins, "weight": 1 / (2 + bins)})}

    def weight_table(self, state: State) -> tuple[pl.Series, Array]:
        """Lay out the weights, whether they were learned or set.

        Args:
            state: What `fit` returned, if the weights are learned.

        Returns:
            The groups of codes that share weights, and the weights as groups by bins. A group is
            a code, a type, or "" for all codes.
        """
        if not self.learns:
            return pl.Series([""]), self.by_age(self._edges)[None].copy()
        table = state["weights"]
        groups = table["of"].unique(maintain_order=True)
        return groups, np.array(table["weight"]).reshape(-1, len(self.lengths))

    @property
    def _edges(self) -> Array:
        return np.array(list(self.lengths.values()))

    def _count(self, share: float, sample: Sample) -> list[_BinnedCounts]:
        sample = sample.drawn(share, self.seed)
        if self.rows_per_subject:
            sample = sample.at_most(self.rows_per_subject, self.seed)
        bin_count = len(self.lengths)
        entries = [np.empty((4, 0), np.int32)]
        for cells in aggregate(sample.history, self.lengths, ["count"], disjoint=True):
            count = cells.values[0].astype(np.int32)
            entries.append(np.vstack([cells.row, cells.code, cells.window, count]))
        row, code, window, count = np.hstack(entries)
        seen, position = np.unique(code, return_inverse=True)
        shape = len(sample.labels), len(seen) * bin_count
        counts = csr_matrix((count, (row, position * bin_count + window)), shape)
        return [_BinnedCounts(counts, sample.history.codes.gather(seen), sample.labels)]


def _chained(lists: list[list[_BinnedCounts]]) -> list[_BinnedCounts]:
    return [part for parts in lists for part in parts]


def _stacked(parts: list[_BinnedCounts], codes: pl.Series, bin_count: int) -> csr_matrix:
    """All the rows in one matrix, with a column for each of `codes` and each bin."""
    matrices = []
    for part in parts:
        counts = part.counts
        code, window = np.divmod(counts.indices, bin_count)
        columns = positions_among(part.codes, codes)[code] * bin_count + window
        shape = counts.shape[0], len(codes) * bin_count
        matrices.append(csr_matrix((counts.data, columns, counts.indptr), shape))
    return vstack(matrices)


def _grow_for_importance(seed: int, table: SortedCells, trees: range) -> dict[str, Array]:
    """Grow some trees and drop them, so that only their importances travel back."""
    return {"importance": forests.grow(table, None, seed, trees)["importance"]}
