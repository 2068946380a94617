"""Decision trees as arrays, applied to sparse rows."""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, kernel


class Forest(NamedTuple):
    """The nodes of all trees, end to end. Stored models hold arrays of these names.

    Attributes:
        sizes: The number of nodes in each tree. A tree's first node is its root.
        left: Each node's left child, numbered within its own tree. It is negative at a leaf.
        right: Its right child, likewise.
        column: The column that it tests.
        threshold: A value at or below this goes left.
        value: Nodes by outputs: the predictions.
    """

    sizes: Array
    left: Array
    right: Array
    column: Array
    threshold: Array
    value: Array


@kernel
def find_leaves(forest: Forest, ends: Array, columns: Array, values: Array, width: int) -> Array:
    """Send sparse rows down every tree. An empty cell counts as 0.

    Args:
        forest: The trees.
        ends: A CSR matrix's `indptr`.
        columns: Its `indices`.
        values: Its `data`.
        width: Its number of columns.

    Returns:
        Rows by trees: the leaf that is reached, numbered among the nodes of all trees.
    """
    leaves = np.empty((len(ends) - 1, len(forest.sizes)), np.int32)
    dense = np.zeros(width, np.float32)
    for row in range(len(leaves)):
        filled = columns[ends[row] : ends[row + 1]]
        dense[filled] = values[ends[row] : ends[row + 1]]
        root = 0
        for tree in range(len(forest.sizes)):
            node = root
            while forest.left[node] >= 0:
                goes_left = dense[forest.column[node]] <= forest.threshold[node]
                node = root + (forest.left[node] if goes_left else forest.right[node])
            leaves[row, tree] = node
            root += forest.sizes[tree]
        dense[filled] = 0
    return leaves


@kernel
def count_bins(bins: Array, positive: Array, rows: Array, width: int) -> Array:
    """Make a histogram of each column, by class.

    Args:
        bins: Rows by columns: the bin that each value falls in.
        positive: Each row's label.
        rows: The rows to count.
        width: The number of bins.

    Returns:
        Counts, as columns by bins by classes, with the negative class first.
    """
    counts = np.zeros((bins.shape[1], width, 2), np.int64)
    for row in rows:
        label = np.uint8(positive[row])
        for column in range(bins.shape[1]):
            counts[column, bins[row, column], label] += 1
    return counts
