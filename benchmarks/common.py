"""What the benchmarks share: synthetic data on disk, and timing in a process of its own."""

import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

import ehrscale

# The windowed job that every benchmark of features runs.
WINDOWED = {
    "kind": "windowed",
    "windows": ["1d", "7d", "30d", "365d", "all"],
    "aggregations": ["count", "value_count", "sum", "sum_squares", "min", "max"],
}


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    peak_gb: float
    output: str


def measure(
    *arguments: object,
    python: object = sys.executable,
    quiet: bool = False,
    until_on_disk: bool = False,
) -> Measured:
    """Run Python with these arguments, from start-up to exit. ehrscale flushes its own output."""
    os.sync()  # Or an earlier run's writing would be charged to this one.
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        # Without -P, a peer's Python would import this folder's ehrscale in place of its own.
        safely = ["-P"] if arguments[0] == "-m" else []
        command = [str(python), *safely, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output if quiet else None)
        _, status, usage = os.wait4(process.pid, 0)
        if until_on_disk:
            os.sync()
        seconds = time.perf_counter() - started
        output.seek(0)
        if status:
            sys.exit(f"{output.read()}{arguments[0]} failed.")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        return Measured(seconds, usage.ru_utime + usage.ru_stime, peak, output.read())


def in_a_child(work: Callable[..., object], *arguments: object) -> None:
    """A process inherits its parent's peak memory, so the one that measures must stay small."""
    child = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(f"{work.__name__} failed.")


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def write_meds(folder: Path, subjects: int, predictions: str, shard_subjects: int) -> None:
    """Synthetic events as MEDS shards of consecutive subjects, and `labels.parquet`."""
    store = folder / "generated"
    pipeline = {
        "name": "generated",
        "events": {"format": "synthetic", "subjects": subjects, "predictions": predictions},
        "cohort": {"kind": "labels"},
    }
    result = ehrscale.run(pipeline, store=store, progress=False)
    for number, batch in enumerate(result.events.batches()):
        batch.drop("text_value", "known_time").write_parquet(store / f"events-{number}.parquet")
    events = pl.scan_parquet(store / "events-*.parquet")
    (folder / "data").mkdir()
    for first in range(0, subjects, shard_subjects):
        shard = events.filter(pl.col("subject_id").is_between(first, first + shard_subjects - 1))
        shard = shard.sort("subject_id", maintain_order=True)
        shard.collect().write_parquet(folder / "data" / f"{first // shard_subjects:04}.parquet")
    assert result.manifest.cohort
    labels = pl.read_parquet([store / part.path for part in result.manifest.cohort.parts])
    labels = labels.select("subject_id", "prediction_time", boolean_value="label")
    labels.sort("subject_id", "prediction_time").write_parquet(folder / "labels.parquet")
    (folder / "metadata").mkdir()
    (folder / "metadata/dataset.json").write_text("{}")
    shutil.rmtree(store)
