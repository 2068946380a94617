"""What a family sees: prediction rows and their subjects' events, as plain arrays."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.arrays import to_numpy_filled
from ehrscale.core.events import SortedEvents
from ehrscale.kernels.jit import Array
from ehrscale.kernels.tallies import NO_TIME, EventArrays
from ehrscale.kernels.windows import RowArrays

_NO_TIMES = np.empty(0, np.int64)


@dataclass(frozen=True)
class History:
    """Prediction rows, and all the events of their subjects. Those include the future.

    Attributes:
        events: `time`, `known_time`, `code` and `value`, by subject and time.
        rows: Each row's `time` and `stay_start`, and the `start` and `stop` of its events.
        codes: The codes that `events.code` points at.
        text: Each event's text value, if the family asks for them and any event has one.
        chosen: Whether the block is to use each of `codes`.
    """

    events: EventArrays
    rows: RowArrays
    codes: pl.Series
    text: pa.ChunkedArray | None
    chosen: pl.Series

    def __post_init__(self) -> None:
        # Numba compiles a kernel again for each mix of read-only and writable arrays.
        for array in (*self.events, *self.rows):
            array.setflags(write=False)

    @classmethod
    def of(cls, events: SortedEvents, rows: pl.DataFrame) -> History:
        """Find each row's events. Those that lie long before a birth are left out.

        Args:
            events: Whole subjects' events, of which none is replaced. See `core/revisions.py`.
            rows: `subject_id`, `prediction_time` and perhaps `stay_start`.

        Returns:
            The history, with every code chosen.
        """
        events = events.without(events.before_birth)
        event_arrays = EventArrays(
            time=events["time"],
            known_time=events.columns.get("known_time", _NO_TIMES),
            code=events["code"],
            value=events["numeric_value"],
        )
        # Subjects are sorted. One with no events has the same place from both sides.
        ids, edges = events.ids, events.edges
        first = ids.search_sorted(rows["subject_id"], "left")
        after = ids.search_sorted(rows["subject_id"], "right")
        row_arrays = RowArrays(
            time=to_numpy_filled(rows["prediction_time"], NO_TIME),
            stay_start=to_numpy_filled(rows["stay_start"], NO_TIME)
            if "stay_start" in rows
            else _NO_TIMES,
            start=edges[first.to_numpy()],
            stop=edges[after.to_numpy()],
        )
        text = None if events.text is None else pa.chunked_array([events.text.to_arrow()])
        return cls(event_arrays, row_arrays, events.codes, text, events.codes.is_not_null())


def select[ArraysT: (EventArrays, RowArrays)](arrays: ArraysT, positions: Array) -> ArraysT:
    """Take some events, or some rows.

    Args:
        arrays: The events or the rows. An empty array stands for a column that is absent.
        positions: Those to take.

    Returns:
        The same arrays, at those positions.
    """
    return type(arrays)(*(array[positions] if len(array) else array for array in arrays))
