"""Patterns of intervals and their relations, as in KarmaLego (Moskovitch and Shahar 2015)."""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, inlined, kernel

RELATIONS = ("before", "overlaps", "contains")
_BEFORE, _OVERLAPS, _CONTAINS = range(3)
_MOST_DEPTH = 8


class IntervalArrays(NamedTuple):
    """Intervals, sorted by these four in turn.

    Attributes:
        row: The prediction row that has the interval.
        start: Its first step.
        end: The step after its last.
        item: What holds throughout it.
    """

    row: Array
    start: Array
    end: Array
    item: Array


class PatternTree(NamedTuple):
    """Patterns, each with a slot for every way to add an interval.

    After k intervals there are 3**k slots for each item: one for each choice of relations to them.

    Attributes:
        first_slot: By pattern, and last the root's. It is negative if a pattern is not extended.
        child: By slot, the pattern that it gives, or -1.
    """

    first_slot: Array
    child: Array


@kernel
def visit_instances(
    intervals: IntervalArrays,
    tree: PatternTree,
    labels: Array,
    counts: Array,
    entry: int,
    enough: int,
) -> tuple[int, Array, Array, Array]:
    """Find every instance of the patterns in a batch of rows, depth first.

    Args:
        intervals: The rows' intervals.
        tree: The patterns.
        labels: A boolean for each row, or an empty array if nothing is to be counted.
        counts: Slots by classes. With `labels`, the rows that have each slot are added to it.
        entry: The batch's first interval.
        enough: The size of a batch, in results.

    Returns:
        The next batch's first interval. Then, for each pattern that a row has: the row, the
        pattern, and the mean duration of its instances in steps.
    """
    row, start, end, item = intervals
    patterns = len(tree.first_slot) - 1
    capacity = enough + patterns + 1
    out_row = np.empty(capacity, np.int32)
    out_pattern = np.empty(capacity, np.int32)
    out_mean = np.empty(capacity, np.float32)
    n = 0
    instances = np.zeros(patterns, np.int64)
    durations = np.zeros(patterns, np.int64)
    last_row_counted = np.full(len(counts), -1, np.int32)
    # The search's stack: the interval that is tried at each depth, the first slot of the pattern
    # that it would extend, and the latest end in that pattern.
    tried = np.empty(_MOST_DEPTH, np.int64)
    first_slots = np.empty(_MOST_DEPTH, np.int64)
    latest_end = np.zeros(_MOST_DEPTH, np.int64)
    while entry < len(row) and n < enough:
        this_row = row[entry]
        first_result = n
        stop = entry
        while stop < len(row) and row[stop] == this_row:
            stop += 1
        depth = 0
        tried[0] = entry - 1
        first_slots[0] = tree.first_slot[-1]
        while depth >= 0:
            tried[depth] += 1
            new = np.uint64(tried[depth])
            if tried[depth] == stop:
                depth -= 1
                continue
            within = np.int64(item[new])
            for level in range(depth):
                old = np.uint64(tried[level])
                within = 3 * within + _relation(start[old], end[old], start[new], end[new])
            slot = np.uint64(first_slots[depth] + within)
            if len(labels) and last_row_counted[slot] != this_row:
                last_row_counted[slot] = this_row
                counts[slot, np.int64(labels[this_row])] += 1
            pattern = tree.child[slot]
            if pattern >= 0:
                instance_end = max(latest_end[depth], end[new])
                out_pattern[n] = pattern
                n += instances[pattern] == 0
                instances[pattern] += 1
                durations[pattern] += instance_end - start[tried[0]]
                if tree.first_slot[pattern] >= 0:
                    depth += 1
                    tried[depth] = tried[depth - 1]
                    first_slots[depth] = tree.first_slot[pattern]
                    latest_end[depth] = instance_end
        for result in range(first_result, n):
            pattern = out_pattern[result]
            out_row[result] = this_row
            out_mean[result] = durations[pattern] / instances[pattern]
            instances[pattern] = durations[pattern] = 0
        entry = stop
    return entry, out_row[:n], out_pattern[:n], out_mean[:n]


@inlined
def _relation(a_start: int, a_end: int, b_start: int, b_end: int) -> int:
    """That of a to b, which does not start earlier."""
    if a_end <= b_start:
        return _BEFORE
    return _CONTAINS if b_end <= a_end or a_start == b_start else _OVERLAPS
