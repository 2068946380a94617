"""Repeating each event for all the codes that it counts as."""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, borrowing, kernel
from ehrscale.kernels.tallies import EventArrays
from ehrscale.kernels.windows import RowArrays


class Expansion(NamedTuple):
    """What each code counts as: itself, its ancestors and its groups.

    Attributes:
        edges: Those of each code's run of `target`.
        target: The new codes.
        has_value: For each of `target`, whether the copy keeps the event's value.
        level: For each event, one more new code that its text gives, or -1.
    """

    edges: Array
    target: Array
    has_value: Array
    level: Array


@kernel
def expand_events(
    events: EventArrays, rows: RowArrays, plan: Expansion, ends: Array, first: int, enough: int
) -> tuple[Array, Array, Array, Array, Array]:
    """Copy the events of a batch of whole subjects.

    Args:
        events: The events.
        rows: Prediction rows. A subject's rows lie together, and share its copies.
        plan: What each event counts as.
        ends: For each position among the events, the number of copies of all earlier ones.
        first: The batch's first row.
        enough: The batch ends with the subject that brings it to this many copies.

    Returns:
        Each copy's original event, its code and its value; and the start and the stop among the
        copies for each row of the batch.
    """
    stop_row = size = 0
    for stop_row in range(first + 1, len(rows.time) + 1):
        if not _continues_subject(rows, stop_row - 1, first):
            size += ends[rows.stop[stop_row - 1]] - ends[rows.start[stop_row - 1]]
        has_more_rows = stop_row < len(rows.time)
        if size >= enough and has_more_rows and not _continues_subject(rows, stop_row, first):
            break
    source = np.empty(size, np.int64)
    code = np.empty(size, np.int32)
    value = np.full(size, np.nan, np.float32)
    start = np.empty(stop_row - first, np.int64)
    stop = np.empty(stop_row - first, np.int64)
    subject_start = n = 0
    for row in range(first, stop_row):
        if not _continues_subject(rows, row, first):
            subject_start = n
            for event in range(rows.start[row], rows.stop[row]):
                old_code = events.code[event]
                for target in range(plan.edges[old_code], plan.edges[old_code + 1]):
                    source[n], code[n] = event, plan.target[target]
                    if plan.has_value[target]:
                        value[n] = events.value[event]
                    n += 1
                if plan.level[event] >= 0:
                    source[n], code[n] = event, plan.level[event]
                    n += 1
        start[row - first], stop[row - first] = subject_start, n
    return source, code, value, start, stop


@borrowing
def _continues_subject(rows: RowArrays, row: int, first: int) -> bool:
    """Whether a row has the same events as the one before it in the batch."""
    return bool(
        row > first
        and (rows.start[row], rows.stop[row]) == (rows.start[row - 1], rows.stop[row - 1])
    )
