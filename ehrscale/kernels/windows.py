"""Aggregations of each code's events over windows that end at a prediction time.

Each row walks back from its prediction time and adds events to one running state per
code. Nested windows keep that state from one edge to the next, so an event is read once
per row, and a long stretch of events is added block by block (`tallies.py`).

Most codes have one event in a window, and often the same as in the window before. Packed output
writes such an entry once, with only that event's value.
"""

from typing import Any, NamedTuple

import numpy as np

from ehrscale.kernels.cells import FLOAT32_MAX, Entries
from ehrscale.kernels.jit import Array, borrowing, inlined, kernel
from ehrscale.kernels.tallies import (
    DAY,
    NO_TIME,
    USED,
    EventArrays,
    Tally,
    add_range,
    clear,
    new_blocks,
    new_tally,
)

# The order matters. Those from VALUE_COUNT on need a value, and those from STD on need moments.
(
    COUNT, PRESENT, RECENCY, VALUE_COUNT, SUM, SUM_SQUARES, MEAN, MIN, MAX, MEDIAN,
    STD, FIRST, LAST, SLOPE,
) = range(14)  # fmt: skip

# Window lengths that are not a number of microseconds.
ALL = -1
STAY = -2

_FULL, _SINGLE = range(2)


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
    codes = len(plan.chosen)
    tally = new_tally(codes)
    blocks = new_blocks(codes, (rows.stop - rows.start).max())
    needs_moments = plan.aggregations.max() >= STD
    order = np.empty((3, codes + 1), np.uint32)
    bounds = np.empty((len(plan.lengths), 2), np.int64)
    last_nested = len(plan.lengths) - 1 - (plan.lengths[-1] == STAY)
    first_row = row
    out.sizes[:] = out.full.ends[0] = out.single.ends[0] = 0
    while row < len(rows.time) and out.sizes[_FULL] + out.sizes[_SINGLE] < enough:
        now = rows.time[row]
        find_bounds(events.time, rows, row, plan, bounds)
        cursor = 0  # The tally has the window's events from here on.
        for window in range(len(plan.lengths)):
            oldest, newest = bounds[window, 0], bounds[window, 1]
            is_apart = plan.disjoint or plan.lengths[window] == STAY
            if window == 0 or is_apart:
                clear(tally)
                cursor = newest
            stretch = rows.start[row], oldest, cursor
            add_range(events, plan.chosen, stretch, now, needs_moments, blocks, tally)
            cursor = oldest
            last_window = last_nested if plan.is_packed and not is_apart else window
            _write_entries(tally, plan, window, last_window, now, order, out)
        row += 1
        out.full.ends[row - first_row] = out.sizes[_FULL]
        out.single.ends[row - first_row] = out.sizes[_SINGLE]
    return row


@borrowing
def find_bounds(time: Array, rows: RowArrays, row: int, plan: WindowPlan, bounds: Array) -> None:
    """Find the events that lie in each of a row's windows, whether or not they are known yet.

    Args:
        time: That of all events.
        rows: The prediction rows.
        row: One of them.
        plan: Has the windows.
        bounds: Gets, for each window, its first event and the position after its last.
    """
    now, start = rows.time[row], rows.start[row]
    end = oldest = first_after(time, start, rows.stop[row], now)
    for window in range(len(plan.lengths)):
        length = plan.lengths[window]
        bounds[window, 1] = oldest if plan.disjoint else end
        if length == STAY:
            oldest = first_after(time, start, end, rows.stay_start[row] - 1)
        else:
            oldest = first_after(time, start, oldest, NO_TIME if length == ALL else now - length)
        bounds[window, 0] = oldest


@borrowing
def first_after(time: Array, low: int, high: int, moment: int) -> int:
    """Search some times.

    Args:
        time: Ascending from `low` to `high`.
        low: The first position.
        high: The position after the last.
        moment: What to search for.

    Returns:
        The position of the first time that is later than the moment, or else `high`.
    """
    size = high - low
    while size > 1:  # This binary search has no branch to mispredict.
        half = size >> 1
        low += half * (time[np.uint64(low + half - 1)] <= moment)
        size -= half
    return int(low + (size > 0 and time[np.uint64(low)] <= moment))


@borrowing
def _write_entries(
    tally: Tally,
    plan: WindowPlan,
    window: int,
    last_window: int,
    now: int,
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
    for slot in range(tally.extent[USED]):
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
        _write_aggregation(states, valued[:filled], operation, now, cells)
        for i in range(filled, count):
            cells[np.uint64(i)] = np.nan
    out.sizes[_FULL] += count


@inlined
def _write_aggregation(states: Array, order: Array, operation: int, now: int, out: Array) -> None:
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
        out[:] = 0  # These are the cells that `fill_medians` fills.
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
