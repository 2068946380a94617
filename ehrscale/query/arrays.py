"""A binned block as dense rows x time x code arrays, for users' own models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrscale.core.errors import SpecError
from ehrscale.kernels.jit import Array
from ehrscale.query.conversion import refuse_oversize
from ehrscale.store.matrix import Chosen, FeatureBatch, StoredMatrix

_ROWS_SHUFFLED_TOGETHER = 1 << 16


@dataclass(frozen=True)
class ArrayBatch:
    """Some rows of a binned block, as dense arrays.

    Attributes:
        rows: Their `subject_id`, `prediction_time`, `split` and any `label`.
        values: Rows by bins by codes, as float32, with the oldest bin first. An empty cell is NaN,
            or 0 for a count.
        mask: Of the same shape, and true where the bin itself had something.
    """

    rows: pl.DataFrame
    values: Array
    mask: Array


class BinnedArrays:
    """One aggregation of a binned block, from `FeatureSet.arrays`. Only a batch is ever dense.

    Attributes:
        bins: The names of the arrays' second axis, oldest first.
        codes: The names of their third axis.
    """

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
        self._bin_of_column = _positions(columns["window"], self.bins)
        self._code_of_column = _positions(columns["code"], self.codes)
        self._empty = columns["empty"].to_numpy()[0]
        if carry_forward and self._empty == 0:
            raise SpecError("carry_forward fills missing values, and an empty count is a true 0.")
        self._matrix = matrix
        self._chosen = chosen
        self._carry_forward = carry_forward

    def batches(
        self, rows: int = 256, *, seed: int | None = None, shard: int = 0, shards: int = 1
    ) -> Iterator[ArrayBatch]:
        """Make one pass over the rows, or over one worker's share of them.

        Args:
            rows: The size of each batch but the last.
            seed: Shuffles the partitions, and then the rows within runs of about 65,536. Give
                another in each epoch. With None, the rows come in their stored order.
            shard: Which share to read, from 0.
            shards: How many shares there are. With the same seed, they hold every row once, and
                differ in size by one row at most.

        Yields:
            Dense batches.

        Raises:
            SpecError: If one batch would not fit in memory.
        """
        if rows < 1 or (seed or 0) < 0 or not 0 <= shard < shards:
            raise SpecError("Give `rows` from 1, a `seed` from 0, and a `shard` below `shards`.")
        largest_batch = min(rows, sum(len(frame) for _, frame in self._chosen))
        # Counting each cell twice leaves room for the mask.
        refuse_oversize(largest_batch, 2 * len(self.bins) * len(self.codes))
        if seed is None:
            batches = self._matrix.batches(_shard_of(self._chosen, shard, shards), rows)
        else:
            batches = self._shuffled(rows, seed, shard, shards)
        return (self._dense(batch) for batch in batches)

    def _shuffled(self, rows: int, seed: int, shard: int, shards: int) -> Iterator[FeatureBatch]:
        partition_order = np.random.default_rng(seed).permutation(len(self._chosen))
        chosen = _shard_of([self._chosen[i] for i in partition_order], shard, shards)
        # Rows lie in the order of a hash, so a long run of them is a fair sample to shuffle.
        run_length = max(_ROWS_SHUFFLED_TOGETHER // rows, 1) * rows
        random = np.random.default_rng([seed, shard])
        for run in self._matrix.batches(chosen, run_length):
            order = random.permutation(len(run.rows))
            for start in range(0, len(order), rows):
                picked = order[start : start + rows]
                yield FeatureBatch(run.rows[picked], run.values[picked])

    def _dense(self, batch: FeatureBatch) -> ArrayBatch:
        shape = len(batch.rows), len(self.bins), len(self.codes)
        cells = batch.values.tocoo()
        filled = cells.row, self._bin_of_column[cells.col], self._code_of_column[cells.col]
        values = np.full(shape, self._empty, np.float32)
        values[filled] = cells.data
        mask = np.zeros(shape, np.bool_)
        mask[filled] = True
        if self._carry_forward:
            for time in range(1, len(self.bins)):
                np.copyto(values[:, time], values[:, time - 1], where=~mask[:, time])
        return ArrayBatch(batch.rows, values, mask)


def _positions(names: pl.Series, axis: list[str]) -> Array:
    return names.cast(pl.Enum(axis)).to_physical().to_numpy()


def _shard_of(chosen: Sequence[Chosen], shard: int, shards: int) -> Iterator[Chosen]:
    """A shard is one unbroken run of the rows, so that it reads few partitions."""
    total = sum(len(rows) for _, rows in chosen)
    start = shard * total // shards
    stop = (shard + 1) * total // shards
    rows_before = 0
    for partition, rows in chosen:
        yield partition, rows[max(start - rows_before, 0) : max(stop - rows_before, 0)]
        rows_before += len(rows)
