"""The windowed aggregations, and the driver of their kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ehrscale.core.cells import ENTRIES_PER_BATCH, Cells
from ehrscale.features.base import Measure
from ehrscale.features.history import History
from ehrscale.kernels import windows


@dataclass(frozen=True)
class Aggregation(Measure):
    """A measure that the window kernel computes.

    Attributes:
        operation: The number by which `kernels.windows` knows it.
    """

    operation: int = windows.COUNT


AGGREGATIONS = {
    aggregation.name: aggregation
    for aggregation in (
        Aggregation("count", 0, "events", windows.COUNT),
        Aggregation("present", 0, "events", windows.PRESENT),
        Aggregation("value_count", 0, "values", windows.VALUE_COUNT),
        Aggregation("sum", None, "values", windows.SUM),
        Aggregation("sum_squares", None, "values", windows.SUM_SQUARES),
        Aggregation("mean", None, "values", windows.MEAN),
        Aggregation("std", None, "values", windows.STD),
        Aggregation("min", None, "values", windows.MIN),
        Aggregation("max", None, "values", windows.MAX),
        Aggregation("median", None, "values", windows.MEDIAN),
        Aggregation("first", None, "values", windows.FIRST),
        Aggregation("last", None, "values", windows.LAST),
        Aggregation("slope", None, "values", windows.SLOPE),
        Aggregation("recency", None, "events", windows.RECENCY),
    )
}


def aggregate(
    history: History,
    lengths: dict[str, int],
    aggregations: Sequence[str],
    *,
    disjoint: bool = False,
) -> Iterator[Cells]:
    """Aggregate the events of each chosen code over windows that end at each row's time.

    Args:
        history: Rows and events.
        lengths: Each window's name and its length in microseconds, shortest first, with `ALL` and
            then `STAY` last.
        aggregations: Keys of `AGGREGATIONS`, in the order in which the values are wanted.
        disjoint: Whether each window leaves out the shorter ones, which makes them bins.

    Yields:
        Batches of whole rows. The next batch overwrites each one's arrays.
    """
    plan = windows.WindowPlan(
        chosen=history.chosen.to_numpy(writable=True),
        lengths=np.array(list(lengths.values()), np.int64),
        disjoint=disjoint,
        aggregations=np.array([AGGREGATIONS[name].operation for name in aggregations]),
    )
    rows = history.rows
    # Every batch uses the same memory, which then stays in the processor's cache.
    capacity = _batch_capacity(rows, plan)
    row, code, window = np.empty((3, capacity), np.int32)
    values = np.empty((len(aggregations), capacity), np.float32)
    out = windows.Output(row, code, window, values)
    next_row = 0
    while next_row < len(rows.time):
        next_row, size = windows.aggregate_windows(
            history.events, rows, plan, out, next_row, ENTRIES_PER_BATCH
        )
        yield Cells.of(
            row[:size], code[:size], values[:, :size], history.codes, [*lengths], window[:size]
        )


def _batch_capacity(rows: windows.RowArrays, plan: windows.WindowPlan) -> int:
    """The most entries in a batch, which ends with the row that fills it."""
    most_events = int((rows.stop - rows.start).max(initial=0))
    windows_per_event = 1 if plan.disjoint else len(plan.lengths)
    most_per_row = min(len(plan.chosen) * len(plan.lengths), most_events * windows_per_event)
    return min(ENTRIES_PER_BATCH + most_per_row, len(rows.time) * most_per_row)
