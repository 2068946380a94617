"""A family in one file outside the package."""

import json
import shutil

import pytest

import ehrscale
from ehrscale.errors import SpecError
from tests.support import REPOSITORY, cells_of, day, examples

EXAMPLE = REPOSITORY / "examples/jumps.py"
SMALL = {"events.subjects": 400, "model.rounds": 5}
CARELESS = """
from typing import Literal
import numpy as np
from ehrscale.features import Cells, Family, Measure

class Careless(Family):
    kind: Literal["careless"] = "careless"
    window_names = property(lambda self: ["all"])
    measures = property(lambda self: [Measure("events")])

    def extract(self, history, state):
        rows = np.arange(len(history.rows.time))
        counts = history.rows.stop - history.rows.start
        yield Cells.of(rows, rows * 0, counts, history.codes, self.window_names)
"""
LEARNING = """
from typing import Literal
import polars as pl
from ehrscale.features import Cells, Measure, OfSeries, Window

def training_values(family, sample):
    return pl.concat(pl.Series(series.value) for series in family.series(sample.history))

class Centred(OfSeries):
    kind: Literal["centred"] = "centred"
    lookback: Window = "all"
    measures = property(lambda self: [Measure("last")])

    def fit(self, training):
        values = training.reduce(lambda sample: training_values(self, sample), pl.concat)
        return {"mean": values.to_frame().mean()}

    def extract(self, history, state):
        for series in self.series(history):
            last = series.value[series.edges[1:] - 1] - state["mean"].item()
            yield Cells.of(series.row, series.code, last, history.codes, self.window_names)
"""


@pytest.fixture
def patients(project):
    values = [(1, day(n), "K", value) for n, value in enumerate([4, 6, 5.5, 1, 99])]
    late = 1, day(2, 1), "K", 50, day(9)
    project.events(*values, late, (2, day(0), "K", 3), (3, day(0), "K", 1000))
    project.labels((1, day(3)), (2, day(3), "train", True), (3, day(3), "held_out"))
    return project


def test_the_manual_shows_the_example_as_it_is():
    assert examples("docs/own-family.md", "py") == [EXAMPLE.read_text()]


def test_values_by_hand_and_an_edit_is_noticed(patients):
    path = shutil.copy(EXAMPLE, patients.folder)

    def rise_and_fall():
        table = patients.table({"kind": "jumps"}, plugins=path)
        return table["w/K/365d/rise"], table["w/K/365d/fall"]

    assert rise_and_fall() == ([2, None, None], [4.5, None, None])
    patients.write("jumps.py", EXAMPLE.read_text().replace("steps.max(), 0", "steps.max(), 3"))
    assert rise_and_fall()[0][0] == 3
    shutil.copy(EXAMPLE, patients.folder)
    assert rise_and_fall()[0][0] == 2


def test_through_the_cli(project):
    settings = [f"--set={key}={value}" for key, value in SMALL.items()]
    ran = project.cli("run", EXAMPLE.with_suffix(".yaml"), *settings, "--json")
    assert json.loads(ran.stdout)["features"]["labs"]["columns"] > 10
    # A store never makes a command run code.
    assert "--plugin" in project.cli("report", "jumps", "-o", "page.html").stderr
    assert project.cli("predict", "jumps").stdout.count("\n") == 401
    project.cli("report", "jumps", "-o", "page.html", "--plugin", EXAMPLE)
    assert ": rise, all" in (project.folder / "page.html").read_text()


def test_it_travels_to_a_cluster(project, scheduler):
    pipeline, options = EXAMPLE.with_suffix(".yaml"), {"overrides": SMALL, "until": "features"}
    elsewhere = ehrscale.Store(project.folder / "elsewhere")
    ehrscale.submit(pipeline, store=elsewhere, scheduler=scheduler, **options).wait(120)
    here = project.run_spec(pipeline, **options)
    assert cells_of(elsewhere.features("jumps")) == cells_of(here.features)


def test_a_family_that_learns_sees_only_training_rows(patients):
    result = patients.run({"kind": "centred"}, plugins=patients.write("c.py", LEARNING))
    mean = (4 + 6 + 5.5 + 1 + 3) / 5
    assert result.features.to_numpy().ravel() == pytest.approx([1 - mean, 3 - mean, 1000 - mean])
    fresh = result.features.compute([{"time": day(0), "code": "K", "numeric_value": 10}], day(1))
    assert fresh["w/K/all/last"][0] == pytest.approx(10 - mean)


def test_a_family_that_reads_the_future_is_refused(patients):
    with pytest.raises(SpecError, match=r"features\.w: .* events after the prediction time"):
        patients.run({"kind": "careless"}, plugins=patients.write("c.py", CARELESS))


@pytest.mark.parametrize(
    ("name", "message"),
    [("c.py", r"c\.py, line 2: NameError"), ("absent.py", "No such file"), ("absent", "No module")],
)
def test_a_plugin_that_does_not_load(patients, name, message, monkeypatch):
    monkeypatch.chdir(patients.write("c.py", "\nundefined").parent)
    with pytest.raises(SpecError, match=message):
        patients.run(plugins=name)
