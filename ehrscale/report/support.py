"""How many subjects stand behind a feature's column, or behind a count of rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from ehrscale.kernels.jit import Array
from ehrscale.store.matrix import StoredMatrix, read_rows
from ehrscale.store.parts import Parts
from ehrscale.store.records import BlockRecord, CohortRecord
from ehrscale.store.rows import row_partitions

_SAMPLED_SUBJECTS = 20_000
_BATCH_ROWS = 4096


@dataclass(frozen=True)
class Support:
    """Finds which of a version's features a page may name. A rare code could identify a patient.

    Attributes:
        parts: Reads the version's rows and cells.
        blocks: The version's blocks, by name.
        cohort: The version's cohort.
        min_count: The fewest subjects that anything shown must stand for.
    """

    parts: Parts
    blocks: Mapping[str, BlockRecord]
    cohort: CohortRecord
    min_count: int

    def common_columns(self, columns: pl.DataFrame, label: bool | None = None) -> pl.DataFrame:
        """Keep the columns that enough training subjects fill.

        In a large cohort only the first partitions may be counted, which errs towards hiding.

        Args:
            columns: Rows of the blocks' tables of columns.
            label: Count only the rows that have this label. None counts all.

        Returns:
            Those of the columns, in the same order.
        """
        training = self.cohort.splits["train"]
        if columns.is_empty() or (training.rows == training.subjects and label is None):
            # Each row is a subject, so prevalence gives the count, but for rounding.
            return columns.filter(pl.col("prevalence") * training.rows > self.min_count - 0.5)
        return columns.filter(self._count_subjects(columns, label) >= self.min_count)

    @cached_property
    def min_rows(self) -> int:
        """The fewest rows that are sure to come from `min_count` subjects."""
        if all(counts.rows == counts.subjects for counts in self.cohort.splits.values()):
            return self.min_count
        most_rows_of_a_subject = 1
        for partition in row_partitions(self.cohort):
            subject_ids = partition.read(self.parts)["subject_id"]
            row_counts = subject_ids.unique_counts().to_numpy()
            most_rows_of_a_subject = int(row_counts.max(initial=most_rows_of_a_subject))
        return self.min_count * most_rows_of_a_subject

    def _count_subjects(self, columns: pl.DataFrame, label: bool | None) -> Array:
        """For each column, how many training subjects fill it in at least one row."""
        matrix = StoredMatrix(self.parts, self.blocks, columns)
        counts = np.zeros(len(columns), np.int64)
        # A subject's rows stand together, so a column need only recall who filled it last.
        last_subject = np.full(len(columns), -1)
        subjects_seen = 0
        for partition, stored in enumerate(row_partitions(self.cohort)):
            if subjects_seen >= _SAMPLED_SUBJECTS:
                break
            rows = read_rows(self.parts, stored).filter(split="train")
            if label is not None:
                rows = rows.filter(label=label)
            subject_number = pl.col("subject_id").rle_id().cast(pl.Int64) + subjects_seen
            rows = rows.with_columns(_subject_number=subject_number)
            subjects_seen += rows["subject_id"].n_unique()
            for batch in matrix.batches([(partition, rows)], _BATCH_ROWS):
                starts = batch.values.indptr
                for row, subject in enumerate(batch.rows["_subject_number"]):
                    filled = batch.values.indices[starts[row] : starts[row + 1]]
                    counts[filled] += last_subject[filled] != subject
                    last_subject[filled] = subject
        return counts
