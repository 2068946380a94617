"""The medians of windows, for entries that `aggregate_windows` has written.

A subject with few rows has each window's values gathered anew. One with many has its values ranked
once, and each window then keeps a Fenwick tree of the ranks that it holds as it slides. Both ways
give the same numbers.
"""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.cells import Entries
from ehrscale.kernels.jit import Array, borrowing, inlined, kernel
from ehrscale.kernels.tallies import NO_TIME, EventArrays
from ehrscale.kernels.windows import RowArrays, WindowPlan, find_bounds, first_after

_ROWS_WORTH_RANKING = 16
_MOST_SLIDING_WINDOWS = 32  # Each takes five bytes for each of the subject's events.


class _Ranking(NamedTuple):
    """One subject's events, numbered from its first."""

    rank: Array  # By code and then by value, from 1. An event with no value has 0.
    codes: Array  # In order of rank.
    values: Array
    known_time: Array


@kernel
def fill_medians(
    events: EventArrays,
    rows: RowArrays,
    plan: WindowPlan,
    first_row: int,
    entries: Entries,
    medians: Array,
) -> None:
    """Find the median of each entry of a batch.

    Args:
        events: The events.
        rows: The prediction rows.
        plan: The codes and windows.
        first_row: The batch's first row.
        entries: The batch's full entries. Those of each row are in order of window.
        medians: A cell for each entry. One that is NaN has no value, and stays so.
    """
    ends = entries.ends
    cursor = np.full(len(plan.chosen), -1, np.int64)
    grouped = np.empty((rows.stop - rows.start).max(), np.float32)
    bounds = np.empty((len(plan.lengths), 2), np.int64)
    first = 0
    while first < len(ends) - 1:
        stop = first + 1
        while stop < len(ends) - 1 and _follows(rows, first_row + stop):
            stop += 1
        if stop - first >= _ROWS_WORTH_RANKING and len(plan.lengths) <= _MOST_SLIDING_WINDOWS:
            _slide(events, rows, plan, first_row + first, ends[first : stop + 1], entries, medians)
        else:
            for row in range(first, stop):
                find_bounds(events.time, rows, first_row + row, plan, bounds)
                span, now = (ends[row], ends[row + 1]), rows.time[first_row + row]
                _select(events, bounds, now, entries, span, cursor, grouped, medians)
        first = stop


@inlined
def _follows(rows: RowArrays, row: int) -> bool:
    """Whether a row has the events of the one before it, and no earlier time."""
    has_same_events = (
        rows.start[row] == rows.start[row - 1] and rows.stop[row] == rows.stop[row - 1]
    )
    return bool(has_same_events and rows.time[row] >= rows.time[row - 1])


@borrowing
def _select(
    events: EventArrays,
    bounds: Array,
    now: int,
    entries: Entries,
    span: tuple[int, int],
    cursor: Array,
    grouped: Array,
    medians: Array,
) -> None:
    """Fill one row's entries. A code's `cursor` is its count, then its place, and at last -1."""
    first, end = span
    while first < end:
        window = entries.window[first]
        stop = first
        while stop < end and entries.window[stop] == window:
            cursor[entries.code[stop]] = 0
            stop += 1
        for is_placing in (False, True):
            for event in range(bounds[window, 0], bounds[window, 1]):
                code = np.uint32(events.code[event])
                is_hidden = len(events.known_time) > 0 and events.known_time[event] > now
                if cursor[code] >= 0 and not is_hidden and not np.isnan(events.value[event]):
                    if is_placing:
                        grouped[cursor[code]] = events.value[event]
                    cursor[code] += 1
            start = 0
            for entry in range(first, stop):
                code = np.uint32(entries.code[entry])
                if not is_placing:
                    cursor[code], start = start, start + cursor[code]
                    continue
                if cursor[code] > start:
                    medians[entry] = _quickselect_median(grouped, start, cursor[code])
                cursor[code], start = -1, cursor[code]
        first = stop


@borrowing
def _quickselect_median(grouped: Array, start: int, stop: int) -> float:
    """Select the middle in place. `np.median` would allocate for every cell."""
    middle = (start + stop) // 2
    low, high = start, stop - 1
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
    below = grouped[middle if (stop - start) % 2 else start]
    for position in range(start, middle):
        below = max(below, grouped[position])
    return (np.float64(below) + np.float64(grouped[middle])) / 2


