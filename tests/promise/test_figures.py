"""What a summary and a report say."""

import re
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats

import ehrscale
from tests.promise.helpers import page_of, table_under
from tests.support import Project, day, windowed

QUICK = {"kind": "xgboost", "rounds": 30}


def one_value_each(project, values, labels, **columns):
    """A subject for each value of the code X, with its label and any further columns."""
    subjects = pl.DataFrame({"subject_id": np.arange(len(values))})
    events = subjects.with_columns(time=day(1), code=pl.lit("X"), numeric_value=values)
    project.write("events/0.parquet", events)
    rows = subjects.with_columns(prediction_time=day(2), boolean_value=labels)
    project.write("labels.parquet", rows.with_columns(pl.Series(n, c) for n, c in columns.items()))


def hourly_stays(project, stays, hours, turns_true, shows):
    """Every other stay has an onset at hour 10. Its label and its X change at the given hours."""
    rows = pl.DataFrame({"subject_id": np.repeat(np.arange(stays), hours)})
    hour, is_case = pl.int_range(pl.len()) % hours, pl.col("subject_id") % 2 == 0
    rows = rows.with_columns(
        time=day(1) + pl.duration(hours=hour),
        code=pl.lit("X"),
        numeric_value=(is_case & (hour >= shows)).cast(pl.Float32),
        boolean_value=is_case & (hour >= turns_true),
        sepsis_at=pl.when(is_case).then(day(1, 10)),
    )
    project.write("events/0.parquet", rows.drop("boolean_value", "sepsis_at"))
    project.write("labels.parquet", rows.rename({"time": "prediction_time"}))


@pytest.mark.parametrize("onset", [{"onset": "sepsis_at"}, {"onset_after": "2h"}])
@pytest.mark.parametrize(("shows", "lead"), [(11, None), (9, 1)])
def test_only_an_alert_before_the_onset_catches_it(project, onset, shows, lead):
    hourly_stays(project, 200, 16, turns_true=8, shows=shows)
    model = QUICK | {"threshold": 0.5}
    result = project.run(windowed("all", "last"), cohort=onset, model=model)
    alerts = result.summary()["held_out"]["alerts"]
    assert alerts["events"] > 10
    assert (alerts["caught"], alerts["median_lead_hours"]) == (
        alerts["events"] if lead else 0,
        lead,
    )


def test_stays_months_apart_are_two_events_though_the_labels_name_no_stay(project):
    hourly_stays(project, 200, 16, turns_true=8, shows=9)
    for name, time in (("events/0.parquet", "time"), ("labels.parquet", "prediction_time")):
        rows = pl.read_parquet(project.folder / name)
        project.write(name, pl.concat([rows, rows.with_columns(pl.col(time) + timedelta(150))]))
    model = QUICK | {"threshold": 0.5}
    result = project.run(windowed("1h", "last"), cohort={"onset_after": "2h"}, model=model)
    found = result.summary()["held_out"]
    assert (
        found["alerts"]["caught"] == found["alerts"]["events"] == found["class_counts"]["true"] / 8
    )


def test_the_same_records_are_no_external_test(project):
    random = np.random.default_rng(0)
    one_value_each(project, random.normal(size=600), random.random(600) < 0.5)
    project.run(windowed("all", "last"), model=QUICK)
    again = {key: project.pipeline()[key] for key in ("events", "cohort")}
    again["events"]["max_bad_rows"] = 0.02
    project.run_spec(again | {"name": "again", "fitted": "p"})
    assert "the test is internal" in page_of(project, "again").text


def test_no_lead_time_is_claimed_without_an_onset(project):
    hourly_stays(project, 200, 16, turns_true=8, shows=11)
    summary = str(project.run(windowed("all", "last"), model=QUICK | {"threshold": 0.5}))
    assert not re.search("caught|ahead", summary)
    assert not re.search("Events caught|lead time", page_of(project).text)


@pytest.mark.parametrize("model", [QUICK, {"kind": "logistic"}])
@pytest.mark.parametrize("splits", [None, {"train": 0.7, "held_out": 0.3}])
def test_the_default_threshold_suits_a_rare_outcome(project, model, splits):
    random = np.random.default_rng(0)
    labels = random.random(20_000) < 0.018
    one_value_each(project, random.normal(labels * 1.2), labels)
    result = project.run(windowed("all", "last"), cohort={"splits": splits}, model=model)
    assert result.metrics["sensitivity"] > 0.5 < result.metrics["specificity"]


