"""C4.5's pruning and cuts, on tables small enough to work out."""

import numpy as np
import pytest

from ehrscale.models import C45
from ehrscale.models.learners.rules.conditions import Binned, Comparison
from tests.support import day, windowed


def rules_for(*groups, **settings):
    """Each group is the values of some rows, how many there are, and how many are cases."""
    rows = np.array([values for values, count, _ in groups for _ in range(count)], float)
    labels = np.concatenate([np.arange(count) < cases for _, count, cases in groups])
    return C45(**settings).learn(Binned.of(rows, labels), min_rows=1)


def test_a_column_that_tells_nothing_is_not_split():
    assert rules_for(([0], 10, 5), ([1], 10, 5)) == [()]


def test_a_split_that_saves_one_error_is_pruned():
    assert rules_for(([0], 20, 8), ([1], 3, 2)) == [()]


def test_a_test_that_adds_little_gives_way_to_its_larger_branch():
    """The tree is grown with the second column at its root, and the first below that."""
    rules = rules_for(([0, 0], 3, 0), ([0, 1], 1, 1), ([1, 0], 11, 8), ([1, 1], 7, 7))
    assert rules == [(Comparison(0, 0, is_above),) for is_above in (True, False)]


def test_a_column_with_more_values_than_a_byte_holds_is_cut_near_the_truth():
    values = np.arange(1000.0)
    data = Binned.of(values[:, None], values >= 700)
    above, _ = C45().learn(data, min_rows=20)
    assert data.meets(above, np.arange(1000)).sum() == pytest.approx(300, abs=4)


def test_a_rule_can_ask_whether_a_value_is_known(project):
    """The outcome is that K was measured. Its value is the mean, which fills the gaps too."""
    measured = [(subject, day(1), "K", 5) for subject in range(0, 60, 2)]
    project.events(*measured, *[(subject, day(1), "seen") for subject in range(60)])
    project.labels(*[(subject, day(2), "train", subject % 2 == 0) for subject in range(60)])
    rules = project.run(windowed("all", "last"), model={"kind": "c45"}).manifest.model.rules
    assert {rule.conditions[0]: rule.cases / rule.rows for rule in rules} == {
        "[K: latest value] is known": 1,
        "[K: latest value] is missing": 0,
    }
