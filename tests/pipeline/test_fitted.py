"""Fitted features and models on new data: as a batch job, and for fresh events."""

from datetime import datetime

import polars as pl
import pytest

from ehrscale.errors import DataError, SpecError
from ehrscale.features.aggregation import AGGREGATIONS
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
