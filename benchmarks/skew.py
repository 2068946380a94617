"""Awkward shapes of synthetic data, on two workers that are killed if they pass 2 GB."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from common import WINDOWED
from watch import local_cluster, watched

import ehrscale

HOUR = 3_600_000_000
# Subjects, events, codes, hours of history, and predictions per subject.
SHAPES = {
    "one subject with 5M events": (10_000, 7_000_000, 1000, 8760, 1),
    "hourly predictions": (20_000, 4_000_000, 20, 240, 240),
    "100,000 codes": (50_000, 10_000_000, 100_000, 8760, 1),
    "one unsorted CSV of 3M rows": (15_000, 3_000_000, 5000, 8760, 1),
    "one unsorted CSV of 30M rows": (150_000, 30_000_000, 5000, 8760, 1),
}


def write(folder: Path, shape: str, shrink: int) -> dict[str, Any]:
    subjects, events, codes, hours, predictions = SHAPES[shape]
    subjects, events, step = subjects // shrink, events // shrink, 1_000_000 // shrink
    draw = np.random.default_rng(0)
    with open(folder / "events.csv", "wb") as file:
        for start in range(0, events, step):
            is_giant = "5M" in shape and start < 5 * step
            rows = {
                "subject_id": draw.integers(0, 1 if is_giant else subjects, step),
                "time": draw.integers(0, hours * 3600, step) * 1_000_000,
                "code": draw.integers(0, codes, step),
                "numeric_value": draw.normal(100, 15, step).round(1),
            }
            frame = pl.DataFrame(rows).cast({"time": pl.Datetime("us")})
            frame.write_csv(file, include_header=not start, datetime_format="%F %T")
    subject, hour = np.divmod(np.arange(subjects * predictions), predictions)
    labels = pl.DataFrame({"subject_id": subject, "prediction_time": (hours - hour) * HOUR})
    labels.cast({"prediction_time": pl.Datetime("us")}).write_parquet(folder / "labels.parquet")
    return {
        "name": "skew",
        "events": {"format": "table", "tables": [{"path": folder / "events.csv"}]},
        "cohort": {"kind": "labels", "path": folder / "labels.parquet"},
        "features": {"all": WINDOWED},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="Words of the shapes' names. Default: all.")
    parser.add_argument("--shrink", type=int, default=1, help="Divide the sizes by 10, 100 or so.")
    options = parser.parse_args()
    words = options.shapes or [""]
    for shape in (shape for shape in SHAPES if any(word in shape for word in words)):
        with tempfile.TemporaryDirectory() as name, local_cluster(2, "2GB") as client:
            pipeline = write(Path(name), shape, options.shrink)
            with watched(client) as figures:
                result = ehrscale.run(
                    pipeline, store=f"{name}/store", client=client, progress=False
                )
        summary = result.summary()
        assert summary["events"]["stored"] == SHAPES[shape][1] // options.shrink
        sizes = {
            "rows": summary["cohort"]["rows"],
            "columns": summary["features"]["all"]["columns"],
        }
        used = {key: figures[key] for key in ("seconds", "worker_peak_gb", "workers_lost")}
        print(json.dumps({"shape": shape, **sizes, **used}), flush=True)


if __name__ == "__main__":
    main()
