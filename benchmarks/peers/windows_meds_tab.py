"""The windowed job in MEDS-Tab, with a worker to a core. Its description of codes is not timed."""

import os
import subprocess
import sys
import time
from pathlib import Path

import polars as pl

AGGREGATIONS = "code/count,value/count,value/sum,value/sum_sqd,value/min,value/max"


def start(name: str, *settings: str) -> subprocess.Popen:
    program = Path(sys.executable).with_name(f"meds-tab-{name}")
    folders = f"input_dir={meds}/data", f"output_dir={out}"
    return subprocess.Popen([program, *folders, *settings], stdout=subprocess.DEVNULL)


meds, labels, out = map(Path, sys.argv[1:])
(out / "labels/data").mkdir(parents=True)
for shard in meds.glob("data/*.parquet"):  # Its labels must mirror the shards.
    own = pl.read_parquet(labels).join(pl.read_parquet(shard), "subject_id", "semi")
    own.write_parquet(out / "labels/data" / shard.name)
assert not start("describe").wait()

started = time.perf_counter()
workers = [
    start(
        "tabularize-time-series",
        *(f"worker={number}", f"seed={number}", f"input_label_dir={out}/labels"),
        *(f"tabularization.aggs=[{AGGREGATIONS}]", "tabularization.min_code_inclusion_count=1"),
    )
    for number in range(os.cpu_count())
]
assert not any(worker.wait() for worker in workers)
print(time.perf_counter() - started)
