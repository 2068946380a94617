"""What a family sees: prediction rows and their subjects' events, as plain arrays."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.events import SortedEvents
from ehrscale.kernels.jit import Array
from ehrscale.kernels.windows import NO_TIME, EventArrays, RowArrays

HISTORY_COLUMNS = ("time", "code", "numeric_value", "known_time")


@dataclass(frozen=True)
class History:
    events: EventArrays
    rows: RowArrays
    codes: pl.Series  # What `events.code` points at.
    text: pa.ChunkedArray | None  # There only for families that ask for it.

    def __post_init__(self) -> None:
        # Numba compiles a kernel again for each mix of read-only and writable arrays.
        for array in (*self.events, *self.rows):
            array.setflags(write=False)

    @classmethod
    def of(cls, events: SortedEvents, rows: pl.DataFrame) -> "History":
        table = events.table
        code = table["code"].combine_chunks()
        known = table.column_names
        arrays = EventArrays(
            time=_filled(table["time"], NO_TIME),
            known_time=_filled(table["known_time"], NO_TIME)
            if "known_time" in known
            else _NO_TIMES,
            code=pl.Series(code.indices).to_numpy(),
            value=pl.Series(table["numeric_value"]).to_numpy(),
        )
        stop = pl.col("events").cum_sum()
        ranges = events.subjects.select("subject_id", start=stop - pl.col("events"), stop=stop)
        found = rows.select("subject_id").join(ranges, "subject_id", "left", maintain_order="left")
        row_arrays = RowArrays(
            time=_filled(rows["prediction_time"], NO_TIME),
            stay_start=_filled(rows["stay_start"], NO_TIME) if "stay_start" in rows else _NO_TIMES,
            start=_filled(found["start"], 0),
            stop=_filled(found["stop"], 0),
        )
        text = table["text_value"] if "text_value" in known else None
        return cls(arrays, row_arrays, pl.Series(code.dictionary), text)


_NO_TIMES = np.empty(0, np.int64)


def _filled(column: pa.ChunkedArray | pl.Series, fill: int) -> Array:
    return pl.Series(column).to_physical().fill_null(fill).to_numpy()
