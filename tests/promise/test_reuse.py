"""After any history of edits to files, options and code, a store gives what a clean one does."""

import importlib
import json
import os
import random
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ehrscale
from ehrscale.core.errors import SpecError, StoreError
from ehrscale.core.source_code import PLUGIN_SOURCES, code_fingerprint
from ehrscale.store import keys
from ehrscale.store.keys import reuse_key
from tests.promise import reuse_step
from tests.support import REPOSITORY, day, synthetic, windowed

SUBJECTS = 80
FAMILY = """
from typing import Literal
from ehrscale.features import Cells, Measure, OfSeries
{imports}

class Scaled(OfSeries):
    kind: Literal["scaled"] = "scaled"
    lookback: str = "all"
    measures = property(lambda self: [Measure("first")])

    def extract(self, history, state):
        for series in self.series(history):
            first = series.value[series.edges[:-1]] * {factor}
            yield Cells.of(series.row, series.code, first, history.codes, self.window_names)
"""
LEARNER = """
from typing import Literal
from ehrscale import XGBoost

class Shortened(XGBoost):
    kind: Literal["shortened"] = "shortened"

    def choose_columns(self, columns):
        return super().choose_columns(columns)[{skipped}:]
"""
# Each of these is added to the end of a module, and changes what that computes.
EDITS_TO_EHRSCALE = {
    "kernels/expansion.py": """
unedited = expand_events
def expand_events(*arguments):
    original, code, value, start, stop = unedited(*arguments)
    return original, code, value + np.float32(1), start, stop
""",
    "core/durations.py": """
unedited = microseconds
def microseconds(text):
    return unedited(text) // 2
""",
    "sources/parsing/values.py": """
unedited = subject_ids
def subject_ids(rows):
    return unedited(rows) + 1000
""",
    "core/subjects.py": """
unedited = subject_draws
def subject_draws(ids, seed):
    return unedited(ids, seed + 1)
""",
}
EDITS_TO_INPUTS = [
    "a value", "a new file", "a label", "a prediction time", "a parent", "a description",
    "a window", "the choice of codes", "the splits", "a setting of the model", "the partitions",
    "the plugin's family", "the plugin's learner",
]  # fmt: skip
UNSEEN_EDITS = {"the partitions"}  # No result depends on these.


def write_project(project, edits):
    """Write the files as they stand with these edits, and return the pipeline's."""

    def choose(edit, before, after):
        return after if edit in edits else before

    values = np.random.default_rng(0).normal(size=(SUBJECTS, 3)).round(2)
    values[0, 0] = choose("a value", 1, 9)
    header = "subject_id,time,code,numeric_value\n"
    events = [
        f"{subject},{day(when)},{code},{values[subject, number]}\n"
        for subject in range(SUBJECTS)
        for number, (when, code) in enumerate([(2, "K"), (16, "CL"), (19, "K")])
    ]
    project.write("events/a.csv", header + "".join(events))
    extra = project.write("events/b.csv", f"{header}4,{day(18)},K,7\n")
    if "a new file" not in edits:
        extra.unlink()
    labels = [[subject, day(20), values[subject, 2] > 0] for subject in range(SUBJECTS)]
    labels[1][2] = choose("a label", True, False)
    labels[2][1] = choose("a prediction time", day(20), day(17))
    lines = [
        "subject_id,prediction_time,boolean_value",
        *(",".join(map(str, row)) for row in labels),
    ]
    project.write("labels.csv", "\n".join(lines))
    parents = project.write("parents.csv", f"code,parent\nK,{choose('a parent', 'salt', 'ion')}\n")
    names = f"code,description\nK,{choose('a description', 'potassium', 'kalium')}\n"
    family = FAMILY.format(imports="", factor=choose("the plugin's family", 2, 3))
    learner = LEARNER.format(skipped=choose("the plugin's learner", 0, 4))
    pipeline = project.pipeline(
        table={},
        events={"dictionaries": {"path": str(project.write("names.csv", names))}},
        cohort={"seed": choose("the splits", 0, 1)},
        plugins=[str(project.write("family.py", family)), str(project.write("model.py", learner))],
        features={
            "w": windowed(choose("a window", "7d", "30d"), ["last", "count"])
            | {
                "hierarchy": {"path": str(parents)},
                "max_codes": choose("the choice of codes", 3, 2),
            },
            "learned": {"kind": "weighted", "weights": "learned", "trees": 2},
            "own": {"kind": "scaled"},
        },
        model={"kind": "shortened", "rounds": 3, "early_stopping": None}
        | {"learning_rate": choose("a setting of the model", 0.1, 0.5)},
        partitions=choose("the partitions", 1, 2),
    )
    return project.save(pipeline)


