"""Aggregations of each code's events over windows that end at a prediction time.

Each row walks back from its prediction time and adds events to one running state per
code. Nested windows keep that state from one edge to the next, so an event is read once
per row. Nothing is ever subtracted, so a wild value cannot spoil a window that it has left.
"""

from typing import Any, NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, inlined, kernel

(
    COUNT, PRESENT, RECENCY, VALUE_COUNT, SUM, SUM_SQUARES, MEAN, MIN, MAX, MEDIAN,
    STD, FIRST, LAST, SLOPE,
) = range(14)  # fmt: skip

# Window lengths that are not a number of microseconds.
ALL = -1
STAY = -2

NO_TIME = np.iinfo(np.int64).min
DAY = 86_400e6
FLOAT32_MAX = float(np.finfo(np.float32).max)

STATE = np.dtype(
    [(name, np.int64) for name in ("code", "count", "latest", "n", "cursor")]
    + [(name, np.float64) for name in ("sum", "squares", "min", "max")]
    # Moments about the latest value and its time stay exact where raw moments would cancel.
    + [(name, np.float64) for name in ("origin", "y", "yy", "x", "xx", "xy")]
    + [(name, np.float64) for name in ("first_sum", "last_sum")]
    + [(name, np.int64) for name in ("first_time", "first_n", "last_time", "last_n")]
)


class EventArrays(NamedTuple):
    """Events sorted by subject and time. Static facts come first, at NO_TIME."""

    time: Array
    known_time: Array  # NO_TIME where there is none; empty if no event has one.
    code: Array
    value: Array  # NaN where there is none.


class RowArrays(NamedTuple):
    """Prediction rows, each with the range of its subject's events."""

    time: Array
    stay_start: Array
    start: Array
    stop: Array


class Plan(NamedTuple):
    chosen: Array  # One flag per code.
    lengths: Array  # Ascending, with ALL and then STAY last.
    disjoint: bool
    aggregations: Array


class Output(NamedTuple):
    """One entry per row, code and window with an event. NaN stands for an empty cell."""

    row: Array
    code: Array
    window: Array
    values: Array  # Aggregations by entries.


@kernel
def aggregate_windows(
    events: EventArrays, rows: RowArrays, plan: Plan, out: Output, row: int, enough: int
) -> tuple[int, int]:
    """Fill `out` from `row` on, up to `enough` entries and the rest of that row.

    Returns the next row and the number of entries.
    """
    time, known_time, code, value = events
    chosen, lengths, disjoint, aggregations = plan
    out_row, out_code, out_window, out_values = out
    has_known_times = len(known_time) > 0
    needs_moments = aggregations.max() >= STD
    needs_median = (aggregations == MEDIAN).any()
    slot_of = np.full(len(chosen), -1, np.int32)
    states = np.empty(len(chosen), STATE)
    grouped = np.empty(len(time) if needs_median else 0, np.float32)
    results = np.empty(SLOPE + 1, np.float32)
    entries = slots = 0

    while row < len(rows.time) and entries < enough:
        now, start = rows.time[row], rows.start[row]
        end = start + np.searchsorted(time[start : rows.stop[row]], now, side="right")
        cursor = newest = end
        for window in range(len(lengths)):
            length = lengths[window]
            if window == 0 or disjoint or length == STAY:
                for slot in range(slots):
                    slot_of[states[slot].code] = -1
                slots = 0
                cursor = newest = end if length == STAY else cursor
            if length == STAY:
                edge = rows.stay_start[row] - 1
            else:
                edge = NO_TIME if length == ALL else now - length

            while cursor > start and time[cursor - 1] > edge:
                cursor -= 1
                event = np.uint64(cursor)  # Unsigned indices skip numba's wraparound test.
                event_code = np.uint32(code[event])
                if not chosen[event_code] or (has_known_times and known_time[event] > now):
                    continue
                if slot_of[event_code] < 0:
                    slot_of[event_code] = slots
                    _open(states[slots], event_code, time[event])
                    slots += 1
                state = states[np.uint32(slot_of[event_code])]
                state.count += 1
                if not np.isnan(value[event]):
                    if needs_moments:
                        _add_moments(state, time[event], np.float64(value[event]))
                    _add_value(state, np.float64(value[event]))

            if needs_median:
                _group_values(events, cursor, newest, now, slot_of, states[:slots], grouped)
            for slot in range(slots):
                state, entry = states[np.uint32(slot)], np.uint64(entries + slot)
                out_row[entry], out_code[entry], out_window[entry] = row, state.code, window
                _finish(state, now, needs_moments, results)
                if needs_median:
                    results[MEDIAN] = _median(state, grouped)
                for measure in range(len(aggregations)):
                    out_values[measure, entry] = results[np.uint32(aggregations[measure])]
            entries += slots
        row += 1
    return row, entries


