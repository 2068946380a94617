import json
from typing import Literal

import numpy as np
import polars as pl
import pytest
from scipy.stats import wilcoxon
from sklearn.metrics import roc_auc_score

import ehrscale
from ehrscale.core.errors import DataError, SpecError
from ehrscale.evaluation.folds import Folds, assign_folds
from ehrscale.stages import cell_update, features
from ehrscale.studies import cross_validation
from tests.support import REPOSITORY, Project, day, synthetic, windowed

SMALL = {"kind": "xgboost", "rounds": 10, "early_stopping": None}


def compare(project, pipeline, where=None, **study):
    spec = {"name": "s", "pipeline": pipeline, "folds": 3, **study}
    return ehrscale.compare(spec, store=project.store, progress=False, **(where or {}))


class Telling(ehrscale.Windowed):
    """Keeps the codes that best tell the training labels: nonsense, unless it sees the answers."""

    kind: Literal["telling"] = "telling"

    def fit(self, training):
        def tally(sample):
            history, rows = sample.history, sample.history.rows
            codes = [history.events.code[a:b] for a, b in zip(rows.start, rows.stop, strict=True)]
            signs = np.repeat(2 * sample.labels - 1, list(map(len, codes)))
            return pl.DataFrame(
                {"code": history.codes.gather(np.concatenate(codes)), "sign": signs}
            )

        leaning = training.reduce(tally, pl.concat).group_by("code").agg(pl.col("sign").sum().abs())
        return {"kept": leaning.sort("sign", "code").tail(30)}

    def extract(self, history, state):
        kept = history.codes.is_in(state["kept"]["code"].implode()) if state else history.chosen
        return super().extract(type(history)(**vars(history) | {"chosen": kept}), state)


@pytest.fixture
def shuffled(project):
    """Labels that have nothing to do with 2,000 codes."""
    random = np.random.default_rng(0)
    has = np.argwhere(random.random((200, 2000)) < 0.2)
    project.events(*[(int(subject), day(1), f"C{code}") for subject, code in has])
    project.labels(
        *[(i, day(2), "train", bool(v)) for i, v in enumerate(random.permutation(200) < 100)]
    )
    block = windowed() | {"kind": "telling"}
    return lambda: compare(project, project.pipeline(block, model={"kind": "logistic"}), repeats=2)


def test_shuffled_labels_give_chance(shuffled):
    assert shuffled().table()["auroc"][0] == pytest.approx(0.5, abs=0.1)


def test_shuffled_labels_would_beat_chance_with_a_fit_outside_its_fold(
    shuffled, project, monkeypatch
):
    fit = features.fit_families
    everyone = project.run_spec(project.pipeline(), until="cohort").manifest.cohort
    monkeypatch.setattr(features, "fit_families", lambda *given: fit(*given[:-1], everyone))
    assert shuffled().table()["auroc"][0] > 0.8


def test_events_are_featurised_once(project, monkeypatch):
    writes = []
    write = cell_update.write_cells
    monkeypatch.setattr(cell_update, "write_cells", lambda *a: writes.append(1) or write(*a))
    grid = {"model": [SMALL, {"kind": "logistic"}], "features.w.max_codes": [5, 20]}
    compare(project, synthetic(300, partitions=2), folds=10, grid=grid)
    assert len(writes) == 4  # Two blocks in two partitions.


def test_folds_are_stratified_and_keep_subjects_and_groups_whole():
    subject = np.arange(3000) // 3
    rows = pl.DataFrame({"subject_id": subject, "label": subject % 20 == 0, "split": "train"})
    rows = rows.with_columns(site=(pl.col("subject_id") % 7).cast(pl.String), prediction_time=0)
    folds = assign_folds(Folds(folds=5, repeats=2), rows, None)
    both = rows.hstack(folds)
    assert (
        both.group_by("repeat 0").agg(pl.len(), pl.col("label").sum()).drop("repeat 0").rows()
        == [(600, 30)] * 5
    )
    assert len(both.unique(["subject_id", *folds.columns])) == 1000
    assert 0.1 < (folds["repeat 0"] == folds["repeat 1"]).mean() < 0.3
    moved = rows.with_columns(rows["site"].clone().scatter([1, 4, 7, 10], "6"))
    folds = assign_folds(Folds(folds=7), moved, "site")
    assert len(moved.hstack(folds).drop_nulls().unique(["site", "repeat 0"])) == 7
    assert folds.null_count().item() == 4
    with pytest.raises(DataError, match="7 values of site, too few for 10 folds"):
        assign_folds(Folds(), rows, "site")


