"""Counts in which an event weighs by its age, or as a forest has learned."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator
from scipy.sparse import csr_matrix, vstack

from ehrscale.core import durations
from ehrscale.core.cells import ENTRIES_PER_BATCH, Cells
from ehrscale.core.globs import require_matches
from ehrscale.core.spec import Duration, OneOrMore, Seed
from ehrscale.features.base import Family, Measure, State
from ehrscale.features.families.aggregation import aggregate
from ehrscale.features.families.series import places_of
from ehrscale.features.families.windowed import MAX_WINDOWS
from ehrscale.features.history import History
from ehrscale.features.panels import Panel, ReportedBlock, weights_panel
from ehrscale.features.training import Sample, Training
from ehrscale.kernels import growth, weighting
from ehrscale.kernels.jit import Array
from ehrscale.models import forests

_DAY = durations.microseconds("1d")
# Some rows' counts by code and bin, the codes of their columns, and their labels.
Counted = list[tuple[csr_matrix, pl.Series, Array]]


class Weighted(Family, forests.Weighting):
    """Each code's counts in some bins, weighted and added up."""

    kind: Literal["weighted"] = "weighted"
    bins: Annotated[OneOrMore[Duration], Field(min_length=1, max_length=MAX_WINDOWS)] = tuple(
        f"{days}d" for days in (1, 2, 3, 4, 5, 6, 7, 14, 21, 30, 60, 90)
    )
    """Their far edges."""
    per_day: bool = False
    """One bin for each day, up to the last edge."""
    trees: Annotated[int, Field(ge=1, le=100_000)] = 500
    """Of the forest that learns weights."""
    sample: Annotated[int, Field(ge=2)] = 20_000
    """That forest sees about so many training rows. With `granularity: all`, a code that they lack
    gets no column."""
    seed: Seed = 0
    """Of the sample and the forest."""

    takes_levels = True

    @model_validator(mode="before")
    @classmethod
    def _tabulate(cls, given: Any) -> Any:
        """A function of the age in days becomes a table, which can be stored."""
        if not (isinstance(given, dict) and callable(curve := given.get("weights"))):
            return given
        lengths = cls.model_validate(given | {"weights": "uniform"}).lengths
        return given | {"weights": {name: curve(age / _DAY) for name, age in lengths.items()}}

    @model_validator(mode="after")
    def _check_bins(self) -> Self:
        days = max(map(durations.microseconds, self.bins)) / _DAY
        if self.per_day and not (days.is_integer() and days <= MAX_WINDOWS):
            raise ValueError(
                f"`per_day` needs a last bin of whole days, and at most {MAX_WINDOWS:,}."
            )
        if not self.by_age(np.array(list(self.lengths.values()))).any():
            raise ValueError("every bin has the weight 0. Let `weights` cover the bins.")
        return self

    def check_codes(self, codes: pl.Series, place: str) -> None:
        super().check_codes(codes, place)
        for name, globs in self.types.items():
            require_matches(codes, globs, f"{place}.types.{name}", "codes")

    @cached_property
    def lengths(self) -> dict[str, int]:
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
        counted = training.reduce(partial(self._count, training.share(self.sample)), _chained)
        codes = pl.concat(own for _, own, _ in counted).unique().sort()
        bins, importance = len(self.lengths), np.zeros(0)
        if len(codes):
            table = forests.as_table(*_stacked(counted, codes, bins))
            grow = partial(_importances, self.seed)
            importance = forests.importance_of(
                training.spread(grow, table, forests.shares_of(self.trees))
            )
        each = codes.gather(np.repeat(np.arange(len(codes)), bins))
        ages = pl.Series(np.tile(np.arange(bins), len(codes)))
        weights = {
            "of": self.sharing(each),
            "bin": ages,
            "weight": self.learned(each, ages, importance),
        }
        return {"weights": pl.DataFrame(weights).unique(["of", "bin"]).sort("of", "bin")}

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        edges = np.array(list(self.lengths.values()))
        names, weights = self._table(state)
        kind = places_of(self.sharing(history.codes), names) if self.learns else np.int32(0)
        kind = np.where(history.chosen.to_numpy(), kind, np.int32(-1))
        row = 0
        while row < len(history.rows.time):
            row, of_row, code, sums = weighting.weigh_events(
                history.events, history.rows, kind, edges, weights, row, ENTRIES_PER_BATCH
            )
            yield Cells.of(of_row, code, sums, history.codes, self.window_names)

    def probe_state(self) -> State:
        ages = np.arange(len(self.lengths))
        of = self.sharing(pl.Series(["value"]))[0]
        return {"weights": pl.DataFrame({"of": of, "bin": ages, "weight": 1 / (2 + ages)})}

    def in_words(self, column: Mapping[str, Any]) -> str:
        what = column["description"] or column["code"]
        return f"{what}: times recorded in the last {column['window']}, weighted by when"

    def panels(self, block: ReportedBlock) -> Iterator[Panel]:
        names, weights = self._table(block.state)
        shown = np.flatnonzero(
            names.is_in(self.sharing(block.columns["code"]).implode()) | (names == "")
        )
        words = [block.in_words(name) or "all codes" for name in names.gather(shown)]
        text = (
            "As a forest learned them, for the weightiest." if self.learns else "As they were set."
        )
        yield weights_panel(words, list(self.lengths), weights[shown], text)

    def _table(self, state: State) -> tuple[pl.Series, Array]:
        """What the rows of weights belong to, and those rows."""
        if not self.learns:
            return pl.Series([""]), self.by_age(np.array(list(self.lengths.values())))[None].copy()
        table = state["weights"]
        return table["of"].unique(maintain_order=True), np.array(table["weight"]).reshape(
            -1, len(self.lengths)
        )

    def _count(self, share: float, sample: Sample) -> Counted:
        sample, bins = sample.drawn(share, self.seed), len(self.lengths)
        batches = aggregate(sample.history, self.lengths, ["count"], disjoint=True)
        cells = [
            np.vstack([c.row, c.code, c.window, c.values[0].astype(np.int32)]) for c in batches
        ]
        row, code, age, count = np.hstack([np.empty((4, 0), np.int32), *cells])
        seen, number = np.unique(code, return_inverse=True)
        counts = csr_matrix(
            (count, (row, number * bins + age)), (len(sample.labels), len(seen) * bins)
        )
        return [(counts, sample.history.codes.gather(seen), sample.labels)]


def _chained(parts: list[Counted]) -> Counted:
    return [each for part in parts for each in part]


def _stacked(counted: Counted, codes: pl.Series, bins: int) -> tuple[csr_matrix, Array]:
    matrices = []
    for counts, own, _ in counted:
        columns = places_of(own, codes)[counts.indices // bins] * bins + counts.indices % bins
        matrices.append(
            csr_matrix((counts.data, columns, counts.indptr), (counts.shape[0], len(codes) * bins))
        )
    return vstack(matrices), np.concatenate([labels for *_, labels in counted])


def _importances(seed: int, table: growth.SortedCells, trees: range) -> dict[str, Array]:
    return {"importance": forests.grow(table, None, seed, trees)["importance"]}
