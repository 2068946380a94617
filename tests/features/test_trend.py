"""Against values worked out for Morid et al. (2020), and against Nelder-Mead."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehrscale.kernels import trends
from tests.reference import trends as reference
from tests.support import day

CASES = [
    ([7], (7, 0, 0, 1)),
    ([7, 7, 7, 7], (7, 0, 0, 1)),
    ([1, 3], (2, 1, 0, 2)),
    ([1, 3, 5, 7], (2, 1, 0, 2)),
    ([1.1, 1.2, 1.3, 1.4, 1.5], (0.1, 1.1, 0, 2)),
    ([3, 4, 6, 10, 18], (1, 2, 2, 3)),
    ((2 * np.sin(np.arange(6) + 0.5) + 10).tolist(), (2, 0.5, 10, 4)),
    ([1, 3, 5, 3, 1], (1, 2, 2, 5)),
    ([0, 2, 4, 4, 2], (0, 2, 2.5, 5)),
    ([2, 1, 4, 3, 7, 5], (2.306044, -2.496666, 3.666289, 4)),
]


def fits_of(t, y):
    fits = np.empty((6, 4))
    trends.fit_shapes(
        np.array(t), np.array(y, float), np.ones(6, bool), *trends.make_scratch(len(t)), fits
    )
    return fits


def trend_of(project, series, window, **options):
    """Each series is a subject's, as hours before the prediction with their values."""
    project.events(*[(s, day(9, -h), "K", v) for s, points in enumerate(series) for h, v in points])
    project.labels(*[(subject, day(9)) for subject in range(len(series))])
    features = project.run({"kind": "trend", **options}).features
    return features.select(features=f"w/K/{window}/*").to_numpy()


@pytest.mark.parametrize(("window", "hours"), [("2h-4h", 0.25), ("global", 2)])
def test_the_worked_values_through_the_store(project, window, hours):
    series = [[(2 + hours * age, v) for age, v in enumerate(values[::-1])] for values, _ in CASES]
    fitted = trend_of(project, [*series, []], window)
    assert fitted[:-1] == pytest.approx(np.array([expected for _, expected in CASES]), abs=2e-5)
    assert fitted[-1] == pytest.approx([np.nan] * 3 + [0], nan_ok=True)


def test_the_errors_of_all_six():
    errors = fits_of(range(6), [2, 1, 4, 3, 7, 5])[:, 0]
    assert errors == pytest.approx([23.333333, 8.704762, 8.697021, 6.496920, 6.8, 23.25], abs=1e-6)


def test_empty_windows_leave_gaps_and_simultaneous_values_are_one(project):
    series = [(13, 0), (13, 2), (10.5, 2), (11, 4), (3, 11), (60, 99)]
    assert trend_of(project, [series], "global")[0] == pytest.approx([2, 1, 0, 2])


def test_bic_prefers_the_line_and_the_trapezoid_is_off(project):
    line, plateau = [0, 1.1, 1.9, 3.1, 3.9, 5.1, 5.9, 7.1], [0, 2, 4, 4, 4, 2, 0]
    series = [[(2 * age, v) for age, v in enumerate(values[::-1])] for values in (line, plateau)]
    assert set(trend_of(project, series, "global")[:, 3]) <= {3, 4, 5}
    fitted = trend_of(
        project, series, "global", criterion="bic", shapes=list(trends.SHAPES), trends="global"
    )
    assert fitted[0, 3] == 2
    assert fitted[1] == pytest.approx([0, 2, 2, 6], abs=1e-6)


@given(st.integers(0, 10**6), st.integers(4, 24), st.integers(1, 3))
def test_no_fit_is_worse_than_nelder_meads_and_each_error_is_real(seed, size, widest):
    random = np.random.default_rng(seed)
    t = np.append(0, random.integers(1, widest + 1, size - 1).cumsum())
    y = 50 + random.normal(size=size).cumsum() + random.normal(size=size)
    fits = fits_of(t, y)
    for index in reference.FORMULAS:
        error, *parameters = fits[index - 1]
        assert reference.error(index, t, y, parameters) == pytest.approx(
            error, abs=1e-6 * fits[0, 0]
        )
        assert (
            error
            <= reference.nelder_mead(index, t, y, reference.guess(index, t, y)) + 1e-6 * fits[0, 0]
        )


def test_a_jump_at_the_last_point_keeps_its_size(project):
    project.events(*[(0, day(1, -i / 10), "X", 80 if i else 120) for i in range(8)])
    project.labels((0, day(1)))
    table = project.table({"kind": "trend", "trends": "local", "lookback": "2h"})
    a, b, c = (table[f"w/X/0-2h/{name}"][0] for name in "abc")
    assert [a * b**t + c for t in range(8)] == pytest.approx([80] * 7 + [120], abs=0.01)
