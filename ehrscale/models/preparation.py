"""Imputing and scaling sparse rows, for learners that read an absent cell as 0."""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from ehrscale.kernels.jit import Array

# Without this limit, a mistyped pH of 735 would decide a linear model.
MOST_STANDARD_DEVIATIONS = 6


class Preparation(NamedTuple):
    """Centres each column on the value that its absent cells should have, so rows stay sparse.

    That is the training median, or the empty value of a column that declares one, as a count
    does. Indicator columns are appended, which say whether a value was there.

    Attributes:
        centre: For each column, what is subtracted.
        scale: For each column, what it is then divided by. Empty if columns are not scaled.
        flagged: The positions of the columns that get an indicator.
    """

    centre: Array
    scale: Array
    flagged: Array

    @classmethod
    def fit(cls, values: sparse.csr_matrix, columns: pl.DataFrame, *, scaled: bool) -> Preparation:
        """Learn the centres and scales.

        Args:
            values: The training rows.
            columns: A row for each of their columns.
            scaled: Whether to scale as well as centre. Trees have no need of it.

        Returns:
            A preparation for any rows with these columns.
        """
        by_column = values.tocsc()
        row_count = values.shape[0]
        filled = np.diff(by_column.indptr)
        has_empty_value = columns["empty"].is_not_null().to_numpy()
        centre = np.array(columns["empty"].fill_null(0), np.float32)
        scale = np.ones(len(filled), np.float32)
        needs_statistics = filled > 0
        if not scaled:
            needs_statistics &= ~has_empty_value
        for column in np.flatnonzero(needs_statistics):
            cells = by_column.data[by_column.indptr[column] : by_column.indptr[column + 1]]
            cells, median = _winsorised(cells.astype(np.float64) - centre[column])
            if has_empty_value[column]:
                # The floor keeps a rare code from outweighing all others once it is scaled.
                spread = max(_std_with_zeros(cells, row_count), abs(median) / 2)
            else:
                centre[column] = median
                spread = cells.std()
            if spread > 1e-6 * abs(median):
                scale[column] = spread
        may_be_missing = ~has_empty_value & (filled < row_count)
        flagged = _columns_to_flag(columns, filled, may_be_missing)
        return cls(centre, scale if scaled else scale[:0], flagged)

    def apply(self, values: sparse.csr_matrix) -> sparse.csr_matrix:
        """Centre and scale some rows.

        Args:
            values: Rows of the columns that were fitted.

        Returns:
            Those columns and then the indicators, in float32. An absent cell now means 0.
        """
        with np.errstate(over="ignore"):
            data = np.nan_to_num(values.data - self.centre[values.indices])
            if len(self.scale):
                data = data / self.scale[values.indices]
                data = data.clip(-MOST_STANDARD_DEVIATIONS, MOST_STANDARD_DEVIATIONS)
        indicators = values[:, self.flagged]
        indicators.data = np.ones_like(indicators.data)
        centred = sparse.csr_matrix((data, values.indices, values.indptr), values.shape)
        rows = sparse.hstack([centred, indicators], format="csr", dtype=np.float32)
        rows.eliminate_zeros()
        return rows


def _winsorised(cells: Array) -> tuple[Array, float]:
    """The cells clipped to their 1st and 99th percentiles, and their median."""
    tail = len(cells) // 100
    low, median, high = np.sort(cells)[[tail, len(cells) // 2, -1 - tail]]
    return cells.clip(low, high), median


def _std_with_zeros(cells: Array, row_count: int) -> float:
    """The standard deviation of a column whose other rows are 0."""
    variance = (cells**2).sum() / row_count - (cells.sum() / row_count) ** 2
    return float(np.sqrt(variance + 1e-12))


def _columns_to_flag(columns: pl.DataFrame, filled: Array, may_be_missing: Array) -> Array:
    """A window's mean, minimum and maximum are missing together, so one indicator serves all."""
    is_candidate = pl.Series(may_be_missing)
    counted = columns.with_columns(filled=pl.when(is_candidate).then(pl.Series(filled)))
    is_first = pl.struct("block", "code", "window", "filled").is_first_distinct()
    return np.flatnonzero(counted.select(is_first & is_candidate).to_series())
