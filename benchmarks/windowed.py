"""Windowed features, from stored events to a published version, beside a rival.

The rival is a script that takes MEDS_DIR LABELS.parquet OUT_DIR, writes
`SHARD-WINDOW.parquet` files of `row`, `code` and the aggregations, and prints its seconds.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import WINDOWED, Measured, machine, measure, write_meds
from scipy.sparse import csr_matrix

import ehrscale

# As for the rival, the clock starts after the imports. Whole processes are timed as well.
OURS = """
import sys, time
from ehrscale import run
started = time.perf_counter()
run(sys.argv[1], store=sys.argv[2], progress=False)
print(time.perf_counter() - started)
"""
PREPARE = """
import sys
from pathlib import Path
sys.path.insert(0, sys.argv[1])
import windowed
windowed.prepare(Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4], int(sys.argv[5]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=400_000)
    parser.add_argument("--predictions", choices=["subject", "visit"], default="subject")
    parser.add_argument("--rival", type=Path)
    parser.add_argument("--shard-subjects", type=int, default=12_500)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a child, because a process inherits its parent's peak memory.
        sizes = options.subjects, options.predictions, options.shard_subjects
        measure("-c", PREPARE, Path(__file__).parent, folder, *sizes)
        ours, theirs = [], []
        for _ in range(options.repeats + 1):
            for stale in ("store", "rival"):
                shutil.rmtree(folder / stale, ignore_errors=True)
            shutil.copytree(folder / "ingested", folder / "store", copy_function=os.link)
            ours.append(measure("-c", OURS, folder / "pipeline.yaml", folder / "store"))
            if options.rival:
                labels = folder / "labels.parquet"
                theirs.append(measure(options.rival, folder, labels, folder / "rival"))

        store = ehrscale.Store(folder / "store")
        summary = store.describe("windowed")
        # The first run of each warms the caches: the disk's, and that of compiled kernels.
        report = {
            "data": "synthetic",
            "machine": machine(),
            "events": summary["events"]["stored"],
            "rows": summary["cohort"]["rows"],
            "columns": summary["features"]["all"]["columns"],
            "ehrscale": medians(ours[1:]),
        }
        if options.rival:
            report["rival"] = rival = medians(theirs[1:])
            report["times_as_fast"] = {
                clock: round(rival[clock] / report["ehrscale"][clock], 2)
                for clock in ("job_seconds", "process_seconds", "cpu_seconds")
            }
            report["equal_cells"] = compare(store, folder, options.shard_subjects)
    print(json.dumps(report, indent=2))


def prepare(folder: Path, subjects: int, predictions: str, shard_subjects: int) -> None:
    write_meds(folder, subjects, predictions, shard_subjects)
    pipeline = {
        "name": "windowed",
        "events": {"format": "meds", "path": "."},
        # With every row in training, every code gets its columns.
        "cohort": {"kind": "labels", "path": "labels.parquet", "splits": {"train": 1}},
        "features": {"all": WINDOWED},
    }
    (folder / "pipeline.yaml").write_text(json.dumps(pipeline))
    ehrscale.run(
        folder / "pipeline.yaml", store=folder / "ingested", until="events", progress=False
    )


def medians(runs: list[Measured]) -> dict[str, float]:
    figures = {
        "job_seconds": [float(run.output) for run in runs],
        "process_seconds": [run.seconds for run in runs],
        "cpu_seconds": [run.cpu_seconds for run in runs],
        "peak_gb": [run.peak_gb for run in runs],
    }
    return {name: round(statistics.median(values), 2) for name, values in figures.items()}


def compare(store: ehrscale.Store, folder: Path, shard_subjects: int) -> int:
    """Check every cell against the rival's, and count them."""
    features = store.features("windowed")
    columns = features.columns.with_row_index("column")
    labels = pl.read_parquet(folder / "labels.parquet").with_row_index("row")
    cells = 0
    # Several shards at once, since any shard's subjects lie all over the store.
    by_shard = labels.with_columns(shard=pl.col("subject_id") // shard_subjects)
    first_row = pl.col("row").min().over("shard")
    for rows in by_shard.with_columns(group=first_row // 50_000).partition_by("group"):
        ours = features.select(subjects=rows["subject_id"]).to_scipy()
        long = pl.concat(
            rival_cells(folder / "rival" / f"{shard}-{window}.parquet", window)
            for shard in rows["shard"].unique()
            for window in WINDOWED["windows"]
        )
        placed = long.join(columns, on=["code", "window", "aggregation"])
        assert len(placed) == len(long), "The rival has cells for which there is no column."
        places = placed["row"] - rows["row"][0], placed["column"]
        theirs = csr_matrix((placed["value"], places), shape=ours.shape)
        assert np.array_equal(ours.indptr, theirs.indptr)
        assert np.array_equal(ours.indices, theirs.indices)
        # The rival sums in float32.
        np.testing.assert_allclose(ours.data, theirs.data, rtol=1e-5)
        cells += ours.nnz
    return cells


def rival_cells(path: Path, window: str) -> pl.DataFrame:
    """Without the zeros that the rival writes for the sums of no values."""
    table = pl.read_parquet(path).cast(dict.fromkeys(WINDOWED["aggregations"], pl.Float32))
    of_values = pl.when(pl.col("value_count") > 0).then(pl.col(WINDOWED["aggregations"][1:]))
    long = table.with_columns(of_values).unpivot(index=["row", "code"], variable_name="aggregation")
    return long.drop_nulls().with_columns(pl.col("code").cast(pl.String), window=pl.lit(window))


if __name__ == "__main__":
    main()
