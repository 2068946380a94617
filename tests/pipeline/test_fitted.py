"""Fitted features and models on new data: as a batch job, and for fresh events."""

from dataclasses import replace
from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from ehrscale.core.errors import DataError, EhrscaleError, SpecError, StoreError
from ehrscale.features.families.aggregation import AGGREGATIONS
from ehrscale.store import keys
from tests.support import REPOSITORY, Project, day, synthetic, windowed

MODEL = {"kind": "xgboost", "rounds": 30}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("trained"))
    pipeline = synthetic(model=MODEL, partitions=2)
    pipeline["features"]["all"] = windowed(["1d", "all"], list(AGGREGATIONS), min_prevalence=0.3)
    project.result = project.run_spec(pipeline)
    project.source = project.stored_events(project.result)
    return project


def apply(project, events, fitted="p@1", cohort=None):
    cohort = {"kind": "labels", **(cohort or {})}
    return project.run_spec({"name": "q", "events": events, "cohort": cohort, "fitted": fitted})


def test_a_larger_cohort_keeps_the_fit_and_holds_out_no_learned_subject(trained):
    result = apply(trained, {"format": "synthetic", "subjects": 900})
    before = trained.result
    assert result.features.columns.equals(before.features.columns)
    assert result.manifest.model == before.manifest.model
    assert (
        result.features.select(subjects=range(600)).to_polars().equals(before.features.to_polars())
    )
    assert result.model.predict(subjects=range(600)).equals(before.model.predict())
    assert result.manifest.held_out.rows == before.manifest.held_out.rows + 300
    assert not apply(trained, {"format": "synthetic", "subjects": 900}).is_new


def test_another_hospital_reports_the_absent_codes(trained):
    lost = ["GENDER//M", "VISIT//emergency"]
    rows = trained.source.filter(~pl.col("code").is_in(lost))
    shard = trained.write(
        "other/0.parquet", rows.with_columns(pl.col("code").replace("MEDS_DEATH", "Z"))
    )
    labels = trained.write("other.csv", trained.result.features.rows()[:, :2])
    fitted = {"version": "p", "other_subjects": True}
    result = apply(trained, {"format": "meds", "path": shard}, fitted, {"path": labels})
    blocks = result.summary()["features"]
    assert (blocks["who"]["absent_codes"], blocks["w"]["absent_codes"]) == ([lost[0]], [lost[1]])
    assert "are absent: VISIT//emergency" in str(result)
    assert result.features.columns.equals(trained.result.features.columns)
    predictions = result.model.predict(split="held_out")
    assert (len(predictions), predictions["boolean_value"].count()) == (600, 0)


def test_events_in_another_vocabulary_are_refused(trained):
    shard = trained.events((1, day(1), "unheard of"), name="strange/0.parquet")
    labels = trained.write("strange.csv", f"subject_id,prediction_time\n1,{day(2)}\n")
    with pytest.raises(DataError, match="None of the codes"):
        apply(trained, {"format": "meds", "path": shard}, cohort={"path": labels})


def test_fitted_takes_no_features_of_its_own(trained):
    with pytest.raises(SpecError, match="brings its own"):
        trained.run_spec(synthetic(fitted="p"))


def assert_fresh_equals_batch(result, events, count):
    features, model = result.features, result.model
    stored, predictions = features.to_polars().drop("label", "split"), model.predict()
    for row in range(count):
        subject, at = stored.row(row)[:2]
        own = events.filter(subject_id=subject).sample(fraction=1, shuffle=True, seed=row)
        assert features.compute(own, at).equals(stored[row])
        assert model.score(own, at).equals(predictions[row].drop("boolean_value"))


def test_fresh_events_give_exactly_the_batch_result(trained):
    assert_fresh_equals_batch(trained.result, trained.source, 40)


def test_fresh_events_of_the_mimic_demo(project, open_data):
    folder = open_data("mimic-iv-demo-meds")
    result = project.run_spec(
        REPOSITORY / "pipelines/mimic_iv_meds_demo.yaml",
        overrides={"events.path": folder, "cohort.path": folder / "tasks"},
    )
    assert_fresh_equals_batch(result, pl.read_parquet(folder / "data/*/*.parquet"), 10)


