"""Loops over stored cells: entries of a row, a code and a window, each with several values.

Entries are always in the order of their rows.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ehrscale.kernels.jit import Array, kernel


@kernel
def count_codes(row: Array, code: Array, counted: Array, seen: Array) -> None:
    """Count the rows that have each code.

    Args:
        row: Each entry's row.
        code: Its code.
        counted: By row, whether it counts.
        seen: By code, the counts to add to.
    """
    last_row = np.full(len(seen), -1, np.int32)
    for entry in range(len(row)):
        this_code = np.uint32(code[entry])
        seen[this_code] += (last_row[this_code] != row[entry]) & counted[np.uint32(row[entry])]
        last_row[this_code] = row[entry]


@kernel
def count_surplus(
    row: Array,
    code: Array,
    window: Array,
    values: Array,
    other: Array,
    counted: Array,
    surplus: Array,
) -> None:
    """Count how many more rows fill one measure than another.

    Measures are mostly filled together, and then there is nothing to add. So this is quicker than
    counting the rows of each.

    Args:
        row: Each entry's row.
        code: Its code.
        window: Its window.
        values: Its value of the one measure, or NaN.
        other: Its value of the other. An empty array stands for a measure that no row fills.
        counted: By row, whether it counts.
        surplus: Codes by windows: the differences to add to.
    """
    differ = not len(other)
    for entry in range(len(other)):
        differ |= np.isnan(values[entry]) != np.isnan(other[entry])
    if not differ:
        return
    for entry in range(len(row)):
        more = np.int32(not len(other) or np.isnan(other[entry])) - np.isnan(values[entry])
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
    """Turn entries into rows of a CSR matrix.

    Args:
        row: Each entry's row.
        code: Its code, or -1 for one that has no columns.
        window: Its window, likewise.
        values: Measures by entries. NaN is left out.
        column_of: Codes by windows by measures: the column, or -1 for none.
        width: The number of columns.
        wanted: The rows to take, ascending.

    Returns:
        The matrix's `indptr`, `indices` and `data`. Each row's columns ascend.
    """
    measures = len(values)
    ends = np.zeros(len(wanted) + 1, np.int32)
    columns = np.empty(len(row) * measures, np.int32)
    picked = np.empty(len(row) * measures, np.float32)
    # A row is spread out and read back through a two-level bitmap, which sorts its columns
    # in linear time. `fine` has a bit for each column, and `coarse` one for each word of `fine`.
    dense_row = np.empty(width, np.float32)
    fine = np.zeros(width // 64 + 1, np.uint64)
    coarse = np.zeros(width // 4096 + 1, np.uint64)
    one = np.uint64(1)
    entry = n = 0
    for position in range(len(wanted)):
        while entry < len(row) and row[entry] <= wanted[position]:
            if row[entry] == wanted[position] and code[entry] >= 0 and window[entry] >= 0:
                for measure in range(measures):
                    column = column_of[code[entry], window[entry], measure]
                    if column >= 0 and not np.isnan(values[measure, entry]):
                        dense_row[column] = values[measure, entry]
                        fine[column >> 6] |= one << np.uint64(column & 63)
                        coarse[column >> 12] |= one << np.uint64(column >> 6 & 63)
            entry += 1
        for group in range(len(coarse)):
            while coarse[group]:
                word = group * 64 + np.int64(trailing_zeros(coarse[group]))
                coarse[group] &= coarse[group] - one  # This clears the lowest set bit.
                while fine[word]:
                    column = word * 64 + np.int64(trailing_zeros(fine[word]))
                    fine[word] &= fine[word] - one
                    columns[n], picked[n] = column, dense_row[column]
                    n += 1
        ends[position + 1] = n
    return ends, columns[:n].copy(), picked[:n].copy()


@kernel
def fill_dense(ends: Array, columns: Array, values: Array, dense: Array) -> None:
    """Write a sparse matrix's cells over a dense one.

    Args:
        ends: A CSR matrix's `indptr`.
        columns: Its `indices`.
        values: Its `data`.
        dense: A matrix of the same shape, which already holds each column's empty value.
    """
    for row in range(len(ends) - 1):
        for cell in range(ends[row], ends[row + 1]):
            dense[row, columns[cell]] = values[cell]


@kernel
def count_rows(row: Array, slot: Array, labels: Array, counts: Array) -> None:
    """Count the rows of each class that have an entry in each slot.

    Args:
        row: Each entry's row.
        slot: What it is counted under. A row counts once in a slot, however many entries it has.
        labels: A boolean for each row.
        counts: Slots by classes: the counts to add to.
    """
    last_row = np.full(len(counts), -1, np.int32)
    for entry in range(len(row)):
        counts[slot[entry], np.int64(labels[row[entry]])] += last_row[slot[entry]] != row[entry]
        last_row[slot[entry]] = row[entry]
