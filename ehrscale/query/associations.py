"""Which columns differ between the outcomes by more than chance."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import csr_matrix
lazy from scipy.special import ndtr
lazy from scipy.stats import false_discovery_control

from ehrscale.kernels.jit import Array
from ehrscale.store.matrix import Chosen, StoredMatrix, by_whole_subjects, subject_sums

_FALSE_DISCOVERY_RATE = 0.01
_BATCH_ROWS = 8192


def significant_columns(
    matrix: StoredMatrix,
    chosen: Sequence[Chosen],
    scale: Callable[[csr_matrix], csr_matrix] = csr_matrix.copy,
) -> Array:
    """Test whether each column's mean differs between the cases and the other rows.

    It is a score test. A column's score is the sum over rows of its value times the residual,
    which is the label less the rate of cases. An empty cell counts as 0.

    Args:
        matrix: The columns to test.
        chosen: The rows, each with a true or false label.
        scale: Transforms each batch of values before the test. By default they stay as they are.

    Returns:
        A boolean for each column, with false discoveries held to 1% over all of them.
    """
    count = sum(len(rows) for _, rows in chosen)
    rate = sum(int(rows["label"].sum()) for _, rows in chosen) / count

    # Each of these grows to one number for each column when the first batch is added.
    score = value_sum = value_squares = score_squares = score_by_residual = np.zeros(1)
    residual_squares = 0.0
    for batch in by_whole_subjects(matrix.batches(chosen, _BATCH_ROWS)):
        values = scale(batch.values).astype(np.float64)
        residuals = subject_sums(batch.rows, batch.rows["label"].to_numpy() - rate)
        subject_scores = residuals @ values
        subject_residuals = residuals.sum(axis=1).A1
        score = score + subject_scores.sum(axis=0).A1
        value_sum = value_sum + values.sum(axis=0).A1
        value_squares = value_squares + values.power(2).sum(axis=0).A1
        score_squares = score_squares + subject_scores.power(2).sum(axis=0).A1
        score_by_residual = score_by_residual + subject_scores.T @ subject_residuals
        residual_squares += subject_residuals @ subject_residuals

    # The variance clustered by subject allows for a subject's rows being alike, but is too small
    # for a rare cell. The variance of independent rows is the reverse. So the larger is used.
    mean = value_sum / count
    clustered = score_squares - 2 * mean * score_by_residual + mean**2 * residual_squares
    independent = rate * (1 - rate) * (value_squares - count * mean**2)
    rounding = 1e-12 * (1 + value_squares)  # A constant column has no other variance.
    variance = np.maximum(np.maximum(clustered, independent), rounding)
    p_values = 2 * ndtr(-np.abs(score) / np.sqrt(variance))
    return np.asarray(false_discovery_control(p_values) < _FALSE_DISCOVERY_RATE)
