"""How each family's time grows with the length of a stay that has a prediction in every hour.

    python benchmarks/stay_length.py --hours 100 1000

The stays are synthetic: eight vital signs in each hour, of which a tenth are recorded up to three
hours late, and a diagnosis at admission that is recorded at discharge. Times are those of the
feature stage, fitting included, in a process that has run it before.
"""

import argparse
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import polars as pl
from common import machine

import ehrscale
from ehrscale.features.families.aggregation import AGGREGATIONS

CODES = 8
HOUR = 3_600_000_000
THREE_CODES = ["VITAL0", "VITAL1", "VITAL2"]
BLOCKS = {
    "demographics": {"kind": "demographics"},
    "windowed": {"kind": "windowed"},
    "windowed, bins": {"kind": "windowed", "bins": ["1d", "7d", "30d", "all"]},
    "weighted": {"kind": "weighted"},
    "weighted, learned": {"kind": "weighted", "weights": "learned", "trees": 50},
    "symbolic": {"kind": "symbolic"},
    "trend": {"kind": "trend"},
    "patterns": {"kind": "patterns", "codes": THREE_CODES},
    "intervals": {"kind": "intervals", "codes": THREE_CODES},
} | {name: {"kind": "windowed", "aggregations": name} for name in AGGREGATIONS}


def write_stays(folder: Path, subjects: int, hours: int) -> None:
    random = np.random.default_rng(0)
    subject, hour, code = np.indices((subjects, hours, CODES)).reshape(3, -1)
    delay = random.integers(1, 4, len(hour)) * (random.random(len(hour)) < 0.1)
    vitals = {
        "subject_id": subject,
        "time": hour * HOUR,
        "known_time": (hour + delay) * HOUR,
        "code": pl.Series([f"VITAL{number}" for number in range(CODES)]).gather(code),
        "numeric_value": random.normal(size=len(hour)),
    }
    everybody = pl.DataFrame({"subject_id": range(subjects)})
    births = everybody.with_columns(time=-500_000 * HOUR, code=pl.lit("MEDS_BIRTH"))
    diagnoses = everybody.with_columns(time=0, known_time=hours * HOUR, code=pl.lit("DIAGNOSIS"))
    events = pl.concat([pl.DataFrame(vitals), births, diagnoses], how="diagonal_relaxed")
    (folder / "data").mkdir(parents=True)
    events.with_columns(pl.col("time", "known_time").cast(pl.Datetime)).write_parquet(
        folder / "data/0.parquet"
    )
    subject, hour = np.indices((subjects, hours)).reshape(2, -1)
    labels = {
        "subject_id": subject,
        "prediction_time": pl.Series(hour * HOUR).cast(pl.Datetime),
        "boolean_value": random.random(len(hour)) < 0.2,
    }
    pl.DataFrame(labels).write_parquet(folder / "labels.parquet")


def seconds_of(folder: Path, block: dict) -> float:
    pipeline = {
        "name": "stays",
        "events": {"format": "meds", "path": folder},
        "cohort": {"kind": "labels", "path": folder / "labels.parquet"},
        "features": {"block": block},
    }
    with tempfile.TemporaryDirectory() as store:
        return ehrscale.run(pipeline, store=store, progress=False).seconds["features"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, nargs=2, default=[100, 1000])
    parser.add_argument("--subjects", type=int, default=200)
    parser.add_argument("--only", nargs="*", default=["*"], metavar="GLOB")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        warm_up, short, long = (Path(scratch, name) for name in ("warm-up", "short", "long"))
        write_stays(warm_up, 10, options.hours[0])
        write_stays(short, options.subjects, options.hours[0])
        write_stays(long, options.subjects, options.hours[1])
        for name, block in BLOCKS.items():
            if any(fnmatch(name, glob) for glob in options.only):
                _, before, after = (seconds_of(each, block) for each in (warm_up, short, long))
                print(
                    f"{name}: {before:.2f} s, {after:.2f} s, {after / before:.1f} times", flush=True
                )


if __name__ == "__main__":
    main()
