"""Areas under curves: of predictions under resampling, and of each column by itself."""

import numpy as np

from ehrscale.kernels.hashing import splitmix64
from ehrscale.kernels.jit import Array, kernel

# A uniform 16-bit draw becomes a Poisson(1) weight by one lookup.
_POISSON = np.cumsum(np.exp(-1) / np.cumprod([1, *range(1, 9)]))
WEIGHTS = np.searchsorted(_POISSON, (np.arange(1 << 16) + 0.5) / (1 << 16)).astype(np.uint8)


@kernel
def resampled_sums(
    positive: Array, ends_tie: Array, keys: Array, terms: Array, weights: Array, replicates: int
) -> Array:
    """AUROC, average precision and the sum of each term: as they are, and then resampled.

    Rows descend by score. A row's weight depends only on its subject's key and the replicate,
    so replicates are paired across models and folds.
    """
    sums = np.zeros((replicates + 1, 2 + terms.shape[1]))
    for replicate in range(replicates + 1):
        salt, own = splitmix64(np.uint64(replicate)), sums[replicate]
        hits = misses = new_hits = new_misses = area = precision = 0.0
        for row in range(len(keys)):
            weight = 1.0
            if replicate:
                weight = float(weights[splitmix64(keys[row] ^ salt) >> np.uint64(48)])
            new_hits += weight * positive[row]
            new_misses += weight * (not positive[row])
            for term in range(terms.shape[1]):
                own[2 + term] += weight * terms[row, term]
            if ends_tie[row]:
                area += new_misses * (hits + new_hits / 2)
                hits, misses = hits + new_hits, misses + new_misses
                precision += new_hits * hits / max(hits + misses, 1.0)
                new_hits = new_misses = 0.0
        own[0] = area / (hits * misses)
        own[1] = precision / hits if misses else np.nan
    return sums


@kernel
def column_areas(
    ends: Array, rows: Array, values: Array, is_count: Array, positive: Array
) -> Array:
    """Each CSC column's AUROC. An empty count is 0, and a missing value lowest or highest."""
    positives = positive.sum()
    negatives = len(positive) - positives
    areas = np.empty(len(is_count))
    for column in range(len(is_count)):
        own, labels = (
            values[ends[column] : ends[column + 1]],
            positive[rows[ends[column] : ends[column + 1]]],
        )
        order = np.argsort(own)
        hits = misses = new_hits = new_misses = area = 0.0
        for place in range(len(order)):
            new_hits += labels[order[place]]
            new_misses += not labels[order[place]]
            if place + 1 == len(order) or own[order[place + 1]] != own[order[place]]:
                area += new_hits * (misses + new_misses / 2)
                hits, misses = hits + new_hits, misses + new_misses
                new_hits = new_misses = 0.0
        area += (positives - hits) * (negatives - misses) / 2
        lowest = (area + hits * (negatives - misses)) / (positives * negatives)
        highest = (area + (positives - hits) * misses) / (positives * negatives)
        is_lowest = is_count[column] or abs(lowest - 0.5) >= abs(highest - 0.5)
        areas[column] = lowest if is_lowest else highest
    return areas
