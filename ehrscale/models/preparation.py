"""Rows for learners that read an absent cell as 0."""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from ehrscale.kernels.jit import Array

# In standard deviations. A pH of 735 would otherwise decide a linear model.
_FURTHEST = 6


class Preparation(NamedTuple):
    """Values are centred on their training median, so an absent cell is that median.

    A column that declares an empty value, as a count does, is centred on that.

    Rows stay sparse, and further columns say which values were there.
    """

    centre: Array
    scale: Array  # Empty for a learner that needs none.
    flagged: Array  # The columns that get a column of presence.

    @classmethod
    def fit(
        cls, values: sparse.csr_matrix, columns: pl.DataFrame, *, scaled: bool
    ) -> "Preparation":
        cells, rows = values.tocsc(), values.shape[0]
        counts, is_count = np.diff(cells.indptr), columns["empty"].is_not_null().to_numpy()
        centre, scale = (
            np.array(columns["empty"].fill_null(0), np.float32),
            np.ones(len(counts), np.float32),
        )
        for column in np.flatnonzero(counts if scaled else counts * ~is_count):
            own = cells.data[cells.indptr[column] : cells.indptr[column + 1]].astype(np.float64)
            own -= centre[column]
            low, middle, high = np.sort(own)[[len(own) // 100, len(own) // 2, -1 - len(own) // 100]]
            own = own.clip(low, high)
            if is_count[column]:
                # At least half its usual size, or a rare code would loom over all others.
                spread = max(
                    np.sqrt((own**2).sum() / rows - (own.sum() / rows) ** 2 + 1e-12),
                    abs(middle) / 2,
                )
            else:
                centre[column], spread = middle, own.std()
            scale[column] = spread if spread > 1e-6 * abs(middle) else 1
        # The mean, the minimum and the maximum of a window are there or not together.
        is_new = pl.struct("block", "code", "window", "rows").is_first_distinct()
        may_lack = pl.Series(~is_count & (counts < rows))
        alike = columns.with_columns(rows=pl.when(may_lack).then(pl.Series(counts)))
        flagged = np.flatnonzero(alike.select(is_new & may_lack).to_series())
        return cls(centre, scale if scaled else scale[:0], flagged)

    def apply(self, values: sparse.csr_matrix) -> sparse.csr_matrix:
        with np.errstate(over="ignore"):
            data = np.nan_to_num(values.data - self.centre[values.indices])
            if len(self.scale):
                data = (data / self.scale[values.indices]).clip(-_FURTHEST, _FURTHEST)
        present = values[:, self.flagged]
        present.data = np.ones_like(present.data)
        centred = sparse.csr_matrix((data, values.indices, values.indptr), values.shape)
        rows = sparse.hstack([centred, present], format="csr", dtype=np.float32)
        rows.eliminate_zeros()
        return rows
