"""A new learner is one file, which a pipeline names under `plugins`."""

import importlib

import pytest
from sklearn.pipeline import make_pipeline

import ehrscale
from ehrscale.core.errors import StoreError
from tests.support import examples, synthetic

STREAMING = """
import json
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ehrscale.models import Predictor, Streaming, Trained


@dataclass
class Constant(Predictor):
    value: float

    def scores(self, values):
        return np.full(values.shape[0], self.value, np.float32)


class MeanLabel(Streaming):
    kind: Literal["mean_label"] = "mean_label"
    early_stopping: None = None

    suffix = "json"

    def fit(self, data, on_round):
        assert data.tuning is None
        labels = np.concatenate([labels for _, labels in data.training()])
        return Trained(json.dumps(labels.mean()).encode(), rounds=1)

    @classmethod
    def load(cls, content, threads):
        return Constant(json.loads(content))
"""


@pytest.fixture
def run(project):
    """Runs a model, with the manual's learner as a plugin."""
    (source,) = examples("docs/models.md", "py")
    plugin = str(project.write("nearest_mean.py", source))
    return lambda model: project.run_spec(synthetic(1500, model=model, plugins=plugin))


def test_the_manuals_learner_is_trained_tuned_and_calibrated(run):
    result = run({"kind": "nearest_mean", "tune": 3, "calibrate": "sigmoid"})
    assert result.metrics["auroc"] > 0.6
    assert result.manifest.model.calibration
    assert result.model.predict()["predicted_boolean_probability"].is_between(0, 1).all()


def test_it_can_join_an_ensemble(run):
    result = run({"kind": "ensemble", "members": [{"kind": "nearest_mean"}, {"kind": "logistic"}]})
    assert result.metrics["auroc"] > 0.6


def test_a_streaming_learner_reads_every_training_row(project):
    plugin = str(project.write("mean_label.py", STREAMING))
    pipeline = synthetic(model={"kind": "mean_label"}, plugins=plugin, partitions=4)
    rows = project.run_spec(pipeline).model.predict(split="train")
    risks = rows["predicted_boolean_probability"].to_numpy()
    assert risks == pytest.approx(rows["boolean_value"].mean())


def test_an_ensemble_is_evaluated_again_when_a_members_scoring_changes(project):
    def brier(source):
        plugin = str(project.write("mean_label.py", source))
        model = {"kind": "ensemble", "members": [{"kind": "mean_label"}, {"kind": "logistic"}]}
        pipeline = synthetic(model=model | {"threshold": 0.5}, plugins=plugin)
        return project.run_spec(pipeline).metrics["brier"]

    # The stored model is the same, byte for byte.
    assert brier(STREAMING) < brier(
        STREAMING.replace("Constant(json.loads(content))", "Constant(1)")
    )


def test_a_stored_model_refuses_code_that_gives_other_scores(project):
    plugin = project.write("mean_label.py", STREAMING)
    pipeline = synthetic(model={"kind": "mean_label"}, plugins=str(plugin))
    result = project.run_spec(pipeline)
    predictions = result.model.predict()

    def predict_with(source):
        ehrscale.load_plugin(project.write("mean_label.py", source))
        return project.store.model("p").predict()

    assert predict_with(STREAMING.replace("Constant", "Flat")).equals(predictions)
    with pytest.raises(StoreError, match="gives other scores"):
        predict_with(STREAMING.replace("json.loads(content)", "0.75"))


def test_an_estimator_of_your_own_is_trained_again_when_its_code_changes(project, monkeypatch):
    source = """
from sklearn.dummy import DummyClassifier

class Fixed(DummyClassifier):
    def fit(self, rows, labels):
        super().fit(rows, labels)
        self.class_prior_[:] = 1 - {risk}, {risk}
        return self
"""
    monkeypatch.syspath_prepend(project.folder)
    for risk in (0.5, 0.25):
        project.write("fixed_risk.py", source.format(risk=risk))
        module = importlib.reload(importlib.import_module("fixed_risk"))
        model = ehrscale.Estimator(estimator=make_pipeline(module.Fixed()))
        predictions = project.run_spec(synthetic(200, model=model)).model.predict()
        assert set(predictions["predicted_boolean_probability"]) == {risk}
