"""Running states of each code's events, from which every aggregation but the median follows.

A long stretch of events is added block by block. Blocks of each size divide a subject's events
evenly, and each is tallied when a row first needs it. So many rows of one stay cost little more
than as many rows of short ones. The blocks of a stretch do not depend on which rows came before,
and nothing is ever subtracted, so a wild value cannot spoil a window that it has left.
"""

from typing import Any, NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, borrowing, inlined

NO_TIME = np.iinfo(np.int64).min
DAY = 86_400e6
LONG_STRETCH = 128  # From so many events on, blocks are used.

_SMALLEST_BLOCK_BITS = 5
_SMALLEST_BLOCK = 1 << _SMALLEST_BLOCK_BITS
_BITS_PER_LEVEL = 2  # A block consists of four of the next smaller size.
_MOST_STATES_OF_BLOCKS = 1 << 20

# The running state of one code. `count` counts its events, and `n` those with a value. `x` is a
# time in days and `y` a value, so `xy` is the sum of their products. `first_sum` and `first_n` are
# of the values at the earliest instant.
# `written` is its count when its last entry was written, and `entry` where that is.
_STATE = np.dtype(
    [(name, np.int64) for name in ("code", "count", "written", "entry", "latest", "n")]
    + [(name, np.float64) for name in ("sum", "squares", "min", "max")]
    # Moments about one of the values and its time stay exact where raw moments would cancel.
    + [(name, np.float64) for name in ("origin", "y", "yy", "x", "xx", "xy")]
    + [(name, np.float64) for name in ("first_sum", "last_sum")]
    + [(name, np.int64) for name in ("origin_time", "first_time", "first_n", "last_time", "last_n")]
)

USED = 0  # The one entry of an `extent`: how many states are in use.
_SUBJECT, _GENERATION = range(2)  # The entries of `Blocks.current`.
_BLOCK = np.dtype([(name, np.int64) for name in ("generation", "first", "stop", "known_time")])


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


class Tally(NamedTuple):
    """The states of the codes seen so far.

    Attributes:
        slot_of: Each code's position in `states`, or -1.
        states: Those from 0 to `extent[USED]` count.
        extent: A number that changes, which a tuple can hold only in an array.
    """

    slot_of: Array
    states: Array
    extent: Array


class Blocks(NamedTuple):
    """The blocks of one subject that have been tallied.

    Attributes:
        entries: For each block, its range in the pool, and when its last event became known. An
            entry of an earlier `generation` is void.
        pool: Has their states end to end. Only the block that is being tallied has its `slot_of`.
        current: The position of the subject's first event, and the generation.
    """

    entries: Array
    pool: Tally
    current: Array


@inlined
def new_tally(codes: int) -> Tally:
    """Make an empty tally.

    Args:
        codes: How many there are.

    Returns:
        One with room for all of them.
    """
    return Tally(np.full(codes, -1, np.int32), np.empty(codes, _STATE), np.zeros(1, np.int64))


@inlined
def new_blocks(codes: int, most_events: int) -> Blocks:
    """Make room for the blocks of one subject at a time.

    Args:
        codes: How many there are.
        most_events: The most that any subject has.

    Returns:
        No blocks yet.
    """
    states = np.empty(min(2 * most_events, _MOST_STATES_OF_BLOCKS) + codes, _STATE)
    pool = Tally(np.full(codes, -1, np.int32), states, np.zeros(1, np.int64))
    entries = np.zeros((most_events >> _SMALLEST_BLOCK_BITS) * 2 + 1, _BLOCK)
    current = np.zeros(2, np.int64)
    current[_SUBJECT] = -1
    return Blocks(entries, pool, current)


@borrowing
def clear(tally: Tally) -> None:
    """Empty a tally.

    Args:
        tally: It is changed in place.
    """
    for slot in range(tally.extent[USED]):
        tally.slot_of[np.uint32(tally.states[slot].code)] = -1
    tally.extent[USED] = 0


@borrowing
def add_range(
    events: EventArrays,
    chosen: Array,
    stretch: tuple[int, int, int],
    now: int,
    needs_moments: bool,
    blocks: Blocks,
    tally: Tally,
) -> None:
    """Add a stretch of one subject's events to a tally.

    Args:
        events: All events.
        chosen: A flag for each code. The others are passed over.
        stretch: The positions of the subject's first event, of the stretch's first, and after its
            last.
        now: Events that become known later are passed over.
        needs_moments: Whether states need more than counts, sums and extremes.
        blocks: Keeps the work that later rows can use. It must always get the same `chosen`.
        tally: It is changed in place.
    """
    subject, oldest, stop = stretch
    is_long = stop - oldest >= LONG_STRETCH
    if is_long and blocks.current[_SUBJECT] != subject:
        blocks.current[_SUBJECT] = subject
        _forget(blocks)
    while stop > oldest:
        start = oldest
        if is_long:
            size = _largest_block_ending_at(stop - subject)
            # Smaller ones are tried, until one lies within the stretch and is wholly known.
            while size >= _SMALLEST_BLOCK:
                if size <= stop - oldest:
                    block = _tallied_block(events, chosen, stop, size, needs_moments, blocks)
                    if block.known_time <= now:
                        break
                size >>= _BITS_PER_LEVEL
            if size >= _SMALLEST_BLOCK:
                _add_states(blocks.pool.states, block.first, block.stop, needs_moments, tally)
                stop -= size
                continue
            # No block serves, so events are added one by one, back to where the next one ends.
            start = max(stop - 1 - (stop - subject - 1) % _SMALLEST_BLOCK, oldest)
        _add_events(events, chosen, start, stop, now, needs_moments, tally)
        stop = start


