"""Sparse rows of a pathway matrix, as small batches of a fixed shape."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from ehrscale.kernels.jit import Array
from ehrscale.models.spec import Feed

_FEWEST_ENTRIES = 1024


class MiniBatch(NamedTuple):
    """Entries are padded with zeros to a power of two, so that few shapes are compiled."""

    slot: Any  # The row times the number of windows, plus the window. The oldest is 0.
    code: Any
    value: Any
    positive: Array  # Of each row.


@dataclass(frozen=True)
class Pathways:
    windows: int
    largest: Array  # Each code's largest training cell, by which its cells are divided.
    rows: int  # Of a batch.

    def scaled(self, values: csr_matrix) -> Array:
        return np.asarray(np.minimum(values.data / self.largest[values.indices // self.windows], 1))

    def batches(self, values: csr_matrix, labels: Array, order: Array) -> Iterator[MiniBatch]:
        """The rows in this order. The last batch is filled up from the start."""
        order = np.resize(order, (-(-len(order) // self.rows), self.rows))
        most = np.diff(values.indptr)[order].sum(axis=1).max(initial=_FEWEST_ENTRIES)
        room = 1 << int(most - 1).bit_length()
        for chosen in order:
            own = values[chosen]
            code, age = np.divmod(own.indices, self.windows)
            last_slots = np.arange(1, self.rows + 1) * self.windows - 1
            slot = np.repeat(last_slots, np.diff(own.indptr)) - age
            padded = np.zeros(room, "i4"), np.zeros(room, "i4"), np.zeros(room, "f4")
            for target, entries in zip(padded, (slot, code, self.scaled(own)), strict=True):
                target[: own.nnz] = entries
            yield MiniBatch(*padded, labels[chosen] > 0)


def remembered(feed: Feed) -> Feed:
    """Rows that come in one piece are read once. More are read again in each epoch."""
    first = list(islice(feed(), 2))
    return feed if len(first) > 1 else lambda: iter(first)
