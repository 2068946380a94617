"""The windowed job in Polars: one join for each shard, and a grouping for each window."""

import sys
import time
from pathlib import Path

import polars as pl

DAYS = {"1d": 1, "7d": 7, "30d": 30, "365d": 365, "all": 10**6}
NUMBER = pl.col("numeric_value")
AGGREGATIONS = {
    "count": pl.len(),
    "value_count": NUMBER.count(),
    "sum": NUMBER.sum(),
    "sum_squares": (NUMBER * NUMBER).sum(),
    "min": NUMBER.min(),
    "max": NUMBER.max(),
}

meds, labels, out = map(Path, sys.argv[1:])
started = time.perf_counter()
asked = pl.read_parquet(labels).with_row_index("row")
for shard, file in enumerate(sorted(meds.glob("data/*.parquet"))):
    events = pl.read_parquet(file).cast({"code": pl.Categorical})
    own = asked.filter(pl.col("subject_id").is_between(*events["subject_id"][[0, -1]]))
    pairs = own.lazy().join(events.lazy(), "subject_id")
    pairs = pairs.select("row", "code", NUMBER, age=pl.col("prediction_time") - pl.col("time"))
    seen = pairs.filter(pl.col("age") >= 0).collect().lazy()
    for window, days in DAYS.items():
        recent = seen if window == "all" else seen.filter(pl.col("age") < pl.duration(days=days))
        cells = recent.group_by("row", "code").agg(**AGGREGATIONS)
        cells.sink_parquet(out / f"{shard}-{window}.parquet", compression="lz4")
print(time.perf_counter() - started)
