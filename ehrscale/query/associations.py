"""Which columns differ between the outcomes by more than chance."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import ndtr

from ehrscale.features.matrix import Chosen, StoredMatrix, by_whole_subjects, subject_sums
from ehrscale.kernels.jit import Array

_FALSE_DISCOVERIES, _BATCH_ROWS = 0.01, 8192


def standing_out(
    matrix: StoredMatrix,
    chosen: Sequence[Chosen],
    scale: Callable[[csr_matrix], csr_matrix] = csr_matrix.copy,
) -> Array:
    """For each column, whether its mean differs between the labels of these rows.

    It is a score test, held to 1% of false discoveries over the columns. An empty cell counts as 0.
    """
    from scipy.stats import false_discovery_control

    count = sum(len(rows) for _, rows in chosen)
    rate = sum(int(rows["label"].sum()) for _, rows in chosen) / count
    score = total = squares = own_squares = own_products = np.zeros(1)
    residual_squares = 0.0
    for batch in by_whole_subjects(matrix.batches(chosen, _BATCH_ROWS)):
        values = scale(batch.values).astype(np.float64)
        by_subject = subject_sums(batch.rows, batch.rows["label"].to_numpy() - rate)
        own, residual = by_subject @ values, by_subject.sum(axis=1).A1
        score = score + own.sum(axis=0).A1
        total = total + values.sum(axis=0).A1
        squares = squares + values.power(2).sum(axis=0).A1
        own_squares = own_squares + own.power(2).sum(axis=0).A1
        own_products = own_products + own.T @ residual
        residual_squares += residual @ residual
    mean = total / count
    # The first holds where a subject's rows are alike, and the second where a cell is rare.
    between_subjects = own_squares - 2 * mean * own_products + mean**2 * residual_squares
    between_rows = rate * (1 - rate) * (squares - count * mean**2)
    variance = np.maximum(np.maximum(between_subjects, between_rows), 1e-12 * (1 + squares))
    p = 2 * ndtr(-np.abs(score) / np.sqrt(variance))
    return np.asarray(false_discovery_control(p) < _FALSE_DISCOVERIES)
