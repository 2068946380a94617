"""Counts of events, each weighted by its code and its age."""

import numpy as np

from ehrscale.kernels.jit import Array, kernel
from ehrscale.kernels.windows import EventArrays, RowArrays


@kernel
def weigh_events(
    events: EventArrays,
    rows: RowArrays,
    group: Array,
    edges: Array,
    weights: Array,
    row: int,
    enough: int,
) -> tuple[int, Array, Array, Array]:
    """Add up the weights of the events that a batch of rows may see.

    Args:
        events: The events.
        rows: The prediction rows.
        group: By code, its row of `weights`, or -1 if it is left out.
        edges: The age of each bin's far edge, ascending. An event on an edge is in the older bin.
        weights: Groups by bins. None is negative.
        row: The batch's first row.
        enough: The size of a batch, in entries.

    Returns:
        The next batch's first row. Then the row, the code and the sum of each entry, which is a
        code that has some weight in a row.
    """
    time, known_time, code, _ = events
    capacity = min(enough, len(group) * (len(rows.time) - row)) + len(group) + 1
    out_row = np.empty(capacity, np.int32)
    out_code = np.empty(capacity, np.int32)
    out_sum = np.empty(capacity, np.float32)
    sums = np.zeros(len(group))
    n = 0
    while row < len(rows.time) and n < enough:
        now, start = rows.time[row], rows.start[row]
        first_entry = n
        cursor = start + np.searchsorted(time[start : rows.stop[row]], now, side="right")
        for window in range(len(edges)):
            while cursor > start and time[np.uint64(cursor - 1)] > now - edges[window]:
                cursor -= 1
                this_code = np.uint32(code[np.uint64(cursor)])
                if group[this_code] < 0 or (len(known_time) and known_time[cursor] > now):
                    continue
                weight = weights[np.uint32(group[this_code]), window]
                out_code[np.uint64(n)] = this_code
                n += sums[this_code] == 0 and weight > 0
                sums[this_code] += weight
        for entry in range(first_entry, n):
            this_code = np.uint32(out_code[entry])
            out_row[entry], out_sum[entry] = row, sums[this_code]
            sums[this_code] = 0.0
        row += 1
    return row, out_row[:n], out_code[:n], out_sum[:n]