def test_a_share_is_right_or_hidden(project):
    wards = ["a"] * 31 + ["b"] * 27 + ["c"] * 26 + ["d"] * 4 + ["a", "b", "c", "d"] * 50
    one_value_each(project, np.ones(288), np.arange(288) < 88, ward=wards)
    project.run(cohort={"attributes": {"ward": "ward"}})
    cases = {row[0]: row[2] for row in table_under(page_of(project), "Baseline by outcome")}
    assert [cases[ward] for ward in "abcd"] == ["31 (35.2%)", "27 (30.7%)", "hidden", "hidden"]


@pytest.fixture(scope="module")
def two_hospitals(tmp_path_factory):
    """240,000 hourly rows. Hospital 2 is held out, and has a third of the other's risk."""
    project, random = Project(tmp_path_factory.mktemp("hospitals")), np.random.default_rng(0)
    subject, hour = np.divmod(np.arange(240_000), 40)
    value = np.where(
        hour > 0, random.normal(size=6000)[subject], 0
    )  # The first hour tells nothing.
    risk = 0.2 / (1 + np.exp(-2 * value)) / np.where(subject % 2, 3, 1)
    rows = pl.DataFrame({"subject_id": subject, "numeric_value": value, "hour": hour}).with_columns(
        time=day(1) + pl.duration(hours="hour"),
        code=pl.lit(
            "X, a code with a name that is much too long for one line of any plot's labels"
        ),
        sepsis=random.random(6000)[subject] < risk,
        hospital=subject % 2 + 1,
        ward=subject // 2 % 14 + 100,
    )
    project.write("events/0.parquet", rows)
    project.write("labels.parquet", rows)
    cohort = {"time": "time", "label": "sepsis", "group_by": "hospital"}
    cohort |= {
        "split_values": {"held_out": 2},
        "attributes": {"hospital": "hospital", "ward": "ward"},
    }
    result = project.run(windowed("all", "last"), cohort=cohort, model=QUICK)
    return result, page_of(project)


def test_the_headline_names_the_outcome_the_kind_of_test_and_poor_calibration(two_hospitals):
    result, page = two_hospitals
    assert re.search("predicts sepsis.* The test is external", page.select_one(".lead").text)
    ratio = result.metrics["observed_over_expected"]
    assert f"too high: the outcome came {ratio:.2f} times" in page.select_one(".warning").text


def test_groups_are_of_all_held_out_rows_and_sites_keep_their_names(two_hospitals):
    result, page = two_hospitals
    groups = {row[0]: row[1:] for row in table_under(page, "For whom it works")}
    assert groups["2"][0] == "120,000"
    assert groups["2"][2].startswith(f"{result.metrics['auroc']:.3f}")
    assert "101" in groups
    assert "third" not in page.text


def test_relative_risks_are_of_all_held_out_rows_with_intervals_by_subject(two_hospitals):
    result, page = two_hospitals
    rows = result.features.select(split="held_out").to_polars()
    name = rows.columns[-1]
    exposed, label = rows[name].to_numpy() > rows[name].mean(), rows["label"].to_numpy()
    risk = result.model.relative_risks([name]).row(0, named=True)
    assert risk["relative_risk"] == pytest.approx(label[exposed].mean() / label[~exposed].mean())
    design = sm.add_constant(exposed.astype(float))
    clusters = {"groups": rows["subject_id"].to_numpy(), "use_correction": False}
    fit = sm.GLM(label, design, sm.families.Poisson()).fit(cov_type="cluster", cov_kwds=clusters)
    assert (risk["low"], risk["high"]) == pytest.approx(np.exp(fit.conf_int()[1]), rel=1e-4)
    assert table_under(page, "Their relative risks")[0][3].startswith(
        f"{risk['relative_risk']:.2f}"
    )


def test_a_missing_value_is_on_neither_side_of_a_relative_risk(project):
    place = np.arange(3000)
    values = pl.Series(np.where(place % 3 == 2, np.nan, place % 3), nan_to_null=True)
    one_value_each(project, values, (place % 3 < 2) & (place % 2 == 0))
    model = project.run(windowed("all", "last"), model=QUICK).model
    risk = model.relative_risks(model.columns["name"]).row(0, named=True)
    assert risk["low"] < 1 < risk["high"]


