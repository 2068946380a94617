"""How many subjects stand behind a column or a count of rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from ehrscale.features.matrix import StoredMatrix, read_rows
from ehrscale.store.manifest import BlockRecord, CohortRecord
from ehrscale.store.parts import Parts

_SUBJECTS_LOOKED_AT, _BATCH_ROWS = 20_000, 4096


@dataclass(frozen=True)
class Support:
    parts: Parts
    blocks: Mapping[str, BlockRecord]
    cohort: CohortRecord
    least: int  # The fewest subjects that anything shown must stand for.

    def common(self, columns: pl.DataFrame, label: bool | None = None) -> pl.DataFrame:
        """Those that enough training subjects fill, perhaps with one label, among the first few."""
        training = self.cohort.splits["train"]
        if (training.rows == training.subjects and label is None) or columns.is_empty():
            return columns.filter(pl.col("prevalence") * training.rows > self.least - 0.5)
        matrix, width = StoredMatrix(self.parts, self.blocks, columns), len(columns)
        subjects, last, looked_at = np.zeros(width, np.int64), np.full(width, -1), 0
        for number, part in enumerate(self.cohort.parts):
            if looked_at >= _SUBJECTS_LOOKED_AT:
                break
            rows = read_rows(self.parts, part).filter(split="train")
            rows = rows if label is None else rows.filter(label=label)
            rows = rows.with_columns(_own=pl.col("subject_id").rle_id().cast(pl.Int64) + looked_at)
            looked_at += rows["subject_id"].n_unique()
            for batch in matrix.batches([(number, rows)], _BATCH_ROWS):
                edges = batch.values.indptr
                for own, start, stop in zip(batch.rows["_own"], edges, edges[1:], strict=False):
                    filled = batch.values.indices[start:stop]
                    subjects[filled] += last[filled] != own
                    last[filled] = own
        return columns.filter(subjects >= self.least)

    @cached_property
    def least_rows(self) -> int:
        """So many rows are sure to come from enough subjects."""
        if all(own.rows == own.subjects for own in self.cohort.splits.values()):
            return self.least
        ids = (self.parts.read_frame(p, ["subject_id"]).to_series() for p in self.cohort.parts)
        return self.least * max(int(own.unique_counts().to_numpy().max(initial=1)) for own in ids)