def walk(project, names, seed, run):
    """Make each edit and undo it, in a random order, with a `gc` now and then."""
    draws = random.Random(seed)
    steps = draws.sample(names * 2, 2 * len(names))
    edits, seen = set(), set()
    _, before = run(edits)
    for step in steps:
        edits ^= {step}
        if draws.random() < 0.15:
            project.store.gc()
        reused, clean = run(edits)
        assert reused == clean, f"stale after {step}"
        if clean != before:
            seen.add(step)
        before = clean
    assert seen == set(names) - UNSEEN_EDITS  # Or else an edit would prove nothing.


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_edits_to_files_options_and_plugins(project, seed):
    def run(edits):
        return reuse_step.reused_and_clean(write_project(project, edits), project.store)

    walk(project, EDITS_TO_INPUTS, seed, run)


@pytest.fixture
def python(project):
    """Runs Python in the project's folder, where its files and any copy of ehrscale come first."""

    def run(*arguments, **environment):
        settings = {"PYTHONPATH": str(project.folder), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=project.folder,
            env=os.environ | settings | environment,
            stdout=subprocess.PIPE,
            check=True,
            text=True,
        ).stdout

    return run


def copy_of_ehrscale(project, edits):
    package = Path(ehrscale.__file__).parent
    copy = project.folder / "ehrscale"
    shutil.copytree(package, copy, dirs_exist_ok=True)  # With the kernels that are compiled.
    for module, addition in edits.items():
        (copy / module).write_text((package / module).read_text() + addition)


@pytest.mark.slow
def test_edits_to_kernels_and_the_rest_of_ehrscale_among_them(project, python):
    def run(edits):
        copy_of_ehrscale(project, {m: text for m, text in EDITS_TO_EHRSCALE.items() if m in edits})
        arguments = reuse_step.__file__, write_project(project, edits), project.store.url
        return json.loads(python(*arguments))

    walk(project, [*EDITS_TO_EHRSCALE, "a new file", "a label", "the plugin's family"], 2, run)


@pytest.mark.slow
def test_c1_a_block_depends_on_every_kernel_that_it_imports(project, python):
    script = """
from ehrscale import Patterns, Windowed
from ehrscale.features.compatibility import extraction_key
print(extraction_key(Windowed()), extraction_key(Patterns(lookback="4d", step="1d")))
"""

    def after_editing(*modules):
        copy_of_ehrscale(project, dict.fromkeys(modules, "EDITED = True\n"))
        return python("-c", script).split()

    before = after_editing()
    for module, are_stale in {
        "kernels/expansion.py": [True, True],
        "kernels/windows.py": [True, True],
        "kernels/mining.py": [False, True],
        "report/page.py": [False, False],
    }.items():
        assert [
            old != new for old, new in zip(before, after_editing(module), strict=True)
        ] == are_stale


def test_c1_a_compiled_kernel_follows_its_helper_in_another_file(project, python):
    imports = "from ehrscale.kernels.jit import inlined, kernel\n"
    project.write(
        "outer.py", f"{imports}from inner import inner\n@kernel\ndef outer(): return inner()"
    )
    path = os.pathsep.join([str(project.folder), str(REPOSITORY)])
    for value in "12":
        project.write("inner.py", f"{imports}@inlined\ndef inner(): return {value}")
        assert python("-c", "import outer; print(outer.outer())", PYTHONPATH=path).strip() == value


@pytest.fixture
def small(project):
    project.events(*[(subject, day(1), "K", subject) for subject in range(1, 4)])
    project.labels(*[(subject, day(5)) for subject in range(1, 4)])
    return project


