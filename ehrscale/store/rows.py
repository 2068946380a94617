"""Reading a cohort's rows: its parts, with the deltas of later runs laid over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from ehrscale.core.schema import ROW_KEYS
from ehrscale.core.subjects import BUCKETS, Subjects, partition_buckets, subject_hashes
from ehrscale.kernels.jit import Array
from ehrscale.store.parts import Parts
from ehrscale.store.records import CohortRecord, Part, RowFile


@dataclass(frozen=True)
class StoredRows:
    """The rows of some of a cohort's subjects. Nothing is read until it is asked for.

    Attributes:
        base: The cohort's parts that can hold them.
        deltas: The files of its deltas that can, oldest first.
        subjects: Whose rows they are.
        is_whole: Whether every row of `base` belongs to those subjects.
    """

    base: Sequence[Part]
    deltas: Sequence[RowFile]
    subjects: Subjects
    is_whole: bool

    @classmethod
    def of(cls, cohort: CohortRecord, subjects: Subjects) -> StoredRows:
        """Find the files that hold some subjects' rows.

        Args:
            cohort: The cohort.
            subjects: Those of a partition, of any number of partitions, or single ones.

        Returns:
            Their rows.
        """
        buckets = subjects.buckets
        width = BUCKETS // len(cohort.parts)
        base = cohort.parts[buckets.start // width : (buckets.stop - 1) // width + 1]
        deltas = [file for delta in cohort.deltas for file in delta if file.overlaps(buckets)]
        return cls(base, deltas, subjects, subjects.hashes is None and len(buckets) >= width)

    def read(self, parts: Parts) -> pl.DataFrame:
        """Read the rows.

        Args:
            parts: Where to read.

        Returns:
            All the cohort's columns, in order of the subject's hash and then of time.
        """
        return self.with_deltas(parts, self.read_base(parts))

    def read_base(self, parts: Parts) -> pl.DataFrame:
        """Read the rows as they were before any delta.

        Args:
            parts: Where to read.

        Returns:
            The rows, as for `read`.
        """
        frames = (parts.read_frame(part) for part in self.base)
        if not self.is_whole:
            frames = (
                rows[self.subjects.among(subject_hashes(rows["subject_id"]))] for rows in frames
            )
        return pl.concat(frames)

    def with_deltas(self, parts: Parts, base: pl.DataFrame) -> pl.DataFrame:
        """Apply the deltas.

        Args:
            parts: Where to read.
            base: What `read_base` gave.

        Returns:
            The rows, as for `read`.
        """
        if not self.deltas:
            return base
        changes = self.changes(parts)
        if changes.is_empty():
            return base
        kept = base.join(changes, ROW_KEYS, "anti", maintain_order="left")
        return in_stored_order(pl.concat([kept, changes.drop_nulls("split")]))

    def changes(self, parts: Parts) -> pl.DataFrame:
        """Merge the deltas, of which there must be some.

        Args:
            parts: Where to read.

        Returns:
            For each subject and time that any of them has, the rows of the last that does.
        """
        frames = []
        for file in self.deltas:
            delta = parts.cached(file.rows.path, partial(_Delta.read, parts, file))
            frames.append(delta.rows[self.subjects.among(delta.hashes)])
        rows = pl.concat(frames)
        layer = np.repeat(np.arange(len(frames)), [len(frame) for frame in frames])
        is_latest = pl.col("_layer") == pl.max("_layer").over(ROW_KEYS)
        return rows.with_columns(_layer=layer).filter(is_latest).drop("_layer")


def row_partition(cohort: CohortRecord, number: int) -> StoredRows:
    """Find one partition's rows.

    Args:
        cohort: The cohort.
        number: The position of the partition's part.

    Returns:
        Its rows.
    """
    return StoredRows.of(cohort, Subjects(partition_buckets(number, len(cohort.parts))))


def row_partitions(cohort: CohortRecord) -> list[StoredRows]:
    """Find each partition's rows.

    Args:
        cohort: The cohort.

    Returns:
        As many as it has parts.
    """
    return [row_partition(cohort, number) for number in range(len(cohort.parts))]


def read_all_rows(parts: Parts, cohort: CohortRecord) -> pl.DataFrame:
    """Read a whole cohort.

    Args:
        parts: Where to read.
        cohort: The cohort.

    Returns:
        The rows of one partition after another.
    """
    return pl.concat(partition.read(parts) for partition in row_partitions(cohort))


def in_stored_order(rows: pl.DataFrame) -> pl.DataFrame:
    """Order rows as a cohort is stored, which is the same for any number of partitions.

    Args:
        rows: Those of one subject and time are in order already.

    Returns:
        The rows by their subject's hash and id, and by time.
    """
    return rows.sort(pl.Series(subject_hashes(rows["subject_id"])), *ROW_KEYS, maintain_order=True)


@dataclass(frozen=True)
class _Delta:
    rows: pl.DataFrame
    hashes: Array

    @classmethod
    def read(cls, parts: Parts, file: RowFile) -> _Delta:
        rows = parts.read_frame(file.rows)
        return cls(rows, subject_hashes(rows["subject_id"]))

    @property
    def nbytes(self) -> int:
        return int(self.rows.estimated_size()) + self.hashes.nbytes
