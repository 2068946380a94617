"""How well single columns tell the label. One that nearly decides it is usually a leak."""

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.kernels.jit import Array
from ehrscale.kernels.ranking import column_areas

_NEARLY_DECIDES = 0.95
# With fewer of a class, one of thousands of columns would do so by chance.
_FEWEST_OF_A_CLASS = 10


def single_areas(values: csr_matrix, columns: pl.DataFrame, positive: Array) -> Array:
    """Each column's own AUROC. Below 0.5, low values go with the label."""
    cells, is_count = values.tocsc(), columns["empty"].eq_missing(0).to_numpy(writable=True)
    return column_areas(cells.indptr, cells.indices, cells.data, is_count, positive)


def find_leaking_columns(
    values: csr_matrix, columns: pl.DataFrame, positive: Array
) -> dict[str, float]:
    if min(positive.sum(), (~positive).sum()) < _FEWEST_OF_A_CLASS:
        return {}
    areas = 0.5 + np.abs(single_areas(values, columns, positive) - 0.5)
    found = columns.with_columns(area=areas).filter(areas >= _NEARLY_DECIDES)
    best = found.sort("area", descending=True, maintain_order=True)
    return dict(
        best.unique("code", keep="first", maintain_order=True)
        .select("name", "area")
        .head(10)
        .rows()
    )
