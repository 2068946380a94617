"""Relative risks of factors, counted in held-out rows.

A factor is one column, or the sum of several. A row is exposed if the factor is above its mean.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix
lazy from scipy.special import ndtri

from ehrscale.kernels.jit import Array
from ehrscale.store.matrix import FeatureBatch, by_whole_subjects, subject_sums

_SHARE_OF_FACTORS_KEPT = 0.1
_MAX_FACTORS_PER_PERIOD = 100
# With fewer rows in a group, the interval is too narrow to rank a factor by.
_MIN_GROUP_ROWS = 20


def relative_risk(
    exposed_cases: Array,
    exposed: Array,
    other_cases: Array,
    others: Array,
    products: Array | None = None,
) -> dict[str, Array]:
    """Compute relative risks, with 95% intervals on the log scale.

    If a cell of a factor's two-by-two table is 0, a half is added to each of its cells.

    Args:
        exposed_cases: For each factor, the exposed rows that have the outcome.
        exposed: All its exposed rows.
        other_cases: Its unexposed rows that have the outcome.
        others: All its unexposed rows.
        products: 4 by 4 by factors: the products of each subject's own four counts, summed over
            subjects. They widen the interval where a subject's rows are alike.

    Returns:
        `relative_risk`, `low` and `high`. They are NaN where either group is empty.
    """
    has_empty_cell = (
        (exposed_cases == 0)
        | (other_cases == 0)
        | (exposed_cases == exposed)
        | (other_cases == others)
    )
    correction = np.where(has_empty_cell, 0.5, 0.0)
    correction = np.where((exposed == 0) | (others == 0), np.nan, correction)
    exposed_cases = exposed_cases + correction
    exposed = exposed + 2 * correction
    other_cases = other_cases + correction
    others = others + 2 * correction

    ratio = exposed_cases / exposed / (other_cases / others)
    variance = 1 / exposed_cases - 1 / exposed + 1 / other_cases - 1 / others
    if products is not None:
        # The delta method gives the variance of the log ratio, clustered by subject.
        gradient = np.array([1 / exposed_cases, -1 / exposed, -1 / other_cases, 1 / others])
        variance = np.maximum(variance, np.einsum("if,ijf,jf->f", gradient, products, gradient))
    margin = np.exp(ndtri(0.975) * np.sqrt(variance))
    return {"relative_risk": ratio, "low": ratio / margin, "high": ratio * margin}


def pathway_factors(explanation: pl.DataFrame, by: str) -> pl.DataFrame:
    """Choose the factors of an autoencoder that are worth checking.

    Each code has two: its `last window`, and all its earlier windows together (`recurrent`).

    Args:
        explanation: As `Model.explanation` gives it, with each code's last window first.
        by: The column whose mean ranks the factors.

    Returns:
        The highest tenth of each `period`, up to 100. `places` has the rows of the explanation
        that a factor sums.
    """
    is_last = pl.col("window") == explanation["window"][0]
    period = pl.when(is_last).then(pl.lit("last window")).otherwise(pl.lit("recurrent"))
    factors = (
        explanation.with_row_index("places")
        .group_by("block", "code", "description", period.alias("period"), maintain_order=True)
        .agg("places", pl.mean(by), stands_out=(pl.col("stands_out") & (pl.col(by) > 0)).any())
    )
    # The rounding keeps a floating-point error from raising a whole number by one.
    share = (pl.len() * _SHARE_OF_FACTORS_KEPT).round(6).ceil()
    kept = share.clip(upper_bound=_MAX_FACTORS_PER_PERIOD)
    return factors.filter((pl.col(by).rank("ordinal", descending=True) <= kept).over("period"))


def count_risks(
    factors: pl.DataFrame, empty: Array, batches: Callable[[], Iterator[FeatureBatch]]
) -> pl.DataFrame:
    """Count each factor's exposed rows and cases, and compute its relative risk.

    A row in which a factor is missing is neither exposed nor among the others.

    Args:
        factors: A row for each. `places` lists the positions of the columns that it sums.
        empty: What an empty cell of each column stands for: 0 or NaN.
        batches: Starts a pass over the rows, which have true or false labels. It is called twice.

    Returns:
        The factors with the columns that `Model.relative_risks` describes, in falling order of
        `low`. Those with under 20 rows in a group come last.
    """
    sums = _FactorSums(factors["places"], empty)
    means = sums.means(batches())
    counts = _ExposureCounts(len(factors))
    for batch in by_whole_subjects(batches()):
        values = sums.of(batch)
        counts.add(batch.rows, is_exposed=values > means, is_other=values <= means)

    exposed_cases, exposed, other_cases, others = counts.rows
    results = {
        "above": means,
        "exposed_cases": exposed_cases,
        "exposed": exposed,
        "other_cases": other_cases,
        "others": others,
        "fewest_subjects": counts.fewest_subjects(),
        **relative_risk(exposed_cases, exposed, other_cases, others, counts.products),
    }
    table = factors.drop("places").hstack(pl.DataFrame(results).fill_nan(None))
    has_enough_rows = pl.min_horizontal("exposed", "others") >= _MIN_GROUP_ROWS
    return table.sort(has_enough_rows, "low", descending=True, nulls_last=True, maintain_order=True)


class _FactorSums:
    """Adds up the columns of each factor."""

    def __init__(self, places: pl.Series, empty: Array) -> None:
        pairs = places.to_frame("column").with_row_index("factor").explode("column").drop_nulls()
        self._membership = csr_matrix(
            (np.ones(len(pairs)), (pairs["column"], pairs["factor"])), (len(empty), len(places))
        )
        self._empty = empty[places.list.first().to_numpy()]

    def of(self, batch: FeatureBatch) -> Array:
        """Rows by factors. A factor none of whose columns is filled has their empty value."""
        values = batch.values
        filled = csr_matrix((np.ones(values.nnz), values.indices, values.indptr), values.shape)
        is_filled = (filled @ self._membership).toarray()
        sums = (values @ self._membership).toarray()
        return np.asarray(np.where(is_filled, sums, self._empty))

    def means(self, batches: Iterable[FeatureBatch]) -> Array:
        """Each factor's mean over the rows in which it is not missing."""
        totals, counts = np.zeros((2, len(self._empty)))
        for batch in batches:
            values = self.of(batch)
            totals += np.nansum(values, axis=0)
            counts += (~np.isnan(values)).sum(axis=0)
        return np.asarray(totals / counts.clip(1))