@pytest.mark.slow
def test_a_study_is_the_same_anywhere_and_leaves_held_out_rows_alone(
    project, tmp_path_factory, scheduler, monkeypatch
):
    grid = {"model": [SMALL, {"kind": "logistic"}]}
    here = compare(project, synthetic(400), grid=grid)
    predictions = here.predictions("logistic")
    rows = project.run_spec(synthetic(400)).features.select(split=["train", "tuning"]).rows()
    assert sorted(predictions["subject_id"]) == rows["subject_id"].to_list()
    areas = [
        roc_auc_score(fold["label"], fold["score"]) for fold in predictions.partition_by("fold")
    ]
    assert here.table().filter(candidate="logistic")["auroc"][0] == pytest.approx(np.mean(areas))
    assert here.tests().test == "Corrected t"
    elsewhere = Project(tmp_path_factory.mktemp("cluster")), synthetic(400, partitions=4)
    assert compare(*elsewhere, {"scheduler": scheduler}, grid=grid).table().equals(here.table())
    monkeypatch.setattr(cross_validation, "_MOST_ROWS_IN_ONE_TASK", 0)
    large = Project(tmp_path_factory.mktemp("large")), synthetic(400, partitions=2)
    assert compare(*large, grid=grid).table().equals(here.table())


def test_a_study_resumes_and_its_results_outlive_gc(project, monkeypatch):
    fits = []
    train = cross_validation.train

    def failing(*given):
        fits.append(1)
        return 1 / 0 if len(fits) == 3 else train(*given)

    monkeypatch.setattr(cross_validation, "train", failing)
    arguments = project, synthetic(300, model=SMALL), {"workers": 1}
    with pytest.raises(ZeroDivisionError):
        compare(*arguments, folds=4)
    table = compare(*arguments, folds=4).table()
    assert len(fits) == 5
    assert project.store.gc().parts
    assert compare(*arguments, folds=4).manifest.version == 1
    assert len(fits) == 5
    assert project.store.study("s").table().equals(table)
    assert project.store.verify().faults == []


def test_several_data_sets_are_the_blocks(project):
    grid = {"model.kind": ["logistic", "naive_bayes", "decision_tree"]}
    study = compare(project, synthetic(), grid=grid, across={"events.subjects": [200, 260]})
    tests = study.tests("brier")
    assert (tests.test, tests.over, tests.blocks, len(tests.pairs)) == (
        "Friedman",
        "data sets",
        2,
        3,
    )
    assert list(tests.ranks)[-1] == "naive_bayes"
    assert project.store.ls(subject=259)
    assert "Selection: 260" in project.store.report("s")


@pytest.mark.slow
def test_the_shipped_study_through_the_command_line(project):
    settings = "--set", "pipeline.events.subjects=400", "--set", "folds=2"
    done = project.cli("compare", REPOSITORY / "pipelines/study_learners.yaml", *settings, "--json")
    study = json.loads(done.stdout)
    assert len(study["results"]) == 6
    assert study["tests"]["anova"][2]["effect"] == "representation by model.kind"
    assert "by Holm" in project.cli("describe", "study_learners").stdout


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (
            {"grid": {"model.max_dept": [1, 2]}},
            r"with model\.max_dept: 1.*Did you mean 'max_depth'",
        ),
        ({"grid": {"learner": ["svm"]}}, "no key of a pipeline"),
        ({"group_by": "site"}, "cohort.attributes does not"),
        ({"metric": "rmse"}, "have no rmse"),
    ],
)
def test_a_wrong_study_is_named(project, study, message):
    with pytest.raises(SpecError, match=message):
        compare(project, synthetic(50, model=SMALL), **study)


