"""What the learners that scikit-learn fits have in common.

A model is stored as its coefficients, since a pickle could run any code and breaks between
versions of scikit-learn. Linear models, naive Bayes and the perceptron are also applied from those
arrays, in a line or two of NumPy. Filling an estimator with them would take more code than that,
and scoring one patient would first wait for scikit-learn to be imported. Where a prediction is
real work, as for kernels and neighbours, scikit-learn does it.
"""

import warnings
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix
lazy from scipy.special import expit, softmax
lazy from sklearn.exceptions import ConvergenceWarning

from ehrscale.core.errors import SpecError
from ehrscale.kernels.jit import Array
from ehrscale.models.archive import Arrays
from ehrscale.models.training import Size

_MOST_ROWS_FOR_PAIRS = 100_000
_ROWS_PER_CHUNK = 512


def fit_linear(model: Any, rows: Any, labels: Array) -> Arrays:
    """Fit a linear classifier. Its limit on steps is deliberate, so reaching it gives no warning.

    Args:
        model: A scikit-learn estimator with `coef_` and `intercept_`.
        rows: Sparse or dense.
        labels: A class for each row.

    Returns:
        The arrays that `predict_linear` reads.
    """
    # `catch_warnings` would be tidier, but is not safe in threads.
    warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")
    model.fit(rows, labels)
    return {"weights": model.coef_, "bias": model.intercept_}


def predict_linear(arrays: Arrays, rows: Any) -> Array:
    """Apply a linear classifier.

    Args:
        arrays: Its `weights` and `bias`.
        rows: Sparse or dense.

    Returns:
        Probabilities, rows by classes.
    """
    return as_probabilities(rows @ arrays["weights"].T + arrays["bias"])


def as_probabilities(margins: Array) -> Array:
    """Turn a classifier's margins into probabilities.

    Args:
        margins: Rows by classes. Two classes have one column, for the second.

    Returns:
        Rows by classes, with each row summing to 1.
    """
    if margins.shape[1] == 1:
        return np.asarray(expit(np.hstack([-margins, margins])))
    return np.asarray(softmax(margins, axis=1))


def in_chunks(rows: csr_matrix) -> list[csr_matrix]:
    """Cut rows up, so that a dense step on them takes little memory.

    Args:
        rows: Any number.

    Returns:
        A few hundred at a time, in order.
    """
    starts = range(0, rows.shape[0], _ROWS_PER_CHUNK)
    return [rows[start : start + _ROWS_PER_CHUNK] for start in starts]


def refuse_too_many_pairs(kind: str, size: Size, fix: str) -> None:
    """Refuse a cohort that is too large for a learner that compares all pairs of rows.

    Args:
        kind: The learner, for the message.
        size: Of the training rows.
        fix: What else the user can do, as the start of a sentence.

    Raises:
        SpecError: If training or scoring would take hours.
    """
    if size.rows > _MOST_ROWS_FOR_PAIRS:
        raise SpecError(
            f"model: {kind} compares every pair of rows, which for {size.rows:,} training rows "
            f"would take hours. The limit is {_MOST_ROWS_FOR_PAIRS:,}. {fix}, or xgboost."
        )
