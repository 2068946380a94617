"""Windowed features beside a peer, as whole processes, each until its output is on disk.

ehrscale is timed twice: from the MEDS files, and from stored events.

A peer is a script that takes MEDS_DIR LABELS.parquet OUT_DIR, writes `SHARD-WINDOW.parquet`
files of `row`, `code` and the aggregations.
"""

import argparse
import json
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--script", type=Path, help="Your own, to run in that peer's environment.")
    parser.add_argument("--subjects", type=int, default=800_000)
    parser.add_argument("--predictions", choices=["subject", "visit"], default="subject")
    parser.add_argument("--shard-subjects", type=int, default=12_500)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="Keep the generated data here.")
    options = parser.parse_args()
    script = options.script or Path(__file__).parent / f"peers/windows_{options.peer}.py"
    block = COUNTS_IN_BINS if options.peer == "femr" else WINDOWED

    with tempfile.TemporaryDirectory() as name:
        folder = (options.folder or Path(name)).absolute()
        if not (folder / "data").exists():
            folder.mkdir(exist_ok=True)
            in_a_child(
                write_meds, folder, options.subjects, options.predictions, options.shard_subjects
            )
        write_pipeline(folder, block)
        run = partial(
            measure,
            "-m",
            "ehrscale",
            "run",
            folder / "pipeline.yaml",
            "--store",
            folder / "store",
            quiet=True,
        )
        measure("-m", "ehrscale", "demo", "--store", Path(name) / "demo", quiet=True)  # Compiles.
        runs: dict[str, list[Measured]] = {"from_files": [], "from_stored": [], options.peer: []}
        for _ in range(options.repeats):
            shutil.rmtree(folder / "store", ignore_errors=True)
            runs["from_files"].append(run())
            store = ehrscale.Store(folder / "store")
            run("--until", "events")
            store.drop("windowed@1")
            store.gc()
            runs["from_stored"].append(run())
            shutil.rmtree(folder / "peer", ignore_errors=True)
            (folder / "peer").mkdir()
            places = folder, folder / "labels.parquet", folder / "peer"
            runs[options.peer].append(
                measure(script, *places, python=program(options.peer), until_on_disk=True)
            )

        summary = store.describe("windowed")
        figures = {who: medians(measured) for who, measured in runs.items()}
        report = {
            "data": "synthetic",
            "machine": machine(),
            "events": summary["events"]["stored"],
            "rows": summary["cohort"]["rows"],
            **figures,
            "times_as_fast": {
                start: round(figures[options.peer]["seconds"] / figures[start]["seconds"], 2)
                for start in ("from_files", "from_stored")
            },
        }
        # MEDS-Tab's windows end at the last event, and not at the prediction time.
        if options.peer == "femr":
            report["equal_counts"] = compare_counts(store, folder)
        elif options.peer != "meds_tab":
            # Temporian subtracts what leaves a window, in float32.
            slack = 1e-2 if options.peer == "temporian" else 1e-5
            report["equal_cells"] = compare(store, folder, options.shard_subjects, slack)
    print(json.dumps(report))


def write_pipeline(folder: Path, block: dict) -> None:
    pipeline = {
        "name": "windowed",
        "events": {"format": "meds", "path": "."},
        # With every row in training, every code gets its columns.
        "cohort": {"kind": "labels", "path": "labels.parquet", "splits": {"train": 1}},
        "features": {"all": block},
    }
    (folder / "pipeline.yaml").write_text(json.dumps(pipeline))


def medians(runs: list[Measured]) -> dict[str, float]:
    figures = {
        "seconds": [run.seconds for run in runs],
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