def test_c1_a_plugin_depends_on_the_modules_that_it_imports(small, monkeypatch, request):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    small.write("lib/team_tools/__init__.py", "")
    small.write(
        "lib/team_tools/scale.py", "lazy from . import factors\ndef get(): return factors.K"
    )
    small.write("lib/team_tools/factors.py", "K = 2")
    monkeypatch.syspath_prepend(small.folder / "lib")
    source = FAMILY.format(imports="import team_tools.scale as scale", factor="scale.get()")
    plugin = small.write("family.py", source)
    # A cluster is sent every loaded plugin, and a later test's could not import these modules.
    request.addfinalizer(partial(PLUGIN_SOURCES.pop, ehrscale.load_plugin(plugin)))

    def values():
        return small.table({"kind": "scaled"}, plugins=plugin)["w/K/all/first"]

    assert values() == [2, 4, 6]
    small.write("lib/team_tools/factors.py", "K = 3")
    assert values() == [2, 4, 6]  # Python still runs the module that it loaded.
    importlib.reload(sys.modules["team_tools.factors"])
    assert values() == [3, 6, 9]


def test_a_reworded_plugin_still_scores_and_a_changed_one_does_not(small):
    def load(factor):
        return ehrscale.load_plugin(small.write("f.py", FAMILY.format(imports="", factor=factor)))

    def compute():
        events = [{"time": day(1), "code": "K", "numeric_value": 5}]
        return small.store.features("p").compute(events, day(5))["w/K/all/first"][0]

    load(2)
    small.run({"kind": "scaled"})
    load("(1 + 1)  # Twice as much.")
    assert compute() == 10
    for changed in ("3", "2 * (series.value[series.edges[:-1]] < 3)"):
        load(changed)
        with pytest.raises(StoreError, match="gives other values"):
            compute()


def test_a_class_without_a_source_file_is_refused():
    typed_in = type("Typed", (), {"__module__": "a_notebook"})
    with pytest.raises(SpecError, match="Typed has no source file"):
        reuse_key(code_fingerprint, typed_in)


def test_c2_a_default_that_is_given_outright_is_not_tuned(project):
    def tuned(**model):
        pipeline = synthetic(model={"kind": "xgboost", "rounds": 3, "tune": 20, **model})
        return project.run_spec(pipeline).manifest.model.tuned

    assert "max_depth" in tuned()
    assert "max_depth" not in tuned(max_depth=ehrscale.XGBoost().max_depth)


def test_c3_new_labels_and_splits_compute_no_cell(small):
    small.run(partitions=2)
    before = small.parts("features")
    small.labels((1, day(5), "train", True), (2, day(5), "held_out", True), (3, day(5)))
    assert small.run(partitions=2).features.rows()["label"].to_list() == [True, True, False]
    assert small.parts("features") == before


def test_a_key_follows_the_libraries_that_its_code_imports(monkeypatch):
    def all_keys():
        return [reuse_key(reuse_key, kind) for kind in (ehrscale.Network, ehrscale.Windowed)]

    of_network, of_windowed = all_keys()
    installed = keys._version_of
    monkeypatch.setattr(keys, "_version_of", lambda name: "0" if name == "jax" else installed(name))
    assert all_keys()[0] != of_network
    assert all_keys()[1] == of_windowed


def test_a_plugin_depends_on_the_class_that_it_extends(project, python):
    project.write("shortened.py", LEARNER.format(skipped=0))
    script = """
from ehrscale.store.keys import reuse_key
from shortened import Shortened
print(reuse_key(reuse_key, Shortened))
"""
    copy_of_ehrscale(project, {})
    before = python("-c", script)
    copy_of_ehrscale(project, {"models/learners/boosting.py": "EDITED = True\n"})
    assert python("-c", script) != before


def test_a_module_that_changes_under_a_process_leaves_nothing_stale(small, python):
    small.write("factors.py", "K = 2")
    plugin = small.write("family.py", FAMILY.format(imports="from factors import K", factor="K"))
    pipeline = small.save(small.pipeline({"kind": "scaled"}, plugins=str(plugin)))
    start = f"""
import importlib, pathlib, ehrscale, factors
def run():
    result = ehrscale.run({str(pipeline)!r}, store="store", progress=False)
    print(result.features.to_numpy().min())
"""
    edits = """
pathlib.Path("factors.py").write_text("K = 30")
run()
pathlib.Path("factors.py").write_text("K = 400")
importlib.reload(factors)
run()
pathlib.Path("factors.py").write_text("K = 30")
"""
    assert python("-c", start + edits).split() == ["2.0", "400.0"]
    assert python("-c", start + "run()").split() == ["30.0"]
