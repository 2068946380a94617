"""A binned block as dense rows x time x code arrays, for users' own models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrscale.core.errors import SpecError
from ehrscale.features.matrix import Chosen, FeatureBatch, StoredMatrix
from ehrscale.kernels.jit import Array
from ehrscale.query.conversion import refuse_oversize

_SHUFFLED_TOGETHER = 1 << 16


@dataclass(frozen=True)
class ArrayBatch:
    rows: pl.DataFrame  # Keys, labels and splits.
    values: Array  # float32, rows x time x code, oldest bin first.
    mask: Array  # True where the bin itself had something.


class BinnedArrays:
    """`bins` and `codes` name the second and the third axis."""

    def __init__(
        self,
        matrix: StoredMatrix,
        columns: pl.DataFrame,
        bins: Sequence[str],
        chosen: Sequence[Chosen],
        carry_forward: bool,
    ) -> None:
        windows = set(columns["window"])
        self.bins = [name for name in reversed(bins) if name in windows]
        self.codes: list[str] = columns["code"].unique(maintain_order=True).to_list()
        self._time = columns["window"].cast(pl.Enum(self.bins)).to_physical().to_numpy()
        self._code = columns["code"].cast(pl.Enum(self.codes)).to_physical().to_numpy()
        self._empty = columns["empty"].to_numpy()[0]
        if carry_forward and self._empty == 0:
            raise SpecError("carry_forward fills missing values, and an empty count is a true 0.")
        self._matrix, self._chosen, self._carry_forward = matrix, chosen, carry_forward

    def batches(
        self, rows: int = 256, *, seed: int | None = None, shard: int = 0, shards: int = 1
    ) -> Iterator[ArrayBatch]:
        """One pass over a shard's rows. A `seed` shuffles them: give another each epoch.

        With one seed, the shards hold every row once, and differ in size by one row at most.
        """
        if rows < 1 or (seed or 0) < 0 or not 0 <= shard < shards:
            raise SpecError("Give `rows` from 1, a `seed` from 0, and a `shard` below `shards`.")
        height = min(rows, sum(len(frame) for _, frame in self._chosen))
        refuse_oversize(height, 2 * len(self.bins) * len(self.codes))
        return self._batches(rows, seed, shard, shards)

    def _batches(
        self, rows: int, seed: int | None, shard: int, shards: int
    ) -> Iterator[ArrayBatch]:
        chosen = list(self._chosen)
        if seed is not None:
            chosen = [chosen[i] for i in np.random.default_rng(seed).permutation(len(chosen))]
        # Rows lie in the order of a hash, so a large run of them is a fair sample to shuffle.
        together = rows if seed is None else max(_SHUFFLED_TOGETHER // rows, 1) * rows
        shuffler = np.random.default_rng([seed or 0, shard])
        for pool in self._matrix.batches(_share(chosen, shard, shards), together):
            order = np.arange(len(pool.rows))
            if seed is not None:
                shuffler.shuffle(order)
            for start in range(0, len(order), rows):
                some = order[start : start + rows]
                yield self._dense(FeatureBatch(pool.rows[some], pool.values[some]))

    def _dense(self, batch: FeatureBatch) -> ArrayBatch:
        shape = len(batch.rows), len(self.bins), len(self.codes)
        values, mask = np.full(shape, self._empty, np.float32), np.zeros(shape, np.bool_)
        cells = batch.values.tocoo()
        places = cells.row, self._time[cells.col], self._code[cells.col]
        values[places], mask[places] = cells.data, True
        if self._carry_forward:
            for time in range(1, len(self.bins)):
                np.copyto(values[:, time], values[:, time - 1], where=~mask[:, time])
        return ArrayBatch(batch.rows, values, mask)


def _share(chosen: Sequence[Chosen], shard: int, shards: int) -> Iterator[Chosen]:
    """A shard's run of rows, so that it reads only its own partitions."""
    total = sum(len(rows) for _, rows in chosen)
    start, stop = shard * total // shards, (shard + 1) * total // shards
    for partition, rows in chosen:
        yield partition, rows[max(start, 0) : max(stop, 0)]
        start, stop = start - len(rows), stop - len(rows)
