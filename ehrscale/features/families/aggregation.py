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
    """Aggregate the chosen codes over named windows, whose lengths ascend."""
    plan = windows.WindowPlan(
        chosen=history.chosen.to_numpy(writable=True),
        lengths=np.array(list(lengths.values()), np.int64),
        disjoint=disjoint,
        aggregations=np.array([AGGREGATIONS[name].operation for name in aggregations]),
    )
    rows = history.rows
    longest = int((rows.stop - rows.start).max(initial=0))
    most_per_row = min(len(plan.chosen) * len(lengths), longest * (1 if disjoint else len(lengths)))
    room = min(ENTRIES_PER_BATCH + most_per_row, len(rows.time) * most_per_row)
    # Every batch uses the same memory, which then stays in the processor's cache.
    row, code, window = np.empty((3, room), np.int32)
    out = windows.Output(row, code, window, np.empty((len(aggregations), room), np.float32))
    next_row = 0
    while next_row < len(rows.time):
        next_row, n = windows.aggregate_windows(
            history.events, rows, plan, out, next_row, ENTRIES_PER_BATCH
        )
        yield Cells.of(row[:n], code[:n], out.values[:, :n], history.codes, [*lengths], window[:n])
