"""A store that is added to every night: what a night costs, and what a year does to reading.

    python benchmarks/nightly.py FOLDER --subjects 1000000 --nights 30 --predictions visit
    python benchmarks/nightly.py FOLDER --subjects 100000 --nights 365 --reading

The records are synthetic. Each night's file has 0.1% of all events: the next in order of time, but
for 2% that come up to five nights late, and 1% that correct or void a result of any age. Each
night also has a file of the labels whose prediction time has come.
"""

import argparse
import json
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl
from common import WINDOWED, in_a_child, machine, measure, write_meds

import ehrscale
from ehrscale.core.subjects import Subjects, subject_hashes
from ehrscale.store.backend import Backend
from ehrscale.store.events import StoredEvents

NIGHTLY_SHARE = 0.001
LATE_SHARE = 0.02
CORRECTED_SHARE = 0.01


def write_nights(folder: Path, subjects: int, predictions: str, nights: int) -> None:
    """`events` and `labels` get the history, and `coming` the files of each night."""
    source = folder / "source"
    source.mkdir()
    write_meds(source, subjects, predictions, 12_500)
    shards = sorted((source / "data").iterdir())
    times = pl.read_parquet(shards[:8], columns=["time"])["time"]
    shares = 1 - NIGHTLY_SHARE * np.arange(nights, -1, -1) * times.len() / times.count()
    cuts = pl.Series([times.quantile(share) for share in shares]).cast(times.dtype)
    for name in ("events", "labels", "coming"):
        (folder / name).mkdir()

    def night_of(time: pl.Series) -> pl.Series:  # 0 is the history.
        return cuts.search_sorted(time).clip(0, nights).cast(pl.Int64)

    draw = np.random.default_rng(0)
    first_id = 0
    for number, shard in enumerate(shards):
        events = pl.read_parquet(shard)
        events = events.with_columns(
            result_id=pl.int_range(first_id, first_id + len(events)),
            known_time="time",
            status=pl.lit("final"),
            night=night_of(events["time"]),
            delay=draw.integers(1, 6, len(events)) * (draw.random(len(events)) < LATE_SHARE),
        )
        first_id += len(events)
        is_late = (pl.col("night") > 0) & (pl.col("delay") > 0)
        arrival = (pl.col("night") + pl.col("delay")).clip(0, nights)
        recorded = pl.max_horizontal("time", pl.lit(cuts).gather(arrival))
        events = events.with_columns(
            night=pl.when(is_late).then(arrival).otherwise("night"),
            known_time=pl.when(is_late).then(recorded).otherwise("time"),
        ).drop("delay")
        history = events.filter(night=0)
        history.drop("night").write_parquet(folder / "events" / f"0-{number:04}.parquet")
        count = int(len(events) * NIGHTLY_SHARE * CORRECTED_SHARE * nights)
        night = draw.integers(1, nights + 1, count)
        corrections = history.drop_nulls("numeric_value").sample(count, seed=number)
        corrections = corrections.with_columns(
            pl.col("numeric_value") * 1.5,
            known_time=cuts.gather(night),
            status=pl.Series(draw.choice(["corrected", "void"], count, p=[0.8, 0.2])),
            night=night,
        )
        pl.concat([events.filter(pl.col("night") > 0), corrections]).write_parquet(shard)
    coming = pl.read_parquet(shards).partition_by("night", as_dict=True, include_key=False)
    labels = pl.read_parquet(source / "labels.parquet")
    labels = labels.with_columns(night=night_of(labels["prediction_time"]))
    labels.filter(night=0).drop("night").write_parquet(folder / "labels/0.parquet")
    for night in range(1, nights + 1):
        coming[night,].sort("known_time").write_parquet(folder / f"coming/events-{night}.parquet")
        rows = labels.filter(night=night).drop("night")
        rows.write_parquet(folder / f"coming/labels-{night}.parquet")
    shutil.rmtree(source)


def pipeline(**more: object) -> dict:
    table = {"path": "events", "key": "result_id", "deleted": {"status": "void"}}
    return {
        "name": "nightly",
        "events": {"format": "table", "tables": [table]},
        "cohort": {"kind": "labels", "path": "labels"},
        "features": {"all": WINDOWED},
    } | more


def run(folder: Path, store: str, spec: dict) -> dict[str, float]:
    """The seconds of each stage, of all three, and of the whole process."""
    (folder / "pipeline.yaml").write_text(json.dumps(spec))
    command = "-m", "ehrscale", "run", folder / "pipeline.yaml", "--store", folder / store, "--json"
    measured = measure(*command, quiet=True)
    seconds = json.loads(measured.output[measured.output.index("{") :])["seconds"]
    return seconds | {
        "stages": round(sum(seconds.values()), 2),
        "process": round(measured.seconds, 2),
    }


