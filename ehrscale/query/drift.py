"""Drift: the features whose distribution differs between two versions."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ehrscale.query.features import FeatureSet

# A standardised difference below this is usually called negligible.
_MIN_DRIFT = 0.1
# Among thousands of columns, chance alone reaches three standard errors.
_MIN_STANDARD_ERRORS = 4
# A constant that changes has no variance, so its drift would be infinite.
_MAX_DRIFT = 100
# A relative difference below this is float32 rounding.
_ROUNDING = 1e-6

DRIFT_COLUMNS = {
    "name": pl.String,
    "drift": pl.Float64,
    "filled_a": pl.Float64,
    "filled_b": pl.Float64,
    "mean_a": pl.Float64,
    "mean_b": pl.Float64,
    "std_a": pl.Float64,
    "std_b": pl.Float64,
}


class _Shift(NamedTuple):
    """How far a statistic has moved. Both are null if the move is negligible or could be chance."""

    size: pl.Expr  # In standard deviations.
    evidence: pl.Expr  # In standard errors.


def find_drift(a: FeatureSet, b: FeatureSet, names: list[str]) -> pl.DataFrame:
    """Find the features whose mean, or whose share of filled rows, has moved.

    Args:
        a: The features of one version.
        b: Those of the other.
        names: The features to compare. Both versions must have them.

    Returns:
        The `DRIFT_COLUMNS` of each feature that drifted, with the strongest evidence first.
    """
    statistics = _statistics(a, names, "a").join(_statistics(b, names, "b"), on="name")
    std = pl.col("std_a", "std_b")
    filled = pl.col("filled_a", "filled_b")
    of_mean = _shift("mean", variances=std**2, count="values")
    of_filled = _shift("filled", variances=filled * (1 - filled), count="rows")
    drift = pl.max_horizontal(of_mean.size, of_filled.size)
    evidence = pl.max_horizontal(of_mean.evidence, of_filled.evidence)
    return (
        statistics.with_columns(drift=drift)
        .drop_nulls("drift")
        .sort(evidence, "name", descending=[True, False])
        .select(list(DRIFT_COLUMNS))
        .fill_nan(None)
    )


def _shift(statistic: str, variances: pl.Expr, count: str) -> _Shift:
    """Standardise the difference between the columns `{statistic}_a` and `{statistic}_b`."""
    before = pl.col(f"{statistic}_a")
    gap = (before - pl.col(f"{statistic}_b")).abs()
    pooled_std = (pl.sum_horizontal(variances) / 2).sqrt()
    size = (gap / pooled_std).fill_nan(0).clip(upper_bound=_MAX_DRIFT)
    evidence = size / (1 / pl.col(f"{count}_a") + 1 / pl.col(f"{count}_b")).sqrt()
    has_drifted = (
        (gap > _ROUNDING * before.abs()) & (size >= _MIN_DRIFT) & (evidence >= _MIN_STANDARD_ERRORS)
    )
    return _Shift(pl.when(has_drifted).then(size), pl.when(has_drifted).then(evidence))


def _statistics(features: FeatureSet, names: list[str], side: str) -> pl.DataFrame:
    """Each feature's share of filled rows, mean and deviation, in columns that end in `_{side}`."""
    features = features.with_columns(features.columns.filter(pl.col("name").is_in(names)))
    width = len(features.columns)
    rows = 0
    filled, sums, squares = np.zeros((3, width))
    for batch in features.batches():
        column = batch.values.indices
        values = batch.values.data.astype(np.float64)
        filled += np.bincount(column, minlength=width)
        sums += np.bincount(column, values, width)
        squares += np.bincount(column, values**2, width)
        rows += len(batch.rows)

    # An empty cell counts as a value where it stands for one, as for a count of 0.
    empty = features.columns["empty"].fill_null(0).to_numpy()
    sums += (rows - filled) * empty
    squares += (rows - filled) * empty**2
    count = np.where(features.columns["empty"].is_null(), filled, rows)
    with np.errstate(invalid="ignore"):
        mean = sums / count
        std = np.sqrt(np.maximum(squares / count - mean**2, 0))
    return pl.DataFrame(
        {
            "name": features.columns["name"],
            f"rows_{side}": rows,
            f"values_{side}": count,
            f"filled_{side}": filled / rows,
            f"mean_{side}": mean,
            f"std_{side}": std,
        }
    )
