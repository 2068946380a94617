"""How well single columns tell the label. One that nearly decides it is usually a leak."""

from itertools import pairwise

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.kernels.jit import Array
from ehrscale.kernels.ranking import column_areas

_SUSPICIOUS_AUROC = 0.95
# With fewer of a class, one of thousands of columns would reach that by chance.
_FEWEST_OF_A_CLASS = 10
_MOST_REPORTED = 10


def column_aurocs(values: csr_matrix, columns: pl.DataFrame, is_positive: Array) -> Array:
    """Compute the AUROC that each column has alone.

    Args:
        values: The features, with a row for each label.
        columns: Their descriptions. An empty cell counts as 0 where `empty` is 0. Otherwise it
            ranks lowest or highest, whichever tells the label better.
        is_positive: The labels.

    Returns:
        An area for each column. Below 0.5, low values go with the label.
    """
    cells = values.tocsc()
    is_count = columns["empty"].eq_missing(0).to_numpy(writable=True)
    # Sorting within the kernel would add seconds to its compiling.
    order = np.concatenate(
        [start + cells.data[start:stop].argsort() for start, stop in pairwise(cells.indptr)]
        or [cells.indices]
    )
    labels = is_positive[cells.indices[order]]
    class_sizes = int((~is_positive).sum()), int(is_positive.sum())
    return column_areas(cells.indptr, cells.data[order], labels, is_count, class_sizes)


def find_leaking_columns(
    values: csr_matrix, columns: pl.DataFrame, is_positive: Array
) -> dict[str, float]:
    """Find the columns that nearly decide the label.

    Args:
        values: The features, with a row for each label.
        columns: Their `name`, `code` and `empty` value.
        is_positive: The labels. With under ten of either, nothing is found.

    Returns:
        By name, the AUROC in the better direction, highest first. A code has at most one column
        here, and there are at most ten.
    """
    if min(is_positive.sum(), (~is_positive).sum()) < _FEWEST_OF_A_CLASS:
        return {}
    areas = 0.5 + np.abs(column_aurocs(values, columns, is_positive) - 0.5)
    suspects = (
        columns.with_columns(area=areas)
        .filter(areas >= _SUSPICIOUS_AUROC)
        .sort("area", descending=True, maintain_order=True)
        .unique("code", keep="first", maintain_order=True)
        .head(_MOST_REPORTED)
    )
    return dict(suspects.select("name", "area").rows())
