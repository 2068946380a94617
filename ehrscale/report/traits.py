"""Traits, and the groups into which they divide rows. A trait is age, sex or an attribute."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from ehrscale.report.disclosure import NOT_RECORDED, RARE_VALUES, Disclosure
from ehrscale.report.sample import AGE, SEX
from ehrscale.store.records import CohortRecord

_MAX_LEVELS = 12
_AGE_CUTS = (18, 45, 65, 80)


def traits_of(
    rows: pl.DataFrame, cohort: CohortRecord, comparators: Collection[str], disclosure: Disclosure
) -> dict[str, pl.Series]:
    """Group rows by age, by sex and by each of the cohort's attributes.

    Args:
        rows: What `sample_rows` returns.
        cohort: Names the attributes.
        comparators: The attributes that are known to be scores.
        disclosure: Values that few subjects have are pooled.

    Returns:
        By column, each row's group as an ordered Enum. A column with nothing to show is left out.
    """
    traits = {}
    if rows[AGE].count():
        traits[AGE] = _age_bands(rows[AGE], disclosure)
    for name in (SEX, *cohort.attributes):
        if not rows[name].count():
            continue
        if _is_score(rows[name], is_comparator=name in comparators):
            traits[name] = _thirds(rows[name].cast(pl.Float64))
            continue
        levels = _common_levels(disclosure.pool_rare_values(rows, name))
        if levels is not None:
            traits[name] = levels
    return traits


def trait_heading(name: str) -> str:
    """Title a trait in a table.

    Args:
        name: A key of what `traits_of` returns.

    Returns:
        As in "Care unit" for `care_unit`.
    """
    return name.strip().replace("_", " ").capitalize()


def _age_bands(age: pl.Series, disclosure: Disclosure) -> pl.Series:
    # A band with a handful of rows at either end joins its neighbour.
    min_rows = 5 * disclosure.min_count
    cuts = [cut for cut in _AGE_CUTS if min((age < cut).sum(), (age >= cut).sum()) >= min_rows]
    if not cuts:
        return _banded(age, cuts, ["any"])
    inner = [f"{start} to {stop - 1}" for start, stop in pairwise(cuts)]
    return _banded(age, cuts, [f"under {cuts[0]}", *inner, f"{cuts[-1]} and over"])


def _is_score(values: pl.Series, *, is_comparator: bool) -> bool:
    """Whether an attribute is a number on a scale, with too many values to list."""
    numbers = values.cast(pl.Float64, strict=False)
    if numbers.count() < values.count() or numbers.n_unique() <= _MAX_LEVELS:
        return False
    # Whole numbers may be the ids of sites, which have no order.
    return is_comparator or bool((numbers % 1 != 0).any())


def _thirds(numbers: pl.Series) -> pl.Series:
    cuts = np.quantile(numbers.drop_nulls().to_numpy(), [1 / 3, 2 / 3]).tolist()
    return _banded(numbers, cuts, ["lowest third", "middle third", "highest third"])


def _banded(numbers: pl.Series, cuts: Sequence[float], names: list[str]) -> pl.Series:
    """Name the band of each number. One that equals a cut belongs to the band above."""
    levels = [*names, NOT_RECORDED]
    band = np.searchsorted(cuts, numbers.to_numpy(), "right")
    band = np.where(numbers.is_null().to_numpy(), len(names), band)
    return pl.Series(levels, dtype=pl.Enum(levels)).gather(band)


def _common_levels(values: pl.Series) -> pl.Series | None:
    """Keep the most frequent values, and pool the rest. None if every value is rare."""
    counts = values.alias("value").value_counts().filter(pl.col("value") != RARE_VALUES)
    if counts.is_empty():
        return None
    frequent = counts.sort("count", "value", descending=[True, False])["value"].head(_MAX_LEVELS)
    levels = pl.Enum([*frequent.sort(), RARE_VALUES])
    return values.cast(levels, strict=False).fill_null(RARE_VALUES)
