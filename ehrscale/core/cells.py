"""What a feature family computes, in the form in which it is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.kernels.jit import Array

# A batch is one row group: large enough to write fast, small enough for a quick lookup.
ENTRIES_PER_BATCH = 1 << 18


@dataclass(frozen=True)
class Cells:
    """Entries for whole prediction rows, in their order. Each has one value per measure."""

    row: Array  # int32 positions in the partition's cohort.
    code: Array  # int32 positions in `codes`.
    window: Array  # int32 positions in `windows`.
    values: Array  # float32, measures by entries. NaN is the column's empty value.
    codes: pa.Array
    windows: pa.Array

    @classmethod
    def of(
        cls,
        row: Array,
        code: Array,
        values: Array,
        codes: pl.Series,
        windows: Sequence[str],
        window: Array | None = None,
    ) -> Self:
        """With one measure `values` may be flat, and with one window there need be no `window`."""
        window = np.zeros(len(row), np.int32) if window is None else window
        row, code, window = (np.asarray(own, np.int32) for own in (row, code, window))
        names = codes.cast(pl.String).to_arrow(), pl.Series(windows).to_arrow()
        return cls(row, code, window, np.atleast_2d(np.asarray(values, np.float32)), *names)
