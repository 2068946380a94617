"""Stored blocks as one sparse matrix, streamed in batches of rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from ehrscale.core.arrays import to_numpy_filled
from ehrscale.core.cells import PackedCells
from ehrscale.core.subjects import subject_hashes
from ehrscale.core.terms import Split
from ehrscale.kernels.hashing import hash_integers
from ehrscale.kernels.jit import Array
from ehrscale.store import format_1
from ehrscale.store.cells import locate
from ehrscale.store.parts import Parts
from ehrscale.store.projection import ColumnPicker
from ehrscale.store.records import BlockRecord, CohortRecord
from ehrscale.store.rows import StoredRows, row_partitions

# A partition's number, and some of its cohort's rows with their positions in a column `row`.
Chosen = tuple[int, pl.DataFrame]


@dataclass(frozen=True)
class FeatureBatch:
    """Some rows of a cohort with their features.

    Attributes:
        rows: Their subjects, times, and whatever else the cohort holds.
        values: Rows by columns. Empty cells are absent, and measured zeros are there.
    """

    rows: pl.DataFrame
    values: sparse.csr_matrix


class StoredMatrix:
    """Some columns of a version's blocks, in their stored order.

    Args:
        parts: The store's parts.
        blocks: The version's blocks, by name.
        columns: Rows of those blocks' tables of columns.
    """

    def __init__(
        self, parts: Parts, blocks: Mapping[str, BlockRecord], columns: pl.DataFrame
    ) -> None:
        self._blocks = [
            _StoredBlock(parts, blocks[of_block["block"][0]], of_block)
            for of_block in columns.partition_by("block", maintain_order=True)
        ]

    def read(self, chosen: Chosen) -> FeatureBatch:
        """Read rows of one partition.

        Args:
            chosen: The partition's number, and at least one of its rows.

        Returns:
            Those rows with their values.
        """
        _, rows = chosen
        return next(self.batches([chosen], len(rows)))

    def batches(self, chosen: Iterable[Chosen], size: int) -> Iterator[FeatureBatch]:
        """Stream rows of many partitions.

        Args:
            chosen: Each partition's number, and the rows wanted from it.
            size: The number of rows in a batch.

        Yields:
            Batches of exactly that size but for the last, wherever partitions end.
        """
        for_rows, *for_blocks = tee(chosen, len(self._blocks) + 1)
        rows = _Rebatcher((frame.drop("row") for _, frame in for_rows), pl.concat)
        blocks = [
            _Rebatcher(block.read(for_block), stacked)
            for block, for_block in zip(self._blocks, for_blocks, strict=True)
        ]
        while (taken := rows.take(size)) is not None:
            values = [block.take(len(taken)) for block in blocks]
            yield FeatureBatch(taken, side_by_side(values, len(taken)))


class _StoredBlock:
    """Some columns of one block."""

    def __init__(self, parts: Parts, record: BlockRecord, columns: pl.DataFrame) -> None:
        self._parts = parts
        self._record = record
        if record.parts:  # Format 1 can read only the measures that are wanted.
            self._measures = columns["aggregation"].unique(maintain_order=True).to_list()
        else:
            self._measures = record.measures
        self._picker = ColumnPicker(columns, self._measures)

    def read(self, chosen: Iterable[Chosen]) -> Iterator[sparse.csr_matrix]:
        for partition, rows in chosen:
            if rows.is_empty():
                continue
            if self._record.parts:
                yield from self._read_by_position(partition, rows["row"].to_numpy())
            else:
                yield from self._read_by_key(rows)

    def _read_by_key(self, rows: pl.DataFrame) -> Iterator[sparse.csr_matrix]:
        for _, located in locate(self._parts, self._record.layers, rows).in_batches():
            positions, matrices = [], []
            for of_file, cells, offsets in located.read(self._parts):
                positions.append(of_file)
                matrices.append(self._picker.pick(cells, offsets))
            order = np.concatenate(positions)
            is_in_order = (np.diff(order) > 0).all()
            yield stacked(matrices) if is_in_order else stacked(matrices)[np.argsort(order)]

    def _read_by_position(self, partition: int, rows: Array) -> Iterator[sparse.csr_matrix]:
        part = self._record.parts[partition]
        for cells in format_1.read_cells(self._parts, part, self._measures, rows):
            stop = int(cells.row[-1]) + 1
            wanted, rows = np.split(rows, [np.searchsorted(rows, stop)])
            yield self._picker.pick(PackedCells.of(cells, range(stop)), wanted)
        yield sparse.csr_matrix((len(rows), self._picker.width), dtype=np.float32)


class _Rebatcher[RowsT: (pl.DataFrame, sparse.csr_matrix)]:
    """Hands out a stream of tables or matrices in batches of other sizes."""

    def __init__(self, stream: Iterator[RowsT], join: Callable[[list[RowsT]], Any]) -> None:
        self._stream: Iterator[RowsT] = stream
        self._join: Callable[[list[RowsT]], Any] = join
        self._current: RowsT | None = None
        self._used = 0

    def take(self, count: int) -> RowsT | None:
        """The next rows, fewer at the stream's end, and None after it."""
        taken: list[RowsT] = []
        while count:
            if self._current is None or self._used == self._current.shape[0]:
                self._current = next(self._stream, None)
                self._used = 0
                if self._current is None:
                    break
            height = self._current.shape[0]
            size = min(count, height - self._used)
            if 0 < size < height:
                taken.append(self._current[self._used : self._used + size])
            elif size:  # A slice would copy it.
                taken.append(self._current)
            self._used += size
            count -= size
        return self._join(taken) if taken else None


