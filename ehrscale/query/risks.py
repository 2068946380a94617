"""Relative risks of factors, counted in held-out rows."""

from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix
from scipy.special import ndtri

from ehrscale.features.matrix import FeatureBatch, by_whole_subjects, subject_sums
from ehrscale.kernels.jit import Array

_SHARE_OF_CANDIDATES, _MOST_CANDIDATES, _FEWEST_IN_A_GROUP = 0.1, 100, 20


def relative_risk(
    a: Array, exposed: Array, c: Array, others: Array, products: Array | None = None
) -> dict[str, Array]:
    """With a of the exposed and c of the others positive. An empty group gives NaN.

    `products` are the sums over subjects of the products of their own four counts. They widen the
    interval where a subject's rows are alike.
    """
    has_none = (a == 0) | (c == 0) | (a == exposed) | (c == others)
    half = np.where((exposed == 0) | (others == 0), np.nan, 0.5 * has_none)
    a, exposed, c, others = a + half, exposed + 2 * half, c + half, others + 2 * half
    ratio = a / exposed / (c / others)
    variance = 1 / a - 1 / exposed + 1 / c - 1 / others
    if products is not None:
        slopes = np.array([1 / a, -1 / exposed, -1 / c, 1 / others])
        variance = np.maximum(variance, np.einsum("if,ijf,jf->f", slopes, products, slopes))
    reach = np.exp(ndtri(0.975) * np.sqrt(variance))
    return {"relative_risk": ratio, "low": ratio / reach, "high": ratio * reach}


def pathway_factors(explanation: pl.DataFrame, by: str) -> pl.DataFrame:
    """The tenth of the codes that are highest before the last window, and that highest in it."""
    is_last = pl.col("window") == explanation["window"][0]
    period = pl.when(is_last).then(pl.lit("last window")).otherwise(pl.lit("recurrent"))
    factors = (
        explanation.with_row_index("places")
        .group_by("block", "code", "description", period.alias("period"), maintain_order=True)
        .agg("places", pl.mean(by), stands_out=(pl.col("stands_out") & (pl.col(by) > 0)).any())
    )
    count = (pl.len() * _SHARE_OF_CANDIDATES).round(6).ceil().clip(upper_bound=_MOST_CANDIDATES)
    return factors.filter((pl.col(by).rank("ordinal", descending=True) <= count).over("period"))


def count_risks(
    factors: pl.DataFrame, empty: Array, batches: Callable[[], Iterator[FeatureBatch]]
) -> pl.DataFrame:
    """A factor is the sum of the columns at its `places`. Exposed is above the mean of that.

    `empty` is what each column's absent cells stand for. A missing value is in neither group.
    """
    pairs = factors.select("places").with_row_index().explode("places").drop_nulls()
    cells = np.ones(len(pairs)), (pairs["places"], pairs["index"])
    members = csr_matrix(cells, (len(empty), len(factors)))
    fill = empty[factors["places"].list.first().to_numpy()]

    def amounts(values: csr_matrix) -> Array:
        filled = csr_matrix((np.ones(values.nnz), values.indices, values.indptr), values.shape)
        is_filled, sums = ((own @ members).toarray() for own in (filled, values))
        return np.asarray(np.where(is_filled, sums, fill))

    sums, known = np.zeros((2, len(factors)))
    for own in (amounts(batch.values) for batch in batches()):
        sums, known = sums + np.nansum(own, axis=0), known + (~np.isnan(own)).sum(axis=0)
    mean = sums / known.clip(1)
    counts, subjects = np.zeros((2, 4, len(factors)), int)
    products = np.zeros((4, 4, len(factors)))
    for batch in by_whole_subjects(batches()):
        amount, positive = amounts(batch.values), batch.rows["label"].to_numpy()[:, None]
        exposed, others = amount > mean, amount <= mean
        by_subject = subject_sums(batch.rows, np.ones(len(batch.rows), int))
        groups = exposed & positive, exposed, others & positive, others
        own = np.array([by_subject @ group for group in groups])
        counts += own.sum(axis=1)
        products += np.einsum("isf,jsf->ijf", own, own)
        subjects += (np.array([own[0], own[1] - own[0], own[2], own[3] - own[2]]) > 0).sum(axis=1)
    names = "exposed_cases", "exposed", "other_cases", "others"
    found = {"above": mean, **dict(zip(names, counts, strict=True))}
    found["fewest_subjects"] = np.where(subjects > 0, subjects, subjects.max(axis=0)).min(axis=0)
    found |= relative_risk(counts[0], counts[1], counts[2], counts[3], products)
    table = factors.drop("places").hstack(pl.DataFrame(found).fill_nan(None))
    # Among a handful of exposed the interval is too narrow, and would lead by chance.
    is_sound = pl.min_horizontal("exposed", "others") >= _FEWEST_IN_A_GROUP
    return table.sort(is_sound, "low", descending=True, nulls_last=True, maintain_order=True)