def test_fresh_events_in_any_form(trained):
    model, own = trained.result.model, trained.source.filter(subject_id=3).drop("subject_id")
    expected = model.score(own, datetime(2030, 1, 1))
    for events in (own.to_pandas(), own.to_arrow(), own.to_dicts()):
        assert model.score(events, "2030-01-01").equals(expected)
    assert len(model.score(own, ["2030-01-01", "2015-01-01"])) == 2
    assert model.score([], "2030-01-01")[0, -1] == model.score(own[1:], "1900-01-01")[0, -1]
    with pytest.raises(DataError, match="line 1: its time is not a real"):
        model.score([{"time": "soon", "code": "A"}], "2030-01-01")


def test_fresh_tables_are_read_as_the_pipeline_reads_them(project):
    labs = pl.DataFrame({"id": 1, "at": "2024-01-02 09:00", "test": "T", "x": "37,5", "u": "C"})
    diagnoses = pl.DataFrame({"subject_id": 1, "time": "2024-01-02 00:00:00", "code": "D"})
    names = {"subject": "id", "time": "at", "code": "test", "value": "x", "unit": "u"}
    tables = [
        {"path": project.write("labs.csv", labs), **names},
        {"path": project.write("diagnoses.csv", diagnoses)},
    ]
    times = ["2024-01-02 08:30", "2024-01-02 12:00", "2024-01-03 12:00"]
    project.labels(*[(1, time) for time in times])
    source = {"tables": tables, "timezone": "Europe/Paris"}
    features = project.run(windowed("all", ["count", "last"]), table={}, events=source).features
    assert features.to_polars()["w/D/all/count"].to_list() == [0, 0, 1]
    stored = features.to_polars().drop("label", "split")
    assert features.compute([labs, diagnoses], times).equals(stored)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([{"time": day(1), "code": "MEDS_BIRTH", "valuenum": 4}], "rename 'valuenum'"),
        ([{"time": day(1), "code": "potassium"}], "None of these events has a code"),
        ([{"patient_id": 1, "time": day(1), "code": "MEDS_BIRTH"}], "rename 'patient_id'"),
        (None, "Give a Polars"),
    ],
)
def test_fresh_events_that_would_be_misread_are_refused(trained, events, message):
    with pytest.raises(EhrscaleError, match=message):
        trained.result.model.score(events, day(2))


def test_mixed_types_in_memory(trained):
    code = "LAB//P00//0"
    events = [
        {"time": date(2024, 1, 1), "code": code, "numeric_value": ">6"},
        {"time": day(1), "code": code, "numeric_value": 4.0},
    ]
    features = trained.result.features.select(
        features=[f"all/{code}/all/{a}" for a in ("count", "sum")]
    )
    for table in (events, pd.DataFrame(events)):
        found = features.compute(table, [np.datetime64(day(1), "ns"), "2024-01-02"])
        assert found[:, 2:].rows() == [(1, 4), (2, 4)]


def test_other_units_and_other_zeros_at_another_site(project):
    def run(subject, unit, **options):
        project.write(
            "events/a.csv",
            f"subject_id,time,code,numeric_value,unit\n{subject},{day(1)},K,4,{unit}\n",
        )
        project.labels((subject, day(2)))
        return project.run(table={}, **options)

    fitted = run("7", "mmol/L").features
    applying = {"name": "q", "features": {}, "fitted": "p"}
    assert run("007", "mmol/l", **applying).features.rows()["split"].to_list() == ["train"]
    with pytest.raises(DataError, match="'K' is given in mg/L, and p@1 was fitted on mmol/L"):
        run("7", "mg/L", **applying)
    with pytest.raises(DataError, match="given in mg/L"):
        fitted.compute(
            [{"time": day(1), "code": "K", "numeric_value": 160, "unit": "mg/L"}], day(2)
        )


def test_a_fit_is_not_applied_with_kernels_that_mean_something_else(trained, monkeypatch):
    def score():
        return trained.store.model("p@1").score(trained.source.filter(subject_id=3), day(1))

    expected = score()
    monkeypatch.setattr(keys, "code_fingerprint", lambda module: "edited")
    assert score().equals(expected)
    monkeypatch.setitem(AGGREGATIONS, "last", replace(AGGREGATIONS["first"], name="last"))
    with pytest.raises(StoreError, match="computes the block 'w' differently"):
        score()
