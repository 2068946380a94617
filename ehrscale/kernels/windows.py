"""Aggregations of each code's events over windows that end at a prediction time.

Each row walks back from its prediction time and adds events to one running state per
code. Nested windows keep that state from one edge to the next, so an event is read once
per row. Over a long history, `all` and `stay` instead carry their state on from the row before.
Nothing is ever subtracted, so a wild value cannot spoil a window that it has left.

Most codes have one event in a window, and often the same as in the window before. Packed output
writes such an entry once, with only that event's value.
"""

from typing import Any, NamedTuple

import numpy as np

from ehrscale.kernels.cells import FLOAT32_MAX, Entries
from ehrscale.kernels.jit import Array, borrowing, inlined, kernel

# The order matters. Those from VALUE_COUNT on need a value, and those from STD on need moments.
(
    COUNT, PRESENT, RECENCY, VALUE_COUNT, SUM, SUM_SQUARES, MEAN, MIN, MAX, MEDIAN,
    STD, FIRST, LAST, SLOPE,
) = range(14)  # fmt: skip

# Window lengths that are not a number of microseconds.
ALL = -1
STAY = -2

NO_TIME = np.iinfo(np.int64).min
DAY = 86_400e6
_LONG_HISTORY = 1024  # Past this many events, `all` and `stay` carry their state on.

# The running state of one code. `count` counts its events, and `n` those with a value. `x` is a
# time in days and `y` a value, so `xy` is the sum of their products. `first_sum` and `first_n` are
# of the values at the earliest instant. `cursor` is the end of its values, for the median.
# `written` is its count when its last entry was written, and `entry` where that is.
_STATE = np.dtype(
    [(name, np.int64) for name in ("code", "count", "written", "entry", "latest", "n", "cursor")]
    + [(name, np.float64) for name in ("sum", "squares", "min", "max")]
    # Moments about one of the values and its time stay exact where raw moments would cancel.
    + [(name, np.float64) for name in ("origin", "y", "yy", "x", "xx", "xy")]
    + [(name, np.float64) for name in ("first_sum", "last_sum")]
    + [(name, np.int64) for name in ("origin_time", "first_time", "first_n", "last_time", "last_n")]
)

# The entries of a tally's `extent`: the slots in use, and the range of events that it carries.
_USED, _FIRST_EVENT, _NEXT_EVENT = range(3)
_FULL, _SINGLE = range(2)


class EventArrays(NamedTuple):
    """Events, sorted by subject and time.

    Attributes:
        time: Microseconds. A static fact has `NO_TIME`, and so comes first.
        known_time: When it became known, or `NO_TIME`. The array is empty if no event has one.
        code: A position in a list of codes.
        value: float32, or NaN for none.
    """

    time: Array
    known_time: Array
    code: Array
    value: Array


class RowArrays(NamedTuple):
    """Prediction rows.

    Attributes:
        time: The prediction time, in microseconds.
        stay_start: When its stay began. The array is empty if the rows have no stays.
        start: The position of its subject's first event.
        stop: The position after the last. That range holds the future too.
    """

    time: Array
    stay_start: Array
    start: Array
    stop: Array


class WindowPlan(NamedTuple):
    """What to aggregate.

    Attributes:
        chosen: A flag for each code.
        lengths: The windows' lengths in microseconds, ascending, with `ALL` and then `STAY` last.
        disjoint: Whether each window leaves out the shorter ones.
        aggregations: Constants such as `MEAN`.
        is_packed: Whether an entry may hold for several windows, and one of a single event have
            only its value. Otherwise all are full, and in order of window.
    """

    chosen: Array
    lengths: Array
    disjoint: bool
    aggregations: Array
    is_packed: bool


class Output(NamedTuple):
    """Room for entries. Their windows are positions in the plan's `lengths`.

    Attributes:
        full: For those with every aggregation.
        single: For those of a single event.
        sizes: How many of each have been written.
    """

    full: Entries
    single: Entries
    sizes: Array


class _Tally(NamedTuple):
    """The states of the codes seen so far."""

    slot_of: Array  # Each code's position in `states`, or -1.
    states: Array
    extent: Array  # Three numbers that change, which a tuple can hold only in an array.


