"""What a family that learns is shown: the labelled training rows, and nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import polars as pl

from ehrscale.core.arrays import filled
from ehrscale.core.events import SortedEvents
from ehrscale.core.subjects import subject_hashes
from ehrscale.features.hierarchy import expanded
from ehrscale.features.history import History
from ehrscale.kernels.hashing import hash_integers
from ehrscale.kernels.jit import Array
from ehrscale.kernels.windows import RowArrays

if TYPE_CHECKING:
    from ehrscale.features.base import Family

Summary = TypeVar("Summary")
Shared = TypeVar("Shared")
Item = TypeVar("Item")


@dataclass(frozen=True)
class Sample:
    """Some training rows, in an order that is the same for any partitioning."""

    history: History
    labels: Array
    keys: Array  # A hash of each row's subject and time, from which to make seeded draws.

    def draws(self, seed: int) -> Array:
        """A number from 0 to 1 for each row."""
        return hash_integers((self.keys ^ np.uint64(seed + 1)).view(np.int64)) / 2.0**64

    def drawn(self, share: float, seed: int) -> "Sample":
        """About this share of the rows, whichever others there are."""
        kept = np.flatnonzero(self.draws(seed) < share)
        rows = RowArrays(*(own[kept] if len(own) else own for own in self.history.rows))
        return Sample(replace(self.history, rows=rows), self.labels[kept], self.keys[kept])


class Training(ABC):
    rows: int

    def share(self, count: int) -> float:
        """The share of the rows that makes a sample of about so many."""
        return count / max(self.rows, 1) * (1 + (count >= self.rows))

    @abstractmethod
    def reduce(
        self, summarise: Callable[[Sample], Summary], merge: Callable[[list[Summary]], Summary]
    ) -> Summary:
        """One pass over the events. `merge` gets summaries in the order of their rows."""

    @abstractmethod
    def spread(
        self,
        work: Callable[[Shared, Item], Summary],
        shared: Shared,
        items: Sequence[Item],
    ) -> list[Summary]:
        """Work that needs no events, side by side."""


def summarise_rows(
    family: "Family",
    ancestry: pl.DataFrame | None,
    events: SortedEvents,
    rows: pl.DataFrame,
    summarise: Callable[[Sample], Summary],
    merge: Callable[[list[Summary]], Summary],
) -> Summary:
    """One partition's share of a pass. With no rows, it summarises an empty sample."""
    return merge([*map(summarise, _samples(family, ancestry, events, rows))])


def _samples(
    family: "Family", ancestry: pl.DataFrame | None, events: SortedEvents, rows: pl.DataFrame
) -> Iterator[Sample]:
    history, labels = History.of(events, rows), rows["label"].to_numpy(writable=True)
    times = hash_integers(filled(rows["prediction_time"], 0).copy())
    keys = subject_hashes(rows["subject_id"]) ^ times
    if rows.is_empty():
        yield Sample(replace(history, chosen=family.chosen(history.codes)), labels, keys)
        return
    for first, seen in expanded(family, history, ancestry):
        own = slice(first, first + len(seen.rows.time))
        yield Sample(seen, labels[own], keys[own])
