import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from meds_evaluation.evaluate import evaluate_binary_classification
from scipy.sparse import csr_matrix
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from ehrscale.evaluation.alerts import count_alerts
from ehrscale.evaluation.leakage import column_aurocs
from ehrscale.evaluation.metrics import bootstrap_metrics, to_evaluation
from ehrscale.models.targets import target_for
from tests.support import day, synthetic, windowed

BOOLEAN = target_for("boolean")


def evaluated(labels, risks, subjects=None):
    ids = np.arange(len(labels)) if subjects is None else subjects
    rows = pl.DataFrame({"subject_id": ids, "label": labels})
    return to_evaluation(bootstrap_metrics(BOOLEAN, rows, risks, 0.5, 1000), len(rows), {})


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 8)), max_size=30))
def test_against_scikit_learn(pairs):
    labels, eighths = map(np.array, zip(*pairs, (True, 5), (False, 2), strict=True))
    risks, alerts = eighths / 8, eighths >= 4
    expected = {
        "auroc": metrics.roc_auc_score(labels, risks),
        "auprc": metrics.average_precision_score(labels, risks),
        "accuracy": metrics.accuracy_score(labels, alerts),
        "sensitivity": metrics.recall_score(labels, alerts),
        "specificity": metrics.recall_score(~labels, ~alerts),
        "precision": metrics.precision_score(labels, alerts),
        "f1": metrics.f1_score(labels, alerts),
        "mcc": metrics.matthews_corrcoef(labels, alerts),
        "brier": metrics.brier_score_loss(labels, risks),
    }
    actual = evaluated(labels, risks).metrics
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_intervals_resample_subjects_and_not_rows():
    random = np.random.default_rng(0)
    risks = expit(random.normal(-1, 1.5, 1500))
    labels = random.random(1500) < expit(0.6 * logit(risks))
    actual = evaluated(labels, risks)
    fitted = LogisticRegression(alpha=0, tol=1e-8).fit(logit(risks)[:, None], labels)
    assert actual.metrics["calibration_slope"] == pytest.approx(fitted.coef_[0, 0], abs=1e-4)
    draws = random.integers(1500, size=(300, 1500))
    plain = np.percentile([metrics.roc_auc_score(labels[d], risks[d]) for d in draws], [2.5, 97.5])
    assert actual.intervals["auroc"] == pytest.approx(plain, abs=0.006)
    repeated = evaluated(*(np.repeat(column, 5) for column in (labels, risks, np.arange(1500))))
    assert repeated.intervals["auroc"] == pytest.approx(actual.intervals["auroc"])


def test_meds_evaluation_reads_our_predictions_and_agrees(project):
    model = {"kind": "xgboost", "rounds": 20, "threshold": "f1"}
    result = project.run_spec(synthetic(1500, model=model))
    project.cli("predict", "p", "--split", "held_out", "-o", "predictions.parquet")
    predictions = pl.read_parquet(project.folder / "predictions.parquet")
    reference = evaluate_binary_classification(predictions)["samples_equally_weighted"]
    for ours, name in {
        "auroc": "roc_auc_score",
        "auprc": "average_precision_score",
        "accuracy": "binary_accuracy",
        "f1": "f1_score",
        "brier": "brier_score",
    }.items():
        assert result.metrics[ours] == pytest.approx(reference[name], abs=1e-6)
    assert result.metrics["f1"] > 0


def test_alerts_as_a_ward_counts_them():
    stays = {1: ("0011", "1010"), 2: ("0001", "0000"), 3: ("0000", "0110")}
    rows = pl.DataFrame(
        [
            (subject, day(1, 6 * step), label == "1", alert == "1", day(1), day(2))
            for subject, stay in stays.items()
            for step, (label, alert) in enumerate(zip(*stay, strict=True))
        ],
        ["subject_id", "prediction_time", "label", "rings", "stay_start", "outcome_time"],
        orient="row",
    )
    actual = count_alerts(rows, rows["rings"].to_numpy())
    assert tuple(actual.model_dump().values()) == (2, 1, 12, 1, True)


def test_repeated_predictions_are_set_against_the_clock_and_a_score(project):
    cohort = {"kind": "outcome", "index": "HOSPITAL_ADMISSION", "until": "HOSPITAL_DISCHARGE"}
    cohort |= {"outcome": {"codes": "LAB//lactate", "above": 3}, "step": "6h", "horizon": "1d"}
    pipeline = synthetic(
        events={"format": "synthetic", "scenario": "hospital", "subjects": 500},
        cohort=cohort | {"attributes": {"pulse": {"codes": "VITAL//pulse"}}},
        features={"w": windowed("stay", ["min", "last"], codes="LAB//pH")},
        model={"kind": "xgboost", "rounds": 30, "threshold": "youden"},
        comparators="pulse",
    )
    result = project.run_spec(pipeline)
    actual = result.manifest.held_out
    assert "outcome_time" not in result.features.to_polars()
    assert 0 < actual.alerts.median_lead_hours <= 24
    assert actual.comparators["elapsed time"].alerts.events == actual.alerts.events
    assert 0.6 < actual.comparators["elapsed time"].metrics["auroc"] < actual.metrics["auroc"]
    rows = result.features.select(split="held_out").rows().drop_nulls("pulse")
    expected = metrics.roc_auc_score(rows["label"], rows["pulse"].cast(pl.Float64))
    assert actual.comparators["pulse"].metrics["auroc"] == pytest.approx(expected)
    assert "false alerts per patient-day" in str(result)
    assert "Alerts during a stay" in project.store.report("p")


def test_outside_predictions_as_a_comparator(project):
    logistic = project.run_spec(synthetic(800, model={"kind": "logistic"}))
    path = project.write("vendor.parquet", logistic.model.predict())
    vendor = {"path": path, "time": "prediction_time", "value": "predicted_boolean_probability"}
    cohort = {"kind": "labels", "attributes": {"vendor": vendor}}
    result = project.run_spec(logistic.manifest.spec | {"cohort": cohort, "comparators": "vendor"})
    actual = result.manifest.held_out.comparators["vendor"]
    assert actual.metrics["auroc_gain"] == pytest.approx(0)
    assert actual.metrics["brier"] == pytest.approx(logistic.metrics["brier"])


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3)), max_size=20))
def test_a_single_columns_area(pairs):
    labels, values = map(np.array, zip(*pairs, (True, 1), (False, 0), strict=True))
    columns = pl.DataFrame({"empty": [0, None]})
    actual = column_aurocs(csr_matrix(np.c_[values, values].astype("f4")), columns, labels)
    low, high = (metrics.roc_auc_score(labels, np.where(values, values, v)) for v in (0, 9))
    assert actual[0] == pytest.approx(low)
    assert abs(actual[1] - 0.5) == pytest.approx(max(abs(low - 0.5), abs(high - 0.5)))


def test_a_feature_that_decides_the_label_is_pointed_out(project):
    subjects = range(100)
    noise = [(i, day(1), "noise", i * 7 % 10) for i in subjects]
    project.events(*noise, *[(i, day(1), "autopsy") for i in subjects[::3]])
    project.labels(*[(i, day(2), "train" if i < 80 else "test", i % 3 == 0) for i in subjects])
    result = project.run(windowed("all", ["count", "last"]), model={"kind": "decision_tree"})
    assert result.manifest.held_out.giveaways == {"w/autopsy/all/count": 1}
    assert "w/autopsy/all/count alone" in str(result)
