"""Finding the columns of a sparse matrix that are copies of each other, and emptying them."""

import numpy as np

from ehrscale.kernels.hashing import splitmix64
from ehrscale.kernels.jit import Array, kernel


@kernel
def hash_columns(ends: Array, columns: Array, bits: Array, first_row: int, hashes: Array) -> None:
    """Add a batch of rows to each column's hash, which is a sum over its filled cells.

    Args:
        ends: As in a CSR matrix.
        columns: Each cell's column.
        bits: Each cell's value, as uint32.
        first_row: The number of the batch's first row. No two rows may share a number.
        hashes: A uint64 for each column.
    """
    for row in range(len(ends) - 1):
        row_hash = splitmix64(np.uint64(first_row + row))
        for cell in range(np.uint64(ends[row]), np.uint64(ends[row + 1])):
            hashes[np.uint32(columns[cell])] += splitmix64(row_hash ^ np.uint64(bits[cell]))


@kernel
def keep_columns(
    ends: Array, columns: Array, values: Array, is_kept: Array
) -> tuple[Array, Array, Array]:
    """Empty some columns of a CSR matrix. The others keep their positions.

    Args:
        ends: As in a CSR matrix.
        columns: Each cell's column.
        values: Each cell's value.
        is_kept: A flag for each column.

    Returns:
        The values, columns and ends of the new matrix.
    """
    new_ends = np.zeros(len(ends), ends.dtype)
    new_columns = np.empty(len(columns), columns.dtype)
    new_values = np.empty(len(values), values.dtype)
    kept = np.uint64(0)
    for row in range(len(ends) - 1):
        for cell in range(np.uint64(ends[row]), np.uint64(ends[row + 1])):
            new_columns[kept] = columns[cell]
            new_values[kept] = values[cell]
            kept += np.uint64(is_kept[np.uint32(columns[cell])])
        new_ends[row + 1] = kept
    return new_values[:kept], new_columns[:kept], new_ends
