"""A store that release 0.1.0 wrote with every family and learner gives the values that it gave."""

import zipfile
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ehrscale

FIXTURE = Path(__file__).parent / "every_kind"
with zipfile.ZipFile(FIXTURE / "store.zip") as listed:
    MODELS = [Path(name).name.split(".")[0] for name in listed.namelist() if ".score." in name]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("every_kind")
    with zipfile.ZipFile(FIXTURE / "store.zip") as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture
def store(folder):
    ehrscale.load_plugin(FIXTURE / "jumps.py")
    return ehrscale.Store(folder / "store")


@pytest.fixture
def expected(folder):
    return lambda name: pl.read_parquet(folder / f"expected/{name}.parquet")


def test_it_opens_whole(store):
    assert {version["name"] for version in store.ls()} == {*MODELS, "study"}
    assert len(MODELS) == 20
    assert store.verify().faults == store.gc(dry_run=True).parts == []


def test_every_family_gives_its_stored_and_its_fresh_values(store, expected):
    features, fresh = store.features("families"), expected("fresh_events")
    assert features.columns["block"].n_unique() == 8
    stored = features.select(subjects=range(50)).to_polars(long=True)
    assert_frame_equal(stored, expected("features"), check_exact=True)
    computed = features.compute(fresh, fresh["time"].max())
    assert_frame_equal(computed, expected("computed"), check_exact=True)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_predicts_scores_and_reports(store, expected, name):
    model, fresh = store.model(name), expected("fresh_events")
    assert_frame_equal(model.predict(split="held_out"), expected(f"{name}.predict"))
    assert_frame_equal(model.score(fresh, fresh["time"].max()), expected(f"{name}.score"))
    assert store.describe(name)["lineage"]
    assert name in store.report(name)


def test_the_study_gives_its_table_and_its_report(store, expected):
    table = expected("study")
    assert_frame_equal(store.study("study").table().select(table.columns), table)
    assert "logistic" in store.report("study")
