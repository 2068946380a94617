"""Results that are text, such as `>10`, `6-7` or `7.1 H`, as the values that they allow."""

import numpy as np
import polars as pl

from ehrscale.kernels.jit import Array
from ehrscale.sources.parsing.numbers import split_bound

_NUMBER = r"-?\d*[.,]?\d+(?:[.,]\d+)*"
# A number or a range, and then perhaps a plus, or a flag and a unit.
_RESULT = (
    rf"^=?\s*(?<low>{_NUMBER})(?:\s*-\s*(?<high>{_NUMBER}))?\s*"
    r"(?:(?<plus>\+)|[\pL*%!(]\S{0,9}(?: [HL*!]+)?)?$"
)


def possible_values(values: Array, texts: pl.Series) -> tuple[Array, Array]:
    """Find the range of values that each result allows.

    Args:
        values: The results' numbers, with NaN for none.
        texts: Their texts, with null for none.

    Returns:
        The least and the greatest value of each, which are equal for a plain number. An open end
        is infinite, and both are NaN if the result says nothing of a value.

    Example:
        `6-7` gives 6 and 7, and `>10` gives the next float above 10, and infinity.
    """
    if not texts.count():
        return values, values
    # Its columns are `operator`, `number`, `low`, `high` and `plus`.
    parts = split_bound(texts).hstack(texts.str.extract_groups(_RESULT).struct.unnest())
    operator = pl.col("operator")
    value = pl.lit(pl.Series(values, nan_to_null=True))
    ends_in_plus = value.is_null() & pl.col("plus").is_not_null()
    has_no_floor = operator.str.starts_with("<")
    has_no_ceiling = operator.str.starts_with(">") | ends_in_plus
    # Where a number can be read in two ways, the wider range is the safe one.
    low = pl.min_horizontal(_both_readings(pl.coalesce("number", "low")))
    high = pl.max_horizontal(_both_readings(pl.coalesce("number", "high", "low")))
    ends = parts.select(
        least=pl.when(has_no_floor).then(-np.inf).otherwise(pl.coalesce(value, low)),
        greatest=pl.when(has_no_ceiling).then(np.inf).otherwise(pl.coalesce(value, high)),
    )
    least, greatest = (column.to_numpy() for column in ends.cast(pl.Float32))

    # A strict bound does not allow its own number.
    is_above = parts["operator"].eq_missing(">").to_numpy()
    is_below = parts["operator"].eq_missing("<").to_numpy()
    infinity = np.float32(np.inf)
    least = np.where(is_above, np.nextafter(least, infinity), least)
    greatest = np.where(is_below, np.nextafter(greatest, -infinity), greatest)
    says_nothing = np.isnan(least) | np.isnan(greatest)
    return np.where(says_nothing, values, least), np.where(says_nothing, values, greatest)


def _both_readings(number: pl.Expr) -> list[pl.Expr]:
    """A number such as `1,000` with its comma as a decimal mark, and as a thousands separator."""
    as_decimal = number.str.replace(",", ".").cast(pl.Float32, strict=False)
    is_grouped = number.str.contains(r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$")
    as_thousands = pl.when(is_grouped).then(number.str.replace_all(",", "")).cast(pl.Float32)
    return [as_decimal, as_thousands]
