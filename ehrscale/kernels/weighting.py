"""Counts of events, each weighted by its code and its age."""

import numpy as np

from ehrscale.kernels.jit import Array, kernel
from ehrscale.kernels.windows import EventArrays, RowArrays


@kernel
def weigh_events(
    events: EventArrays,
    rows: RowArrays,
    kind: Array,
    edges: Array,
    weights: Array,
    row: int,
    enough: int,
) -> tuple[int, Array, Array, Array]:
    """The next row, and a row, a code and a sum for each code with some weight.

    An event younger than `edges[bin]` adds `weights[kind[code], bin]`, unless its kind is negative.
    """
    time, known_time, code, _ = events
    room = min(enough, len(kind) * (len(rows.time) - row)) + len(kind) + 1
    of_row, of_code = np.empty(room, np.int32), np.empty(room, np.int32)
    totals, sums, n = np.empty(room, np.float32), np.zeros(len(kind)), 0
    while row < len(rows.time) and n < enough:
        now, start, first = rows.time[row], rows.start[row], n
        cursor = start + np.searchsorted(time[start : rows.stop[row]], now, side="right")
        for age in range(len(edges)):
            while cursor > start and time[np.uint64(cursor - 1)] > now - edges[age]:
                cursor -= 1
                own = np.uint32(code[np.uint64(cursor)])
                if kind[own] < 0 or (len(known_time) and known_time[cursor] > now):
                    continue
                weight = weights[np.uint32(kind[own]), age]
                of_code[np.uint64(n)] = own
                n += sums[own] == 0 and weight > 0
                sums[own] += weight
        for entry in range(first, n):
            own = np.uint32(of_code[entry])
            of_row[entry], totals[entry], sums[own] = row, sums[own], 0.0
        row += 1
    return row, of_row[:n], of_code[:n], totals[:n]
