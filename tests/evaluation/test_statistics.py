"""Against Table 4 of Zhao and Henriksson (2016), and values worked out from their other tables."""

from itertools import combinations_with_replacement, permutations

import numpy as np
import polars as pl
import pytest
from scipy import stats

from ehrscale.evaluation import statistics


def ranked_like(sums):
    """Scores of 19 data sets, with no ties, whose ranks have these sums."""
    orders = combinations_with_replacement(permutations([1, 2, 3]), 19)
    return -np.array(
        next(o for o in orders if tuple(map(sum, zip(*o, strict=True))) == sums), float
    )


@pytest.mark.parametrize(
    ("sums", "chi2", "p", "pairs"),
    [
        ((29, 41, 44), 6.6316, 0.03631, [0.05158, 0.04488, 0.62650]),
        ((32, 48, 34), 8.0000, 0.01832, [0.02833, 0.74560, 0.02833]),
        ((28, 49, 37), 11.6842, 0.00290, [0.00197, 0.14429, 0.05158]),
    ],
)
def test_friedman_and_bergmann_hommel(sums, chi2, p, pairs):
    scores = ranked_like(sums)
    assert statistics.friedman(scores) == (
        pytest.approx(chi2, abs=5e-5),
        pytest.approx(p, abs=5e-6),
    )
    actual = statistics.pairwise(statistics.mean_ranks(scores), 19)
    assert list(actual.values()) == pytest.approx(pairs, abs=5e-6)


@pytest.mark.parametrize(("methods", "sets"), [(3, 4), (4, 14), (5, 51)])
def test_the_exhaustive_sets(methods, sets):
    assert len(list(statistics._partitions(list(range(methods))))) == sets + 1


def test_wilcoxon():
    gains = [59, 4, 28, 35, 22, -3, -15, 6, 27, 20, 9, -66, 13, 17, -1, 12, 10, -3, 9]
    noisy = (0.7 + np.array(gains) / 1000) - 0.7
    assert statistics.wilcoxon(noisy) == (36, pytest.approx(0.018540, abs=5e-7))
    assert statistics.wilcoxon(np.arange(1.0, 6)) == (0, 2 / 32)
    assert statistics.wilcoxon(np.zeros(5)) == statistics.friedman(np.ones((5, 3))) == (0, 1)


def test_each_effect_of_a_two_by_two_is_a_paired_t_test():
    scores = np.random.default_rng(0).normal(size=(8, 2, 2)) + np.array([[0, 1], [0, 3]])
    rows = [(*map(str, place), score) for place, score in np.ndenumerate(scores)]
    table = pl.DataFrame(rows, ["block", "model.kind", "a + b", "score"], orient="row")
    actual = statistics.repeated_measures(table, ["model.kind", "a + b"])
    signs = [[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]]
    tests = stats.ttest_1samp(scores.reshape(8, 4) @ np.transpose(signs), 0)
    assert actual["effect"][2] == "model.kind by a + b"
    assert actual["f"].to_list() == pytest.approx(tests.statistic**2)
    assert actual["p"].to_list() == pytest.approx(tests.pvalue)
