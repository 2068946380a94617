"""Ingest against its peers: an unsorted CSV against Polars, and MEDS against meds_reader.

    python benchmarks/ingest.py csv --rows 50000000
    python benchmarks/ingest.py meds

Each is timed as a whole process, on synthetic records.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import polars as pl
from common import in_a_child, machine, measure, write_meds
from environments import HAS_PEERS, program

POLARS = """
import sys, polars as pl
# A stated format and categories are faster than letting the reader parse times and keep strings.
types = dict(subject_id=pl.Int64, time=pl.String, code=pl.Categorical, numeric_value=pl.Float32)
time = pl.col("time").str.to_datetime("%Y-%m-%d %H:%M:%S", cache=False)
events = pl.scan_csv(sys.argv[1], schema=types).with_columns(time).sort("subject_id", "time")
events.{how}
"""
POLARS_WAYS = {
    "in memory": 'collect().write_parquet(sys.argv[2], compression="lz4")',
    "streaming": 'sink_parquet(sys.argv[2], compression="lz4")',
}


def ours(folder: Path, events: str) -> float:
    shutil.rmtree(folder / "store", ignore_errors=True)
    (folder / "p.yaml").write_text(f"name: p\nevents: {events}\n")
    run = measure("-m", "ehrscale", "run", folder / "p.yaml", "--store", folder / "store")
    print(
        f"ehrscale: {run.seconds:.1f} s, {run.cpu_seconds:.1f} s of CPU, peak {run.peak_gb:.2f} GB"
    )
    print(run.output.splitlines()[1])
    return run.seconds


def write_csv(folder: Path, rows: int) -> None:
    write_meds(folder, rows // 190, "subject", 20_000)
    events = pl.read_parquet(folder / "data").drop_nulls("time").head(rows)
    shuffled = events.sample(fraction=1, shuffle=True, seed=0)
    shuffled.write_csv(folder / "events.csv", datetime_format="%Y-%m-%d %H:%M:%S")


def against_polars(folder: Path, rows: int, repeats: int) -> None:
    if not (folder / "events.csv").exists():
        in_a_child(write_csv, folder, rows)
    own, rival = [], []
    for _ in range(repeats):
        own.append(ours(folder, "{format: table, tables: [{path: events.csv}]}"))
        for way, how in POLARS_WAYS.items():
            script = POLARS.replace("{how}", how)
            run = measure(
                "-c",
                script,
                folder / "events.csv",
                folder / "sorted.parquet",
                python=program("polars"),
            )
            print(f"Polars, {way}: {run.seconds:.1f} s, peak {run.peak_gb:.2f} GB")
            rival.append(run.seconds)
    print(f"ehrscale takes {min(own) / min(rival):.2f} times as long as the faster Polars")


def against_meds_reader(folder: Path, subjects: int, repeats: int) -> None:
    if not (folder / "data").exists():
        write_meds(folder, subjects, "subject", 10_000)
    command = program("femr", "meds_reader_convert")
    own, rival = [], []
    for _ in range(repeats):
        own.append(ours(folder, "{format: meds, path: .}"))
        if not HAS_PEERS:
            return
        shutil.rmtree(folder / "reader", ignore_errors=True)
        started = time.perf_counter()
        threads = ["--num_threads", str(os.cpu_count())]
        subprocess.run([command, folder, folder / "reader", *threads], check=True)
        rival.append(time.perf_counter() - started)
        print(f"meds_reader_convert: {rival[-1]:.1f} s")
    print(f"ehrscale is {min(rival) / min(own):.2f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["csv", "meds"])
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--subjects", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="Keep the generated data here.")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        if options.job == "csv":
            against_polars(folder, options.rows, options.repeats)
        else:
            against_meds_reader(folder, options.subjects, options.repeats)


if __name__ == "__main__":
    main()
