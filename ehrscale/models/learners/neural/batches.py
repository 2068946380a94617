"""Sparse rows of a pathway matrix, as small batches of a fixed shape.

A pathway is one row's counts by code and window. Its columns run code by code, and within a code
from the newest window to the oldest.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from ehrscale.kernels.jit import Array
from ehrscale.models.training import Feed

_FEWEST_ENTRIES = 1024


class MiniBatch(NamedTuple):
    """The filled cells of a few rows, padded with zeros to a power of two.

    JAX compiles once for each shape, and the padding keeps shapes few.

    Attributes:
        slot: Each cell's row times the number of windows, plus its window. The oldest is 0.
        code: Each cell's code, by position.
        value: Each cell's scaled count.
        positive: Whether each row has the outcome.
    """

    slot: Any
    code: Any
    value: Any
    positive: Array


@dataclass(frozen=True)
class Pathways:
    """The shape and scale of a network's input.

    Attributes:
        windows: How many each code has.
        largest: Each code's largest count in training, by which its cells are divided.
        batch_size: The rows of a mini-batch.
    """

    windows: int
    largest: Array
    batch_size: int

    @property
    def codes(self) -> int:
        """How many codes the network reads."""
        return len(self.largest)

    def scaled(self, values: csr_matrix) -> Array:
        """Scale counts to at most 1.

        Args:
            values: Rows as they are stored.

        Returns:
            A value for each filled cell, in the order of `values.data`.
        """
        return np.asarray(np.minimum(values.data / self.largest[values.indices // self.windows], 1))

    def batches(self, values: csr_matrix, labels: Array, order: Array) -> Iterator[MiniBatch]:
        """Cut rows into mini-batches.

        Args:
            values: Rows as they are stored.
            labels: 0 or 1 for each.
            order: The positions of the rows, in the order in which to take them.

        Yields:
            Batches of one shape. The last is filled up with rows from the start.
        """
        order = np.resize(order, (ceil(len(order) / self.batch_size), self.batch_size))
        most_cells = np.diff(values.indptr)[order].sum(axis=1).max(initial=_FEWEST_ENTRIES)
        length = 1 << int(most_cells - 1).bit_length()
        newest_slots = np.arange(1, self.batch_size + 1) * self.windows - 1
        for positions in order:
            rows = values[positions]
            code, age = np.divmod(rows.indices, self.windows)
            slot = np.repeat(newest_slots, np.diff(rows.indptr)) - age
            yield MiniBatch(
                slot=_padded(slot, length, np.int32),
                code=_padded(code, length, np.int32),
                value=_padded(self.scaled(rows), length, np.float32),
                positive=labels[positions] > 0,
            )


def cached_if_small(feed: Feed) -> Feed:
    """Spare each epoch the reading of rows that come in one piece.

    Args:
        feed: Rows from the store.

    Returns:
        A feed of the same rows: from memory if they are one piece, or else `feed` itself.
    """
    pieces = list(islice(feed(), 2))
    if len(pieces) > 1:
        return feed
    return lambda: iter(pieces)


def _padded(entries: Array, length: int, dtype: type) -> Array:
    padded: Array = np.zeros(length, dtype)
    padded[: len(entries)] = entries
    return padded