@kernel
def aggregate_windows(
    events: EventArrays, rows: RowArrays, plan: WindowPlan, out: Output, row: int, enough: int
) -> int:
    """Aggregate a batch of rows.

    Args:
        events: The events.
        rows: The prediction rows.
        plan: The codes, windows and aggregations.
        out: Filled from its start. It must have room for `enough` entries and one more row's.
        row: The batch's first row.
        enough: The size of a batch, in entries.

    Returns:
        The next batch's first row.
    """
    time = events.time
    codes = len(plan.chosen)
    tally, of_all, of_stay = _new_tally(codes), _new_tally(codes), _new_tally(codes)
    needs_moments = plan.aggregations.max() >= STD
    needs_median = MEDIAN in plan.aggregations
    grouped = np.empty(len(time) if needs_median else 0, np.float32)
    order = np.empty((3, codes + 1), np.uint32)
    last_nested = len(plan.lengths) - 1 - (plan.lengths[-1] == STAY)
    first_row = row
    out.sizes[:] = out.full.ends[0] = out.single.ends[0] = 0
    while row < len(rows.time) and out.sizes[_FULL] + out.sizes[_SINGLE] < enough:
        now, start = rows.time[row], rows.start[row]
        end = _first_after(time, start, rows.stop[row], now)
        # A window holds the events from `oldest` to `newest`. The tally has those from `cursor`.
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
                # Every code is written afresh, so the row's entries so far end here.
                for entries, size in (
                    (out.full, out.sizes[_FULL]),
                    (out.single, out.sizes[_SINGLE]),
                ):
                    for entry in range(entries.ends[row - first_row], size):
                        entries.last_window[entry] = min(entries.last_window[entry], window - 1)
            else:
                _add_events(
                    events, plan.chosen, cursor - 1, oldest - 1, -1, now, needs_moments, tally
                )
            cursor = oldest
            if needs_median:
                _group_values(events, oldest, newest, now, tally, grouped)
            is_nested = plan.is_packed and not plan.disjoint and length != STAY
            last_window = last_nested if is_nested else window
            _write_entries(tally, plan, window, last_window, now, grouped, order, out)
        row += 1
        out.full.ends[row - first_row] = out.sizes[_FULL]
        out.single.ends[row - first_row] = out.sizes[_SINGLE]
    return row


@inlined
def _new_tally(codes: int) -> _Tally:
    return _Tally(np.full(codes, -1, np.int32), np.empty(codes, _STATE), np.zeros(3, np.int64))


@borrowing
def _clear(tally: _Tally) -> None:
    for slot in range(tally.extent[_USED]):
        tally.slot_of[np.uint32(tally.states[slot].code)] = -1
    tally.extent[_USED] = 0


@borrowing
def _first_after(time: Array, low: int, high: int, moment: int) -> int:
    """The position of the first time in a range that is later than a moment, or else `high`."""
    size = high - low
    while size > 1:  # This binary search has no branch to mispredict.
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
    """Fill `tally` with the events from `oldest` to `stop`, reusing the work of the row before.

    `carried` keeps the events up to the first that is not yet known, since every later row sees
    those too. Events are always added oldest first, so no sum depends on which rows came before.
    """
    if carried.extent[_FIRST_EVENT] != oldest or not oldest <= carried.extent[_NEXT_EVENT] <= stop:
        _clear(carried)
        carried.extent[_FIRST_EVENT] = carried.extent[_NEXT_EVENT] = oldest
    known = carried.extent[_NEXT_EVENT] if len(events.known_time) else stop
    while known < stop and (events.known_time[known] <= now or not chosen[events.code[known]]):
        known += 1
    _add_events(events, chosen, carried.extent[_NEXT_EVENT], known, 1, now, needs_moments, carried)
    carried.extent[_NEXT_EVENT] = known
    _clear(tally)
    tally.extent[_USED] = carried.extent[_USED]
    for slot in range(carried.extent[_USED]):
        tally.states[slot] = carried.states[slot]
        tally.slot_of[tally.states[slot].code] = slot
    _add_events(events, chosen, known, stop, 1, now, needs_moments, tally)


@borrowing
def _add_events(
    events: EventArrays,
    chosen: Array,
    first: int,
    stop: int,
    step: int,
    now: int,
    needs_moments: bool,
    tally: _Tally,
) -> None:
    """Add the chosen events of `range(first, stop, step)` that are known by `now` to a tally."""
    time, known_time, code, value = events
    slot_of, states, extent = tally
    slots = extent[_USED]
    for position in range(first, stop, step):
        event = np.uint64(position)
        this_code = np.uint32(code[event])
        if not chosen[this_code] or (len(known_time) and known_time[event] > now):
            continue
        if slot_of[this_code] < 0:
            slot_of[this_code] = slots
            _start_state(states[np.uint64(slots)], this_code)
            slots += 1
        state = states[np.uint32(slot_of[this_code])]
        state.count += 1
        state.latest = max(state.latest, time[event])
        if not np.isnan(value[event]):
            if needs_moments:
                _add_moments(state, time[event], np.float64(value[event]))
            _add_value(state, np.float64(value[event]))
    extent[_USED] = slots


