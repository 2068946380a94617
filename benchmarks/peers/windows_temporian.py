"""The windowed job in Temporian, with a process to a core.

It is asked only about the codes that each subject has, which spares it nearly all empty cells.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import polars as pl
import temporian as tp

DAYS = {"1d": 1, "7d": 7, "30d": 30, "365d": 365, "all": 10**6}
KEYS = ["subject_id", "code"]
meds, labels, out = map(Path, sys.argv[1:])


def as_events(table: pl.DataFrame, times: str) -> tp.EventSet:
    timed = table.with_columns(pl.col(times).dt.epoch("us") / 1e6).sort(times)
    return tp.from_polars(timed, indexes=KEYS, timestamps=times)


def materialise(shard: int, file: Path) -> None:
    events = pl.read_parquet(file).drop_nulls("time")
    asked = pl.read_parquet(labels).with_row_index("row").cast({"row": pl.Int32})
    asked = asked.drop("boolean_value").join(events.select(KEYS).unique(), "subject_id")
    sampling = as_events(asked, "prediction_time")
    number = as_events(events.with_columns(pl.col("numeric_value").fill_null(float("nan"))), "time")
    measured, squares = number.notnan().cast(tp.int32), number * number
    for window, days in DAYS.items():
        length = tp.duration.days(days)
        cells = tp.glue(
            sampling,
            number.moving_count(length, sampling).rename("count"),
            measured.moving_sum(length, sampling).rename("value_count"),
            number.moving_sum(length, sampling).rename("sum"),
            squares.moving_sum(length, sampling).rename("sum_squares"),
            number.moving_min(length, sampling).rename("min"),
            number.moving_max(length, sampling).rename("max"),
        )
        table = tp.to_polars(cells, timestamps=False).drop("subject_id").filter(pl.col("count") > 0)
        table.write_parquet(out / f"{shard}-{window}.parquet", compression="lz4")


if __name__ == "__main__":
    files = sorted(meds.glob("data/*.parquet"))
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        list(pool.map(time.sleep, [1] * len(files)))  # So that its imports are not timed.
        started = time.perf_counter()
        list(pool.map(materialise, range(len(files)), files))
        print(time.perf_counter() - started)
