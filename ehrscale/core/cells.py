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
    """A batch of a block's values, as sparse entries.

    An entry is one prediction row, code and window, and has a value for each of the family's
    measures. A batch holds all the entries of its rows, in the order of the rows.

    Attributes:
        row: Each entry's position among the history's rows, as int32.
        code: Each entry's position in `codes`, as int32.
        window: Each entry's position in `windows`, as int32.
        values: Measures by entries, as float32. NaN is an empty cell.
        codes: The names that `code` points at.
        windows: The names that `window` points at.
    """

    row: Array
    code: Array
    window: Array
    values: Array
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
        """Make a batch from arrays of any numeric type.

        Args:
            row: Each entry's position among the history's rows, in rising order.
            code: Each entry's position in `codes`.
            values: Measures by entries, with NaN for an empty cell. One measure may be flat.
            codes: Usually `history.codes`.
            windows: Usually the family's `window_names`.
            window: Each entry's position in `windows`. By default, the first.

        Returns:
            The batch, in the types in which it is stored.
        """
        if window is None:
            window = np.zeros(len(row), np.int32)
        return cls(
            row=np.asarray(row, np.int32),
            code=np.asarray(code, np.int32),
            window=np.asarray(window, np.int32),
            values=np.atleast_2d(np.asarray(values, np.float32)),
            codes=codes.cast(pl.String).to_arrow(),
            windows=pl.Series(windows).to_arrow(),
        )
