"""Results that are only a bound, such as `>10`, as the range of values that they allow."""

import numpy as np
import polars as pl

from ehrscale.kernels.jit import Array
from ehrscale.sources.numbers import split_bound


def possible_values(values: Array, texts: pl.Series) -> tuple[Array, Array]:
    """The least and the greatest value of each result, or NaN if it has neither value nor bound."""
    parts = split_bound(texts)
    operator, written = pl.col("operator"), pl.col("number")
    # With no number beside it, `>1,000` could be either, and the weaker claim is the safe one.
    as_decimal = written.str.replace(",", ".").cast(pl.Float32, strict=False)
    is_grouped = written.str.contains(r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$")
    grouped = pl.when(is_grouped).then(written.str.replace_all(",", "")).cast(pl.Float32)
    number = pl.lit(pl.Series(values, nan_to_null=True))
    bounds = parts.select(
        floor=pl.when(operator.str.starts_with(">")).then(
            pl.coalesce(number, pl.min_horizontal(as_decimal, grouped))
        ),
        ceiling=pl.when(operator.str.starts_with("<")).then(
            pl.coalesce(number, pl.max_horizontal(as_decimal, grouped))
        ),
        is_strict=operator.is_in(["<", ">"]).fill_null(False),
    )
    floor, ceiling, is_strict = (column.to_numpy() for column in bounds)
    infinity = np.float32(np.inf)
    floor = np.where(is_strict, np.nextafter(floor, infinity), floor)
    ceiling = np.where(is_strict, np.nextafter(ceiling, -infinity), ceiling)
    has_floor, has_ceiling = ~np.isnan(floor), ~np.isnan(ceiling)
    least = np.where(has_floor, floor, np.where(has_ceiling, -infinity, values))
    greatest = np.where(has_ceiling, ceiling, np.where(has_floor, infinity, values))
    return least, greatest