@inlined
def _open(state: Any, code: Any, time: int) -> None:
    state.code, state.latest = code, time
    state.count = state.n = 0
    state.sum = state.squares = 0.0
    state.min, state.max = np.inf, -np.inf


@inlined
def _add_value(state: Any, value: float) -> None:
    state.n += 1
    state.sum += value
    state.squares += value * value
    state.min = min(state.min, value)
    state.max = max(state.max, value)


@inlined
def _add_moments(state: Any, time: int, value: float) -> None:
    if state.n == 0:
        state.origin, state.last_time, state.first_time = value, time, NO_TIME
        state.y = state.yy = state.x = state.xx = state.xy = state.last_sum = 0.0
        state.last_n = 0
    if time == state.last_time:
        state.last_sum += value
        state.last_n += 1
    if time != state.first_time:
        state.first_time, state.first_sum, state.first_n = time, 0.0, 0
    state.first_sum += value
    state.first_n += 1
    x, y = (time - state.last_time) / DAY, value - state.origin
    state.x += x
    state.y += y
    state.xx += x * x
    state.xy += x * y
    state.yy += y * y


@inlined
def _finish(state: Any, now: int, with_moments: bool, results: Array) -> None:
    """All the cheap aggregations, wanted or not: that is faster than branching on each."""
    n = state.n
    results[COUNT], results[PRESENT] = state.count, 1
    results[RECENCY] = (now - state.latest) / DAY
    unless_empty = 0.0 if n else np.nan
    results[VALUE_COUNT] = n + unless_empty
    results[SUM] = _finite(state.sum) + unless_empty
    results[SUM_SQUARES] = _finite(state.squares) + unless_empty
    results[MEAN] = state.sum / n
    results[MIN], results[MAX] = state.min + unless_empty, state.max + unless_empty
    if with_moments:
        results[FIRST] = state.first_sum / state.first_n if n else np.nan
        results[LAST] = state.last_sum / state.last_n if n else np.nan
        results[STD] = results[SLOPE] = np.nan
        if n > 1:
            results[STD] = _finite(np.sqrt(max(state.yy - state.y**2 / n, 0.0) / (n - 1)))
        if n > 1 and state.first_time < state.last_time:
            rise = n * state.xy - state.x * state.y
            results[SLOPE] = _finite(rise / (n * state.xx - state.x**2))


@inlined
def _finite(number: float) -> Any:
    """Learners refuse infinity, which is what float32 makes of a larger number."""
    return min(max(number, -FLOAT32_MAX), FLOAT32_MAX)


@kernel
def _group_values(
    events: EventArrays, start: int, stop: int, now: int, slot_of: Array, states: Array, out: Array
) -> None:
    """Lay each code's visible values side by side, ending at its state's cursor."""
    position = 0
    for slot in range(len(states)):
        states[slot].cursor = position
        position += states[slot].n
    for event in range(start, stop):
        slot = slot_of[events.code[event]]
        hidden = len(events.known_time) > 0 and events.known_time[event] > now
        if slot >= 0 and not hidden and not np.isnan(events.value[event]):
            out[states[slot].cursor] = events.value[event]
            states[slot].cursor += 1


@kernel
def _median(state: Any, grouped: Array) -> float:
    """Select the middle in place. `np.median` would allocate for every cell."""
    if state.n == 0:
        return np.nan
    start = state.cursor - state.n
    middle = start + state.n // 2
    low, high = start, state.cursor - 1
    while low < high:
        pivot, left, right = grouped[middle], low, high
        while left <= right:
            while grouped[left] < pivot:
                left += 1
            while pivot < grouped[right]:
                right -= 1
            if left <= right:
                grouped[left], grouped[right] = grouped[right], grouped[left]
                left += 1
                right -= 1
        if right < middle:
            low = left
        if middle < left:
            high = right
    below = grouped[middle if state.n % 2 else start]
    for position in range(start, middle):
        below = max(below, grouped[position])
    return (np.float64(below) + np.float64(grouped[middle])) / 2
