"""How many subjects stand behind a column or a count of rows."""

import numpy as np
import polars as pl

from ehrscale.query.matrix import StoredMatrix, read_rows
from ehrscale.store.manifest import Manifest
from ehrscale.store.parts import Parts

_SUBJECTS_LOOKED_AT, _BATCH_ROWS = 20_000, 4096


def common_columns(
    parts: Parts, manifest: Manifest, columns: pl.DataFrame, least: int, label: bool | None = None
) -> pl.DataFrame:
    """Those that so many training subjects fill, perhaps with one label, among the first few."""
    assert manifest.cohort
    training = manifest.cohort.splits["train"]
    if (training.rows == training.subjects and label is None) or columns.is_empty():
        return columns.filter(pl.col("prevalence") * training.rows > least - 0.5)
    matrix, width = StoredMatrix(parts, manifest.features, columns), len(columns)
    subjects, last, looked_at = np.zeros(width, np.int64), np.full(width, -1), 0
    for number, part in enumerate(manifest.cohort.parts):
        if looked_at >= _SUBJECTS_LOOKED_AT:
            break
        rows = read_rows(parts, part).filter(split="train")
        rows = rows if label is None else rows.filter(label=label)
        rows = rows.with_columns(_own=pl.col("subject_id").rle_id().cast(pl.Int64) + looked_at)
        looked_at += rows["subject_id"].n_unique()
        for batch in matrix.batches([(number, rows)], _BATCH_ROWS):
            edges = batch.values.indptr
            for own, start, stop in zip(batch.rows["_own"], edges, edges[1:], strict=False):
                filled = batch.values.indices[start:stop]
                subjects[filled] += last[filled] != own
                last[filled] = own
    return columns.filter(subjects >= least)


def most_rows_of_a_subject(parts: Parts, manifest: Manifest) -> int:
    assert manifest.cohort
    if all(own.rows == own.subjects for own in manifest.cohort.splits.values()):
        return 1
    ids = (parts.read_frame(part, ["subject_id"]).to_series() for part in manifest.cohort.parts)
    return max(int(own.unique_counts().to_numpy().max(initial=1)) for own in ids)
