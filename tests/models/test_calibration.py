import numpy as np
import pytest
from scipy.special import expit

from ehrscale.models.calibration import best_threshold, calibrated, fit_calibration, recalibration

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("is_smoothed", [False, True])
def test_recalibration_solves_the_likelihood_equations(is_smoothed):
    random = np.random.default_rng(0)
    log_odds = random.normal(-3, 0.05, 500)
    outcomes = random.random(500) < expit(20 * (log_odds + 3))
    if is_smoothed:
        outcomes = np.where(outcomes, 0.99, 0.01)
    slope, intercept = recalibration(log_odds, outcomes)
    residuals = outcomes - expit(intercept + slope * log_odds)
    assert [residuals.sum(), residuals @ log_odds] == pytest.approx([0, 0], abs=1e-7)


@pytest.mark.parametrize(
    ("log_odds", "outcomes"),
    [
        pytest.param([], [], id="no rows"),
        pytest.param([1, 2, 3], [1, 1, 1], id="one outcome"),
        pytest.param([2, 2, 2], [0, 1, 0], id="one score"),
        pytest.param([1, 2, 3, 4], [1, 1, 0, 0], id="separated"),
        pytest.param([1, 2, 2, 3], [0, 0, 1, 1], id="separated but for a tie"),
    ],
)
def test_recalibration_without_a_solution_is_nan(log_odds, outcomes):
    assert np.isnan(recalibration(np.array(log_odds, float), np.array(outcomes, bool))).all()


def test_scores_that_tell_nothing_have_a_slope_of_zero():
    assert recalibration(np.array([1.0, 2, 1, 2]), np.arange(4) < 2) == (0, 0)


def test_scores_that_point_the_wrong_way_are_calibrated_to_the_rate():
    scores, positive = np.linspace(0.1, 0.9, 100), np.arange(100) < 20
    risks = calibrated(scores, fit_calibration("sigmoid", scores, positive))
    assert risks == pytest.approx(0.2, abs=0.01)
    assert (np.diff(risks) > 0).all()


@pytest.mark.parametrize("seed", range(10))
def test_thresholds_are_the_best_of_all_cuts(seed):
    random = np.random.default_rng(seed)
    scores = random.integers(0, 12, 40).astype(float)
    positive = random.random(40) < scores / 15

    def youden(threshold):
        alerts = scores >= threshold
        return alerts[positive].mean() - alerts[~positive].mean()

    def f1(threshold):
        alerts = scores >= threshold
        return 2 * alerts[positive].sum() / (alerts.sum() + positive.sum())

    for measure in (youden, f1):
        chosen = best_threshold(measure.__name__, scores, positive)
        assert measure(chosen) == pytest.approx(max(map(measure, scores)))


def test_the_gini_threshold():
    labels = np.array([False, False, True, True])
    assert best_threshold("gini", np.array([0.1, 0.2, 0.7, 0.9]), labels) == pytest.approx(0.45)
    assert best_threshold("gini", np.array([0.1, 0.3, 0.5]), labels[[0, 2, 0]]) == 0.2
    assert best_threshold("gini", np.full(3, 0.2), labels[1:]) == 0


def test_a_comparator_may_have_infinite_scores_or_none():
    scores = np.array([-np.inf, 1, 3, np.inf])
    assert best_threshold("youden", scores, scores > 2) == 2
    assert best_threshold("youden", scores[:0], scores[:0] > 2) == np.inf
