"""Learners at the edge of what they can do: each gives a right result, or says why not."""

import sys
from typing import Literal

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_matrix
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import ehrscale
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.subjects import subject_draws
from ehrscale.models.learners import scikit
from ehrscale.models.learners.neural.fitting import fit
from ehrscale.pipeline.file import load_pipeline
from ehrscale.stages import train
from tests.support import day, synthetic, windowed

LAST = windowed("all", "last")


@pytest.fixture
def cohort(project):
    """A quarter of the subjects have the outcome, and a higher K."""
    project.events(*[(s, day(1), "K", s % 3 + 2 * (s % 4 == 0)) for s in range(80)])
    project.labels(*[(s, day(2), "train", s % 4 == 0) for s in range(80)])
    return project


def test_an_estimator_with_a_lambda():
    steps = make_pipeline(FunctionTransformer(lambda rows: rows), DummyClassifier())
    with pytest.raises(SpecError, match="holds a lambda"):
        ehrscale.Estimator(estimator=steps)


def test_an_estimator_has_nothing_to_tune_by_default():
    model = {"kind": "estimator", "estimator": DummyClassifier(), "tune": 3}
    with pytest.raises(SpecError, match=r"tune\.space is missing"):
        load_pipeline(synthetic(model=model), None)


@pytest.mark.parametrize("threshold", [1, "best"])
def test_a_wrong_threshold_gets_one_message(threshold):
    with pytest.raises(SpecError, match=r"^The pipeline: model\.threshold: give a risk [^\n]*$"):
        load_pipeline(synthetic(model={"kind": "logistic", "threshold": threshold}), None)


def test_an_estimator_from_a_notebook_is_known_by_its_code(monkeypatch):
    notebook = type(sys)("a_notebook")
    monkeypatch.setitem(sys.modules, "__main__", notebook)

    def identity(risk):
        vars(notebook).update(__name__="__main__", Base=DummyClassifier)
        exec(f"class Own(Base):\n def risk(self): return {risk}", vars(notebook))
        return ehrscale.Estimator(estimator=notebook.Own()).model_dump(mode="json")["estimator"]

    assert identity(0.5)["code"] != identity(0.25)["code"]


@pytest.fixture
def tunable(cohort):
    cohort.labels(*[(s, day(2), "train" if s < 50 else "val", s % 4 == 0) for s in range(80)])
    return cohort


