"""A new kind of cohort, and a new source, are one module each."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from ehrscale.core.errors import DataError
from tests.support import Project, cohort_of, day, windowed

NEW_COHORT = '''
from typing import Literal

import polars as pl

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.base import Cohort
from ehrscale.cohorts.inputs import CohortSetup, Coverage
from ehrscale.core.errors import DataError


def latest_time(timeline):
    return pl.DataFrame({"time": timeline.clinical.time}).max()


class DaysUnseen(Cohort):
    """At a subject's last event: how many days are left until anybody's last event?"""

    kind: Literal["days_unseen"] = "days_unseen"
    min_rows: int = 1

    def set_up(self, source):
        end = source.scan(latest_time, pl.concat, lambda times: times["time"].max())
        return CohortSetup("number", coverage=Coverage(end=end))

    def find_rows(self, partition, setup):
        timeline = partition.timeline
        last = pl.Series(timeline.clinical.last_ever(timeline.subjects_of(timeline.ids)))
        rows = timeline.ids.to_frame().with_columns(
            prediction_time=last.cast(pl.Datetime("us")),
            label=(setup.coverage.end - last) / 86_400e6,
            label_end=pl.lit(setup.coverage.end).cast(pl.Datetime("us")),
        )
        candidates = Candidates("subjects", rows)
        candidates.drop("seen at the end", pl.col("label") == 0)
        return candidates

    def check_counts(self, attrition, positives):
        if attrition[-1].rows < self.min_rows:
            raise DataError("Too few rows.")
'''

NEW_SOURCE = '''
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import polars as pl

from ehrscale.core.schema import EVENT_COLUMNS, conform
from ehrscale.core.spec import Location
from ehrscale.sources.base import Piece, Reader, Source, SourceTable
from ehrscale.sources.batches import RowBatch


@dataclass(frozen=True)
class DiaryReader(Reader):
    def read(self, piece, reading):
        lines = [line.split() for line in Path(piece.url).read_text().splitlines()]
        rows = pl.DataFrame(lines, ["time", "code"], orient="row").with_columns(
            pl.col("time").str.to_datetime(), subject_id=pl.lit(int(Path(piece.url).stem), pl.Int64)
        )
        yield RowBatch(conform(rows, EVENT_COLUMNS), zoned={False})


class Diaries(Source):
    """A text file for each subject, with a time and a code on each line."""

    format: Literal["diaries"] = "diaries"
    path: Location

    def event_tables(self, withheld):
        pieces = [Piece.file(str(file)) for file in sorted(Path(self.path).iterdir())]
        return [SourceTable("diaries", pieces, DiaryReader(), self.max_bad_rows)]
'''


def run_and_read(folder, pipeline):
    project = Project(folder)
    result = project.run_spec(pipeline)
    record = result.manifest.cohort
    return {
        "label_type": record.label_type,
        "attrition": [(step.rule, step.rows) for step in record.attrition],
        "rows": cohort_of(project, result).rows(),
        "features": result.features.to_polars().sort("subject_id").to_dict(as_series=False),
    }


@pytest.fixture(scope="module")
def run_apart():
    """Run in another process, since a kind stays registered, and other tests list all kinds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda project, pipeline: pool.submit(run_and_read, project.folder, pipeline).result()


def test_a_new_kind_of_cohort(project, run_apart):
    project.events(
        (1, day(0), "WARD//a"), (1, day(2), "K"), (2, day(7), "WARD//b"), (3, day(10), "K")
    )
    cohort = {
        "kind": "days_unseen",
        "splits": {"train": 1},
        "attributes": {"ward": {"codes": "WARD//*"}},
    }
    pipeline = project.pipeline(
        plugins=str(project.write("unseen.py", NEW_COHORT)),
        features={"w": windowed()},
        partitions=4,
    )
    result = run_apart(project, pipeline | {"cohort": cohort})
    assert result["label_type"] == "number"
    assert result["attrition"] == [("subjects", 3), ("seen at the end", 2)]
    assert result["rows"] == [(1, day(2), 8, "train", "a"), (2, day(7), 3, "train", "b")]
    assert result["features"]["w/K/all/count"] == [1, 0]
    with pytest.raises(DataError, match="Too few rows"):
        run_apart(project, pipeline | {"cohort": cohort | {"min_rows": 3}})


def test_a_new_source(project, run_apart):
    project.write("diaries/1.txt", "2024-01-01T08:00 cough\n2024-01-02T08:00 cough\n")
    project.write("diaries/2.txt", "2024-01-01T08:00 fever\n2024-01-09T08:00 cough\n")
    project.labels((1, day(3)), (2, day(3)))
    pipeline = project.pipeline(plugins=str(project.write("diaries.py", NEW_SOURCE)))
    pipeline["events"] = {"format": "diaries", "path": str(project.folder / "diaries")}
    features = run_apart(project, pipeline)["features"]
    assert features["w/cough/all/count"] == [2, 0]
    assert features["w/fever/all/count"] == [0, 1]

    project.write("diaries/2.txt", "2024-01-01T08:00 fever\n2024-01-02T08:00 cough\n")
    assert run_apart(project, pipeline)["features"]["w/cough/all/count"] == [2, 1]
