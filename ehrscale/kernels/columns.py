"""Loops over the columns of a sparse matrix: hashing them, sampling them, and emptying some."""

import numpy as np

from ehrscale.kernels.hashing import splitmix64, uniform_of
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
def sample_columns(columns: Array, values: Array, counts: Array, sample: Array) -> None:
    """Add cells to a reservoir sample of each column, so that a rare column keeps all its values.

    Args:
        columns: Each cell's column.
        values: Each cell's value.
        counts: How many cells each column has had.
        sample: Columns by places, which start as NaN. The first two places get the column's least
            and greatest value.
    """
    size = sample.shape[1] - 2
    for cell in range(len(columns)):
        column, value = np.uint32(columns[cell]), values[cell]
        place = counts[column]
        counts[column] += 1
        if place >= size:
            place = int(uniform_of(splitmix64(np.uint64(place))) * counts[column])
        if place < size:
            sample[column, 2 + place] = value
        if not value >= sample[column, 0]:
            sample[column, 0] = value
        if not value <= sample[column, 1]:
            sample[column, 1] = value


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
