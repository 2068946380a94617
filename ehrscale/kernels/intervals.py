"""Patterns of intervals and their relations, as in KarmaLego (Moskovitch and Shahar 2015)."""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, inlined, kernel

RELATIONS = ("before", "overlaps", "contains")
_DEEPEST = 8


class IntervalArrays(NamedTuple):
    """In order of row, start, end and symbol."""

    row: Array
    start: Array
    end: Array
    symbol: Array


class Tree(NamedTuple):
    """A pattern of k intervals has a slot for each next symbol and its 3**k relations to them."""

    first_slot: Array  # By pattern, and last the root's. Negative if it is not extended.
    child: Array  # By slot: a pattern, or -1.


@inlined
def relation(a_start: int, a_end: int, b_start: int, b_end: int) -> int:
    return 0 if a_end <= b_start else 2 if b_end <= a_end or a_start == b_start else 1


@kernel
def visit_instances(
    intervals: IntervalArrays, tree: Tree, labels: Array, counts: Array, entry: int, enough: int
) -> tuple[int, Array, Array, Array]:
    """The next entry, and each row's patterns with the mean duration of their instances.

    With `labels`, it also counts the rows that have each slot, by class.
    """
    row, start, end, symbol = intervals
    patterns = len(tree.first_slot) - 1
    rows, found = (
        np.empty(enough + patterns + 1, np.int32),
        np.empty(enough + patterns + 1, np.int32),
    )
    means, n = np.empty(len(rows), np.float32), 0
    instances, durations = np.zeros(patterns, np.int64), np.zeros(patterns, np.int64)
    counted_for = np.full(len(counts), -1, np.int32)
    chosen, slots, latest = (
        np.empty(_DEEPEST, np.int64),
        np.empty(_DEEPEST, np.int64),
        np.zeros(_DEEPEST, np.int64),
    )
    while entry < len(row) and n < enough:
        own, stop, first = row[entry], entry, n
        while stop < len(row) and row[stop] == own:
            stop += 1
        depth, chosen[0], slots[0] = 0, entry - 1, tree.first_slot[-1]
        while depth >= 0:
            chosen[depth] += 1
            at = np.uint64(chosen[depth])
            if chosen[depth] == stop:
                depth -= 1
                continue
            within = np.int64(symbol[at])
            for level in range(depth):
                other = np.uint64(chosen[level])
                within = 3 * within + relation(start[other], end[other], start[at], end[at])
            slot = np.uint64(slots[depth] + within)
            if len(labels) and counted_for[slot] != own:
                counted_for[slot] = own
                counts[slot, np.int64(labels[own])] += 1
            pattern = tree.child[slot]
            if pattern >= 0:
                reach = max(latest[depth], end[at])
                found[n] = pattern
                n += instances[pattern] == 0
                instances[pattern] += 1
                durations[pattern] += reach - start[chosen[0]]
                if tree.first_slot[pattern] >= 0:
                    depth += 1
                    chosen[depth], slots[depth], latest[depth] = (
                        chosen[depth - 1],
                        tree.first_slot[pattern],
                        reach,
                    )
        for place in range(first, n):
            pattern = found[place]
            rows[place], means[place] = own, durations[pattern] / instances[pattern]
            instances[pattern] = durations[pattern] = 0
        entry = stop
    return entry, rows[:n], found[:n], means[:n]
