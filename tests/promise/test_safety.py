"""Options that do nothing, files that must survive, and text that must not get out."""

import json
import os
import pickle
import re
import subprocess
import sys
import tomllib

import fsspec
import numpy as np
import polars as pl
import pytest
import skops.io
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import ehrscale
from ehrscale.core.errors import DataError, EhrscaleError, SpecError, StoreError
from ehrscale.features.families.discretisers import Discretiser
from tests.promise.helpers import long_table, omop
from tests.support import REPOSITORY, day, synthetic, windowed


@pytest.mark.parametrize(
    ("spec", "given"),
    [
        (ehrscale.Weighted, {"half_life": "7d"}),
        (ehrscale.Weighted, {"granularity": "time"}),
        (ehrscale.WeightedForest, {"weights": "learned", "half_life": "14d"}),
        (ehrscale.WeightedForest, {"weights": "learned", "types": {"a": "A*"}}),
        (ehrscale.Patterns, {"odds_above": 4}),
        (ehrscale.Symbolic, {"word_alphabet": 4}),
        (ehrscale.Autoencoder, {"noise": 0.1}),
        (Discretiser, {"method": "expert", "cuts": {"A": [1]}, "levels": 5}),
    ],
)
def test_an_option_with_no_effect_is_refused(spec, given):
    with pytest.raises(SpecError, match=f"{list(given)[-1]}: this has no effect without"):
        spec(**given)


def test_a_sheet_of_a_csv_is_refused(project):
    with pytest.raises(DataError, match="`sheet` would have no effect"):
        project.run_spec({"name": "p", "events": long_table(project, "1,2020-01-01,A", sheet="a")})


def test_the_transformer_refuses_strangers_and_takes_the_prediction_time(project):
    project.events((1, day(1), "A"), (1, day(5), "A"))
    project.labels((1, day(2)))
    step = ehrscale.FeatureTransformer(project.pipeline(), store=project.store)
    rows = {"subject_id": [1], "time": [day(9)], "prediction_time": [day(2)]}
    assert step.fit_transform(rows).tolist() == [[1]]
    with pytest.raises(DataError, match="No subject of X has any events"):
        step.transform(rows | {"subject_id": [2]})
    with pytest.raises(SpecError, match="both `time` and `prediction_time`"):
        project.run().features.at(rows)


@pytest.mark.parametrize("name", ["events/features.parquet", "pipeline.yaml"])
def test_an_export_joins_no_folder_of_shards_and_replaces_no_pipeline(project, name):
    project.events((1, day(1), "A"))
    project.labels((1, day(2)))
    project.run()
    with pytest.raises(SpecError, match="Name another"):
        project.store.check_output("p", project.folder / name)


def test_an_export_never_replaces_a_source(project):
    events = long_table(project, "1,2020-01-01,A")
    project.write("labels.csv", "subject_id,prediction_time,split\n1,2020-02-01,train")
    result = project.run_spec(project.pipeline() | {"events": events})
    other = omop(project, [1], concept="concept_id,concept_name\n1,One")
    project.run_spec({"name": "other", "events": other})
    (project.folder / "link.csv").symlink_to("events/a.csv")
    part = f"store/{result.manifest.cohort.parts[0].path}"
    before = {path: path.read_bytes() for path in project.folder.rglob("*") if path.is_file()}
    assert project.cli("query", "p", "--output", "events/a.csv").returncode == 2
    for name in (
        "events/a.csv",
        "link.csv",
        "labels.csv",
        "cdm/person.csv",
        "cdm/concept.csv",
        part,
    ):
        for export in (result.features.write, lambda path: project.store.report("p", path)):
            with pytest.raises(SpecError, match=r"Name another"):
                export(project.folder / name)
    assert before == {path: path.read_bytes() for path in before}
    for _ in range(2):
        assert result.features.write(project.folder / "cdm/features.csv") == 1


ON_A_FULL_DISK = """
import contextlib, os, sys
import ehrscale

def fill(name):
    with contextlib.suppress(OSError), open(f"{sys.argv[1]}/{name}", "wb", 0) as file:
        while True:
            file.write(bytes(4096))
    assert os.statvfs(sys.argv[1]).f_bavail == 0

store = ehrscale.Store(f"{sys.argv[1]}/store")
for seed in (0, 1):
    events = {"format": "synthetic", "subjects": 200, "seed": seed}
    ehrscale.run({"name": "p", "events": events}, store=store, progress=False)
fill("one")
store.drop("p@1")
fill("two")
assert store.gc().size > 0 and os.statvfs(sys.argv[1]).f_bavail > 0
assert [version["version"] for version in store.ls()] == [2] and not store.verify().faults
"""


