"""Loops over stored cells: entries of a row, a code and a window, each with several values."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ehrscale.kernels.jit import Array, kernel


@kernel
def count_codes(row: Array, code: Array, counted: Array, seen: Array) -> None:
    """Add up the counted rows that have each code."""
    last_row = np.full(len(seen), -1, np.int32)
    for entry in range(len(row)):
        own = np.uint32(code[entry])
        seen[own] += (last_row[own] != row[entry]) & counted[np.uint32(row[entry])]
        last_row[own] = row[entry]


@kernel
def count_surplus(
    row: Array, code: Array, window: Array, own: Array, other: Array, counted: Array, surplus: Array
) -> None:
    """Add to `[code, window]` how many more counted rows fill one measure than another.

    Measures are mostly filled together, and then there is nothing to add.
    """
    differ = not len(other)
    for entry in range(len(other)):
        differ |= np.isnan(own[entry]) != np.isnan(other[entry])
    for entry in range(len(row) * differ):
        more = np.int32(not len(other) or np.isnan(other[entry])) - np.isnan(own[entry])
        more *= counted[np.uint32(row[entry])]
        surplus[np.uint32(code[entry]), np.uint32(window[entry])] += more


@kernel
def pick_columns(
    row: Array,
    code: Array,
    window: Array,
    values: Array,
    column_of: Array,
    width: int,
    wanted: Array,
) -> tuple[Array, Array, Array]:
    """The wanted rows as CSR: row ends, columns and values.

    `column_of[code, window, measure]` is -1 for a cell that has no column, and so are a `code`
    and a `window` that have none. Entries are in the order of their rows, and `wanted` ascends.
    """
    measures = len(values)
    ends = np.zeros(len(wanted) + 1, np.int32)
    columns = np.empty(len(row) * measures, np.int32)
    picked = np.empty(len(row) * measures, np.float32)
    # A row is spread out and read back through a two-level bitmap, which sorts its columns
    # in linear time.
    spread = np.empty(width, np.float32)
    fine, coarse = np.zeros(width // 64 + 1, np.uint64), np.zeros(width // 4096 + 1, np.uint64)
    one = np.uint64(1)
    entry = n = 0
    for position in range(len(wanted)):
        while entry < len(row) and row[entry] <= wanted[position]:
            if row[entry] == wanted[position] and code[entry] >= 0 and window[entry] >= 0:
                for measure in range(measures):
                    column = column_of[code[entry], window[entry], measure]
                    if column >= 0 and not np.isnan(values[measure, entry]):
                        spread[column] = values[measure, entry]
                        fine[column >> 6] |= one << np.uint64(column & 63)
                        coarse[column >> 12] |= one << np.uint64(column >> 6 & 63)
            entry += 1
        for group in range(len(coarse)):
            while coarse[group]:
                word = group * 64 + np.int64(trailing_zeros(coarse[group]))
                coarse[group] &= coarse[group] - one
                while fine[word]:
                    column = word * 64 + np.int64(trailing_zeros(fine[word]))
                    fine[word] &= fine[word] - one
                    columns[n], picked[n] = column, spread[column]
                    n += 1
        ends[position + 1] = n
    return ends, columns[:n].copy(), picked[:n].copy()


@kernel
def fill_dense(ends: Array, columns: Array, values: Array, dense: Array) -> None:
    """Write CSR cells over a matrix that already holds each column's empty value."""
    for row in range(len(ends) - 1):
        for cell in range(ends[row], ends[row + 1]):
            dense[row, columns[cell]] = values[cell]


@kernel
def count_rows(row: Array, slot: Array, labels: Array, counts: Array) -> None:
    """Add each row once to `counts[slot, label]`, for each slot that its entries have."""
    last_row = np.full(len(counts), -1, np.int32)
    for entry in range(len(row)):
        counts[slot[entry], np.int64(labels[row[entry]])] += last_row[slot[entry]] != row[entry]
        last_row[slot[entry]] = row[entry]
