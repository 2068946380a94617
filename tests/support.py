"""Small projects on disk, for tests that go through the public interfaces."""

import json
import os
import re
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl

import ehrscale
from ehrscale.store.backend import Backend
from ehrscale.store.rows import read_all_rows

REPOSITORY = Path(__file__).parent.parent
EVENT_TYPES = {
    "time": pl.Datetime("us"),
    "code": pl.String,
    "numeric_value": pl.Float64,
    "known_time": pl.Datetime("us"),
}


def day(number, hours=0):
    """Noon of a day in January 2024."""
    return datetime(2023, 12, 31, 12) + timedelta(days=number, hours=hours)


def windowed(windows="all", aggregations="count", **more):
    return {"kind": "windowed", "windows": windows, "aggregations": aggregations, **more}


def synthetic(subjects=600, **more):
    """A small pipeline with both families."""
    return {
        "name": "p",
        "events": {"format": "synthetic", "subjects": subjects},
        "cohort": {"kind": "labels"},
        "features": {
            "who": {"kind": "demographics"},
            "w": windowed(["30d", "all"], ["count", "last", "slope", "recency"], max_codes=20),
        },
        **more,
    }


def cells_of(features):
    return {row[:3]: row[3] for row in features.to_polars(long=True).rows()}


def cohort_of(project, result):
    rows = read_all_rows(Backend(project.store.url).parts, result.manifest.cohort)
    rows = rows.drop("outcome_time", strict=False)
    return rows.sort("subject_id", "prediction_time")


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.S | re.M)


def command(*arguments, cwd=None):
    """Run the CLI in a process of its own."""
    environment = {key: value for key, value in os.environ.items() if key != "EHRSCALE_STORE"}
    return subprocess.run(
        [sys.executable, "-m", "ehrscale", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=environment,
        timeout=300,
    )


class Project:
    """A folder with `events/`, `labels.*` and a store."""

    def __init__(self, folder):
        self.folder = folder
        self.store = ehrscale.Store(folder / "store")
        self.labels_path = None

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pl.DataFrame):
            content.write_parquet(path) if name.endswith(".parquet") else content.write_csv(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if name.startswith("labels."):
            self.labels_path = path
        return path

    def events(self, *rows, name="events/0.parquet"):
        """Rows of subject, time, code, and optionally value and known time."""
        padded = [(*row, None, None)[:5] for row in rows]
        schema = {"subject_id": None, **EVENT_TYPES}
        return self.write(name, pl.DataFrame(padded, schema, orient="row"))

    def labels(self, *rows):
        """Rows of subject, time, and optionally split (by default train) and label."""
        padded = [(*row, *("train", False)[len(row) - 2 :]) for row in rows]
        schema = ["subject_id", "prediction_time", "split", "boolean_value"]
        return self.write("labels.parquet", pl.DataFrame(padded, schema, orient="row"))

    def pipeline(self, block=None, *, table=None, events=None, cohort=None, **more):
        """`table` reads the events as a long table, with these options, and not as MEDS."""
        path = str(self.folder / "events")
        source = {"format": "meds", "path": path}
        if table is not None:
            source = {"format": "table", "tables": [{"path": path, **table}]}
        pipeline = {"name": "p", "events": source | (events or {})}
        if self.labels_path:
            pipeline["cohort"] = {"kind": "labels", "path": str(self.labels_path), **(cohort or {})}
            pipeline["features"] = {"w": block or windowed()}
        return pipeline | more

    def run(self, block=None, **options):
        return self.run_spec(self.pipeline(block, **options))

    def run_spec(self, pipeline, **options):
        return ehrscale.run(pipeline, store=self.store, progress=False, **options)

    def cli(self, *arguments):
        return command(*arguments, "--store", self.store.url, cwd=self.folder)

    def save(self, pipeline):
        return self.write("pipeline.yaml", json.dumps(pipeline))

    def stored_events(self, result):
        """The events as they are stored, with no mark of a zone."""
        events = pl.concat(self.store.events(result.name, result.version).batches())
        return events.with_columns(pl.col("time", "known_time").dt.replace_time_zone(None)).sort(
            pl.all()
        )

    def parts(self, kind="*"):
        return set((self.folder / "store/parts").glob(f"{kind}/*"))

    def table(self, block=None, **options):
        """The run's features, as lists by column name."""
        return self.run(block, **options).features.to_polars().to_dict(as_series=False)