def test_tuning_without_optuna(tunable, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(SpecError, match="'tune' extra"):
        tunable.run(LAST, model={"kind": "logistic", "tune": 2})


def test_tuning_takes_a_value_from_a_list_and_reports_it(tunable):
    tune = {"trials": 2, "space": {"min_coverage": [0.05]}}
    result = tunable.run(LAST, model={"kind": "c45", "min_coverage": 0.9, "tune": tune})
    assert "tuned: min_coverage 0.05\n" in str(result)


def test_too_many_rows_to_compare_in_pairs(cohort, monkeypatch):
    monkeypatch.setattr(scikit, "_MOST_ROWS_FOR_PAIRS", 10)
    with pytest.raises(SpecError, match=r"compares every pair of rows.*The limit is 10"):
        cohort.run(LAST, model={"kind": "nearest_neighbours"})


def test_weights_that_cover_no_window(cohort):
    with pytest.raises(SpecError, match="every column has the weight 0"):
        cohort.run(windowed("30d"), model={"kind": "weighted_forest", "weights": {"1d": 1}})


def stand_ins_first(count):
    """Ids, in the order in which training sets their subjects aside for tuning."""
    return np.argsort(subject_draws(pl.Series(range(count)), -1)).tolist()


def test_a_class_whose_only_row_is_set_aside_for_tuning(project):
    ids = stand_ins_first(200)
    project.events(*[(subject, day(1), "K", subject) for subject in ids])
    rows = {"subject_id": ids, "prediction_time": day(2), "y": ["c", "a"] + ["a", "b"] * 99}
    project.write("labels.parquet", pl.DataFrame(rows).with_columns(split=pl.lit("train")))
    cohort = {"label": "y", "label_type": "class"}
    with pytest.raises(DataError, match="A class is so rare"):
        project.run(LAST, cohort=cohort, model={"kind": "logistic", "tune": 2})


def test_two_rows_that_could_both_be_set_aside_still_give_a_threshold(project):
    one, other, *_ = stand_ins_first(200)
    project.events((one, day(1), "K", 1), (other, day(1), "K", 2))
    project.labels((one, day(2), "train", False), (other, day(2), "train", True))
    assert project.run(LAST, model={"kind": "logistic"}).model.threshold == pytest.approx(0.5, 0.01)


def test_comparators_need_boolean_labels(project):
    project.events(*[(subject, day(1), "K", subject) for subject in range(40)])
    rows = {"subject_id": range(40), "prediction_time": day(2), "float_value": 1.5, "sofa": 2}
    project.write("labels.parquet", pl.DataFrame(rows))
    settings = {"cohort": {"attributes": {"sofa": "sofa"}}, "comparators": "sofa"}
    with pytest.raises(SpecError, match="`comparators` needs labels that are true or false"):
        project.run(LAST, model={"kind": "xgboost"}, **settings)


def test_rare_codes_are_learned_from_sparse_rows(project):
    project.events(*[(subject, day(1), f"C{subject % 40}") for subject in range(400)])
    project.labels(*[(s, day(2), "train" if s < 320 else "test", s % 2 == 0) for s in range(400)])
    assert project.run(model={"kind": "logistic"}).metrics["auroc"] == 1


def test_a_threshold_from_the_mean_risk_reads_only_the_first_rows(cohort, monkeypatch):
    monkeypatch.setattr(train, "_ROWS_FOR_A_MEAN_RISK", 1)
    model = cohort.run(LAST, model={"kind": "logistic"}, partitions=4).model
    risks = model.predict()["predicted_boolean_probability"]
    assert (risks - model.threshold).abs().min() < 1e-4


def test_a_model_scores_no_rows_and_a_regression_has_no_rules(cohort):
    model = cohort.run(LAST, model={"kind": "logistic"}).model
    assert model.scores(csr_matrix((0, 1))).shape == (0,)
    assert model.predictor.rules(model.columns) == []


def test_a_predictor_has_no_facts_or_rules_and_scales_nothing_by_default(cohort):
    model = cohort.run(LAST, model={"kind": "xgboost", "rounds": 1}).model
    predictor, values = model.predictor, csr_matrix([[2.0]])
    assert (predictor.facts(values, np.ones(1)), predictor.rules(model.columns)) == ({}, [])
    assert predictor.inputs(values) is values


def test_a_family_must_fit_tables(cohort):
    class Forgetful(ehrscale.Windowed):
        kind: Literal["forgetful"] = "forgetful"

        def fit(self, training):
            return {"kept": ["K"]}

    with pytest.raises(SpecError, match="'forgetful' must return a dict of Polars tables"):
        cohort.run(Forgetful(windows="all", aggregations="count"))


BINS = {"kind": "windowed", "lookback": "4d", "step": "2d", "aggregations": "count"}


def test_a_network_needs_columns(cohort):
    with pytest.raises(SpecError, match="no columns"):
        cohort.run(BINS | {"lookback": "2h", "step": "1h"}, model={"kind": "autoencoder"})


@pytest.mark.slow
@pytest.mark.parametrize("stops_early", [True, False])
def test_a_network_that_diverges(stops_early):
    """The rows come in two pieces, as a large cohort's do."""
    piece = csr_matrix(np.eye(4, dtype=np.float32)), np.arange(4) % 2.0
    learner = ehrscale.Network(layer="dense", epochs=2, batch_size=2)
    learner = learner.model_copy(update={"learning_rate": np.inf})

    def feed():
        return iter([piece, piece])

    with pytest.raises(DataError, match="training diverged"):
        fit(learner, 2, feed, feed if stops_early else None, lambda: None)
