"""Point-in-time lookup: the latest stored row at or before each time asked for."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from ehrscale.cohorts.matching import refuse_near_misses, with_stored_spelling
from ehrscale.core.subjects import ids_like, subject_partitions
from ehrscale.core.threads import in_threads
from ehrscale.query import conversion
from ehrscale.store.matrix import Chosen, StoredMatrix


def look_up(
    keys: pl.DataFrame,
    matrix: StoredMatrix,
    columns: pl.DataFrame,
    selected_rows: Callable[[int], Chosen],
    partitions: Sequence[int],
    partition_count: int,
) -> pl.DataFrame:
    """Find the features that each subject had at a time.

    Args:
        keys: The requests, as `RequestReader.keys` gives them.
        matrix: The stored values.
        columns: The table of its columns.
        selected_rows: Reads the rows of a partition that may be returned.
        partitions: The partitions that may have such rows.
        partition_count: How many the version has in all.

    Returns:
        The table that `FeatureSet.at` describes.
    """
    conversion.refuse_oversize(len(keys), len(columns))
    requests = keys.with_row_index("request").with_columns(
        partition=subject_partitions(keys["subject_id"], partition_count)
    )
    requests = requests.filter(pl.col("partition").is_in(list(partitions)))
    values = np.full((len(keys), len(columns)), np.nan, np.float32, order="F")
    stored_time = np.full(len(keys), np.datetime64("NaT", "us"), "datetime64[us]")

    # Each request belongs to one partition, so no two threads fill the same row.
    def fill_in(of_partition: pl.DataFrame) -> None:
        partition, rows = selected_rows(of_partition["partition"][0])
        answers = _with_latest_row(of_partition, rows)
        if answers.is_empty():
            return
        needed, position = np.unique(answers["row"].to_numpy(), return_inverse=True)
        stored = matrix.read((partition, rows.filter(pl.col("row").is_in(needed))))
        request = answers["request"].to_numpy()
        values[request] = conversion.dense(stored.values, columns)[position]
        stored_time[request] = answers["stored_time"].to_numpy()

    in_threads(fill_in, requests.partition_by("partition"))
    stored_times = pl.Series("prediction_time", stored_time).cast(keys["prediction_time"].dtype)
    return keys.select("subject_id", time="prediction_time").hstack(
        [stored_times, *conversion.as_columns(values, columns)]
    )


def _with_latest_row(requests: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """The requests that some row answers, each with that `row` and its `stored_time`."""
    subjects = rows["subject_id"]
    requests = with_stored_spelling(requests, subjects)
    refuse_near_misses(requests, subjects)
    return (
        requests.with_columns(ids_like(requests["subject_id"], subjects.dtype))
        .sort("prediction_time")
        .join_asof(
            rows.select("subject_id", "row", stored_time="prediction_time"),
            left_on="prediction_time",
            right_on="stored_time",
            by="subject_id",
            check_sortedness=False,  # Each subject's rows are in order of time.
        )
        .drop_nulls("row")
    )
