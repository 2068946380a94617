"""Loops over cells: entries of a row, a code and some windows, each with its values."""

from typing import NamedTuple

import numpy as np
lazy from numba.cpython.unsafe.numbers import trailing_zeros

from ehrscale.kernels.jit import Array, inlined, kernel

# What a measure is where a window holds a single event.
EMPTY, ONE, ONE_IF_VALUE, VALUE, SQUARE = range(5)
FLOAT32_MAX = float(np.finfo(np.float32).max)


class Entries(NamedTuple):
    """Entries, row by row. Each holds for a run of windows.

    Attributes:
        ends: Row r has the entries from `ends[r]` up to `ends[r + 1]`.
        code: Each entry's code.
        window: Its first window.
        last_window: Its last.
        values: Measures by entries. NaN is an empty cell.
    """

    ends: Array
    code: Array
    window: Array
    last_window: Array
    values: Array


@kernel
def count_usage(
    full: Entries, single: Entries, weights: Array, rows_by_code: Array, changes: Array
) -> None:
    """Count the rows that have each code, and that fill each cell.

    Args:
        full: The entries that have every measure.
        single: Those of a single event, with its value.
        weights: What each row counts as.
        rows_by_code: The counts to add to.
        changes: Codes by windows by kinds: how many more rows fill a window than the one before.
            It has one window to spare. The kinds are a single event with a value, one without,
            and then each measure of a full entry.
    """
    last_row = np.full(len(rows_by_code), -1, np.int32)
    for row in range(len(weights)):
        weight = weights[row]
        if weight == 0:
            continue
        for entry in range(single.ends[row], single.ends[row + 1]):
            at = np.uint64(entry)
            code = np.uint32(single.code[at])
            rows_by_code[code] += weight * (last_row[code] != row)
            last_row[code] = row
            kind = np.uint32(np.isnan(single.values[0, at]))
            changes[code, np.uint32(single.window[at]), kind] += weight
            changes[code, np.uint32(single.last_window[at] + 1), kind] -= weight
        for entry in range(full.ends[row], full.ends[row + 1]):
            at = np.uint64(entry)
            code = np.uint32(full.code[at])
            rows_by_code[code] += weight * (last_row[code] != row)
            last_row[code] = row
            first, after = np.uint32(full.window[at]), np.uint32(full.last_window[at] + 1)
            for measure in range(len(full.values)):
                filled = 0 if np.isnan(full.values[measure, at]) else weight
                changes[code, first, measure + 2] += filled
                changes[code, after, measure + 2] -= filled


@kernel
def pick_columns(
    full: Entries,
    single: Entries,
    of_single: Array,
    code_of: Array,
    column_of: Array,
    width: int,
    wanted: Array,
) -> tuple[Array, Array, Array]:
    """Turn entries into rows of a CSR matrix.

    Args:
        full: The entries that have every measure.
        single: Those of a single event, with its value.
        of_single: By measure, a constant such as `VALUE`.
        code_of: For each of the entries' codes, its position in `column_of`, or -1.
        column_of: Codes by windows by measures: the column, or -1 for none.
        width: The number of columns.
        wanted: The rows to take, in any order.

    Returns:
        The matrix's `indptr`, `indices` and `data`. Each row's columns ascend.
    """
    measures = len(of_single)
    most = measures * (_count_windows(full, wanted) + _count_windows(single, wanted))
    ends = np.zeros(len(wanted) + 1, np.int64)
    columns = np.empty(most, np.int32)
    picked = np.empty(most, np.float32)
    # A row is spread out and read back through a two-level bitmap, which sorts its columns
    # in linear time. `fine` has a bit for each column, and `coarse` one for each word of `fine`.
    dense_row = np.empty(width, np.float32)
    fine = np.zeros(width // 64 + 1, np.uint64)
    coarse = np.zeros(width // 4096 + 1, np.uint64)
    one = np.uint64(1)
    n = 0
    for position in range(len(wanted)):
        row = wanted[position]
        for is_single, entries in enumerate((full, single)):
            for entry in range(entries.ends[row], entries.ends[row + 1]):
                code = code_of[entries.code[entry]]
                for measure in range(measures if code >= 0 else 0):
                    if is_single:
                        value = _measure_of_single(of_single[measure], entries.values[0, entry])
                    else:
                        value = entries.values[measure, entry]
                    if np.isnan(value):
                        continue
                    for window in range(entries.window[entry], entries.last_window[entry] + 1):
                        column = column_of[code, window, measure]
                        if column >= 0:
                            dense_row[column] = value
                            fine[column >> 6] |= one << np.uint64(column & 63)
                            coarse[column >> 12] |= one << np.uint64(column >> 6 & 63)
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
    return ends, columns[:n], picked[:n]


@inlined
def _count_windows(entries: Entries, rows: Array) -> int:
    count = 0
    for row in rows:
        for entry in range(entries.ends[row], entries.ends[row + 1]):
            count += entries.last_window[entry] - entries.window[entry] + 1
    return count


@inlined
def _measure_of_single(rule: int, value: np.float32) -> np.float32:
    if rule == VALUE:
        return value
    if rule == ONE:
        return np.float32(1)
    if rule == EMPTY or np.isnan(value):
        return np.float32(np.nan)
    if rule == SQUARE:
        return np.float32(min(np.float64(value) ** 2, FLOAT32_MAX))
    return np.float32(1)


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