@pytest.fixture
def wards(project):
    """Six wards, a code that tells the label, and a perfect score that a third of rows have."""
    subjects = np.arange(300)
    label = np.random.default_rng(0).random(300) < 0.4
    project.events(*[(s, day(1), "X", float(label[s]) + s % 7 / 100) for s in range(300)])
    columns = {
        "subject_id": subjects,
        "prediction_time": day(2),
        "split": "train",
        "boolean_value": label,
        "ward": (subjects % 6).astype(str),
        "by_label": np.where(label, subjects % 2, subjects % 6).astype(str),
        "score": [float(label[s]) if s < 100 else None for s in range(300)],
    }
    project.write("labels.parquet", pl.DataFrame(columns))
    cohort = {"attributes": {name: name for name in ("ward", "by_label", "score")}}
    return project.pipeline(windowed("all", ["last"]), cohort=cohort, model={"kind": "logistic"})


def test_a_score_that_some_rows_lack_takes_no_rank(project, wards):
    grid = {"model.kind": ["logistic", "naive_bayes"]}
    study = compare(project, wards | {"comparators": ["score"]}, grid=grid)
    assert set(study.tests().ranks) == {"logistic", "naive_bayes"}
    assert "against the best: 0.000 (0.000 to 0.000) on its 100 rows" in str(study)


def test_a_study_warns_of_leakage_and_of_folds_with_one_outcome(project, wards):
    study = compare(project, wards, group_by="by_label", folds=6)
    leakage, undefined = study.warnings()
    assert "alone gives an AUROC of 1.000" in leakage
    assert "undefined in 4 of the 6 folds" in undefined
    assert undefined in project.store.report("s")


def test_a_few_groups_leave_rows_to_choose_a_threshold_on(project, wards):
    wards["model"] = {"kind": "logistic", "threshold": "youden"}
    study = compare(project, wards, group_by="ward", folds=6)
    assert 0.5 not in study.predictions("s")["threshold"]


def test_a_factor_that_changes_nothing_has_no_anova(project, wards):
    study = compare(project, wards, grid={"model.seed": [0, 1], "model.max_columns": [5, 6]})
    assert study.tests().anova.drop_nulls().is_empty()


@pytest.mark.parametrize(
    ("column", "labels", "metric", "best"),
    [
        ("categorical_value", ["a", "b", "c"], "auroc", 1),
        ("float_value", [0.0, 1.0, 2.0], "rmse", 0),
    ],
)
def test_classes_and_numbers_are_ranked_by_their_own_metric(project, column, labels, metric, best):
    project.events(*[(subject, day(1), "X", float(subject % 3)) for subject in range(90)])
    rows = {
        "subject_id": range(90),
        "prediction_time": day(2),
        "split": "train",
        column: labels * 30,
    }
    project.write("labels.parquet", pl.DataFrame(rows))
    pipeline = project.pipeline(windowed("all", ["last"]), model={"kind": "decision_tree"})
    study = compare(project, pipeline)
    assert study.record.metric == metric
    assert study.table()[metric].to_list() == [best]
    assert len(study.predictions("s")) == 90


def test_one_factor_cannot_undo_another(project, wards):
    grid = {"model.kind": ["logistic", "svm"], "model": {"tree": {"kind": "decision_tree"}}}
    with pytest.raises(SpecError, match="sets model over it"):
        compare(project, wards, grid=grid)


def test_two_candidates_over_data_sets_are_tested_by_wilcoxon(project):
    grid = {"model": [SMALL, {"kind": "logistic"}]}
    study = compare(project, synthetic(300), grid=grid, across={"events.seed": [1, 2, 3]}, folds=2)
    means = study.table().pivot("candidate", index="dataset", values="auroc").drop("dataset")
    tests = study.tests()
    assert tests.test == "Wilcoxon"
    assert tests.p == pytest.approx(wilcoxon(*means.to_numpy().T).pvalue)
    with pytest.raises(SpecError, match="dataset"):
        study.predictions("logistic", "elsewhere")