def size_of_events(store: Path) -> int:
    """Of all events that any version has, with their indexes."""
    versions = ehrscale.Store(store)
    manifests = [versions.manifest("nightly", each["version"]) for each in versions.ls("nightly")]
    parts = {part for manifest in manifests for part in manifest.events.stored_parts()}
    return sum(part.size for part in parts)


def equal_cells(folder: Path, subjects: range) -> int:
    nightly, clean = (
        ehrscale.Store(folder / name).features("nightly") for name in ("store", "clean")
    )
    assert nightly.columns.equals(clean.columns)
    if subjects.step > 1:
        nightly, clean = (each.select(subjects=list(subjects)) for each in (nightly, clean))
    cells = 0
    for ours, theirs in zip(nightly.batches(), clean.batches(), strict=True):
        assert ours.rows.equals(theirs.rows)
        for array in ("indptr", "indices", "data"):
            assert np.array_equal(getattr(ours.values, array), getattr(theirs.values, array))
        cells += ours.values.nnz
    return cells


def milliseconds_per_subject(fetch: Callable[[int], object]) -> float:
    seconds = []
    for subject in range(1000):
        started = time.perf_counter()
        fetch(subject)
        seconds.append(time.perf_counter() - started)
    return round(1000 * statistics.median(seconds), 1)


def reading(folder: Path, store: str) -> dict[str, float]:
    """Time a feature job that reuses no cell, and one subject's rows and events."""
    features = ehrscale.Store(folder / store).features("nightly")
    backend = Backend(str(folder / store))
    events = StoredEvents.of(backend.parts, features.manifest.events)

    def history(subject: int) -> object:
        return events.of_subjects(Subjects.single(subject_hashes(pl.Series([subject]))[0])).read()

    lookups = {
        "one_row_ms": milliseconds_per_subject(
            lambda who: features.select(subjects=who).to_scipy()
        ),
        "one_history_ms": milliseconds_per_subject(history),
    }
    jobs = []
    for days in (366, 367, 368):
        block = WINDOWED | {"windows": ["1d", "7d", "30d", f"{days}d", "all"]}
        stored = {"format": "stored", "version": "nightly"}
        spec = pipeline(name="other", events=stored, features={"all": block})
        jobs.append(run(folder, store, spec)["features"])
    return {"features": min(jobs)} | lookups


def change_an_old_file(folder: Path) -> dict[str, float]:
    """Correct every value of the first night, whose file has been merged by now."""
    path = folder / "events/night-001.parquet"
    corrected = pl.read_parquet(path).with_columns(pl.col("numeric_value") + 1)
    path.unlink()
    corrected.write_parquet(path)
    size = size_of_events(folder / "store")
    seconds = run(folder, "store", pipeline())
    growth = (size_of_events(folder / "store") - size) / path.stat().st_size
    return seconds | {"growth": round(growth, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The generated data is kept here.")
    parser.add_argument("--subjects", type=int, default=1_000_000)
    parser.add_argument("--predictions", choices=["subject", "visit"], default="subject")
    parser.add_argument("--nights", type=int, default=30)
    parser.add_argument("--reading", action="store_true", help="Time reading too, at the end.")
    parser.add_argument("--compare-every", type=int, default=1, help="Compare every Nth subject.")
    options = parser.parse_args()
    folder = options.folder.absolute()
    if not (folder / "coming").exists():
        folder.mkdir(exist_ok=True)
        in_a_child(write_nights, folder, options.subjects, options.predictions, options.nights)
    for name in ("store", "clean"):
        shutil.rmtree(folder / name, ignore_errors=True)
    for earlier in folder.glob("*/night-*.parquet"):
        earlier.unlink()

    first = run(folder, "store", pipeline())
    print("first", first, flush=True)
    first_size = size_of_events(folder / "store")
    nights = []
    for night in range(1, options.nights + 1):
        for kind in ("events", "labels"):
            arrived = folder / kind / f"night-{night:03}.parquet"
            arrived.hardlink_to(folder / f"coming/{kind}-{night}.parquet")
        nights.append(run(folder, "store", pipeline()))
        print(night, nights[-1], flush=True)
    added = sum(path.stat().st_size for path in folder.glob("events/night-*"))
    report = {"data": "synthetic", "machine": machine(), "first": first}
    report["growth"] = round((size_of_events(folder / "store") - first_size) / added, 2)
    for figure in ("stages", "process"):
        shares = [night[figure] / first[figure] for night in nights]
        report[f"night_share_of_{figure}"] = {
            "median": round(statistics.median(shares), 3),
            "most": round(max(shares), 3),
        }
    report["changed_file"] = change_an_old_file(folder)
    report["clean"] = run(folder, "clean", pipeline())
    report["equal_cells"] = equal_cells(folder, range(0, options.subjects, options.compare_every))
    if options.reading:
        report["reading"] = {store: reading(folder, store) for store in ("store", "clean")}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
