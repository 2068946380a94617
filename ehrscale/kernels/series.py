"""Each row's values of each code, in order of time."""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, kernel
from ehrscale.kernels.tallies import NO_TIME, EventArrays
from ehrscale.kernels.windows import ALL, STAY, RowArrays


class Series(NamedTuple):
    """Non-empty series, in the order of their rows. Values at one instant are their mean.

    Attributes:
        row: Each series' prediction row.
        code: Its code, as a position in the history's `codes`.
        edges: Series i has the values `value[edges[i]:edges[i + 1]]`, oldest first.
        value: float64, but rounded to float32 as a stored value is.
        age: Each value's microseconds before the prediction time.
    """

    row: Array
    code: Array
    edges: Array
    value: Array
    age: Array


@kernel
def gather_series(
    events: EventArrays,
    rows: RowArrays,
    chosen: Array,
    length: int,
    counted: bool,
    row: int,
    enough: int,
) -> tuple[int, Series]:
    """Gather the series that a batch of rows may see.

    Args:
        events: The events.
        rows: The prediction rows. There must be at least one.
        chosen: A flag for each code.
        length: How far back a series reaches: microseconds, `ALL` or `STAY`.
        counted: Whether an event with no value takes part, as NaN.
        row: The batch's first row.
        enough: The size of a batch, in values.

    Returns:
        The next batch's first row, and the series.
    """
    time, known_time, code, value = events
    most_events = (rows.stop - rows.start).max()
    capacity = min(enough, most_events * (len(rows.time) - row)) + most_events
    out_row = np.empty(capacity, np.int32)
    out_code = np.empty(capacity, np.int32)
    edges = np.zeros(capacity + 1, np.int64)
    values = np.empty(capacity)
    ages = np.empty(capacity, np.int64)
    # A counting sort turns a row's `visible` events into `grouped` ones. A code's `cursor` is
    # first its count, then its start, then its end, and at last 0 again.
    visible = np.empty(most_events, np.uint32)
    grouped = np.empty(most_events, np.uint32)
    cursor = np.zeros(len(chosen), np.int64)
    present = np.empty(len(chosen), np.uint32)
    series = n = 0
    while row < len(rows.time) and n < enough:
        now, start = rows.time[row], rows.start[row]
        if length == STAY:
            edge = rows.stay_start[row] - 1
        elif length == ALL:
            edge = NO_TIME
        else:
            edge = now - length
        subject_times = time[start : rows.stop[row]]
        first = np.searchsorted(subject_times, edge, side="right")
        stop = np.searchsorted(subject_times, now, side="right")
        visible_count = code_count = 0
        for event in range(start + first, start + stop):
            this_code = np.uint32(code[event])
            is_known = not len(known_time) or known_time[event] <= now
            if chosen[this_code] and is_known and (counted or not np.isnan(value[event])):
                if not cursor[this_code]:
                    present[code_count] = this_code
                    code_count += 1
                cursor[this_code] += 1
                visible[visible_count] = event
                visible_count += 1
        position = 0
        for this_code in present[:code_count]:
            cursor[this_code], position = position, position + cursor[this_code]
        for visible_event in visible[:visible_count]:
            grouped[cursor[np.uint32(code[visible_event])]] = visible_event
            cursor[np.uint32(code[visible_event])] += 1
        position = 0
        for this_code in present[:code_count]:
            while position < cursor[this_code]:
                instant = time[grouped[position]]
                total, count = 0.0, 0
                while position < cursor[this_code] and time[grouped[position]] == instant:
                    if not np.isnan(value[grouped[position]]):
                        total += value[grouped[position]]
                        count += 1
                    position += 1
                values[n], ages[n] = np.float32(total / count), now - instant
                n += 1
            out_row[series], out_code[series] = row, this_code
            edges[series + 1] = n
            cursor[this_code] = 0
            series += 1
        row += 1
    batch = Series(out_row[:series], out_code[:series], edges[: series + 1], values[:n], ages[:n])
    return row, batch
