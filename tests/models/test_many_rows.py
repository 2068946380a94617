"""What XGBoost does to be quick: a draw of the commoner label, no copies, and a shared matrix."""

import gc
import weakref

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_matrix

from ehrscale.models.learners import boosting, quantised
from ehrscale.models.training import Size
from ehrscale.stages import fit_cache
from tests.support import day, windowed

SUBJECTS = 20_000


def write_cohort(project, is_case=lambda draw, x: draw < np.where(x, 0.08, 0.01)):
    random = np.random.default_rng(0)
    x = random.random(SUBJECTS) < 0.5
    ids = {"subject_id": range(SUBJECTS)}
    events = pl.DataFrame(ids | {"time": day(1), "code": "X", "numeric_value": x * 1.0})
    project.write("events/0.parquet", events)
    labels = is_case(random.random(SUBJECTS), x)
    rows = pl.DataFrame(ids | {"prediction_time": day(2), "boolean_value": labels})
    project.write("labels.parquet", rows)


@pytest.fixture
def matrices(monkeypatch):
    """The rows and the distinct columns of every matrix that is built."""
    built, quantise = [], quantised.Quantiser.quantise

    def recording(self, *arguments, **named):
        matrix = quantise(self, *arguments, **named)
        built.append({"rows": matrix.training.num_row(), "columns": matrix.distinct_columns})
        return matrix

    monkeypatch.setattr(quantised.Quantiser, "quantise", recording)
    return built


@pytest.mark.parametrize("is_rare", [True, False])
@pytest.mark.parametrize("on_disk", [False, True])
def test_risks_are_true_though_most_rows_are_left_out(
    project, monkeypatch, matrices, is_rare, on_disk
):
    monkeypatch.setattr(boosting, "_FEWEST_UNDERSAMPLED_ROWS", 1000)
    monkeypatch.setattr(quantised, "_ROWS_WORTH_A_SAMPLE", 1000)
    write_cohort(project, lambda draw, x: (draw < np.where(x, 0.08, 0.01)) == is_rare)
    model = {"kind": "xgboost", "learning_rate": 0.3, "on_disk": on_disk}
    predictions = project.run(windowed("all", "last"), model=model).model.predict()
    risks = sorted(predictions["predicted_boolean_probability"].unique())
    assert risks == pytest.approx([0.01, 0.08] if is_rare else [0.92, 0.99], abs=0.012)
    assert matrices[0]["rows"] < SUBJECTS / 5


def test_every_row_is_learned_from_if_asked(project, monkeypatch, matrices):
    monkeypatch.setattr(boosting, "_FEWEST_UNDERSAMPLED_ROWS", 1000)
    write_cohort(project)
    model = {"kind": "xgboost", "rounds": 1, "majority_ratio": None}
    result = project.run(windowed("all", "last"), model=model)
    assert matrices[0]["rows"] == result.manifest.cohort.splits["train"].rows


def test_a_copy_is_learned_from_once_and_a_near_copy_is_not_lost(project, matrices):
    events = [(i, day(40), "X", i % 7) for i in range(300)]
    project.events(*events, (0, day(1), "X", 100))
    project.labels(*[(i, day(40), "train", i % 7 > 3) for i in range(300)])
    result = project.run(windowed(["1d", "7d", "all"], "max"), model={"kind": "xgboost"})
    assert result.model.columns["window"].to_list() == ["1d", "7d", "all"]
    assert matrices[0]["columns"] == 2
    assert "f1" not in result.model.booster.get_score()


@pytest.mark.parametrize(
    ("model", "count"),
    [
        ({"kind": "xgboost", "rounds": 3, "tune": 3}, 1),
        ({"kind": "xgboost", "rounds": 3, "tune": {"trials": 3, "folds": 2}}, 3),
        ({"kind": "ensemble", "members": [{"kind": "xgboost", "rounds": 3}] * 2}, 1),
    ],
)
def test_trials_and_members_share_the_matrix_of_their_rows(project, matrices, model, count):
    write_cohort(project)
    project.run(windowed("all", "last"), model=model)
    assert len(matrices) == count
    assert not fit_cache._kept


def test_a_rare_column_and_a_rare_value_keep_their_bins(monkeypatch):
    monkeypatch.setattr(quantised, "_ROWS_WORTH_A_SAMPLE", 1000)
    dense = np.zeros((100_000, 2), np.float32)
    dense[-200:, 0] = np.arange(1, 201)
    dense[:, 1] = 1
    dense[500, 1] = 2
    batches = [(csr_matrix(rows), np.zeros(len(rows))) for rows in np.split(dense, 10)]
    quantiser = quantised.Quantiser(Size(100_000, 2, 100_200), 32, 1, None, 1, None)
    ends, cuts = quantiser.quantise(lambda: iter(batches), None, 0).training.get_quantile_cut()
    assert ends[1] > 30
    assert 2 in cuts[ends[1] :]


@pytest.mark.parametrize(("room", "reads_once"), [(1e6, True), (100, False)])
def test_rows_are_held_only_where_there_is_room_and_only_until_quantised(room, reads_once):
    read = []

    def feed():
        values = csr_matrix(np.eye(10, dtype=np.float32))
        read.append(weakref.ref(values))
        yield values, np.zeros(10)

    gc.disable()
    try:
        quantiser = quantised.Quantiser(Size(10, 10, 10), 32, 1, None, 1, None)
        matrix = quantiser.quantise(feed, None, room)
        assert not any(values() is not None for values in read)
    finally:
        gc.enable()
    assert matrix.training.num_nonmissing() == 10
    assert (len(read) == 1) == reads_once


def test_a_weight_on_positives_does_not_stop_training_at_once(project, monkeypatch):
    monkeypatch.setattr(boosting, "_FEWEST_UNDERSAMPLED_ROWS", 1000)
    write_cohort(project)
    model = {"kind": "xgboost", "learning_rate": 0.3, "scale_pos_weight": 10}
    predictions = project.run(windowed("all", "last"), model=model).model.predict()
    weighted = [10 * risk / (10 * risk + 1 - risk) for risk in (0.01, 0.08)]
    risks = sorted(predictions["predicted_boolean_probability"].unique())
    assert risks == pytest.approx(weighted, abs=0.05)
