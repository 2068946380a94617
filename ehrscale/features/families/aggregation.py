"""The windowed aggregations, and the driver of their kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrscale.core.cells import ENTRIES_PER_BATCH, Cells, PackedCells
from ehrscale.features.base import Measure
from ehrscale.features.history import History
from ehrscale.kernels import windows
from ehrscale.kernels.cells import EMPTY, ONE, ONE_IF_VALUE, SQUARE, VALUE, Entries
from ehrscale.kernels.medians import fill_medians


@dataclass(frozen=True)
class Aggregation(Measure):
    """A measure that the window kernel computes.

    Attributes:
        operation: The number by which `kernels.windows` knows it.
        of_single: What it is for a single event, as a constant of `kernels.cells`.
    """

    operation: int = windows.COUNT
    of_single: int = EMPTY


AGGREGATIONS = {
    aggregation.name: aggregation
    for aggregation in (
        Aggregation("count", 0, "events", windows.COUNT, ONE),
        Aggregation("present", 0, "events", windows.PRESENT, ONE),
        Aggregation("value_count", 0, "values", windows.VALUE_COUNT, ONE_IF_VALUE),
        Aggregation("sum", None, "values", windows.SUM, VALUE),
        Aggregation("sum_squares", None, "values", windows.SUM_SQUARES, SQUARE),
        Aggregation("mean", None, "values", windows.MEAN, VALUE),
        Aggregation("std", None, "values", windows.STD),
        Aggregation("min", None, "values", windows.MIN, VALUE),
        Aggregation("max", None, "values", windows.MAX, VALUE),
        Aggregation("median", None, "values", windows.MEDIAN, VALUE),
        Aggregation("first", None, "values", windows.FIRST, VALUE),
        Aggregation("last", None, "values", windows.LAST, VALUE),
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
    first_row = 0
    for batch in _batches(history, lengths, aggregations, disjoint=disjoint, is_packed=False):
        ends, code, window, _, values = batch.full
        size = ends[-1]
        row = np.repeat(np.arange(first_row, first_row + len(batch), dtype=np.int32), np.diff(ends))
        first_row += len(batch)
        yield Cells(row, code[:size], window[:size], values[:, :size], batch.codes, batch.windows)


def aggregate_packed(
    history: History, lengths: dict[str, int], aggregations: Sequence[str], *, disjoint: bool
) -> Iterator[PackedCells]:
    """Aggregate as `aggregate` does, and never spell out what packing would leave out.

    Args:
        history: As for `aggregate`.
        lengths: Likewise.
        aggregations: Likewise.
        disjoint: Likewise.

    Yields:
        Batches that together have every row. The next batch overwrites each one's arrays.
    """
    return _batches(history, lengths, aggregations, disjoint=disjoint, is_packed=True)


def _batches(
    history: History,
    lengths: dict[str, int],
    aggregations: Sequence[str],
    *,
    disjoint: bool,
    is_packed: bool,
) -> Iterator[PackedCells]:
    plan = windows.WindowPlan(
        chosen=history.chosen.to_numpy(writable=True),
        lengths=np.array(list(lengths.values()), np.int64),
        disjoint=disjoint,
        aggregations=np.array([AGGREGATIONS[name].operation for name in aggregations]),
        is_packed=is_packed,
    )
    rows = history.rows
    # Every batch uses the same memory, which then stays in the processor's cache.
    capacity = _batch_capacity(rows, plan)
    full = _room_for(len(rows.time), capacity, len(aggregations))
    single = _room_for(len(rows.time), capacity if is_packed else 0, 1)
    out = windows.Output(full, single, sizes=np.zeros(2, np.int64))
    of_single = np.array([AGGREGATIONS[name].of_single for name in aggregations], np.int8)
    names = history.codes.cast(pl.String).to_arrow(), pl.Series([*lengths]).to_arrow()
    row = 0
    while row < len(rows.time):
        first_row = row
        row = windows.aggregate_windows(history.events, rows, plan, out, row, ENTRIES_PER_BATCH)
        used = slice(row - first_row + 1)
        entries = full._replace(ends=full.ends[used]), single._replace(ends=single.ends[used])
        if "median" in aggregations:
            medians = full.values[list(aggregations).index("median")]
            fill_medians(history.events, rows, plan, first_row, entries[0], medians)
        yield PackedCells(*entries, of_single, *names)


def _room_for(rows: int, entries: int, measures: int) -> Entries:
    code, window, last_window = np.empty((3, entries), np.int32)
    values = np.empty((measures, entries), np.float32)
    return Entries(np.empty(rows + 1, np.int32), code, window, last_window, values)


def _batch_capacity(rows: windows.RowArrays, plan: windows.WindowPlan) -> int:
    """The most entries in a batch, which ends with the row that fills it."""
    most_events = int((rows.stop - rows.start).max(initial=0))
    windows_per_event = 1 if plan.disjoint else len(plan.lengths)
    most_per_row = min(len(plan.chosen) * len(plan.lengths), most_events * windows_per_event)
    return min(ENTRIES_PER_BATCH + most_per_row, len(rows.time) * most_per_row)