@kernel
def _slide(
    events: EventArrays,
    rows: RowArrays,
    plan: WindowPlan,
    first_row: int,
    ends: Array,
    entries: Entries,
    medians: Array,
) -> None:
    """Fill the entries of some rows of one subject, which are in order of time."""
    start = rows.start[first_row]
    ranking = _ranked(events, plan.chosen, start, rows.stop[first_row])
    by_known_time = np.argsort(ranking.known_time, kind="mergesort")
    windows = len(plan.lengths)
    trees = np.zeros((windows, len(ranking.values) + 1), np.int32)
    is_held = np.zeros((windows, len(ranking.rank)), np.bool_)
    bounds = np.empty((windows, 2), np.int64)
    before = np.zeros((windows, 2), np.int64)
    known = 0
    for row in range(len(ends) - 1):
        now = rows.time[first_row + row]
        find_bounds(events.time, rows, first_row + row, plan, bounds)
        bounds -= start
        known_before = known
        while known < len(by_known_time) and ranking.known_time[by_known_time[known]] <= now:
            known += 1
        for window in range(windows):
            tree, holds, span = trees[window], is_held[window], bounds[window]
            # An event comes or goes when an edge passes it, or when it becomes known.
            for edge in range(2):
                low, high = before[window, edge], span[edge]
                for event in range(min(low, high), max(low, high)):
                    _update(ranking, event, span, now, tree, holds)
                before[window, edge] = high
            for position in range(known_before, known):
                _update(ranking, by_known_time[position], span, now, tree, holds)
        for entry in range(ends[row], ends[row + 1]):
            if not np.isnan(medians[entry]):
                tree = trees[entries.window[entry]]
                medians[entry] = _median_of_code(ranking, entries.code[entry], tree)


@kernel
def _ranked(events: EventArrays, chosen: Array, start: int, stop: int) -> _Ranking:
    keys = np.empty(stop - start, np.int64)
    for event in range(start, stop):
        # A float's bits are ordered as it is, once those of a negative one are turned round.
        bits = np.int64(np.float32(events.value[event]).view(np.int32))
        key = (np.int64(events.code[event]) << 32) + (bits ^ (bits >> 31 & 0x7FFFFFFF)) + (1 << 31)
        has_value = chosen[events.code[event]] and not np.isnan(events.value[event])
        keys[event - start] = key if has_value else -1
    order = np.argsort(keys, kind="mergesort")[(keys < 0).sum() :]
    rank = np.zeros(stop - start, np.int64)
    rank[order] = np.arange(1, len(order) + 1)
    known_time = np.full(stop - start, NO_TIME)
    for event in range(start, stop if len(events.known_time) else 0):
        known_time[event - start] = events.known_time[event]
    return _Ranking(rank, events.code[start + order], events.value[start + order], known_time)


@inlined
def _update(
    ranking: _Ranking, event: int, span: Array, now: int, tree: Array, holds: Array
) -> None:
    is_seen = span[0] <= event < span[1] and ranking.known_time[event] <= now
    node = ranking.rank[event]
    if node and is_seen != holds[event]:
        holds[event] = is_seen
        while node < len(tree):
            tree[np.uint64(node)] += 1 if is_seen else -1
            node += node & -node


@borrowing
def _median_of_code(ranking: _Ranking, code: int, tree: Array) -> float:
    before = _held_up_to(tree, first_after(ranking.codes, 0, len(ranking.codes), code - 1))
    through = _held_up_to(tree, first_after(ranking.codes, 0, len(ranking.codes), code))
    below = ranking.values[_nth_held(tree, (before + through - 1) // 2)]
    above = ranking.values[_nth_held(tree, (before + through) // 2)]
    return float((np.float64(below) + np.float64(above)) / 2)


@inlined
def _held_up_to(tree: Array, rank: int) -> int:
    count = 0
    while rank:
        count += tree[np.uint64(rank)]
        rank &= rank - 1
    return count


@inlined
def _nth_held(tree: Array, number: int) -> int:
    """The position in the ranking of the held event that has `number` held ones before it."""
    position = 0
    step = 1 << int(np.log2(len(tree)))
    while step:
        if position + step < len(tree):
            count = tree[np.uint64(position + step)]
            is_passed = count <= number
            position += step * is_passed
            number -= count * is_passed
        step >>= 1
    return position