@inlined
def _start_state(state: Any, code: Any) -> None:
    state.code, state.latest = code, NO_TIME
    state.count = state.written = state.n = 0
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
def _write_entries(
    tally: _Tally,
    plan: WindowPlan,
    window: int,
    last_window: int,
    now: int,
    grouped: Array,
    order: Array,
    out: Output,
) -> None:
    """Write an entry for each code of a tally, or if packed for each that has changed."""
    states = tally.states
    singles, valued, unvalued = order[0], order[1], order[2]
    n_singles = n_valued = n_unvalued = 0
    # How long ago an event was does not follow from its value.
    has_singles = plan.is_packed
    for operation in plan.aggregations:
        has_singles &= operation != RECENCY
    for slot in range(tally.extent[_USED]):
        state = states[np.uint64(slot)]
        is_new = (state.count != state.written) | (not plan.is_packed)
        is_single = (state.count == 1) & has_singles
        # With no branch: the slot is written to each list, and stays only where it is counted.
        singles[np.uint64(n_singles)] = slot
        valued[np.uint64(n_valued)] = unvalued[np.uint64(n_unvalued)] = slot
        n_singles += is_new & is_single
        n_valued += is_new & (not is_single) & (state.n > 0)
        n_unvalued += is_new & (not is_single) & (state.n == 0)

    first = out.sizes[_SINGLE]
    single = out.single
    for i in range(n_singles):
        state, entry = states[singles[i]], np.uint64(first + i)
        single.code[entry], single.window[entry] = state.code, window
        single.last_window[entry] = last_window
        single.values[0, entry] = state.min if state.n else np.nan
        state.written, state.entry = 1, entry
    out.sizes[_SINGLE] += n_singles

    # Codes with values go first, because long runs of empty cells are quick to write and to pack.
    count = n_valued + n_unvalued
    for i in range(n_unvalued):
        valued[n_valued + i] = unvalued[i]
    first = out.sizes[_FULL]
    full = out.full
    for i in range(count):
        state, entry = states[valued[i]], np.uint64(first + i)
        if state.written and plan.is_packed:  # Its entry for the shorter windows ends here.
            was_single = state.written == 1 and has_singles
            ends = single.last_window if was_single else full.last_window
            ends[np.uint64(state.entry)] = window - 1
        full.code[entry], full.window[entry] = state.code, window
        full.last_window[entry] = last_window
        state.written, state.entry = state.count, entry
    for measure in range(len(plan.aggregations) if count else 0):
        operation, cells = plan.aggregations[measure], full.values[measure][first : first + count]
        filled = count if operation < VALUE_COUNT else n_valued
        _write_aggregation(states, valued[:filled], operation, now, grouped, cells)
        for i in range(filled, count):
            cells[np.uint64(i)] = np.nan
    out.sizes[_FULL] += count


@inlined
def _write_aggregation(
    states: Array, order: Array, operation: int, now: int, grouped: Array, out: Array
) -> None:
    """One aggregation of some states. Each has a loop of its own, so that no loop branches."""
    if operation == COUNT:
        for i in range(len(order)):
            out[i] = states[order[i]].count
    elif operation == PRESENT:
        out[:] = 1
    elif operation == RECENCY:
        for i in range(len(order)):
            out[i] = (now - states[order[i]].latest) / DAY
    elif operation == VALUE_COUNT:
        for i in range(len(order)):
            out[i] = states[order[i]].n
    elif operation == SUM:
        for i in range(len(order)):
            out[i] = _finite(states[order[i]].sum)
    elif operation == SUM_SQUARES:
        for i in range(len(order)):
            out[i] = _finite(states[order[i]].squares)
    elif operation == MIN:
        for i in range(len(order)):
            out[i] = states[order[i]].min
    elif operation == MAX:
        for i in range(len(order)):
            out[i] = states[order[i]].max
    elif operation == MEDIAN:
        for i in range(len(order)):
            out[i] = _median(states[order[i]], grouped)
    else:
        for i in range(len(order)):
            out[i] = _quotient(states[order[i]], operation)


@inlined
def _quotient(state: Any, operation: int) -> Any:
    """One of the aggregations that divide, or NaN if the values are too few."""
    n = state.n
    result = np.nan
    if operation == MEAN:
        result = state.sum / n
    elif operation == FIRST:
        result = state.first_sum / state.first_n
    elif operation == LAST:
        result = state.last_sum / state.last_n
    elif operation == STD and n > 1:
        result = _finite(np.sqrt(max(state.yy - state.y**2 / n, 0.0) / (n - 1)))
    elif operation == SLOPE and state.first_time < state.last_time:
        result = _finite((n * state.xy - state.x * state.y) / (n * state.xx - state.x**2))
    return result


@inlined
def _finite(number: float) -> Any:
    """Clip to the range of float32, since learners refuse the infinity that lies beyond it."""
    return min(max(number, -FLOAT32_MAX), FLOAT32_MAX)


@kernel
def _group_values(
    events: EventArrays, start: int, stop: int, now: int, tally: _Tally, out: Array
) -> None:
    """Lay each code's visible values side by side, ending at its state's cursor."""
    slot_of, states = tally.slot_of, tally.states
    position = 0
    for slot in range(tally.extent[_USED]):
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
    """Select the middle in place, by quickselect. `np.median` would allocate for every cell."""
    start = state.cursor - state.n
    middle = start + state.n // 2
    low, high = start, state.cursor - 1
    while low < high:
        pivot = grouped[middle]
        left, right = low, high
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
    # Of an even number, the other middle value is the greatest in the lower half.
    below = grouped[middle if state.n % 2 else start]
    for position in range(start, middle):
        below = max(below, grouped[position])
    return (np.float64(below) + np.float64(grouped[middle])) / 2
