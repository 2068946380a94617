"""Building on a colleague's events and features, and finding them."""

import json
import shutil

import polars as pl
import pytest

from ehrscale.core.errors import SpecError, StoreError
from tests.support import cells_of, day, synthetic, windowed

STORED = {"format": "stored", "version": "hospital"}


@pytest.fixture
def hospital(project):
    """Stored events whose source, with its splits, is gone."""
    project.events(*[(i, day(1), "K", i) for i in range(6)], name="events/data/0.parquet")
    splits = pl.DataFrame({"subject_id": range(6), "split": ["train"] * 4 + ["held_out"] * 2})
    project.write("events/metadata/subject_splits.parquet", splits)
    project.run(name="hospital")
    shutil.rmtree(project.folder / "events")
    return project


def on_stored(project, name, positive):
    rows = {"subject_id": range(6), "prediction_time": day(5)}
    labels = pl.DataFrame(rows).with_columns(boolean_value=pl.col("subject_id") == positive)
    cohort = {"kind": "labels", "path": str(project.write(f"{name}.parquet", labels))}
    features = {"w": windowed("all", "last")}
    return project.run_spec(
        {"name": name, "events": STORED, "cohort": cohort, "features": features}
    )


def test_stored_events_need_no_source_and_another_outcome_computes_no_cell(hospital):
    events = hospital.parts("events")
    first = on_stored(hospital, "first", positive=1)
    table = first.features.to_polars()
    assert table["w/K/all/last"].to_list() == [0, 1, 2, 3, 4, 5]
    assert table["split"].to_list() == ["train"] * 4 + ["held_out"] * 2
    cells = hospital.parts("features")
    assert cells_of(on_stored(hospital, "second", positive=2).features) == cells_of(first.features)
    assert (hospital.parts("events"), hospital.parts("features")) == (events, cells)
    assert first.summary()["built_on"] == "hospital@1"

    hospital.store.drop("hospital@1")
    hospital.store.gc()
    fresh = [{"time": day(1), "code": "K", "numeric_value": 7}]
    assert first.features.compute(fresh, day(2))["w/K/all/last"].item() == 7
    assert hospital.store.verify().faults == []


def test_another_name_or_cohort_or_partitioning_stores_no_event_again(project):
    project.events(*[(subject, day(1), "K", subject) for subject in range(6)])
    project.run(name="a")
    project.events((1, day(2), "K", 9), name="events/1.parquet")
    before = project.parts("events")
    project.labels((1, day(5)))
    result = project.run(name="b", partitions=8)
    assert result.features.to_numpy().tolist() == [[2]]
    assert result.manifest.events.segments[0] == project.store.manifest("a").events.segments[0]
    assert len(project.parts("events") - before) == 1


@pytest.mark.parametrize("table", [{"columns": "*"}, {"event": "DIED", "value": "died"}])
def test_stored_events_that_hold_the_label_are_refused(project, table):
    path = project.write("events/0.csv", f"subject_id,time,hr,died\n1,{day(1)},80,1\n")
    project.run(name="hospital", table=table)
    cohort = {"kind": "labels", "path": str(path), "time": "time", "label": "died"}
    with pytest.raises(SpecError, match="shown its answer"):
        project.run_spec({"name": "p", "events": STORED, "cohort": cohort})


def test_a_new_model_on_another_versions_features(project):
    model = {"kind": "xgboost", "rounds": 3}
    project.run_spec(synthetic(name="features"))
    stored = project.parts("events") | project.parts("features") | project.parts("cohort")
    result = project.run_spec({"name": "m", "features_from": "features@1", "model": model})
    assert project.parts("events") | project.parts("features") | project.parts("cohort") == stored
    assert result.model.predict().equals(project.run_spec(synthetic(model=model)).model.predict())
    assert "AUROC" in project.store.report("m", min_count=1)


@pytest.mark.parametrize(
    ("pipeline", "error", "message"),
    [
        ({"events": STORED | {"version": "hospitl"}}, StoreError, "Did you mean 'hospital'"),
        ({"events": STORED | {"repeated_rows": "drop"}}, SpecError, "repeated_rows"),
        ({"features_from": "hospital"}, SpecError, "needs a `model`"),
        ({"features_from": "hospital", "model": {"kind": "logistic"}}, StoreError, "no features"),
        ({"features_from": "hospital", "cohort": {"kind": "labels"}}, SpecError, "its own events"),
    ],
)
def test_mistakes_are_named(hospital, pipeline, error, message):
    with pytest.raises(error, match=message):
        hospital.run_spec({"name": "p", **pipeline})


def test_search_finds_codes_and_features_by_name_and_description(project):
    project.events(
        (1, day(1), "LAB//50971", 4), (1, day(1), "HR", 80), name="events/data/0.parquet"
    )
    codes = pl.DataFrame({"code": ["LAB//50971"], "description": ["Potassium (blood)"]})
    project.write("events/metadata/codes.parquet", codes)
    project.run(name="hospital")
    project.labels((1, day(5)))
    project.run()
    assert project.store.search("(BLOOD potass").select("version", "kind", "name").rows() == [
        ("hospital@1", "code", "LAB//50971"),
        ("p@1", "code", "LAB//50971"),
        ("p@1", "feature", "w/LAB//50971/all/count"),
    ]
    printed = json.loads(project.cli("search", "w/hr", "--json").stdout)
    assert [(match["name"], match["prevalence"]) for match in printed] == [("w/HR/all/count", 1)]
    with pytest.raises(SpecError, match="Give a word"):
        project.store.search(" ")