def read_rows(parts: Parts, partition: StoredRows, *, outcomes: bool = False) -> pl.DataFrame:
    """Read one partition of a cohort.

    Args:
        parts: The store's parts.
        partition: One of `row_partitions`.
        outcomes: Keep `outcome_time`. That lies in the future, so it never stands beside features.

    Returns:
        The rows, with their positions in a column `row`.
    """
    rows = partition.read(parts).with_row_index("row")
    return rows if outcomes else rows.drop("outcome_time", strict=False)


def labelled_rows(parts: Parts, cohort: CohortRecord, split: Split) -> list[Chosen]:
    """Choose the rows of a split that have a label.

    Args:
        parts: The store's parts.
        cohort: The cohort.
        split: The split.

    Returns:
        Each partition's number with those of its rows, for `StoredMatrix.batches`.
    """
    frames = (read_rows(parts, partition) for partition in row_partitions(cohort))
    return list(enumerate(rows.filter(split=split).drop_nulls("label") for rows in frames))


def one_row_each(rows: pl.DataFrame) -> pl.DataFrame:
    """Draw one labelled row of each subject, so that a count of rows is one of subjects.

    Args:
        rows: Rows of a cohort.

    Returns:
        The rows drawn, which are the same at every call.
    """
    labelled = rows.drop_nulls("label") if "label" in rows else rows
    times = to_numpy_filled(labelled["prediction_time"], 0).view(np.uint64)
    draw = pl.Series(hash_integers((subject_hashes(labelled["subject_id"]) ^ times).view(np.int64)))
    drawn = labelled.with_columns(_draw=draw).sort("_draw").unique("subject_id", keep="first")
    return drawn.drop("_draw")


def read_columns(parts: Parts, blocks: Mapping[str, BlockRecord]) -> pl.DataFrame:
    """Read the tables of columns of some blocks.

    Args:
        parts: The store's parts.
        blocks: The blocks, by name.

    Returns:
        One table, block by block.
    """
    return pl.concat(parts.read_frame(block.columns) for block in blocks.values())


def side_by_side(blocks: Sequence[sparse.csr_matrix], rows: int) -> sparse.csr_matrix:
    """Join the columns of some matrices.

    Args:
        blocks: Matrices with the same rows. There may be none.
        rows: The number of those rows.

    Returns:
        One matrix. A single block is not copied.
    """
    if not blocks:
        return sparse.csr_matrix((rows, 0), dtype=np.float32)
    return blocks[0] if len(blocks) == 1 else sparse.hstack(blocks, format="csr")


def stacked(matrices: Sequence[sparse.csr_matrix]) -> sparse.csr_matrix:
    """Join the rows of some matrices.

    Args:
        matrices: At least one, all with the same columns.

    Returns:
        One matrix. A single one is not copied.
    """
    return matrices[0] if len(matrices) == 1 else sparse.vstack(matrices, format="csr")


def by_whole_subjects(batches: Iterable[FeatureBatch]) -> Iterator[FeatureBatch]:
    """Move the ends of batches, so that no subject's rows lie in two.

    Args:
        batches: Rows in which each subject's stand together.

    Yields:
        The same rows, in the same order.
    """
    last_subject = None
    for batch in batches:
        if last_subject:
            rows = pl.concat([last_subject.rows, batch.rows])
            batch = FeatureBatch(rows, stacked([last_subject.values, batch.values]))
        # The last subject may go on in the next batch, so its rows wait for that.
        start = int(batch.rows["subject_id"].rle_id().arg_max() or 0)
        if start:
            yield FeatureBatch(batch.rows[:start], batch.values[:start])
        last_subject = FeatureBatch(batch.rows[start:], batch.values[start:])
    if last_subject:
        yield last_subject


def subject_sums(rows: pl.DataFrame, weights: Array) -> sparse.csr_matrix:
    """Make a matrix that adds up each subject's rows.

    Args:
        rows: Rows in which each subject's stand together.
        weights: A weight for each row.

    Returns:
        Subjects by rows. Its product with the rows' values is each subject's weighted sum.
    """
    subject = rows["subject_id"].rle_id().to_numpy()
    return sparse.csr_matrix((weights, (subject, np.arange(len(rows)))))
