"""Kernels' rarer paths, in sizes that `make coverage` can also run as plain Python."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.metrics import roc_auc_score

from ehrscale.evaluation.leakage import column_aurocs
from ehrscale.kernels import ordering, ranking, stays, timeline, trends
from ehrscale.models import WeightedForest, forests

HOUR = 3_600_000_000


@pytest.mark.parametrize("label", [False, True])
def test_one_class_has_no_area(label):
    sums = ranking.resampled_sums(
        np.full(3, label),
        np.ones(3, bool),
        np.arange(3, dtype=np.uint64),
        np.ones((3, 1)),
        ranking.POISSON_WEIGHTS,
        4,
    )
    assert np.isnan(sums[:, :2]).all()
    assert sums[0, 2] == 3


@pytest.mark.parametrize("is_count", [True, False])
def test_an_empty_cell_ranks_lowest_in_a_count_and_else_where_it_tells_most(is_count):
    random = np.random.default_rng(0)
    dense = random.integers(0, 4, (40, 12)).astype(np.float32)
    labels = random.random(40) < 0.4
    columns = pl.DataFrame({"empty": [0.0 if is_count else float("nan")] * 12})
    areas = column_aurocs(sparse.csr_matrix(dense), columns, labels)
    lowest, highest = (
        np.array([roc_auc_score(labels, np.where(column, column, empty)) for column in dense.T])
        for empty in (0, 9)
    )
    highest_tells_more = abs(highest - 0.5) > abs(lowest - 0.5)
    assert 0 < highest_tells_more.sum() < 12
    assert areas == pytest.approx(np.where(highest_tells_more & (not is_count), highest, lowest))


def test_a_forest_finds_the_telling_column_among_many():
    rows = np.random.default_rng(0).integers(1, 5, (60, 16))
    labels = rows[:, 5] > 2
    grown = forests.grow(forests.sorted_cells(rows, labels), None, 0, range(12))
    assert forests.importance_of([grown]).argmax() == 5
    risks = WeightedForest.predict(grown, sparse.csr_matrix(rows, dtype="f4"))[:, 1]
    assert ((risks > 0.5) == labels).all()


def test_a_crowded_instant_in_reverse_is_sorted():
    codes = np.arange(60, dtype=np.uint32)[::-1] // 2
    zeros = np.zeros(60, np.uint32)
    order = np.arange(60, dtype=np.uint32)
    none = np.empty(0, np.int64)
    keys = ordering.SortKeys(np.zeros(60, np.int64), codes, zeros, none, none)
    ordering.sort_subjects(order, np.array([0, 60]), np.array([0]), keys)
    assert order.tolist() == np.argsort(codes, kind="stable").tolist()


@pytest.mark.parametrize(
    ("marks", "pairs"),
    [("SSESE", {1: 2, 3: 4}), ("SSESEE", {}), ("SSESEESE", {6: 7})],
)
def test_a_spare_end_shows_that_the_stays_before_it_overlap(marks, pairs):
    is_start = np.array([mark == "S" for mark in marks])
    ends = stays.pair_marks(np.zeros(len(marks), np.int64), np.arange(len(marks)), is_start)
    assert {start: end for start, end in enumerate(ends) if end != stays.UNPAIRED} == pairs


@pytest.mark.parametrize(("hours", "onset"), [(168, 1), (169, -1)])
def test_a_baseline_of_creatinine_holds_for_a_week(hours, onset):
    times, values = np.array([0, hours * HOUR]), np.array([1, 2], np.float32)
    first, stop = np.array([0]), np.array([2])
    onsets = timeline.kidney_injuries(times, values, first, first, stop, 0.3, False)
    assert onsets.tolist() == [onset]


def test_an_event_counts_from_when_it_is_known():
    times, known = np.array([1, 2, 3, 4]), np.array([6, 2, 99, 4])
    subject, moment = np.array([0, 0, 0, 1]), np.array([1, 2, 6, 5])
    counts, firsts = timeline.count_known(np.array([0, 3, 4]), times, known, subject, moment)
    assert counts.tolist() == [0, 1, 2, 1]
    assert firsts.tolist() == [timeline.NEVER, 2, 1, 4]


def test_a_sine_through_points_at_one_phase_stays_finite():
    # 710 steps are all but exactly 113 turns, so rounding leaves the regression singular.
    t, y = np.array([0, 1, 2, 4]) * 710, np.array([1.0, 3, 2, 6])
    fits = np.empty((6, 4))
    trends.fit_shapes(t, y, np.arange(6) == 3, *trends.make_scratch(4), fits)
    assert np.isfinite(fits[3]).all()
    assert 0 <= fits[3, 0] <= fits[0, 0] == 14
