"""Aggregations of each code's events over windows that end at a prediction time.

Each row walks back from its prediction time and adds events to one running state per
code. Nested windows keep that state from one edge to the next, so an event is read once
per row. Over a long history, `all` and `stay` instead go on from the row before.
Nothing is ever subtracted, so a wild value cannot spoil a window that it has left.
"""

from typing import Any, NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, borrowing, inlined, kernel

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
_LONG_HISTORY = 1024  # Events.

STATE = np.dtype(
    [(name, np.int64) for name in ("code", "count", "latest", "n", "cursor")]
    + [(name, np.float64) for name in ("sum", "squares", "min", "max")]
    # Moments about one of the values and its time stay exact where raw moments would cancel.
    + [(name, np.float64) for name in ("origin", "y", "yy", "x", "xx", "xy")]
    + [(name, np.float64) for name in ("first_sum", "last_sum")]
    + [(name, np.int64) for name in ("origin_time", "first_time", "first_n", "last_time", "last_n")]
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


class WindowPlan(NamedTuple):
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


class _Tally(NamedTuple):
    """The states of the codes seen so far."""

    slot_of: Array  # By code, or -1.
    states: Array
    extent: Array  # The slots in use; and if it is carried on, its first and its next event.


@kernel
def aggregate_windows(
    events: EventArrays, rows: RowArrays, plan: WindowPlan, out: Output, row: int, enough: int
) -> tuple[int, int]:
    """Fill `out` from `row` on, up to `enough` entries and the rest of that row.

    Returns the next row and the number of entries.
    """
    time, codes, entries = events.time, len(plan.chosen), 0
    tally, of_all, of_stay = _new_tally(codes), _new_tally(codes), _new_tally(codes)
    needs_moments, needs_median = plan.aggregations.max() >= STD, MEDIAN in plan.aggregations
    grouped = np.empty(len(time) if needs_median else 0, np.float32)
    order = np.empty(codes, np.uint32)
    while row < len(rows.time) and entries < enough:
        now, start = rows.time[row], rows.start[row]
        end = _first_after(time, start, rows.stop[row], now)
        cursor = newest = end
        for window in range(len(plan.lengths)):
            length = plan.lengths[window]
            if window == 0 or plan.disjoint or length == STAY:
                _clear(tally)
                cursor = newest = end if length == STAY else cursor
            if length == STAY:
                edge = rows.stay_start[row] - 1
            else:
                edge = NO_TIME if length == ALL else now - length
            oldest = _first_after(time, start, cursor, edge)
            if length < 0 and newest - oldest > _LONG_HISTORY:
                carried = of_all if length == ALL else of_stay
                _carry(events, plan.chosen, oldest, newest, now, needs_moments, carried, tally)
            else:
                _add(events, plan.chosen, cursor - 1, oldest - 1, -1, now, needs_moments, tally)
            cursor = oldest
            if needs_median:
                _group_values(events, oldest, newest, now, tally, grouped)
            entries = _write(
                tally, plan.aggregations, row, window, now, grouped, order, out, entries
            )
        row += 1
    return row, entries


@inlined
def _new_tally(codes: int) -> _Tally:
    return _Tally(np.full(codes, -1, np.int32), np.empty(codes, STATE), np.zeros(3, np.int64))


@borrowing
def _clear(tally: _Tally) -> None:
    for slot in range(tally.extent[0]):
        tally.slot_of[np.uint32(tally.states[slot].code)] = -1
    tally.extent[0] = 0


@borrowing
def _first_after(time: Array, low: int, high: int, moment: int) -> int:
    size = high - low
    while size > 1:  # With no branch to mispredict.
        half = size >> 1
        low += half * (time[np.uint64(low + half - 1)] <= moment)
        size -= half
    return int(low + (size > 0 and time[np.uint64(low)] <= moment))


@kernel
def _carry(
    events: EventArrays,
    chosen: Array,
    oldest: int,
    stop: int,
    now: int,
    needs_moments: bool,
    carried: _Tally,
    tally: _Tally,
) -> None:
    """Make `tally` that of these events. Those up to the first unknown one stay in `carried`.

    Events are always added oldest first, so no sum depends on which rows came before.
    """
    if carried.extent[1] != oldest or not oldest <= carried.extent[2] <= stop:
        _clear(carried)
        carried.extent[1:] = oldest
    known = carried.extent[2] if len(events.known_time) else stop
    while known < stop and (events.known_time[known] <= now or not chosen[events.code[known]]):
        known += 1
    _add(events, chosen, carried.extent[2], known, 1, now, needs_moments, carried)
    carried.extent[2] = known
    _clear(tally)
    tally.extent[0] = carried.extent[0]
    for slot in range(carried.extent[0]):
        tally.states[slot] = carried.states[slot]
        tally.slot_of[tally.states[slot].code] = slot
    _add(events, chosen, known, stop, 1, now, needs_moments, tally)


@borrowing
def _add(
    events: EventArrays,
    chosen: Array,
    first: int,
    stop: int,
    step: int,
    now: int,
    needs_moments: bool,
    tally: _Tally,
) -> None:
    time, known_time, code, value = events
    slot_of, states, extent = tally
    slots = extent[0]
    for position in range(first, stop, step):
        event = np.uint64(position)  # Unsigned indices skip numba's wraparound test.
        own = np.uint32(code[event])
        if not chosen[own] or (len(known_time) and known_time[event] > now):
            continue
        if slot_of[own] < 0:
            slot_of[own] = slots
            _open(states[np.uint64(slots)], own)
            slots += 1
        state = states[np.uint32(slot_of[own])]
        state.count += 1
        state.latest = max(state.latest, time[event])
        if not np.isnan(value[event]):
            if needs_moments:
                _add_moments(state, time[event], np.float64(value[event]))
            _add_value(state, np.float64(value[event]))
    extent[0] = slots


@inlined
def _open(state: Any, code: Any) -> None:
    state.code, state.latest = code, NO_TIME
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
        state.origin, state.origin_time = value, time
        state.y = state.yy = state.x = state.xx = state.xy = 0.0
    if state.n == 0 or time > state.last_time:
        state.last_time, state.last_sum, state.last_n = time, 0.0, 0
    if state.n == 0 or time < state.first_time:
        state.first_time, state.first_sum, state.first_n = time, 0.0, 0
    if time == state.last_time:
        state.last_sum += value
        state.last_n += 1
    if time == state.first_time:
        state.first_sum += value
        state.first_n += 1
    x, y = (time - state.origin_time) / DAY, value - state.origin
    state.x += x
    state.y += y
    state.xx += x * x
    state.xy += x * y
    state.yy += y * y


@borrowing
def _write(
    tally: _Tally,
    aggregations: Array,
    row: int,
    window: int,
    now: int,
    grouped: Array,
    order: Array,
    out: Output,
    first: int,
) -> int:
    """Codes with values go first: long runs of empty cells are quick to write and to pack."""
    states, slots, valued = tally.states, tally.extent[0], 0
    for slot in range(slots):
        order[np.uint64(valued)] = order[np.uint64(slots - 1 - slot + valued)] = slot
        valued += states[np.uint64(slot)].n > 0
    rows, codes, windows = out.row[first:], out.code[first:], out.window[first:]
    for place in range(slots):
        rows[place], codes[place], windows[place] = row, states[order[place]].code, window
    for measure in range(len(aggregations) if slots else 0):
        operation, cells = aggregations[measure], out.values[measure][first : first + slots]
        filled = slots if operation < VALUE_COUNT else valued
        _results(states, order[:filled], operation, now, grouped, cells)
        for place in range(filled, slots):
            cells[np.uint64(place)] = np.nan
    return int(first + slots)


@inlined
def _results(states: Array, order: Array, what: int, now: int, grouped: Array, out: Array) -> None:
    if what == COUNT:
        for place in range(len(order)):
            out[place] = states[order[place]].count
    elif what == PRESENT:
        out[:] = 1
    elif what == RECENCY:
        for place in range(len(order)):
            out[place] = (now - states[order[place]].latest) / DAY
    elif what == VALUE_COUNT:
        for place in range(len(order)):
            out[place] = states[order[place]].n
    elif what == SUM:
        for place in range(len(order)):
            out[place] = _finite(states[order[place]].sum)
    elif what == SUM_SQUARES:
        for place in range(len(order)):
            out[place] = _finite(states[order[place]].squares)
    elif what == MIN:
        for place in range(len(order)):
            out[place] = states[order[place]].min
    elif what == MAX:
        for place in range(len(order)):
            out[place] = states[order[place]].max
    elif what == MEDIAN:
        for place in range(len(order)):
            out[place] = _median(states[order[place]], grouped)
    else:
        for place in range(len(order)):
            out[place] = _quotient(states[order[place]], what)


@inlined
def _quotient(state: Any, what: int) -> Any:
    n, result = state.n, np.nan
    if what == MEAN:
        result = state.sum / n
    elif what == FIRST:
        result = state.first_sum / state.first_n
    elif what == LAST:
        result = state.last_sum / state.last_n
    elif what == STD and n > 1:
        result = _finite(np.sqrt(max(state.yy - state.y**2 / n, 0.0) / (n - 1)))
    elif what == SLOPE and state.first_time < state.last_time:
        result = _finite((n * state.xy - state.x * state.y) / (n * state.xx - state.x**2))
    return result


@inlined
def _finite(number: float) -> Any:
    """Learners refuse infinity, which is what float32 makes of a larger number."""
    return min(max(number, -FLOAT32_MAX), FLOAT32_MAX)


@kernel
def _group_values(
    events: EventArrays, start: int, stop: int, now: int, tally: _Tally, out: Array
) -> None:
    """Lay each code's visible values side by side, ending at its state's cursor."""
    slot_of, states, position = tally.slot_of, tally.states, 0
    for slot in range(tally.extent[0]):
        states[slot].cursor = position
        position += states[slot].n
    for event in range(start, stop):
        slot = slot_of[events.code[event]]
        hidden = len(events.known_time) > 0 and events.known_time[event] > now
        if slot >= 0 and not hidden and not np.isnan(events.value[event]):
            out[states[slot].cursor] = events.value[event]
            states[slot].cursor += 1


@borrowing
def _median(state: Any, grouped: Array) -> float:
    """Select the middle in place. `np.median` would allocate for every cell."""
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
