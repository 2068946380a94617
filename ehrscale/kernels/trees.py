"""Decision trees as arrays, applied to sparse rows."""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, kernel


class Forest(NamedTuple):
    """The nodes of all trees, end to end. Children are numbered within their own tree."""

    sizes: Array
    left: Array  # Negative at a leaf.
    right: Array
    column: Array
    threshold: Array  # A value at or below it goes left.
    value: Array  # Nodes by outputs.


@kernel
def find_leaves(forest: Forest, ends: Array, columns: Array, values: Array, width: int) -> Array:
    """The node that each CSR row reaches in each tree."""
    leaves = np.empty((len(ends) - 1, len(forest.sizes)), np.int32)
    dense = np.zeros(width, np.float32)
    for row in range(len(leaves)):
        own = columns[ends[row] : ends[row + 1]]
        dense[own] = values[ends[row] : ends[row + 1]]
        root = 0
        for tree in range(len(forest.sizes)):
            node = root
            while forest.left[node] >= 0:
                goes_left = dense[forest.column[node]] <= forest.threshold[node]
                node = root + (forest.left[node] if goes_left else forest.right[node])
            leaves[row, tree] = node
            root += forest.sizes[tree]
        dense[own] = 0
    return leaves


@kernel
def count_bins(bins: Array, positive: Array, rows: Array, width: int) -> Array:
    """Of these rows, the negative and the positive in each bin of each column."""
    counts = np.zeros((bins.shape[1], width, 2), np.int64)
    for row in rows:
        label = np.uint8(positive[row])
        for column in range(bins.shape[1]):
            counts[column, bins[row, column], label] += 1
    return counts
