import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from ehrscale.core.errors import DataError
from tests.support import Project, day, synthetic, windowed

MODEL = {"kind": "xgboost", "learning_rate": 0.3}


def train(project, values, labels, column="boolean_value", splits=None, **model):
    """One subject per value, which is absent where it is None."""
    events = [(i, day(1), "X", value) for i, value in enumerate(values) if value is not None]
    project.events(*events)
    rows = pl.DataFrame({"subject_id": range(len(labels)), column: labels})
    project.write("labels.parquet", rows.with_columns(prediction_time=day(2)))
    return project.run(windowed("all", "last"), cohort={"splits": splits}, model=MODEL | model)


def test_zero_and_missing_are_told_apart(project):
    values = [0, None, 50] * 200
    result = train(project, values, [value == 0 for value in values])
    predictions = result.model.predict()
    assert predictions.columns == [
        "subject_id",
        "prediction_time",
        "boolean_value",
        "predicted_boolean_value",
        "predicted_boolean_probability",
    ]
    assert predictions["predicted_boolean_value"].to_list() == [True, False, False] * 200


def test_classes(project):
    result = train(project, [1, 2, 3] * 200, ["low", "mid", "high"] * 200, "categorical_value")
    predictions = result.model.predict(split="held_out")
    assert (predictions["predicted_categorical_value"] == predictions["categorical_value"]).all()
    assert predictions.filter(categorical_value="mid")["probability_mid"].min() > 0.9
    assert result.metrics == {"auroc": 1, "auprc": 1, "accuracy": 1}


def test_numbers(project):
    values = np.linspace(0, 10, 600)
    result = train(project, values.tolist(), (1000 + 3 * values).tolist(), "float_value")
    predictions = result.model.predict(split="held_out")
    errors = predictions["predicted_float_value"] - predictions["float_value"]
    assert result.metrics["rmse"] == pytest.approx((errors**2).mean() ** 0.5)
    assert result.metrics["r2"] > 0.99


@pytest.mark.parametrize(
    ("count", "splits", "stopped_on"),
    [(600, None, "tuning"), (600, {"train": 0.8, "held_out": 0.2}, "drawn"), (12, None, None)],
)
def test_early_stopping(project, count, splits, stopped_on):
    noise = np.random.default_rng(0)
    values, labels = noise.random(count).tolist(), (noise.random(count) < 0.4).tolist()
    model = train(project, values, labels, splits=splits, rounds=150).manifest.model
    assert model.stopped_on == stopped_on
    assert model.rounds < 50 if stopped_on else model.rounds == 150


def test_one_class_cannot_be_learned(project):
    with pytest.raises(DataError, match="same label"):
        train(project, [1] * 20, [True] * 20)


def test_metrics_are_those_of_the_predictions(project):
    result = project.run_spec(synthetic(1500, model=MODEL, partitions=4))
    rows = result.model.predict(split="held_out")
    truth, risk = rows["boolean_value"], rows["predicted_boolean_probability"]
    assert result.metrics["auroc"] == pytest.approx(roc_auc_score(truth, risk))
    assert result.metrics["auprc"] == pytest.approx(average_precision_score(truth, risk))


def test_the_model_is_the_same_for_any_partitions_and_workers(tmp_path):
    models = []
    for partitions, workers in ((1, 1), (8, 2)):
        pipeline = synthetic(1500, model=MODEL, partitions=partitions)
        result = Project(tmp_path / str(partitions)).run_spec(pipeline, workers=workers)
        models.append(result.model.predict())
    assert models[0].equals(models[1])


def test_held_out_rows_change_nothing_that_is_learned(project):
    def weights(shift):
        held_out = [i % 4 == 0 for i in range(400)]
        project.events(*[(i, day(1), "X", i % 7 + shift * out) for i, out in enumerate(held_out)])
        project.labels(
            *[
                (i, day(2), "held_out" if out else "train", (i % 7 > 3) != bool(shift and out))
                for i, out in enumerate(held_out)
            ]
        )
        return project.run(windowed("all", "last"), model=MODEL).manifest.model.weights.checksum

    assert weights(0) == weights(1000)


def test_only_the_most_prevalent_columns_are_used(project):
    result = project.run_spec(synthetic(model=MODEL | {"max_columns": 10}))
    everything = result.features.columns["prevalence"].sort(descending=True)
    assert result.model.columns["prevalence"].sort(descending=True).equals(everything.head(10))
