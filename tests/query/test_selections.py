import random
import shutil
import subprocess
from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import psutil
import pytest
from scipy.io import mmread

from ehrscale.core.errors import DataError, SpecError
from ehrscale.store import cells
from ehrscale.store.files import Files
from tests.support import Project, day, examples, synthetic, windowed


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("visits"))
    events = {"format": "synthetic", "subjects": 120, "predictions": "visit"}
    project.features = project.run_spec(synthetic(events=events, partitions=4)).features
    return project


def test_time_range_and_block(visits):
    whole, time = visits.features.to_polars(), pl.col("prediction_time")
    last = whole["prediction_time"].sort()[900].date()
    chosen = visits.features.select(start="2015-01-01", end=last, blocks="who").to_polars()
    expected = whole.filter(time.dt.date().is_between(date(2015, 1, 1), last))
    assert chosen.equals(expected.select(*whole.columns[:4], "^who/.*$"))
    with pytest.raises(SpecError, match="start: give a time"):
        visits.features.select(start="yesterday")
    with pytest.raises(SpecError, match="without a UTC offset"):
        visits.features.select(end=datetime(2015, 1, 1, tzinfo=UTC))


def test_a_query_reads_only_what_it_needs(project, monkeypatch):
    monkeypatch.setattr(cells, "_ENTRIES_PER_CHUNK", 2000)
    block = windowed(["30d", "all"], ["count", "sum", "min", "max", "std"], codes="LAB*")
    result = project.run_spec(synthetic(4000, features={"a": block, "b": windowed()}, partitions=4))
    read, sizes = Files.read_ranges, {}

    def spy(self, path, *span):
        content = read(self, path, *span)
        if path.startswith("parts/features"):
            sizes[path] = sizes.get(path, 0) + sum(map(len, content))
        return content

    def bytes_for(**selection):
        sizes.clear()
        result.features.select(blocks="a", **selection).to_scipy()
        assert sizes.keys() <= {part.path for part in result.manifest.features["a"].stored_parts()}
        return sum(sizes.values())

    monkeypatch.setattr(Files, "read_ranges", spy)
    everything = bytes_for()
    assert bytes_for(subjects=5) < everything / 20
    assert bytes_for(start="2100-01-01") == 0


def test_point_in_time_lookup_against_a_search(visits):
    stored, draw = visits.features.to_polars(), random.Random(0)
    shifts = [timedelta(0), timedelta(microseconds=-1), timedelta(days=90), timedelta(days=-4000)]
    asked = [(s, t + draw.choice(shifts)) for s, t in draw.choices(stored[:, :2].rows(), k=300)]
    asked += [asked[0], (999, day(1))]
    answers = visits.features.at(pl.DataFrame(asked, ["subject_id", "time"], orient="row"))
    assert answers.columns == ["subject_id", "time", "prediction_time", *stored.columns[4:]]
    rows = stored.drop("label", "split").rows()
    for (subject, time), answer in zip(asked, answers.rows(), strict=True):
        earlier = [row[1:] for row in rows if row[0] == subject and row[1] <= time]
        latest = max(earlier, key=lambda row: row[0], default=(None,) * (len(rows[0]) - 1))
        assert answer == (subject, time, *latest)


def test_lookup_from_a_file_and_from_pandas(visits):
    path = visits.write("asked.csv", "Subject ID;Time\n5;31.12.2030\n3;01.01.1990\n")
    done = visits.cli("query", "p", "--at", path, "--features", "who/age")
    first, second = done.stdout.splitlines()[1:]
    assert (first.split(",")[0], second) == ("5", "3,1990-01-01T00:00:00,,")
    frame = pl.DataFrame({"subject_id": ["5"], "time": [datetime(2030, 12, 31)]}).to_pandas()
    assert visits.features.at(frame)["who/age"][0] == pytest.approx(float(first.split(",")[3]))
    assert visits.features.at(frame[:0]).shape == (0, 3 + len(visits.features.columns))
    with pytest.raises(DataError, match="leading zeros"):
        visits.features.at({"subject_id": ["005"], "time": ["2030-01-01"]})
    with pytest.raises(DataError, match="line 1"):
        visits.features.at({"subject_id": [5], "time": ["2030-02-30"]})


def test_a_dense_export_that_cannot_fit_is_refused(visits, monkeypatch):
    little = psutil.virtual_memory()._replace(available=100_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    for export in (visits.features.to_numpy, visits.features.to_pandas):
        with pytest.raises(SpecError, match="to_scipy"):
            export()
    assert visits.features.to_scipy().nnz


@pytest.fixture
def exported(project):
    project.events(("007", day(1), "urine", 0), ("p3", day(1), "urine", 0.1))
    project.labels(("007", day(2)), ("p2", day(2)), ("p3", day(2)))
    project.run(windowed("all", ["last", "count"]))
    assert project.cli("query", "p", "--sparse", "out").returncode == 0
    return project.folder / "out"


def test_the_sparse_export_keeps_zero_and_missing_apart(exported):
    values, filled = (
        mmread(exported / name, spmatrix=False).toarray() for name in ("values.mtx", "filled.mtx")
    )
    empty = pl.read_csv(exported / "columns.csv")["empty"].to_numpy()
    dense = np.where(filled, values, empty).astype(np.float32)
    np.testing.assert_array_equal(dense, np.float32([[0, 1], [np.nan, 0], [0.1, 1]]))


@pytest.mark.skipif(not shutil.which("Rscript"), reason="Rscript is not on the PATH")
def test_r_reads_the_sparse_export_as_the_manual_says(exported):
    (script,) = examples("docs/queries.md", "r")
    script += "cat(rows$subject_id, colnames(dense), signif(dense, 6))"
    printed = subprocess.check_output(["Rscript", "-e", script], cwd=exported.parent, text=True)
    assert printed == "007 p2 p3 w/urine/all/last w/urine/all/count 0 NA 0.1 1 0 1"
