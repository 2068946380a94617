import pytest

import ehrscale
from ehrscale.core.errors import SpecError
from ehrscale.pipeline.file import load_pipeline, load_spec, parse_overrides
from ehrscale.studies.spec import Study
from tests.support import REPOSITORY, command, synthetic

GOOD = """\
name: p
events: {format: meds, path: data}
cohort: {kind: labels}
features:
  w:
    kind: windowed
    codes: [250.00, 007, no]
    windows: [7d]
model: {kind: xgboost}
"""


def test_codes_stay_text_and_paths_start_at_the_file(project):
    pipeline = load_pipeline(project.write("sub/p.yaml", GOOD))
    assert pipeline.features["w"].codes == ("250.00", "007", "no")
    assert pipeline.events.path == str(project.folder / "sub/data")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("windows:", "windws:", "line 8: features.w.windws: unknown key.*Did you mean 'windows'"),
        ("model:", "modle:", "line 9: modle: .*Did you mean 'model'"),
        ("[7d]", "[7x]", "line 8: features.w.windows.0: '7x' is not a duration"),
        ("[7d]", "[7]", "a number and a unit|positive number and a unit"),
        ("[7d]", "[-7d]", "not a duration"),
        ("[7d]", "[0d]", "out of range"),
        ("[7d]", "[6m]", "ambiguous"),
        ("[7d]", "[]", "empty"),
        ("windows: [7d]", "aggregations: [avg, maen]", "Did you mean 'mean'"),
        ("windows: [7d]", "lookback: 7d", "go together"),
        ("windows: [7d]", "lookback: 7d\n    step: 2d", "whole number of steps"),
        ("windows: [7d]", "windows: [7d]\n    bins: [1d]", "only one of"),
        ("windows: [7d]", "windows: [7d]\n    windows: [1d]", "line 9: 'windows' is given twice"),
        ("kind: windowed", "kind: window", "line 6: .*Did you mean 'windowed'"),
        ("format: meds, ", "", "'format' is missing"),
        (", path: data", "", "events.path: this key is missing"),
        ("name: p", "name: ../p", "not a valid name"),
        ("cohort: {kind: labels}\n", "", "needs a `cohort`"),
        ("{kind: xgboost}", "xgboost", "line 9: model: this needs keys"),
        ("{kind: xgboost}", "{kind: xgboost, max_depth: deep}", "valid integer.*not 'deep'"),
        ("250.00", "*LAB", "in quotes"),
        ("path: data", "path: 's3://me:hunter2@bucket/x'", "password"),
        ("name: p", "name: &a [*a]", "nested"),
        ("name: p", "name: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (GOOD, "", "is no pipeline"),
    ],
)
def test_a_mistake_is_named(project, old, new, message):
    with pytest.raises(SpecError, match=message) as caught:
        load_pipeline(project.write("p.yaml", GOOD.replace(old, new)))
    assert "hunter2" not in str(caught.value)


def test_overrides(project):
    path = project.write("p.yaml", GOOD)
    settings = ["features.w.windows=[1d, all]", "features.w.codes=*A", "model=null"]
    pipeline = load_pipeline(path, parse_overrides(settings))
    assert pipeline.features["w"].windows == ("1d", "all")
    assert (pipeline.features["w"].codes, pipeline.model) == (("*A",), None)
    with pytest.raises(SpecError, match=r"--set: events.pth: .*'path'"):
        load_pipeline(path, {"events.pth": "x"})


def test_a_typed_spec_explains_a_mistake_too():
    with pytest.raises(SpecError, match=r"Windowed: windows\.0: '7x' is not a duration"):
        ehrscale.Windowed(windows=["7x"])


def test_typed_specs_equal_the_file(project):
    typed = ehrscale.Pipeline(
        name="p",
        events=ehrscale.Meds(path=project.folder / "data"),
        cohort=ehrscale.Labels(),
        features={"w": ehrscale.Windowed(codes=["250.00", "007", "no"], windows=["7d"])},
        model=ehrscale.XGBoost(),
    )
    assert typed == load_pipeline(project.write("p.yaml", GOOD))
    assert load_pipeline(typed, {"name": "q"}) == typed.model_copy(update={"name": "q"})


@pytest.mark.parametrize("path", sorted((REPOSITORY / "pipelines").glob("*.yaml")), ids=str)
def test_shipped_pipelines_are_valid(path):
    if path.stem.startswith("study_"):
        assert {c.pipeline.name for c in load_spec(Study, path).candidates()} == {path.stem}
    else:
        assert load_pipeline(path).name == path.stem


@pytest.mark.slow
def test_one_spec_has_one_fingerprint_in_every_process(project):
    path = project.save(synthetic(50))
    project.run_spec(path)
    assert "p@1 is unchanged" in command("run", path, "--store", project.store.url).stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_a_pipeline_as_windows_saves_it_and_people_type_it(project, encoding):
    project.write("données.csv", "subject_id,time,code\n1,2024-01-01,A\n")
    text = "# Étude\r\n\r\nName: p\r\nEvents:\r\n  Format: Table\r\n  Max Bad Rows: 0\r\n"
    text += "  tables: [{Path: données.csv}]\r\n"
    result = project.run_spec(project.write("p.yaml", text.encode(encoding)))
    assert result.manifest.events.rows == 1
