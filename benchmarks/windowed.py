"""Windowed features, from stored events to a published version, beside a peer.

A peer is a script that takes MEDS_DIR LABELS.parquet OUT_DIR, writes `SHARD-WINDOW.parquet`
files of `row`, `code` and the aggregations, and prints its seconds.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from common import WINDOWED, Measured, in_a_child, machine, measure, write_meds
from environments import program
from scipy.sparse import csr_matrix, load_npz

import ehrscale

PEERS = ("polars", "duckdb", "femr", "temporian", "meds_tab")
COUNTS_IN_BINS = {"kind": "windowed", "bins": WINDOWED["windows"], "aggregations": "count"}
# A tiny job first loads the compiled kernels, which is start-up as the imports are.
OURS = """
import sys, time
from ehrscale import run
run(f"{sys.argv[1]}/tiny/pipeline.yaml", store=f"{sys.argv[1]}/tiny/store", progress=False)
started = time.perf_counter()
run(f"{sys.argv[1]}/pipeline.yaml", store=f"{sys.argv[1]}/store", progress=False)
print(time.perf_counter() - started)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--script", type=Path, help="Your own, to run in that peer's environment.")
    parser.add_argument("--subjects", type=int, default=400_000)
    parser.add_argument("--predictions", choices=["subject", "visit"], default="subject")
    parser.add_argument("--shard-subjects", type=int, default=12_500)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    script = options.script or Path(__file__).parent / f"peers/windows_{options.peer}.py"
    block = COUNTS_IN_BINS if options.peer == "femr" else WINDOWED

    with tempfile.TemporaryDirectory() as name:
        folder, ours, theirs = Path(name), [], []
        for own, subjects in ((folder, options.subjects), (folder / "tiny", 5)):
            in_a_child(prepare, own, block, subjects, options.predictions, options.shard_subjects)
        for _ in range(options.repeats):
            for own in (folder, folder / "tiny"):
                shutil.rmtree(own / "store", ignore_errors=True)
                shutil.copytree(own / "ingested", own / "store", copy_function=os.link)
            ours.append(measure("-c", OURS, folder))
            shutil.rmtree(folder / "peer", ignore_errors=True)
            (folder / "peer").mkdir()
            places = folder, folder / "labels.parquet", folder / "peer"
            theirs.append(measure(script, *places, python=program(options.peer)))

        store = ehrscale.Store(folder / "store")
        summary, ours, theirs = store.describe("windowed"), medians(ours), medians(theirs)
        report = {
            "data": "synthetic",
            "machine": machine(),
            "events": summary["events"]["stored"],
            "rows": summary["cohort"]["rows"],
            "ehrscale": ours,
            options.peer: theirs,
            "times_as_fast": {c: round(theirs[c] / ours[c], 2) for c in ("job", "process")},
        }
        # MEDS-Tab's windows end at the last event, and not at the prediction time.
        if options.peer == "femr":
            report["equal_counts"] = compare_counts(store, folder)
        elif options.peer != "meds_tab":
            # Temporian subtracts what leaves a window, in float32.
            slack = 1e-2 if options.peer == "temporian" else 1e-5
            report["equal_cells"] = compare(store, folder, options.shard_subjects, slack)
    print(json.dumps(report))


def prepare(folder: Path, block: dict, subjects: int, predictions: str, per_shard: int) -> None:
    write_meds(folder, subjects, predictions, per_shard)
    pipeline = {
        "name": "windowed",
        "events": {"format": "meds", "path": "."},
        # With every row in training, every code gets its columns.
        "cohort": {"kind": "labels", "path": "labels.parquet", "splits": {"train": 1}},
        "features": {"all": block},
    }
    (folder / "pipeline.yaml").write_text(json.dumps(pipeline))
    run = partial(ehrscale.run, folder / "pipeline.yaml", progress=False)
    run(store=folder / "ingested", until="events")
    if subjects < 10:
        run(store=folder / "store")  # This compiles the kernels, if nothing has yet.


def medians(runs: list[Measured]) -> dict[str, float]:
    figures = {
        "job": [float(run.output.split()[-1]) for run in runs],
        "process": [run.seconds for run in runs],
        "peak_gb": [run.peak_gb for run in runs],
    }
    return {name: round(statistics.median(values), 3) for name, values in figures.items()}


def compare_counts(store: ehrscale.Store, folder: Path) -> int:
    """FEMR's bins hold their far edge, so only the events that each row counts are compared."""
    ours, theirs = store.features("windowed").to_scipy(), load_npz(folder / "peer/counts.npz")
    assert np.array_equal(*(np.sort(np.ravel(own.sum(axis=1))) for own in (ours, theirs)))
    return int(ours.sum(dtype=np.float64))


def compare(store: ehrscale.Store, folder: Path, shard_subjects: int, slack: float) -> int:
    """Check every cell against the peer's, and count them."""
    features = store.features("windowed")
    columns = features.columns.with_row_index("column")
    columns = columns.pivot("aggregation", index=["code", "window"], values="column")
    labels = pl.read_parquet(folder / "labels.parquet").with_row_index("row")
    cells = 0
    # Several shards at once, since any shard's subjects lie all over the store.
    by_shard = labels.with_columns(shard=pl.col("subject_id") // shard_subjects)
    first_row = pl.col("row").min().over("shard")
    for rows in by_shard.with_columns(group=first_row // 50_000).partition_by("group"):
        ours = features.select(subjects=rows["subject_id"]).to_scipy()
        placed = pl.concat(
            peer_cells(folder / "peer" / f"{shard}-{window}.parquet", window, columns)
            for shard in rows["shard"].unique()
            for window in WINDOWED["windows"]
        )
        assert not placed["column"].has_nulls(), "The peer has cells for which there is no column."
        places = placed["row"] - rows["row"][0], placed["column"]
        theirs = csr_matrix((placed["value"], places), shape=ours.shape)
        assert np.array_equal(ours.indptr, theirs.indptr)
        assert np.array_equal(ours.indices, theirs.indices)
        np.testing.assert_allclose(ours.data, theirs.data, rtol=slack)
        cells += ours.nnz
    return cells


def peer_cells(path: Path, window: str, columns: pl.DataFrame) -> pl.DataFrame:
    """Without the zeros that the peer writes for the sums of no values."""
    names = WINDOWED["aggregations"]
    table = pl.read_parquet(path).cast(dict.fromkeys(names, pl.Float32) | {"code": pl.String})
    table = table.with_columns(pl.when(pl.col("value_count") > 0).then(pl.col(names[1:])))
    table = table.join(columns.filter(window=window), on="code", how="left", suffix="_column")
    cells = (table.select("row", column=f"{name}_column", value=name) for name in names)
    return pl.concat(cells).drop_nulls("value")


if __name__ == "__main__":
    main()
