"""Studies of unusual shapes: what is refused, and what the results and the report then say."""

from typing import Literal

import polars as pl
import pytest

import ehrscale
from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.base import Cohort
from ehrscale.cohorts.inputs import CohortSetup
from ehrscale.core.errors import DataError, SpecError
from tests.support import Project, day, synthetic, windowed

BAYES = {"kind": "naive_bayes"}
LAST = windowed("all", "last")


class Unlabelled(Cohort):
    kind: Literal["unlabelled"] = "unlabelled"

    def set_up(self, source):
        return CohortSetup(None)

    def find_rows(self, partition, setup):
        rows = partition.timeline.ids.to_frame().with_columns(prediction_time=day(2))
        return Candidates("subjects", rows)


def compare(project, pipeline, **study):
    spec = {"name": "s", "pipeline": pipeline, "folds": 2, **study}
    return ehrscale.compare(spec, store=project.store, progress=False)


def pipeline_of(project, subjects=60, cohort=None, **columns):
    """K tells the outcome of all but a few subjects, and N tells nothing."""
    ids = range(subjects)
    events = [(s, day(1), "K", s % 2 + s % 7 / 5) for s in ids]
    project.events(*events, *[(s, day(1), "N", s // 2 % 5) for s in ids])
    rows = {"subject_id": ids, "prediction_time": day(2), "y": [s % 2 == 1 for s in ids]}
    project.write("labels.parquet", pl.DataFrame(rows | {"split": "train"} | columns))
    return project.pipeline(LAST, cohort={"label": "y"} | (cohort or {}), model=BAYES)


@pytest.mark.parametrize(
    ("study", "cause"),
    [
        ({"metric": "auc_roc"}, "metric 'auc_roc'"),
        ({"pipeline": {}}, "give `path`"),
        ({"grid": {"model.seed": list(range(2001))}}, "2,001 pipelines, and the limit is 2,000"),
        ({"grid": {"fold": {"a": {}}}}, "have a column 'fold'"),
        ({"grid": {"model.seed": [1, "1"]}}, "look alike"),
        ({"pipeline": synthetic()}, "needs features and a model"),
    ],
)
def test_a_design_is_refused(project, study, cause):
    with pytest.raises(SpecError, match=cause):
        compare(project, **{"pipeline": synthetic(model=BAYES)} | study)


@pytest.mark.parametrize(
    ("grid", "names"),
    [
        ({"cohort.path": ["smith.csv", "jones.csv"]}, ["file 1", "file 2"]),
        ({"model": [ehrscale.Logistic(), BAYES]}, ["logistic", "naive_bayes"]),
        ({"features.w.windows": [["1d", "30d"], "all"]}, ["1d+30d", "all"]),
    ],
)
def test_levels_are_named_after_their_values(grid, names):
    study = ehrscale.Study(name="s", pipeline=synthetic(model=BAYES), grid=grid)
    assert [candidate.name for candidate in study.candidates()] == names


def test_labels_that_cannot_be_compared(project):
    pipeline = pipeline_of(project, z=[float(s) for s in range(60)])
    levels = {"a": {}, "b": {"cohort.label": "z", "cohort.label_type": "number"}}
    with pytest.raises(SpecError, match="boolean and number labels"):
        compare(project, pipeline | {"model": {"kind": "xgboost"}}, across={"outcome": levels})
    with pytest.raises(DataError, match="has no labels, so there is nothing to compare"):
        compare(project, pipeline | {"cohort": Unlabelled()})


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    """Two candidates, a score that half of the subjects have, and one that only one has."""
    project = Project(tmp_path_factory.mktemp("rivals"))
    scores = {"half": [s % 3 if s < 60 else None for s in range(120)], "one": [1] + [None] * 119}
    pipeline = pipeline_of(project, 120, {"attributes": {name: name for name in scores}}, **scores)
    pipeline["comparators"] = list(scores)
    return project, compare(project, pipeline, repeats=2, grid={"features.w.codes": ["K", "N"]})


def test_repeats_are_stated(rivals):
    assert "2 stratified folds, 2 times" in str(rivals[1])


def test_elapsed_time_is_no_comparator_if_only_one_fold_has_repeated_predictions(project):
    pipeline = pipeline_of(project)
    rows = [(s, day(2), "train", s % 2 == 1) for s in range(1, 60)]
    project.labels(*rows, *[(0, day(2, hour), "train", False) for hour in range(80)])
    results = compare(project, pipeline | {"cohort": project.pipeline()["cohort"]}, repeats=2)
    assert results.table()["candidate"].to_list() == ["s"]


def test_the_report_names_a_winner_and_a_partial_comparator(rivals):
    page = rivals[0].store.report("s")
    assert "it beats 1 of the other candidates" in page
    assert "“half” covers only some rows, and takes no rank" in page
    assert "“one” covers" not in page


def test_the_report_of_few_subjects_shows_no_results(rivals):
    page = rivals[0].store.report("s", min_count=100)
    assert ("too few to show more" in page, "Which predicts best" in page) == (True, False)


def test_an_unknown_candidate_or_metric(rivals):
    with pytest.raises(SpecError, match="candidate 'L'"):
        rivals[1].predictions("L")
    with pytest.raises(SpecError, match="metric 'rmse'"):
        rivals[1].tests("rmse")


@pytest.mark.slow
def test_a_grid_of_cohorts_is_warned_of(project):
    pipeline = pipeline_of(project, z=[s % 3 == 0 for s in range(60)])
    results = compare(project, pipeline, grid={"cohort.label": ["y", "z"]})
    assert [dataset.name for dataset in results.record.datasets] == ["y", "z"]
    assert "120 rows in 2 cohorts" in str(results)
    assert "The candidates have different cohorts" in str(results)


@pytest.mark.slow
def test_one_candidate_is_tested_against_a_comparator_with_no_anova(project):
    scores = [s % 3 for s in range(60)]
    pipeline = pipeline_of(project, cohort={"attributes": {"sofa": "sofa"}}, sofa=scores)
    tests = compare(project, pipeline | {"comparators": "sofa"}, grid={"model.seed": [1]}).tests()
    assert (list(tests.ranks), tests.anova) == (["1", "sofa"], None)


@pytest.mark.slow
def test_a_candidate_with_no_score_leaves_no_anova(project):
    """A model that flags nobody has no precision."""
    grid = {"model.threshold": [0.3, 0.5, 0.999999]}
    pipeline = pipeline_of(project) | {"model": {"kind": "logistic"}}
    results = compare(project, pipeline, grid=grid, metric="precision")
    assert (set(results.tests().ranks), results.tests().anova) == ({"0.3", "0.5"}, None)
    # Some candidate errs in only a few subjects, which a difference from the best would give away.
    assert ">hidden</td>" in project.store.report("s")


def test_a_subject_in_two_groups_is_left_out_of_one_fold(project):
    pipeline = pipeline_of(project, cohort={"attributes": {"site": "site"}})
    rows = pl.read_parquet(project.labels_path).with_columns(site=pl.col("subject_id") // 30)
    moved = rows.head(3).with_columns(prediction_time=day(9), site=pl.lit(1, pl.Int64))
    project.write("labels.parquet", pl.concat([rows, moved]))
    assert "3 rows are left out" in str(compare(project, pipeline, group_by="site"))


@pytest.mark.slow
def test_repeated_predictions_have_their_alerts_counted(project):
    project.events(*[(s, day(1, h), "K", s % 2 * h) for s in range(60) for h in (0, 2)])
    hours = range(4)
    project.labels(*[(s, day(1, h), "train", s % 2 * h > 1) for s in range(60) for h in hours])
    results = compare(project, project.pipeline(LAST, model={"kind": "logistic"}))
    alerts = results.record.results[0].evaluation.alerts
    assert (alerts.events, alerts.caught) == (30, 30)
    assert "30 of 30" in str(results)
    assert "Alerts during a stay" in project.store.report("s")


@pytest.mark.slow
def test_a_class_that_a_fold_never_saw_hides_the_accuracy(project):
    classes = ["c", *["a", "b"] * 40][:80]
    pipeline = pipeline_of(project, 80, {"label_type": "class"}, y=classes)
    compare(project, pipeline | {"model": {"kind": "logistic"}}, metric="accuracy")
    assert ">hidden</td>" in project.store.report("s", min_count=1)
