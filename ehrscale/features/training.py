"""What a family that learns is shown: the training rows, and nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from ehrscale.core.subjects import row_draws
from ehrscale.features.history import History, select
from ehrscale.kernels.jit import Array


@dataclass(frozen=True)
class Sample:
    """Some training rows, in an order that is the same for any partitioning.

    Attributes:
        history: The rows, and their subjects' events.
        labels: A boolean for each row. All are false for a family that needs no labels.
        keys: A hash of each row's subject and time, from which to make seeded draws.
    """

    history: History
    labels: Array
    keys: Array

    def draws(self, seed: int) -> Array:
        """Draw a random number for each row, whichever other rows there are.

        Args:
            seed: Another seed gives independent draws.

        Returns:
            Numbers from 0 to 1.
        """
        return row_draws(self.keys, seed)

    def drawn(self, share: float, seed: int) -> Sample:
        """Keep a random share of the rows.

        Args:
            share: Each row's chance to be kept.
            seed: As for `draws`.

        Returns:
            The rows that were kept.
        """
        return self._rows(np.flatnonzero(self.draws(seed) < share))

    def at_most(self, count: int, seed: int) -> Sample:
        """Keep some of each subject's rows, at random.

        Args:
            count: The most rows of one subject. Where its events are revised, each stretch of
                time between two revisions counts as a subject.
            seed: As for `draws`.

        Returns:
            The rows that were kept.
        """
        rows = self.history.rows
        draws = pl.DataFrame({"start": rows.start, "stop": rows.stop, "draw": self.draws(seed)})
        # Subjects with no events cannot be told apart, and cost nothing.
        is_empty = pl.col("start") == pl.col("stop")
        is_drawn = pl.col("draw").rank("ordinal").over("start", "stop") <= count
        return self._rows(np.flatnonzero(draws.select(is_empty | is_drawn).to_series()))

    def _rows(self, kept: Array) -> Sample:
        history = replace(self.history, rows=select(self.history.rows, kept))
        return Sample(history, self.labels[kept], self.keys[kept])


class Training(ABC):
    """The training rows of a cohort, which a family's `fit` reads in passes.

    Attributes:
        rows: How many there are.
    """

    rows: int

    def share(self, count: int) -> float:
        """Say what share of the rows makes a sample of some size.

        Args:
            count: The size.

        Returns:
            A share for `Sample.drawn`. It is over 1 if every row is needed, so that none is lost
            to rounding.
        """
        share = count / max(self.rows, 1)
        return 2 * share if count >= self.rows else share

    @abstractmethod
    def reduce[SummaryT](
        self, summarise: Callable[[Sample], SummaryT], merge: Callable[[list[SummaryT]], SummaryT]
    ) -> SummaryT:
        """Make one pass over the rows and their events.

        Args:
            summarise: Sums up one sample, which may have no rows.
            merge: Joins summaries, which come in the order of their rows.

        Returns:
            The summary of all rows.
        """

    @abstractmethod
    def spread[SharedT, ItemT, SummaryT](
        self, work: Callable[[SharedT, ItemT], SummaryT], shared: SharedT, items: Sequence[ItemT]
    ) -> list[SummaryT]:
        """Do work that needs no events, side by side.

        Args:
            work: Called with `shared` and one item.
            shared: What every call needs. It travels once to each worker.
            items: One for each call.

        Returns:
            The results, in the order of the items.
        """
