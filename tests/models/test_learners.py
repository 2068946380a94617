import pickle

import numpy as np
import polars as pl
import pytest
from sklearn import ensemble, linear_model, naive_bayes, neighbors, svm, tree
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import ehrscale
from ehrscale.core.errors import DataError, SpecError
from ehrscale.models.preparation import Preparation
from ehrscale.stages import trainer
from tests.support import Project, day, synthetic, windowed

LEARNERS = {
    "logistic": {},
    "lasso": {"kind": "logistic", "l1_ratio": 1},
    "random_forest": {"trees": 60},
    "decision_tree": {},
    "svm": {},
    "linear svm": {"kind": "svm", "kernel": "linear"},
    "naive_bayes": {},
    "kernel bayes": {"kind": "naive_bayes", "density": "kernel"},
    "nearest_neighbours": {},
    "perceptron": {"learning_rate": 0.01, "layers": [8, 8]},
    "estimator": {"estimator": ensemble.ExtraTreesClassifier(20, min_samples_leaf=5)},
}
VALUES = windowed("all", ["count", "last"])


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Risk rises with a level. A measured 0 is safe, and no measurement is not."""
    project, random = Project(tmp_path_factory.mktemp("learners")), np.random.default_rng(0)
    level, is_missing = random.normal(size=900), random.random(900) < 0.4
    risk = level + 3 * is_missing + 0.5 * random.normal(size=900)
    events = [(i, day(1), "level", 140 + 3 * float(v)) for i, v in enumerate(level)]
    events += [(int(i), day(1), "urine", 0.0) for i in np.flatnonzero(~is_missing)]
    project.events(*events, (0, day(1), "level", 1e30))
    stage = np.array(["low", "middle", "high"])[np.digitize(risk, [0, 2.5])]
    rows = {"subject_id": range(900), "prediction_time": day(2), "risk": risk, "stage": stage}
    project.write("labels.parquet", pl.DataFrame(rows | {"boolean_value": risk > 1.5}))
    return project


def learner(name):
    return {"kind": name} | LEARNERS[name]


@pytest.mark.parametrize("name", LEARNERS)
def test_each_learns_and_loads_without_pickle(planted, name, monkeypatch):
    result = planted.run(windowed("all", "last"), model=learner(name))
    assert result.metrics["auroc"] > 0.92
    for loader in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, loader, None)
    model = planted.store.model("p")
    stored = model.predict(split="held_out")
    risks = stored["predicted_boolean_probability"]
    assert roc_auc_score(stored["boolean_value"], risks) == pytest.approx(result.metrics["auroc"])
    monkeypatch.undo()
    events = pl.read_parquet(planted.folder / "events").filter(subject_id=stored["subject_id"][0])
    assert model.score(events, day(2)).row(0)[-1] == pytest.approx(risks[0], abs=1e-6)


@pytest.mark.parametrize("name", LEARNERS)
def test_classes(planted, name):
    cohort = {"label": "stage", "label_type": "class"}
    assert planted.run(VALUES, model=learner(name), cohort=cohort).metrics["auroc"] > 0.88


@pytest.mark.parametrize("name", ["random_forest", "nearest_neighbours", "perceptron"])
def test_numbers(planted, name):
    cohort = {"label": "risk", "label_type": "number"}
    assert planted.run(VALUES, model=learner(name), cohort=cohort).metrics["r2"] > 0.8


@pytest.mark.parametrize(
    ("model", "twin"),
    [
        ({"kind": "logistic", "c": 1}, linear_model.LogisticRegression()),
        (
            {"kind": "decision_tree"},
            tree.DecisionTreeClassifier(max_depth=6, min_samples_leaf=20, random_state=0),
        ),
        ({"kind": "naive_bayes", "smoothing": 1e-9}, naive_bayes.GaussianNB()),
        ({"kind": "nearest_neighbours"}, neighbors.KNeighborsClassifier(25)),
        ({"kind": "svm", "calibrate": None}, svm.SVC()),
    ],
)
def test_the_stored_arrays_predict_as_scikit_learn_does(planted, model, twin):
    result = planted.run(windowed("all", "last"), model=model)
    train, test = (result.features.select(split=split) for split in ("train", "held_out"))
    scaled = model["kind"] != "decision_tree"
    preparation = Preparation.fit(train.to_scipy(), train.columns, scaled=scaled)
    known, new = (preparation.apply(rows.to_scipy()).toarray() for rows in (train, test))
    ours = result.model.predict(split="held_out")["predicted_boolean_probability"].to_numpy()
    if model["kind"] == "svm":
        twin.set_params(gamma=len(known) / (known.astype(float) ** 2).sum())
        expected = 1 / (1 + np.exp(-twin.fit(known, train.rows()["label"]).decision_function(new)))
    else:
        kept = known.std(axis=0) > 0
        expected = twin.fit(known[:, kept], train.rows()["label"]).predict_proba(new[:, kept])[:, 1]
    assert ours == pytest.approx(expected, abs=0.01)


def test_a_forest_is_the_same_on_any_cluster(project, tmp_path_factory, scheduler):
    pipeline = synthetic(300, model={"kind": "random_forest", "trees": 60})
    here = project.run_spec(pipeline, workers=1).model.predict()
    other = Project(tmp_path_factory.mktemp("forest"))
    there = other.run_spec(pipeline | {"partitions": 4}, scheduler=scheduler).model.predict()
    assert here.equals(there)


def test_what_cannot_be_learned_is_refused(planted, monkeypatch):
    with pytest.raises(SpecError, match="logistic cannot learn number labels"):
        planted.run(model={"kind": "logistic"}, cohort={"label": "risk", "label_type": "number"})
    with pytest.raises(SpecError, match="no predict_proba"):
        planted.run(model={"kind": "estimator", "estimator": svm.LinearSVC()})
    monkeypatch.setattr(trainer, "memory_for_this_task", lambda: 1000)
    with pytest.raises(SpecError, match="holds its training rows in memory"):
        planted.run(model={"kind": "svm", "seed": 9})


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_calibration_mends_a_models_risks(planted, method):
    model = {"kind": "logistic", "c": 1e-3}
    plain, mended = (planted.run(VALUES, model=model | {"calibrate": c}) for c in (None, method))
    assert mended.metrics["brier"] < plain.metrics["brier"] / 2


def test_held_out_labels_move_no_threshold_calibration_or_setting(planted, project):
    model = {"kind": "logistic", "threshold": "youden", "calibrate": "sigmoid", "tune": 3}
    first = planted.run(VALUES, model=model)
    flip = pl.col("label") ^ (pl.col("split") == "held_out")
    project.write("labels.parquet", first.features.rows().with_columns(boolean_value=flip))
    second = project.run(VALUES, model=model, events={"path": planted.folder / "events"})
    assert second.metrics["auroc"] < 0.1
    shown = {"tuned", "calibration", "chosen_threshold"}
    assert first.manifest.model.model_dump(include=shown) == second.manifest.model.model_dump(
        include=shown
    )


@pytest.mark.parametrize("folds", [None, 2])
def test_tuning_finds_better_settings(planted, folds):
    tune = {"trials": 4, "folds": folds, "space": {"max_depth": {"low": 3, "high": 5}}}
    result = planted.run(VALUES, model={"kind": "decision_tree", "max_depth": 1, "tune": tune})
    assert result.manifest.model.tuned["max_depth"] in (3, 4, 5)
    with pytest.raises(SpecError, match="Did you mean 'max_depth'"):
        planted.run(model={"kind": "decision_tree", "tune": {"space": {"depth": [1]}}})


def test_a_threshold_that_is_asked_for_needs_tuning_rows(project):
    with pytest.raises(DataError, match="threshold needs tuning rows"):
        project.run_spec(synthetic(40, model={"kind": "logistic", "threshold": "f1"}))


def test_the_transformer_equals_a_run_and_works_in_cross_validation(project):
    pipeline = synthetic(500, partitions=2)
    features = project.run_spec(pipeline).features
    rows = features.rows().to_pandas()
    transformer = ehrscale.FeatureTransformer(pipeline, store=project.store)
    transformer.fit(rows[rows.split == "train"])
    assert list(transformer.get_feature_names_out()) == features.columns["name"].to_list()
    np.testing.assert_array_equal(transformer.transform(rows[::-1]), features.to_numpy()[::-1])
    steps = make_pipeline(transformer, ensemble.RandomForestClassifier(30, random_state=0))
    assert cross_val_score(steps, rows, rows.label, cv=2, scoring="roc_auc").mean() > 0.55


def test_an_ensemble_is_the_weighted_mean_of_its_members(planted):
    members = [{"kind": "logistic"}, {"kind": "random_forest", "trees": 9, "cuts": "random"}]
    members.append({"kind": "xgboost", "rounds": 9})

    def risks(model):
        result = planted.run(VALUES, model=model)
        return result.model.predict()["predicted_boolean_probability"].to_numpy()

    expected = np.average([*map(risks, members)], axis=0, weights=[1, 2, 3])
    averaged = risks({"kind": "ensemble", "members": members, "weights": [1, 2, 3]})
    assert averaged == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ({"kind": "svm"}, "cannot be a member"),
        ({"kind": "network"}, "cannot be a member"),
        ({"kind": "c45", "tune": 3}, "whole ensemble"),
    ],
)
def test_an_ensemble_refuses_what_it_would_ignore(member, message):
    with pytest.raises(SpecError, match=message):
        ehrscale.Ensemble(members=[{"kind": "logistic"}, member])


def test_an_ensembles_seed_reaches_each_member():
    def seeds(seed):
        model = ehrscale.Ensemble(members=[{"kind": "random_forest"}] * 2, seed=seed)
        return {member.seed for member in model.seeded_members}

    assert len(seeds(0) | seeds(1)) == 4


def test_an_estimator_predicts_numbers(project):
    project.events(*[(subject, day(1), "K", subject) for subject in range(50)])
    rows = [f"{subject},{day(2)},{2 * subject + 1}" for subject in range(50)]
    project.write("labels.csv", "\n".join(["subject_id,prediction_time,float_value", *rows]))
    model = ehrscale.Estimator(estimator=linear_model.LinearRegression())
    predictions = project.run(windowed("all", "last"), model=model).model.predict()
    assert predictions["predicted_float_value"].to_list() == pytest.approx(
        range(1, 100, 2), abs=0.01
    )
