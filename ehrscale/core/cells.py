"""What a feature family computes: plain cells, and the packed form in which they are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.kernels.cells import Entries
from ehrscale.kernels.jit import Array

# A batch is large enough to write fast, and small enough to stay in the cache.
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
            The batch, in the types that the kernels take.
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


@dataclass(frozen=True)
class PackedCells:
    """The cells of consecutive rows, without most of what follows from other cells.

    Attributes:
        full: The entries that have a value for each measure.
        single: Those that stand for a single event, and have only its value.
        of_single: For each measure, what it is for a single event: a constant such as `VALUE`.
        codes: The names that the entries' codes point at.
        windows: The names that their windows point at.
    """

    full: Entries
    single: Entries
    of_single: Array
    codes: pa.Array
    windows: pa.Array

    def __len__(self) -> int:
        """The number of rows."""
        return len(self.full.ends) - 1

    @classmethod
    def of(cls, cells: Cells, rows: range) -> PackedCells:
        """Restate plain cells. None of them is left out.

        Args:
            cells: A batch.
            rows: The positions of all the rows that it stands for, even if they have no entries.

        Returns:
            The same cells, with the first of `rows` as row 0.
        """
        ends = np.searchsorted(cells.row, np.arange(rows.start, rows.stop + 1))
        full = entries_of(ends, cells.code, cells.window, cells.window, cells.values)
        none = np.empty(0, np.int32)
        single = entries_of(np.zeros_like(ends), none, none, none, np.empty((1, 0)))
        return cls(full, single, np.zeros(len(cells.values), np.int8), cells.codes, cells.windows)


def entries_of(
    ends: Array, code: Array, window: Array, last_window: Array, values: Array
) -> Entries:
    """Give entries the one set of types that their kernels are compiled for.

    Args:
        ends: As `Entries` describes it.
        code: Likewise.
        window: Likewise.
        last_window: Likewise.
        values: Likewise. Beyond the last entry, its rows may have room to spare.

    Returns:
        The entries. An array is copied only if it has another type.
    """
    numbers = [
        np.require(array, np.int32, ["C", "W"]) for array in (ends, code, window, last_window)
    ]
    return Entries._make([*numbers, np.require(values, np.float32, ["C", "W"])])
