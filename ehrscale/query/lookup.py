"""Point-in-time lookup: the latest stored row at or before each time asked for."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from ehrscale.cohorts.matching import refuse_near_misses, with_stored_spelling
from ehrscale.core.schema import TIME
from ehrscale.core.subjects import ids_like, subject_partitions
from ehrscale.core.threads import in_threads
from ehrscale.features.matrix import Chosen, StoredMatrix
from ehrscale.kernels.jit import Array
from ehrscale.query import conversion


def look_up(
    keys: pl.DataFrame,
    matrix: StoredMatrix,
    columns: pl.DataFrame,
    choose: Callable[[int], Chosen],
    partitions: Sequence[int],
    partition_count: int,
) -> pl.DataFrame:
    """One row per key, in the keys' order. With no stored row to show, all of it is null."""
    conversion.refuse_oversize(len(keys), len(columns))
    numbered = keys.with_row_index("request").with_columns(
        partition=subject_partitions(keys["subject_id"], partition_count)
    )
    asked = numbered.filter(pl.col("partition").is_in(list(partitions))).partition_by("partition")
    values = np.full((len(keys), len(columns)), np.nan, np.float32, order="F")
    stored_time = np.full(len(keys), np.datetime64("NaT", "us"), "datetime64[us]")

    def answer(requests: pl.DataFrame) -> None:
        partition, rows = choose(requests["partition"][0])
        found = _latest(requests, rows)
        needed, positions = np.unique(found["row"].to_numpy(), return_inverse=True)
        if len(needed):
            stored = matrix.read((partition, rows.filter(pl.col("row").is_in(needed)))).values
            places: Array = found["request"].to_numpy()
            values[places] = conversion.dense(stored, columns)[positions]
            stored_time[places] = found["stored_time"].to_numpy()

    in_threads(answer, asked)
    asked_for = keys.select("subject_id", time="prediction_time")
    stored = pl.Series("prediction_time", stored_time, TIME)
    return asked_for.hstack([stored, *conversion.as_columns(values, columns)])


def _latest(requests: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    subjects = rows["subject_id"]
    requests = with_stored_spelling(requests, subjects)
    refuse_near_misses(requests, subjects)
    asked = requests.with_columns(ids_like(requests["subject_id"], subjects.dtype))
    return (
        asked.sort("prediction_time")
        .join_asof(
            rows.select("subject_id", "row", stored_time="prediction_time"),
            left_on="prediction_time",
            right_on="stored_time",
            by="subject_id",
            check_sortedness=False,  # Each subject's rows are in order of time.
        )
        .drop_nulls("row")
    )