def test_leading_features_come_from_many_subjects_when_rows_are_hourly(project):
    hourly_stays(project, 200, 400, turns_true=8, shows=8)
    project.run(windowed("all", "last"), model=QUICK)
    leading = table_under(page_of(project), "Leading features")
    assert leading[0][1] == "if so, higher risk"


def test_labels_in_plots_are_whole(two_hospitals):
    plot = two_hospitals[1].find("h3", string="Their relative risks").find_next("svg")
    assert "any plot's labels" in " ".join(plot.text.split())


def test_a_study_hides_a_small_difference_between_its_cohorts(project):
    random = np.random.default_rng(0)
    labels = np.arange(300) % 2 == 0
    one_value_each(project, random.normal(labels), labels, age=np.arange(300))
    pipeline = project.pipeline(windowed("all", "last"), model={"kind": "logistic"})
    across = {"who": {"all": {}, "most": {"cohort.where": {"age": {"min": 3}}}}}
    study = {"name": "s", "pipeline": pipeline, "folds": 3, "across": across}
    ehrscale.compare(study, store=project.store, progress=False)
    cells = [cell.text for cell in page_of(project, "s").select("td")]
    assert not any(re.search(r"^297$|of 300 subjects", cell) for cell in cells)


def test_a_study_hides_metrics_that_rest_on_a_small_cell(project):
    labels = np.arange(300) % 2 == 0
    one_value_each(project, (labels & (np.arange(300) > 5)).astype(float), labels)
    pipeline = project.pipeline(windowed("all", "last"), cohort={"splits": {"train": 1}})
    pipeline["model"] = {"kind": "logistic", "threshold": 0.5}
    study = {"name": "s", "pipeline": pipeline, "folds": 3, "metric": "sensitivity"}
    results = ehrscale.compare(study, store=project.store, progress=False)
    assert results.table()["sensitivity"].item() == pytest.approx(147 / 150)
    assert "0.980" not in page_of(project, "s").text


def test_tests_between_candidates_allow_for_shared_training_rows(project):
    random = np.random.default_rng(0)
    labels = random.random(600) < 0.3
    one_value_each(project, random.normal(labels), labels)
    grid = {"model.kind": ["logistic", "decision_tree"]}
    study = {"name": "s", "pipeline": project.pipeline(windowed("all", "last")), "grid": grid}
    results = ehrscale.compare(study | {"folds": 5}, store=project.store, progress=False)
    ours, theirs = results.folds()["auroc"].to_numpy().reshape(2, 5)
    t = np.mean(ours - theirs) / np.sqrt((1 / 5 + 1 / 4) * np.var(ours - theirs, ddof=1))
    assert results.tests().p == pytest.approx(2 * stats.t.sf(abs(t), 4))


@pytest.mark.parametrize("label_type", ["boolean", "class", "number"])
@pytest.mark.parametrize("cause", ["calendar time", "length of history", "number of events"])
def test_a_run_says_what_the_records_shape_predicts_alone(project, cause, label_type):
    random, events, rows = np.random.default_rng(0), [], []
    for subject in range(1500):
        shape = dict(
            zip(
                ("calendar time", "length of history", "number of events"),
                random.integers(2, 10, 3).tolist(),
                strict=True,
            )
        )
        now, since, count = shape.values()
        events += [(subject, day(now - since), "A", 1, None), (subject, None, "SEX//F", None, None)]
        events += [(subject, day(now - 1), "A", 1, None)] * count
        events += [(subject, day(now - 99), "B", 1, day(now + 1))] * int(random.integers(9))
        rows.append((subject, day(now), int(shape[cause] in (5, 6))))  # No ranking would show it.
    project.events(*events)
    names = ["subject_id", "prediction_time", "y"]
    project.write("labels.parquet", pl.DataFrame(rows, names, orient="row"))
    cohort = {"label": "y", "label_type": label_type}
    result = project.run(windowed("all", "last", codes="A"), cohort=cohort, model=QUICK)
    metric, chance = ("r2", 0) if label_type == "number" else ("auroc", 0.5)
    for name, found in result.summary()["held_out"]["shortcuts"].items():
        assert found["metrics"][metric] == pytest.approx(1 if name == cause else chance, abs=0.1)
    assert f"does not clearly beat {cause} alone" in str(result)
    assert f"does not clearly beat {cause} alone" in page_of(project).text
