"""A hospital whose files change night after night, and what a store makes of them."""

import random

import polars as pl

from ehrscale.stages import compaction
from tests.support import cells_of, day, windowed

COLUMNS = {
    "subject_id": pl.Int64,
    "result_id": pl.Int64,
    "time": pl.Datetime("us"),
    "code": pl.String,
    "numeric_value": pl.Float64,
    "known_time": pl.Datetime("us"),
    "status": pl.String,
}
LABELS = {"subject_id": pl.Int64, "prediction_time": pl.Datetime("us"), "boolean_value": pl.Boolean}
OUTCOME = {
    "kind": "outcome",
    "index": "VISIT",
    "outcome": {"codes": "K", "above": 7},
    "horizon": "3d",
    "follow_up": "complete",
    "exclude": {"codes": "NA", "above": 8, "within": "5d"},
    "attributes": {"last_k": {"codes": "K"}},
}


def merge_early(monkeypatch):
    """Have small stores compact as often as large ones do."""
    monkeypatch.setattr(compaction, "_FEWEST_TO_MERGE", 3)


def end_of_day(time):
    """How a recording time that is only a date is stored."""
    return time.replace(hour=23, minute=59, second=59, microsecond=999_999)


class Hospital:
    def __init__(self, project, seed=0, subjects=200, cohort=None):
        self.project = project
        self.draw = random.Random(seed)
        self.subjects = subjects
        self.cohort = cohort
        self.today = 10
        self.results = 0
        self.events = {}
        self.labels = {}
        for shard in range(2):
            ids = range(shard, subjects, 2)
            rows = [row for who in ids for when in (2, 5, 9) for row in self.visit(who, when)]
            self.write_events(f"0-{shard}", rows)
        self.write_labels("0", [(who, day(8), who % 3 == 0) for who in range(subjects)])

    def visit(self, who, when):
        rows = []
        for hours, code in enumerate(["VISIT", *self.draw.sample(["K", "K", "NA", "CRP"], 2)]):
            self.results += 1
            value = None if code == "VISIT" else float(self.draw.randrange(10))
            rows.append((who, self.results, day(when, hours), code, value, day(when, hours), "ok"))
        return rows

    def write_events(self, name, rows):
        self.events[name] = rows
        self.project.write(f"events/{name}.parquet", pl.DataFrame(rows, COLUMNS, orient="row"))

    def write_labels(self, name, rows):
        self.labels[name] = rows
        self.project.write(f"rows/{name}.parquet", pl.DataFrame(rows, LABELS, orient="row"))

    def night(self):
        """New visits and a new patient, and corrections and deletions, some of them backdated."""
        draw = self.draw
        self.today += 1
        self.subjects += 1
        visitors = [*draw.sample(range(self.subjects - 1), 3), self.subjects - 1]
        rows = [row for who in visitors for row in self.visit(who, self.today)]
        earlier = [row for rows in self.events.values() for row in rows]
        for who, key, time, code, value, known, _ in draw.sample(earlier, 4):
            recorded = draw.choice([day(self.today), known, day(6), end_of_day(known)])
            value = None if value is None else float(draw.randrange(10))
            rows.append((who, key, time, code, value, recorded, draw.choice(["ok", "ok", "void"])))
        self.write_events(f"n{self.today:03}", rows)
        self.write_labels(
            f"n{self.today:03}", [(who, day(self.today, 5), True) for who in visitors]
        )

    def edit_a_file(self):
        name = self.draw.choice(sorted(self.events))
        self.write_events(name, self.events[name][1:])

    def remove_a_file(self):
        for folder, files in (("events", self.events), ("rows", self.labels)):
            if nightly := [name for name in sorted(files) if name.startswith("n")]:
                name = self.draw.choice(nightly)
                del files[name]
                (self.project.folder / f"{folder}/{name}.parquet").unlink()

    def erase(self, subject):
        for files, write in ((self.events, self.write_events), (self.labels, self.write_labels)):
            for name, rows in list(files.items()):
                if any(row[0] == subject for row in rows):
                    write(name, [row for row in rows if row[0] != subject])

    def pipeline(self, **more):
        folder = self.project.folder
        table = {"path": str(folder / "events"), "key": "result_id", "deleted": {"status": "void"}}
        return {
            "name": "p",
            "events": {"format": "table", "tables": [table]},
            "cohort": self.cohort or {"kind": "labels", "path": str(folder / "rows")},
            "features": {"w": windowed(["2d", "5d", "all"], ["count", "sum", "max", "last"])},
            "partitions": 4,
        } | more

    def run(self, project=None, **more):
        return (project or self.project).run_spec(self.pipeline(**more))


def outcome_of(result):
    """All that a user can see of a version, however it is laid out."""
    summary = result.summary()
    del summary["events"]["segments"]
    return {
        "summary": {step: summary[step] for step in ("events", "cohort", "features")},
        "events": pl.concat(result.events.batches()).rows(),
        "rows": result.features.rows().rows(),
        "columns": result.features.columns.rows(),
        "cells": cells_of(result.features),
    }
