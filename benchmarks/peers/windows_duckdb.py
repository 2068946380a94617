"""The windowed job in DuckDB: one join for each shard, and a grouping for each window."""

import sys
import time
from pathlib import Path

import duckdb

DAYS = {"1d": 1, "7d": 7, "30d": 30, "365d": 365, "all": 10**6}
SEEN = """
create or replace temporary table seen as
select "row", code, numeric_value as number, epoch_us(prediction_time) - epoch_us(time) as age
from read_parquet(?) join asked using (subject_id)
where time <= prediction_time
"""
CELLS = """
select "row", code, count(*)::int as count, count(number)::int as value_count,
    sum(number)::float as sum, sum(number * number)::float as sum_squares,
    min(number) as min, max(number) as max
from seen where age < {} * 86400000000 group by all
"""

meds, labels, out = map(Path, sys.argv[1:])
started = time.perf_counter()
duckdb.execute("set preserve_insertion_order = false; set enable_progress_bar = false")
duckdb.execute(
    'create table asked as select file_row_number::int as "row", subject_id, prediction_time '
    "from read_parquet(?)",
    [str(labels)],
)
for shard, file in enumerate(sorted(meds.glob("data/*.parquet"))):
    duckdb.execute(SEEN, [str(file)])
    for window, days in DAYS.items():
        target = str(out / f"{shard}-{window}.parquet")
        duckdb.sql(CELLS.format(days)).write_parquet(target, compression="lz4")
print(time.perf_counter() - started)