@inlined
def _largest_block_ending_at(position: int) -> int:
    """Its size, for a positive position within a subject's events. It is 0 if none ends there."""
    size, larger = 0, _SMALLEST_BLOCK
    while position & (larger - 1) == 0:
        size, larger = larger, larger << _BITS_PER_LEVEL
    return size


@inlined
def _forget(blocks: Blocks) -> None:
    blocks.pool.extent[USED] = 0
    blocks.current[_GENERATION] += 1


@borrowing
def _tallied_block(
    events: EventArrays, chosen: Array, stop: int, size: int, needs_moments: bool, blocks: Blocks
) -> Any:
    """The entry of the block that has this size and ends at `stop`, with all its events."""
    pool = blocks.pool
    # No two blocks have the same middle.
    middle = stop - blocks.current[_SUBJECT] - size // 2
    block = blocks.entries[middle >> (_SMALLEST_BLOCK_BITS - 1)]
    if block.generation == blocks.current[_GENERATION]:
        return block
    if pool.extent[USED] + len(chosen) > len(pool.states):
        _forget(blocks)
    block.generation, block.first = blocks.current[_GENERATION], pool.extent[USED]
    block.known_time = NO_TIME
    for event in range(stop - size, stop if len(events.known_time) else 0):
        if chosen[events.code[event]]:
            block.known_time = max(block.known_time, events.known_time[event])
    _add_events(events, chosen, stop - size, stop, block.known_time, needs_moments, pool)
    block.stop = pool.extent[USED]
    for slot in range(block.first, block.stop):
        pool.slot_of[pool.states[slot].code] = -1
    return block


@borrowing
def _add_states(states: Array, first: int, stop: int, needs_moments: bool, tally: Tally) -> None:
    for position in range(first, stop):
        other = states[np.uint64(position)]
        code = np.uint32(other.code)
        if tally.slot_of[code] < 0:
            tally.slot_of[code] = tally.extent[USED]
            _start_state(tally.states[tally.extent[USED]], code)
            tally.extent[USED] += 1
        state = tally.states[np.uint32(tally.slot_of[code])]
        if needs_moments and other.n:
            _merge_moments(state, other)
        state.count += other.count
        state.latest = max(state.latest, other.latest)
        state.n += other.n
        state.sum += other.sum
        state.squares += other.squares
        state.min = min(state.min, other.min)
        state.max = max(state.max, other.max)


@borrowing
def _add_events(
    events: EventArrays,
    chosen: Array,
    oldest: int,
    stop: int,
    now: int,
    needs_moments: bool,
    tally: Tally,
) -> None:
    """Add the chosen events from `oldest` to `stop` that are known by `now`, newest first."""
    time, known_time, code, value = events
    slot_of, states, extent = tally
    slots = extent[USED]
    for position in range(stop - 1, oldest - 1, -1):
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
    extent[USED] = slots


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
        _start_moments(state, time, value)
    _add_to_first(state, time, value, 1)
    _add_to_last(state, time, value, 1)
    x, y = (time - state.origin_time) / DAY, value - state.origin
    state.x += x
    state.y += y
    state.xx += x * x
    state.xy += x * y
    state.yy += y * y


@inlined
def _merge_moments(state: Any, other: Any) -> None:
    """Add another state's moments, moved from its origin to this one's."""
    if state.n == 0:
        _start_moments(state, other.origin_time, other.origin)
    _add_to_first(state, other.first_time, other.first_sum, other.first_n)
    _add_to_last(state, other.last_time, other.last_sum, other.last_n)
    dx, dy = (other.origin_time - state.origin_time) / DAY, other.origin - state.origin
    x, y = other.x + other.n * dx, other.y + other.n * dy
    state.x += x
    state.y += y
    state.xx += other.xx + dx * (other.x + x)
    state.xy += other.xy + dx * other.y + dy * x
    state.yy += other.yy + dy * (other.y + y)


@inlined
def _start_moments(state: Any, time: int, value: float) -> None:
    state.origin, state.origin_time = value, time
    state.y = state.yy = state.x = state.xx = state.xy = 0.0


@inlined
def _add_to_first(state: Any, time: int, total: float, count: int) -> None:
    if state.n == 0 or time < state.first_time:
        state.first_time, state.first_sum, state.first_n = time, 0.0, 0
    if time == state.first_time:
        state.first_sum += total
        state.first_n += count


@inlined
def _add_to_last(state: Any, time: int, total: float, count: int) -> None:
    if state.n == 0 or time > state.last_time:
        state.last_time, state.last_sum, state.last_n = time, 0.0, 0
    if time == state.last_time:
        state.last_sum += total
        state.last_n += count
