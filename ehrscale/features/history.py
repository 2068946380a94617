"""What a family sees: prediction rows and their subjects' events, as plain arrays."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.arrays import borrowed, filled
from ehrscale.core.events import SortedEvents
from ehrscale.kernels.windows import NO_TIME, EventArrays, RowArrays


@dataclass(frozen=True)
class History:
    events: EventArrays
    rows: RowArrays
    codes: pl.Series  # What `events.code` points at.
    text: pa.ChunkedArray | None  # There only for families that ask for it, if any event has some.
    chosen: pl.Series  # Whether the block is to use each code.

    def __post_init__(self) -> None:
        # Numba compiles a kernel again for each mix of read-only and writable arrays.
        for array in (*self.events, *self.rows):
            array.setflags(write=False)

    @classmethod
    def of(cls, events: SortedEvents, rows: pl.DataFrame) -> "History":
        table = events.table
        edges = np.append(0, events.subjects["events"]).cumsum()
        if len(unborn := events.before_birth()):
            table = table.take(borrowed(np.delete(np.arange(len(table)), unborn)))
            edges -= np.searchsorted(unborn, edges)
        code = table["code"].combine_chunks()
        known = table.column_names
        arrays = EventArrays(
            time=filled(table["time"], NO_TIME),
            known_time=filled(table["known_time"], NO_TIME) if "known_time" in known else _NO_TIMES,
            code=pl.Series(code.indices).to_numpy(),
            value=filled(table["numeric_value"], np.nan)
            if "numeric_value" in known
            else np.full(len(table), np.nan, np.float32),
        )
        # Subjects are sorted. One with no events has the same place from both sides.
        ids = events.subjects["subject_id"]
        first = ids.search_sorted(rows["subject_id"], "left")
        after = ids.search_sorted(rows["subject_id"], "right")
        row_arrays = RowArrays(
            time=filled(rows["prediction_time"], NO_TIME),
            stay_start=filled(rows["stay_start"], NO_TIME) if "stay_start" in rows else _NO_TIMES,
            start=edges[first.to_numpy()],
            stop=edges[after.to_numpy()],
        )
        text = table["text_value"] if "text_value" in known else None
        codes = pl.Series(code.dictionary).cast(pl.String)
        return cls(arrays, row_arrays, codes, text, codes.is_not_null())


_NO_TIMES = np.empty(0, np.int64)
