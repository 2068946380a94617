"""XGBoost's matrices, built from batches of rows.

XGBoost reads an absent sparse cell as missing and a dense 0 as a value, so it is given sparse rows
always. It also takes longer to quantise a dense array, even one with no gaps. Its time goes by the
filled cells, so a column that is a copy of an earlier one is left empty.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix, vstack
lazy import xgboost

from ehrscale.kernels.columns import hash_columns, keep_columns, sample_columns
from ehrscale.kernels.jit import Array
from ehrscale.models.training import Feed, Size

# XGBoost keeps a sparse matrix twice, by rows and by columns.
BYTES_PER_CELL = 13
_BYTES_PER_READ_CELL = 8
# From so many rows on, each column's bins are found in a sample of its values.
_ROWS_WORTH_A_SAMPLE = 100_000
_SAMPLED_VALUES = 2048
_MOST_BINS_FROM_A_SAMPLE = 64
_MOST_SAMPLED_COLUMNS = 20_000  # The sample is dense, and takes 16 kB for each.
_ROWS_PER_WORKER = 1 << 40


@dataclass(frozen=True)
class Quantised:
    """One worker's rows, ready for boosting.

    Attributes:
        training: An `xgboost.QuantileDMatrix`, in memory or on disk.
        tuning: An `xgboost.DMatrix`, or None. Scoring a sparse quantised matrix would take ten
            times as long as a round does.
        distinct_columns: How many columns are no copy of another.
    """

    training: Any
    tuning: Any
    distinct_columns: int

    @property
    def size(self) -> int:
        """Roughly the bytes that it takes, if it is in memory."""
        tuning_cells = self.tuning.num_nonmissing() if self.tuning else 0
        return int(BYTES_PER_CELL * (self.training.num_nonmissing() + tuning_cells))


@dataclass(frozen=True)
class Quantiser:
    """How to build the matrices. In a collective, every worker must do so at once.

    Attributes:
        size: That of the training rows.
        max_bin: The most bins of a column.
        threads: How many may run at once.
        margin: The log-odds from which every training row starts. None leaves that to XGBoost.
        positive_weight: What a positive tuning row counts for, as it does in training.
        on_disk_at: Where to keep the training matrix on disk. None keeps it in memory.
    """

    size: Size
    max_bin: int
    threads: int
    margin: float | None
    positive_weight: float
    on_disk_at: str | None

    def quantise(self, training: Feed, tuning: Feed | None, room: float) -> Quantised:
        """Read the rows, and sort their values into bins.

        Args:
            training: The rows to learn from.
            tuning: The rows to stop early on, if any.
            room: The bytes that may be used. XGBoost passes over the rows several times, and
                they are read only once if there is room to hold them beside the matrix.

        Returns:
            Both as matrices, with all their columns in place.
        """
        training = partial(_at_least_one, training, self.size.columns)
        if self.size.cells * (BYTES_PER_CELL + _BYTES_PER_READ_CELL) <= room:
            training = partial(iter, list(training()))
        is_sampled = self.size.rows >= _ROWS_WORTH_A_SAMPLE
        is_sampled &= self.max_bin <= _MOST_BINS_FROM_A_SAMPLE
        is_sampled &= self.size.columns <= _MOST_SAMPLED_COLUMNS
        is_distinct, sample = _survey(training, self.size.columns, is_sampled=is_sampled)
        matrix = self._training_matrix(partial(_without_copies, training, is_distinct), sample)
        del training  # Any rows that it holds make way for the tuning rows.
        tuning_matrix = None
        if tuning:
            tuning = partial(_at_least_one, tuning, self.size.columns)
            values, labels = zip(*_without_copies(tuning, is_distinct), strict=True)
            tuning_matrix = xgboost.DMatrix(
                vstack(values), np.concatenate(labels), nthread=self.threads
            )
            if self.positive_weight != 1:
                weights = np.where(np.concatenate(labels), self.positive_weight, 1)
                tuning_matrix.set_weight(weights)
        return Quantised(matrix, tuning_matrix, int(is_distinct.sum()))

    def _training_matrix(self, feed: Feed, sample: Array | None) -> Any:
        options: dict[str, Any] = {"max_bin": self.max_bin, "nthread": self.threads}
        if sample is not None:
            options["ref"] = xgboost.QuantileDMatrix(sample, **options)
        matrix_type = xgboost.ExtMemQuantileDMatrix if self.on_disk_at else xgboost.QuantileDMatrix
        return matrix_type(_data_iterator(feed, self.margin, self.on_disk_at), **options)


def on_all_workers(is_true: bool) -> bool:
    """Ask every worker of a collective, all of which must make this call.

    Args:
        is_true: This worker's answer.

    Returns:
        Whether all have said yes.
    """
    answer = np.array([is_true], np.int32)
    return bool(xgboost.collective.allreduce(answer, xgboost.collective.Op.MIN)[0])


def _survey(feed: Feed, width: int, *, is_sampled: bool) -> tuple[Array, Array | None]:
    """Flag the first of each set of columns that are equal on every worker, and sample those.

    The sample has each column's extremes. A value beyond the last bin would otherwise be learned
    from on one side of a cut, and later be scored on the other.
    """
    hashes = np.zeros(width, np.uint64)
    counts = np.zeros(width, np.int64)
    sample = np.full((width, _SAMPLED_VALUES if is_sampled else 0), np.nan, np.float32)
    row = xgboost.collective.get_rank() * _ROWS_PER_WORKER
    for values, _ in feed():
        hash_columns(values.indptr, values.indices, values.data.view(np.uint32), row, hashes)
        row += values.shape[0]
        if is_sampled:
            sample_columns(values.indices, values.data, counts, sample)
    hashes = xgboost.collective.allreduce(hashes, xgboost.collective.Op.BITWISE_XOR)
    is_distinct = np.zeros(width, bool)
    is_distinct[np.unique(hashes, return_index=True)[1]] = True
    sample[~is_distinct] = np.nan
    return is_distinct, sample.T.copy() if is_sampled else None


def _without_copies(feed: Feed, is_distinct: Array) -> Iterator[tuple[csr_matrix, Array]]:
    for values, labels in feed():
        if not is_distinct.all():
            cells = keep_columns(values.indptr, values.indices, values.data, is_distinct)
            values = csr_matrix(cells, values.shape)
        yield values, labels


def _data_iterator(feed: Feed, margin: float | None, cache: str | None) -> Any:
    # A class lives on until the next search for garbage, so only its instance may hold the rows.
    class Batches(xgboost.DataIter):
        def __init__(self, feed: Feed) -> None:
            super().__init__(cache_prefix=cache, on_host=False)
            self._feed = feed
            self.reset()

        def reset(self) -> None:
            self._batches = self._feed()

        def next(self, input_data: Callable[..., None]) -> bool:
            batch = next(self._batches, None)
            if batch is None:
                return False
            values, labels = batch
            margins = None if margin is None else np.full(len(labels), margin, np.float32)
            input_data(data=values, label=labels, base_margin=margins)
            return True

    return Batches(feed)


def _at_least_one(feed: Feed, width: int) -> Iterator[tuple[csr_matrix, Array]]:
    """In a collective, one worker with no batch at all would make every worker fail."""
    batches = feed()
    yield next(batches, (csr_matrix((0, width), dtype=np.float32), np.empty(0)))
    yield from batches