class _ExposureCounts:
    """The two-by-two table of each factor. The last axis of every array is the factor.

    Attributes:
        rows: The exposed cases, the exposed, the other cases and the others.
        products: As `relative_risk` takes them.
        subjects: The subjects with a row in each cell of the table.
    """

    def __init__(self, factors: int) -> None:
        self.rows = np.zeros((4, factors), int)
        self.products = np.zeros((4, 4, factors))
        self.subjects = np.zeros((4, factors), int)

    def add(self, rows: pl.DataFrame, is_exposed: Array, is_other: Array) -> None:
        """Count the rows of whole subjects. Both masks are rows by factors."""
        is_case = rows["label"].to_numpy()[:, None]
        sum_by_subject = subject_sums(rows, np.ones(len(rows), int))
        masks = is_exposed & is_case, is_exposed, is_other & is_case, is_other
        by_subject = np.array([sum_by_subject @ mask for mask in masks])  # 4, subjects, factors.
        self.rows += by_subject.sum(axis=1)
        self.products += np.einsum("isf,jsf->ijf", by_subject, by_subject)
        exposed_cases, exposed, other_cases, others = by_subject
        cells = [exposed_cases, exposed - exposed_cases, other_cases, others - other_cases]
        self.subjects += (np.array(cells) > 0).sum(axis=1)

    def fewest_subjects(self) -> Array:
        """The subjects in each factor's smallest cell, of those that are not empty."""
        most = self.subjects.max(axis=0)
        return np.asarray(np.where(self.subjects > 0, self.subjects, most).min(axis=0))
