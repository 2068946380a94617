"""Repeating each event for all the codes that it counts as."""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, kernel
from ehrscale.kernels.windows import EventArrays, RowArrays


class Expansion(NamedTuple):
    edges: Array  # Of each code's targets.
    target: Array
    has_value: Array  # By target.
    level: Array  # One more code for each event, or -1.


@kernel
def expand_events(
    events: EventArrays, rows: RowArrays, plan: Expansion, ends: Array, first: int, enough: int
) -> tuple[Array, Array, Array, Array, Array]:
    """The events of the rows from `first` on, up to `enough` and the rest of that subject.

    `ends` counts the copies of all earlier events. Returns each copy's event, code and value,
    and each row's range among them. A subject's rows lie together and share one.
    """
    last = size = 0
    for last in range(first + 1, len(rows.time) + 1):
        if not _is_same_subject(rows, last - 1, first):
            size += ends[rows.stop[last - 1]] - ends[rows.start[last - 1]]
        if size >= enough and last < len(rows.time) and not _is_same_subject(rows, last, first):
            break
    source, code = np.empty(size, np.int64), np.empty(size, np.int32)
    value = np.full(size, np.nan, np.float32)
    start, stop = np.empty(last - first, np.int64), np.empty(last - first, np.int64)
    begun = n = 0
    for row in range(first, last):
        if not _is_same_subject(rows, row, first):
            begun = n
            for event in range(rows.start[row], rows.stop[row]):
                own = events.code[event]
                for target in range(plan.edges[own], plan.edges[own + 1]):
                    source[n], code[n] = event, plan.target[target]
                    if plan.has_value[target]:
                        value[n] = events.value[event]
                    n += 1
                if plan.level[event] >= 0:
                    source[n], code[n] = event, plan.level[event]
                    n += 1
        start[row - first], stop[row - first] = begun, n
    return source, code, value, start, stop


@kernel
def _is_same_subject(rows: RowArrays, row: int, first: int) -> bool:
    """As that of the row before."""
    return bool(
        row > first
        and (rows.start[row], rows.stop[row]) == (rows.start[row - 1], rows.stop[row - 1])
    )