def test_drop_and_gc_free_a_full_disk(tmp_path):
    own_mounts = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*own_mounts, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("this user cannot mount a small disk")
    script = 'mount -t tmpfs -o size=8m none "$1" && "$2" -c "$3" "$1"'
    arguments = tmp_path, sys.executable, ON_A_FULL_DISK
    subprocess.run([*own_mounts, "sh", "-c", script, "sh", *arguments], check=True)


def test_all_of_a_version_is_on_disk_before_it_appears(project, monkeypatch):
    flushed, fsync = {}, os.fsync  # By inode: its size when it was flushed, before any manifest.
    manifest = project.folder / "store/versions/p/1.json"

    def spy(descriptor):
        status = os.fstat(descriptor)
        fsync(descriptor)
        flushed.setdefault(manifest.exists(), {})[status.st_ino] = status.st_size

    monkeypatch.setattr(os, "fsync", spy)
    result = project.run_spec(synthetic(300, model={"kind": "xgboost", "rounds": 2}))
    parts = [project.folder / "store" / part.path for part in result.manifest.stored_parts()]
    for path in (*parts, manifest):
        assert flushed[False][path.stat().st_ino] == path.stat().st_size
    assert all(path.parent.stat().st_ino in flushed[False] for path in parts)
    assert manifest.parent.stat().st_ino in flushed[True]


def test_a_store_whose_create_overwrites_is_refused(bucket, monkeypatch):
    driver = type(fsspec.filesystem("s3"))
    put = driver._call_s3

    async def unconditional(self, method, *arguments, **options):
        options.pop("IfNoneMatch", None)
        return await put(self, method, *arguments, **options)

    monkeypatch.setattr(driver, "_call_s3", unconditional)
    store = ehrscale.Store(f"{bucket}/store")
    with pytest.raises(StoreError, match="conditional writes"):
        ehrscale.run(synthetic(5), store=store, progress=False)
    assert store.ls() == []


def test_every_dependency_has_a_lower_bound():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = [name for extra in project["optional-dependencies"].values() for name in extra]
    assert [name for name in project["dependencies"] + extras if ">=" not in name] == []


@pytest.mark.parametrize("row", ["Jane Roe,diabetes,insulin", "David,hypothyroid,No,No"])
def test_a_first_row_of_text_is_not_quoted(project, row):
    path = project.write("events/a.csv", f"{row}\n{row}\n")
    labelled = synthetic(5) | {"cohort": {"kind": "labels", "path": path}}
    for pipeline in (project.pipeline(table={}), labelled):
        with pytest.raises(DataError, match="no header") as caught:
            project.run_spec(pipeline)
        assert not any(cell in str(caught.value) for cell in row.split(",")[:2])


@pytest.mark.slow
def test_escape_codes_do_not_reach_the_terminal(project):
    code = "A\x1b]0;title\x07\x9b2J"
    project.events((1, day(1), code, 1))
    project.labels((1, day(2)))
    pipeline = project.pipeline()
    project.run_spec(pipeline, until="events")
    project.run_spec(pipeline)
    with pytest.raises(EhrscaleError) as caught:
        project.run(windowed(codes="B"))
    commands = ["describe", "p@1"], ["describe", "p", "--codes"], ["query", "p"]
    for text in (str(caught.value), *(project.cli(*command).stdout for command in commands)):
        assert r"A\x1b]0;title\x07\x9b2J" in text
        assert not re.search("[\x1b\x07\x9b]", text)
    piped = project.cli("query", "p", "--json").stdout
    assert not re.search("[\x1b\x07\x9b]", piped)
    assert f"w/{code}/all/count" in json.loads(piped)[0]
    project.store.features("p").write(project.folder / "out.parquet")
    assert f"w/{code}/all/count" in pl.read_parquet(project.folder / "out.parquet")


@pytest.mark.parametrize("function", [np.load, np.memmap, np.testing.runstring, pickle.loads])
def test_a_stored_estimator_cannot_name_any_function(project, monkeypatch, function):
    harmful = skops.io.dumps(make_pipeline(FunctionTransformer(function), LogisticRegression()))
    monkeypatch.setattr(skops.io, "dumps", lambda model: harmful)
    with pytest.raises(StoreError, match="could run any code"):
        project.run_spec(synthetic(200, model=ehrscale.Estimator(estimator=LogisticRegression())))


@pytest.mark.filterwarnings("ignore")
def test_a_stored_estimator_may_name_harmless_functions(project):
    steps = FunctionTransformer(np.tanh), FunctionTransformer(np.nan_to_num), SelectKBest(k=3)
    model = ehrscale.Estimator(estimator=make_pipeline(*steps, LogisticRegression()))
    assert len(project.run_spec(synthetic(200, model=model)).model.predict()) == 200
