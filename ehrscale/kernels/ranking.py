"""Areas under curves: of predictions under resampling, and of each column by itself.

Both kernels walk through sorted rows. They count the positives and negatives of the current run of
tied scores, and add those to the totals when the run ends. A tied pair counts as a half.
"""

import numpy as np

from ehrscale.kernels.hashing import splitmix64
from ehrscale.kernels.jit import Array, kernel

# A uniform 16-bit draw becomes a Poisson(1) weight by one lookup.
_POISSON_CDF = np.cumsum(np.exp(-1) / np.cumprod([1, *range(1, 9)]))
POISSON_WEIGHTS = np.searchsorted(_POISSON_CDF, (np.arange(1 << 16) + 0.5) / (1 << 16)).astype(
    np.uint8
)


@kernel
def resampled_sums(
    positive: Array,
    is_last_of_tie: Array,
    keys: Array,
    terms: Array,
    weights: Array,
    replicates: int,
) -> Array:
    """Compute metrics on the rows as they are, and under a Poisson bootstrap of subjects.

    A row's weight depends only on its subject's key and the replicate, so replicates are paired
    across models and folds.

    Args:
        positive: Each row's label. Rows descend by score.
        is_last_of_tie: Whether a row is the last with its score.
        keys: A uint64 hash of each row's subject.
        terms: Rows by terms: other numbers to add up with the same weights.
        weights: The table `POISSON_WEIGHTS`.
        replicates: The number of resamples.

    Returns:
        A row for the data as they are, and then one for each replicate. Each has the AUROC, the
        average precision, and the sum of each term. The first two are NaN with only one class.
    """
    sums = np.zeros((replicates + 1, 2 + terms.shape[1]))
    for replicate in range(replicates + 1):
        salt = splitmix64(np.uint64(replicate))
        out = sums[replicate]
        positives = negatives = tied_positives = tied_negatives = area = precision = 0.0
        for row in range(len(keys)):
            weight = 1.0
            if replicate:
                weight = float(weights[splitmix64(keys[row] ^ salt) >> np.uint64(48)])
            tied_positives += weight if positive[row] else 0.0
            tied_negatives += 0.0 if positive[row] else weight
            for term in range(terms.shape[1]):
                out[2 + term] += weight * terms[row, term]
            if is_last_of_tie[row]:
                area += tied_negatives * (positives + tied_positives / 2)
                positives += tied_positives
                negatives += tied_negatives
                precision += tied_positives * positives / max(positives + negatives, 1.0)
                tied_positives = tied_negatives = 0.0
        out[0] = area / (positives * negatives) if positives and negatives else np.nan
        out[1] = precision / positives if positives and negatives else np.nan
    return sums


@kernel
def column_areas(
    ends: Array, values: Array, labels: Array, is_count: Array, class_sizes: tuple[int, int]
) -> Array:
    """Compute the AUROC of each column of a sparse matrix, used alone as a score.

    Args:
        ends: As in a CSC matrix.
        values: Each column's filled cells, ascending.
        labels: For each of those cells, whether its row is positive.
        is_count: Whether a column's empty cells rank lowest. Otherwise they rank lowest or
            highest, whichever tells the label better.
        class_sizes: The numbers of negative and of positive rows.

    Returns:
        An area for each column. It is under 0.5 if low values go with the positive class.
    """
    all_negatives, all_positives = class_sizes
    pairs = all_positives * all_negatives
    areas = np.empty(len(is_count))
    for column in range(len(is_count)):
        positives = negatives = tied_positives = tied_negatives = area = 0.0
        for cell in range(ends[column], ends[column + 1]):
            tied_positives += labels[cell]
            tied_negatives += not labels[cell]
            if cell + 1 == ends[column + 1] or values[cell + 1] != values[cell]:
                area += tied_positives * (negatives + tied_negatives / 2)
                positives += tied_positives
                negatives += tied_negatives
                tied_positives = tied_negatives = 0.0
        empty_positives = all_positives - positives
        empty_negatives = all_negatives - negatives
        area += empty_positives * empty_negatives / 2
        if_lowest = (area + positives * empty_negatives) / pairs
        if_highest = (area + empty_positives * negatives) / pairs
        is_lowest = is_count[column] or abs(if_lowest - 0.5) >= abs(if_highest - 0.5)
        areas[column] = if_lowest if is_lowest else if_highest
    return areas
