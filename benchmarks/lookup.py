"""Point-in-time retrieval of 100,000 rows by 200 features, beside Feast's default offline store.

Feast gets the same features as a finished Parquet table. Each side is timed in a new
process, from a table of requests to a pandas DataFrame, without its imports.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import machine
from environments import HAS_PEERS, program
from polars.testing import assert_frame_equal

import ehrscale

OURS = """
import sys, time, pandas
from ehrscale import Store
asked = pandas.read_parquet(f"{sys.argv[1]}/asked.parquet")
started = time.perf_counter()
found = Store(f"{sys.argv[1]}/store").features("p").at(asked).to_pandas()
print(time.perf_counter() - started)
found.to_parquet(f"{sys.argv[1]}/ours.parquet")
"""
BLOCK = {
    "kind": "windowed",
    "codes": "LAB//*",
    "max_codes": 20,
    "windows": ["365d", "all"],
    "aggregations": ["count", "mean", "min", "max", "last"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    commands = {
        "ehrscale": [sys.executable, "-c", OURS],
        "feast": [program("feast"), Path(__file__).parent / "peers/lookup_feast.py"],
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plain_names, stored_rows = prepare(folder, options.subjects)
        if not HAS_PEERS:
            subprocess.run([*commands["ehrscale"], folder], check=True)
            print(f"{len(pl.read_parquet(folder / 'ours.parquet')):,} rows looked up")
            return
        runs = [
            {
                who: float(subprocess.check_output([*command, folder]).split()[-1])
                for who, command in commands.items()
            }
            for _ in range(options.repeats + 1)
        ]
        ours = (
            pl.read_parquet(folder / "ours.parquet").rename(plain_names).sort("subject_id", "time")
        )
        theirs = pl.read_parquet(folder / "feast.parquet").sort("subject_id", "event_timestamp")
        assert_frame_equal(ours.select(plain_names.values()), theirs.select(plain_names.values()))
    seconds = {who: round(statistics.median(run[who] for run in runs[1:]), 2) for who in commands}
    report = {"data": "synthetic", "machine": machine(), "stored_rows": stored_rows}
    report |= {"equal_result": [len(ours), len(plain_names)], "seconds": seconds}
    print(json.dumps(report | {"times_as_fast": round(seconds["feast"] / seconds["ehrscale"], 1)}))


def prepare(folder: Path, subjects: int) -> tuple[dict[str, str], int]:
    pipeline = {
        "name": "p",
        "events": {"format": "synthetic", "subjects": subjects, "predictions": "visit"},
        "cohort": {"kind": "labels"},
        "features": {"labs": BLOCK},
    }
    features = ehrscale.run(pipeline, store=folder / "store", progress=False).features
    plain_names = {name: f"f{i}" for i, name in enumerate(features.columns["name"])}
    stored = features.to_polars().drop("label", "split").rename(plain_names)
    stored.write_parquet(folder / "stored.parquet")
    # Each request comes up to 90 days after some visit.
    delays = np.random.default_rng(0).integers(0, 90 * 86_400_000_000, 100_000)
    asked = stored[:, :2].sample(100_000, with_replacement=True, seed=0)
    time = pl.col("prediction_time") + pl.Series(delays).cast(pl.Duration("us"))
    asked.select("subject_id", time=time).write_parquet(folder / "asked.parquet")
    return plain_names, len(stored)


if __name__ == "__main__":
    main()
