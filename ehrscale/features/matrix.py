"""Stored blocks as one sparse matrix, streamed in batches of rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import Any, Generic, TypeVar

import numpy as np
import polars as pl
from scipy import sparse

from ehrscale.core.arrays import filled
from ehrscale.core.schema import Split
from ehrscale.core.subjects import subject_hashes
from ehrscale.features.projection import ColumnPicker
from ehrscale.kernels.hashing import hash_integers
from ehrscale.kernels.jit import Array
from ehrscale.store.layout import read_cells
from ehrscale.store.manifest import BlockRecord, CohortRecord, Part
from ehrscale.store.parts import Parts

# A partition's number, and some of its cohort's rows with their positions in a column `row`.
Chosen = tuple[int, pl.DataFrame]
Piece = TypeVar("Piece", pl.DataFrame, sparse.csr_matrix)


@dataclass(frozen=True)
class FeatureBatch:
    rows: pl.DataFrame
    values: sparse.csr_matrix  # Empty cells are absent, and measured zeros are there.


def read_rows(parts: Parts, cohort: Part, *, outcomes: bool = False) -> pl.DataFrame:
    """The time of an outcome lies in the future, so it never stands beside features."""
    rows = parts.read_frame(cohort).with_row_index("row")
    return rows if outcomes else rows.drop("outcome_time", strict=False)


def labelled_rows(parts: Parts, cohort: CohortRecord, split: Split) -> list[Chosen]:
    rows = (read_rows(parts, part).filter(split=split).drop_nulls("label") for part in cohort.parts)
    return list(enumerate(rows))


def one_row_each(rows: pl.DataFrame) -> pl.DataFrame:
    """One labelled row of each subject, drawn at random, so that rows count as subjects."""
    labelled = rows.drop_nulls("label") if "label" in rows else rows
    times = filled(labelled["prediction_time"], 0).view(np.uint64)
    draw = pl.Series(hash_integers((subject_hashes(labelled["subject_id"]) ^ times).view(np.int64)))
    drawn = labelled.with_columns(_draw=draw).sort("_draw").unique("subject_id", keep="first")
    return drawn.drop("_draw")


def read_columns(parts: Parts, blocks: Mapping[str, BlockRecord]) -> pl.DataFrame:
    return pl.concat(parts.read_frame(block.columns) for block in blocks.values())


def side_by_side(blocks: Sequence[sparse.csr_matrix], rows: int) -> sparse.csr_matrix:
    if not blocks:
        return sparse.csr_matrix((rows, 0), dtype=np.float32)
    return blocks[0] if len(blocks) == 1 else sparse.hstack(blocks, format="csr")


def stacked(matrices: Sequence[sparse.csr_matrix]) -> sparse.csr_matrix:
    return matrices[0] if len(matrices) == 1 else sparse.vstack(matrices, format="csr")


class StoredMatrix:
    """Some columns of a version's blocks, in their stored order."""

    def __init__(
        self, parts: Parts, blocks: Mapping[str, BlockRecord], columns: pl.DataFrame
    ) -> None:
        self._parts = parts
        self._blocks = [
            (ColumnPicker(own), blocks[own["block"][0]].parts)
            for own in columns.partition_by("block", maintain_order=True)
        ]

    def read(self, chosen: Chosen) -> FeatureBatch:
        """At least one row of one partition."""
        return next(self.batches([chosen], len(chosen[1])))

    def batches(self, chosen: Iterable[Chosen], size: int) -> Iterator[FeatureBatch]:
        """Batches of exactly `size` rows but for the last, wherever partitions end."""
        for_rows, *for_blocks = tee(chosen, len(self._blocks) + 1)
        rows = _Cutter((frame.drop("row") for _, frame in for_rows), pl.concat)
        blocks = [
            _Cutter(self._pieces(picker, parts, own), stacked)
            for (picker, parts), own in zip(self._blocks, for_blocks, strict=True)
        ]
        while (taken := rows.take(size)) is not None:
            yield FeatureBatch(
                taken, side_by_side([block.take(len(taken)) for block in blocks], len(taken))
            )

    def _pieces(
        self, picker: ColumnPicker, parts: Sequence[Part], chosen: Iterable[Chosen]
    ) -> Iterator[sparse.csr_matrix]:
        for partition, frame in chosen:
            if len(rows := frame["row"].to_numpy()):
                cells = read_cells(self._parts, parts[partition], picker.measures, rows)
                yield from picker.pick(cells, rows)


class _Cutter(Generic[Piece]):
    """Cuts a stream of pieces at other rows than those where they end."""

    def __init__(self, pieces: Iterator[Piece], join: Callable[[list[Piece]], Any]) -> None:
        self._pieces: Iterator[Piece] = pieces
        self._join: Callable[[list[Piece]], Any] = join
        self._current: Piece | None = None
        self._used = 0

    def take(self, count: int) -> Piece | None:
        taken: list[Piece] = []
        while count:
            if self._current is None or self._used == self._current.shape[0]:
                self._current, self._used = next(self._pieces, None), 0
                if self._current is None:
                    break
            height = self._current.shape[0]
            if size := min(count, height - self._used):
                whole = size == height
                taken.append(
                    self._current if whole else self._current[self._used : self._used + size]
                )
            self._used += size
            count -= size
        return self._join(taken) if taken else None


def by_whole_subjects(batches: Iterable[FeatureBatch]) -> Iterator[FeatureBatch]:
    """The same rows, cut so that no subject's lie in two batches."""
    waiting = None
    for batch in batches:
        if waiting:
            batch = FeatureBatch(
                pl.concat([waiting.rows, batch.rows]), stacked([waiting.values, batch.values])
            )
        last = int(batch.rows["subject_id"].rle_id().arg_max() or 0)
        if last:
            yield FeatureBatch(batch.rows[:last], batch.values[:last])
        waiting = FeatureBatch(batch.rows[last:], batch.values[last:])
    if waiting:
        yield waiting


def subject_sums(rows: pl.DataFrame, weights: Array) -> sparse.csr_matrix:
    """A matrix that adds up each subject's rows, each times its weight."""
    subject = rows["subject_id"].rle_id().to_numpy()
    return sparse.csr_matrix((weights, (subject, np.arange(len(rows)))))
