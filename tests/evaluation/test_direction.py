"""Which of two values of a metric is the better one."""

import numpy as np
import pytest

from ehrscale.evaluation.metrics import as_higher_is_better


@pytest.mark.parametrize(
    ("metric", "worst_first"),
    [
        ("auroc", [0.5, 0.9]),
        ("brier", [0.2, 0.1]),
        ("calibration_slope", [1.5, 0.7, 1.1, 1]),
        ("observed_over_expected", [0.5, 1.3, 0.9, 1]),
    ],
)
def test_higher_is_better(metric, worst_first):
    assert (np.diff(as_higher_is_better(metric, np.array(worst_first))) > 0).all()
