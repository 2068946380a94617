"""Each row's values of each code, in order of time."""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, kernel
from ehrscale.kernels.windows import ALL, NO_TIME, STAY, EventArrays, RowArrays


class Series(NamedTuple):
    """Non-empty series, in the order of their rows. Values at one instant are their mean."""

    row: Array
    code: Array
    edges: Array  # Of each one's values.
    value: Array  # float64, but rounded to float32 as a stored value is.
    age: Array  # Microseconds before the prediction time.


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
    """The series from `row` on, up to `enough` values and the rest of that row, and the next row.

    If `counted`, an event with no value takes part as NaN.
    """
    time, known_time, code, value = events
    longest = (rows.stop - rows.start).max()
    room = min(enough, longest * (len(rows.time) - row)) + longest
    of_row, of_code = np.empty(room, np.int32), np.empty(room, np.int32)
    edges, values, ages = np.zeros(room + 1, np.int64), np.empty(room), np.empty(room, np.int64)
    seen, grouped = np.empty(longest, np.uint32), np.empty(longest, np.uint32)
    cursor, present = np.zeros(len(chosen), np.int64), np.empty(len(chosen), np.uint32)
    series = n = 0
    while row < len(rows.time) and n < enough:
        now, start = rows.time[row], rows.start[row]
        edge = (
            rows.stay_start[row] - 1
            if length == STAY
            else NO_TIME
            if length == ALL
            else now - length
        )
        own, count, codes = time[start : rows.stop[row]], 0, 0
        first, stop = (
            np.searchsorted(own, edge, side="right"),
            np.searchsorted(own, now, side="right"),
        )
        for event in range(start + first, start + stop):
            which = np.uint32(code[event])
            is_known = not len(known_time) or known_time[event] <= now
            if chosen[which] and is_known and (counted or not np.isnan(value[event])):
                if not cursor[which]:
                    present[codes] = which
                    codes += 1
                cursor[which] += 1
                seen[count] = event
                count += 1
        place = 0
        for which in present[:codes]:
            cursor[which], place = place, place + cursor[which]
        for at in seen[:count]:
            grouped[cursor[np.uint32(code[at])]] = at
            cursor[np.uint32(code[at])] += 1
        place = 0
        for which in present[:codes]:
            while place < cursor[which]:
                instant, total, together = time[grouped[place]], 0.0, 0
                while place < cursor[which] and time[grouped[place]] == instant:
                    if not np.isnan(value[grouped[place]]):
                        total, together = total + value[grouped[place]], together + 1
                    place += 1
                values[n], ages[n] = np.float32(total / together), now - instant
                n += 1
            of_row[series], of_code[series], edges[series + 1], cursor[which] = row, which, n, 0
            series += 1
        row += 1
    return row, Series(of_row[:series], of_code[:series], edges[: series + 1], values[:n], ages[:n])
