"""A family in one file outside the package."""

import json
import shutil

import pytest

import ehrscale
from ehrscale.core.errors import SpecError, StoreError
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
LEARNING = REPOSITORY / "examples/centred.py"


@pytest.fixture
def patients(project):
    values = [(1, day(n), "K", value) for n, value in enumerate([4, 6, 5.5, 1, 99])]
    late = 1, day(2, 1), "K", 50, day(9)
    project.events(*values, late, (2, day(0), "K", 3), (3, day(0), "K", 1000))
    project.labels((1, day(3)), (2, day(3), "train", True), (3, day(3), "held_out"))
    return project


def test_the_manual_shows_the_example_as_it_is():
    assert examples("docs/own-family.md", "py") == [EXAMPLE.read_text(), LEARNING.read_text()]


def test_values_by_hand_and_an_edit_is_noticed(patients):
    path = shutil.copy(EXAMPLE, patients.folder)

    def rise_and_fall():
        table = patients.table({"kind": "jumps"}, plugins=path)
        return table["w/K/365d/rise"], table["w/K/365d/fall"]

    assert rise_and_fall() == ([2, None, None], [4.5, None, None])
    patients.write("jumps.py", EXAMPLE.read_text().replace("steps.max(), 0", "steps.max(), 3"))
    assert rise_and_fall()[0][0] == 3
    with pytest.raises(StoreError, match="has changed since p@1"):
        patients.store.features("p@1").compute([{"time": day(0), "code": "K"}], day(1))
    shutil.copy(EXAMPLE, patients.folder)
    assert rise_and_fall()[0][0] == 2


@pytest.mark.slow
def test_through_the_cli(project):
    # A report explains only a model that beats chance.
    enough = SMALL | {"events.subjects": 3000, "features.who.kind": "demographics"}
    settings = [f"--set={key}={value}" for key, value in enough.items()]
    ran = project.cli("run", EXAMPLE.with_suffix(".yaml"), *settings, "--json")
    assert json.loads(ran.stdout)["features"]["labs"]["columns"] > 10
    # A store never makes a command run code.
    assert "--plugin" in project.cli("report", "jumps", "-o", "page.html").stderr
    assert project.cli("predict", "jumps").stdout.count("\n") == 3001
    project.cli("report", "jumps", "-o", "page.html", "--plugin", EXAMPLE, "--min-count", 1)
    assert ": rise, all" in (project.folder / "page.html").read_text()


@pytest.mark.slow
def test_it_travels_to_a_cluster(project, scheduler):
    pipeline, options = EXAMPLE.with_suffix(".yaml"), {"overrides": SMALL, "until": "features"}
    elsewhere = ehrscale.Store(project.folder / "elsewhere")
    ehrscale.submit(pipeline, store=elsewhere, scheduler=scheduler, **options).wait(120)
    here = project.run_spec(pipeline, **options)
    assert cells_of(elsewhere.features("jumps")) == cells_of(here.features)


def test_a_family_that_learns_sees_only_training_rows(patients):
    result = patients.run({"kind": "centred"}, plugins=LEARNING)
    mean = (4 + 6 + 5.5 + 1 + 3) / 5
    assert result.features.to_numpy().ravel() == pytest.approx([1 - mean, 3 - mean, 1000 - mean])
    fresh = result.features.compute([{"time": day(0), "code": "K", "numeric_value": 10}], day(1))
    assert fresh["w/K/all/last"][0] == pytest.approx(10 - mean)


def test_a_family_that_reads_the_future_is_refused(patients):
    with pytest.raises(SpecError, match="change with events after the prediction time"):
        patients.run({"kind": "careless"}, plugins=patients.write("c.py", CARELESS))


@pytest.mark.parametrize(
    ("name", "message"),
    [("c.py", r"c\.py, line 2: NameError"), ("absent.py", "No such file"), ("absent", "No module")],
)
def test_a_plugin_that_does_not_load(patients, name, message, monkeypatch):
    monkeypatch.chdir(patients.write("c.py", "\nundefined").parent)
    with pytest.raises(SpecError, match=message):
        patients.run(plugins=name)


YIELD = "yield Cells.of(series.row, series.code, values, history.codes, self.window_names)"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("series.code, values,", "series.code, values[:1],", r"shape \(1, 3\) for 2 measures"),
        ("series.row, series.code", "series.row + 1, series.code", "a row outside 0 to 2"),
        ("series.row, series.code", "series.row * 0, series.code", "twice"),
        (YIELD, f"{YIELD}; {YIELD}", "goes back to an earlier row"),
        ("series.code, values,", "series.code, values * np.inf,", "infinite"),
        (YIELD, "yield values", "must yield `Cells"),
        ("series.edges,", "series.edge,", r"c\.py, line 22: AttributeError"),
        ("    @property\n", "", "put @property above"),
        ('Measure("fall")', '"fall"', "list of Measure"),
        ("def extract", "def extracts", "lacks extract"),
        ('Literal["slip"] = "slip"', "str", "A class of your own needs kind"),
        ('"slip"', '"windowed"', "is built in"),
    ],
)
def test_a_slip_in_a_family_is_named(patients, old, new, message):
    source = EXAMPLE.read_text().replace("@numba.njit(nogil=True)", "").replace('"jumps"', '"slip"')
    kind = f"slip{len(old)}_{len(new)}"  # An earlier case's class must not stand in.
    path = patients.write("c.py", source.replace(old, new).replace('"slip"', f'"{kind}"'))
    with pytest.raises(SpecError, match=message):
        patients.run({"kind": kind}, plugins=path)


def test_entries_may_come_in_any_order(patients):
    expected = cells_of(patients.run({"kind": "centred"}, plugins=LEARNING).features)
    backwards = "series.row[::-1], series.code[::-1], last[::-1]"
    source = LEARNING.read_text().replace("series.row, series.code, last", backwards)
    assert backwards in source
    found = patients.run({"kind": "centred"}, plugins=patients.write("c.py", source))
    assert cells_of(found.features) == expected
