"""Results that are text, such as `>10`, `6-7` or `7.1 H`, as the values that they allow."""

import numpy as np
import polars as pl

from ehrscale.kernels.jit import Array
from ehrscale.sources.parsing.numbers import split_bound

_NUMBER = r"-?\d*[.,]?\d+(?:[.,]\d+)*"
# A number or a range, and then perhaps a plus, or a flag and a unit.
_WRITTEN = (
    rf"^=?\s*(?<low>{_NUMBER})(?:\s*-\s*(?<high>{_NUMBER}))?\s*"
    r"(?:(?<plus>\+)|[\pL*%!(]\S{0,9}(?: [HL*!]+)?)?$"
)


def possible_values(values: Array, texts: pl.Series) -> tuple[Array, Array]:
    """The least and the greatest value of each result, or NaN if it says nothing of one."""
    if not texts.count():
        return values, values
    parts = split_bound(texts).hstack(texts.str.extract_groups(_WRITTEN).struct.unnest())
    operator, value = pl.col("operator"), pl.lit(pl.Series(values, nan_to_null=True))
    has_no_floor = operator.str.starts_with("<")
    has_no_ceiling = operator.str.starts_with(">") | (
        value.is_null() & pl.col("plus").is_not_null()
    )
    low = pl.min_horizontal(_readings(pl.coalesce("number", "low")))
    high = pl.max_horizontal(_readings(pl.coalesce("number", "high", "low")))
    ends = parts.select(
        least=pl.when(has_no_floor).then(-np.inf).otherwise(pl.coalesce(value, low)),
        greatest=pl.when(has_no_ceiling).then(np.inf).otherwise(pl.coalesce(value, high)),
    )
    least, greatest = (column.to_numpy() for column in ends.cast(pl.Float32))
    is_above, is_below = (parts["operator"].eq_missing(sign).to_numpy() for sign in "><")
    infinity = np.float32(np.inf)
    least = np.where(is_above, np.nextafter(least, infinity), least)
    greatest = np.where(is_below, np.nextafter(greatest, -infinity), greatest)
    says_nothing = np.isnan(least) | np.isnan(greatest)
    return np.where(says_nothing, values, least), np.where(says_nothing, values, greatest)


def _readings(written: pl.Expr) -> list[pl.Expr]:
    """With no number beside it, `1,000` could be either, and the weaker claim is the safe one."""
    as_decimal = written.str.replace(",", ".").cast(pl.Float32, strict=False)
    is_grouped = written.str.contains(r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$")
    return [as_decimal, pl.when(is_grouped).then(written.str.replace_all(",", "")).cast(pl.Float32)]
