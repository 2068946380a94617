"""Counts of events, each weighted by its code and its age."""

import numpy as np

from ehrscale.kernels.jit import Array, inlined, kernel
from ehrscale.kernels.tallies import (
    LONG_STRETCH,
    USED,
    EventArrays,
    add_range,
    clear,
    new_blocks,
    new_tally,
)
from ehrscale.kernels.windows import RowArrays, first_after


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
    chosen = group >= 0
    tally = new_tally(len(group))
    blocks = new_blocks(len(group), (rows.stop - rows.start).max())
    n = 0
    while row < len(rows.time) and n < enough:
        now, start = rows.time[row], rows.start[row]
        first_entry = n
        stop = first_after(time, start, rows.stop[row], now)
        for window in range(len(edges)):
            oldest = first_after(time, start, stop, now - edges[window])
            if stop - oldest >= LONG_STRETCH:
                clear(tally)
                add_range(events, chosen, (start, oldest, stop), now, False, blocks, tally)
                for state in tally.states[: tally.extent[USED]]:
                    weight = weights[group[state.code], window] * state.count
                    n = _add_weight(np.uint32(state.code), weight, sums, out_code, n)
            else:
                for event in range(stop - 1, oldest - 1, -1):
                    this_code = np.uint32(code[np.uint64(event)])
                    if chosen[this_code] and not (len(known_time) and known_time[event] > now):
                        weight = weights[np.uint32(group[this_code]), window]
                        n = _add_weight(this_code, weight, sums, out_code, n)
            stop = oldest
        for entry in range(first_entry, n):
            this_code = np.uint32(out_code[entry])
            out_row[entry], out_sum[entry] = row, sums[this_code]
            sums[this_code] = 0.0
        row += 1
    return row, out_row[:n], out_code[:n], out_sum[:n]


@inlined
def _add_weight(code: np.uint32, weight: float, sums: Array, codes: Array, n: int) -> int:
    """Add to a code's sum. Returns the number of entries, of which its first weight makes one."""
    codes[np.uint64(n)] = code
    is_first = sums[code] == 0 and weight > 0
    sums[code] += weight
    return n + int(is_first)
