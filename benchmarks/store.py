"""Unchanged reruns, fetching one subject, and scoring one patient, on synthetic records."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import polars as pl
from common import WINDOWED, machine, measure

import ehrscale


def median_seconds(action: Callable[[Any], object], arguments: Iterable[Any]) -> float:
    seconds = []
    for argument in arguments:
        started = time.perf_counter()
        action(argument)
        seconds.append(time.perf_counter() - started)
    return round(statistics.median(seconds), 4)


def at_size(folder: Path, subjects: int) -> dict[str, float]:
    pipeline = {
        "name": "p",
        "events": {"format": "synthetic", "subjects": subjects},
        "cohort": {"kind": "labels"},
        "features": {"all": WINDOWED},
    }
    (folder / "p.yaml").write_text(json.dumps(pipeline))
    url = folder / "store"
    first, again = (
        measure("-m", "ehrscale", "run", folder / "p.yaml", "--store", url) for _ in "12"
    )
    assert "is unchanged" in again.output

    # Each opens the store afresh, so nothing is remembered between fetches.
    def fetch(subject: int) -> object:
        return ehrscale.Store(url).features("p").select(subjects=subject).to_scipy()

    def read_everything(_: None) -> object:
        return sum(batch.values.nnz for batch in ehrscale.Store(url).features("p").batches())

    fetch(0)
    return {
        "first_run_seconds": round(first.seconds, 1),
        "rerun_seconds": round(again.seconds, 1),
        "one_subject_seconds": median_seconds(fetch, range(1, subjects, subjects // 50)),
        "full_read_seconds": median_seconds(read_everything, [None]),
    }


def scoring(folder: Path) -> dict[str, float]:
    result = ehrscale.run(ehrscale.DEMO, store=folder, progress=False)
    model = result.model
    events = next(result.events.batches())
    patients = events.partition_by("subject_id")[:500]
    batch = model.predict().rows_by_key("subject_id", unique=True)

    def score(own: pl.DataFrame) -> None:
        at, *_, risk = batch[own[0, "subject_id"]]
        assert model.score(own, at)[0, -1] == risk

    score(patients[0])
    return {"patients": len(patients), "median_seconds": median_seconds(score, patients)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, nargs="*", default=[100_000, 1_000_000])
    report: dict[Any, Any] = {"data": "synthetic", "machine": machine()}
    for subjects in parser.parse_args().subjects:
        with tempfile.TemporaryDirectory() as folder:
            report[subjects] = at_size(Path(folder), subjects)
    with tempfile.TemporaryDirectory() as folder:
        report["scoring"] = scoring(Path(folder))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
