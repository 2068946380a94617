"""Every target keeps the promises that other code relies on."""

from typing import get_args

import numpy as np
import polars as pl
import pytest

from ehrscale.core.terms import LabelType
from ehrscale.evaluation.doubts import beats_chance
from ehrscale.evaluation.metrics import bootstrap_metrics, to_evaluation
from ehrscale.evaluation.titles import TITLES
from ehrscale.models.targets import target_for

LABELS = {"boolean": [True, False, False], "class": ["b", "a", "c"], "number": [2.5, -1.0, 7.0]}


@pytest.mark.parametrize("label_type", get_args(LabelType))
def test_ideal_scores_predict_the_labels_and_have_every_metric(label_type):
    target = target_for(label_type, ["a", "b", "c"])
    labels = pl.Series(LABELS[label_type] * 10, dtype=target.label_dtype)
    outputs = target.ideal_scores(target.encode(labels))
    assert len(outputs) == target.output_count
    scores = target.shape_scores(np.column_stack(outputs).astype(float))

    predictions = pl.DataFrame(target.predictions(scores, threshold=0.5))
    assert predictions[f"predicted_{target.label_column}"].to_list() == labels.to_list()

    rows = pl.DataFrame({"subject_id": range(len(labels)), "label": labels})
    evaluation = to_evaluation(bootstrap_metrics(target, rows, scores, 0.5, 20), len(rows), {})
    assert tuple(evaluation.metrics) == target.metrics
    assert {target.default_metric, *target.subgroup_metrics} <= set(target.metrics) <= set(TITLES)
    assert evaluation.metrics[target.unitless_metric] == 1
    assert beats_chance(evaluation)


def test_a_class_that_training_lacks_is_unknown():
    target = target_for("class", ["a", "b"])
    rows = pl.DataFrame({"label": ["b", "new"]})
    assert target.encode(rows["label"]).tolist() == [1, -1]
    assert rows.filter(target.is_known(pl.col("label")))["label"].to_list() == ["b"]
