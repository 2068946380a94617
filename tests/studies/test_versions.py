"""A study's version is of its own kind, and its name still serves every command."""

import json
from pathlib import Path

import pytest

import ehrscale
from ehrscale.core.errors import StoreError
from ehrscale.store.manifest import StudyManifest
from tests.support import synthetic


def compare(project):
    pipeline = synthetic(model={"kind": "logistic"})
    study = {"name": "p", "pipeline": pipeline, "across": {"events.subjects": [80, 120]}}
    return ehrscale.compare(study | {"folds": 2}, store=project.store, progress=False)


def test_a_studys_name_stands_for_its_first_data_set(project):
    study = compare(project)
    store = project.store
    assert isinstance(study.manifest, StudyManifest)
    assert [events.subjects for events in study.manifest.all_events] == [80, 120]
    assert store.describe("p")["is_study"]
    assert store.describe("p")["events"]["subjects"] == 80
    assert not store.events("p").profile().is_empty()
    assert store.set_aside("p").is_empty()
    assert all(store.diff("p", "p").identical.values())
    assert store.ls(subject=119)
    with pytest.raises(StoreError, match="p@1 has no model"):
        store.model("p")


def test_a_study_and_a_pipeline_can_share_a_name_and_have_the_same_stored_keys(project):
    compare(project)
    assert project.run_spec(synthetic(80), until="cohort").version == 2
    with pytest.raises(StoreError, match="p@2 is no study"):
        project.store.study("p")
    assert compare(project).manifest.version == 3

    folder = Path(project.store.url) / "versions/p"
    study, pipeline = (json.loads((folder / f"{number}.json").read_text()) for number in (1, 2))
    assert list(study) == list(pipeline)
    assert pipeline["study"] is None
    first = study["study"]["datasets"][0]
    assert (study["events"], study["cohort"]) == (first["events"], first["cohort"])
