"""Relative risks of factors, counted among held-out subjects."""

from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix
from scipy.special import ndtri

from ehrscale.kernels.jit import Array
from ehrscale.query.matrix import Batch

_CANDIDATES, _FEWEST_IN_A_GROUP = 100, 20


def relative_risk(a: Array, exposed: Array, c: Array, others: Array) -> dict[str, Array]:
    """With a of the exposed and c of the others positive. An empty group gives NaN."""
    has_none = (a == 0) | (c == 0) | (a == exposed) | (c == others)
    half = np.where((exposed == 0) | (others == 0), np.nan, 0.5 * has_none)
    a, exposed, c, others = a + half, exposed + 2 * half, c + half, others + 2 * half
    ratio = a / exposed / (c / others)
    reach = np.exp(ndtri(0.975) * np.sqrt(1 / a - 1 / exposed + 1 / c - 1 / others))
    return {"relative_risk": ratio, "low": ratio / reach, "high": ratio * reach}


def pathway_factors(explanation: pl.DataFrame, by: str) -> pl.DataFrame:
    """The codes that are highest before the last window, and those highest in it."""
    is_last = pl.col("window") == explanation["window"][0]
    period = pl.when(is_last).then(pl.lit("last window")).otherwise(pl.lit("recurrent"))
    factors = (
        explanation.with_row_index("places")
        .group_by("block", "code", "description", period.alias("period"), maintain_order=True)
        .agg("places", pl.mean(by))
    )
    return factors.filter(pl.col(by).rank("ordinal", descending=True).over("period") <= _CANDIDATES)


def count_risks(
    factors: pl.DataFrame, empty: Array, batches: Callable[[], Iterator[Batch]]
) -> pl.DataFrame:
    """A factor is the sum of the columns at its `places`. Exposed is above the mean of that.

    `empty` is what each column's absent cells stand for. A missing value is not exposed.
    """
    pairs = factors.select("places").with_row_index().explode("places").drop_nulls()
    cells = np.ones(len(pairs)), (pairs["places"], pairs["index"])
    members = csr_matrix(cells, (len(empty), len(factors)))
    fill = empty[factors["places"].list.first().to_numpy()]

    def amounts(values: csr_matrix) -> Array:
        filled = csr_matrix((np.ones(values.nnz), values.indices, values.indptr), values.shape)
        is_filled, sums = ((own @ members).toarray() for own in (filled, values))
        return np.asarray(np.where(is_filled, sums, fill))

    sums, known, counts = (
        np.zeros(len(factors)),
        np.zeros(len(factors)),
        np.zeros((4, len(factors)), int),
    )
    for own in (amounts(batch.values) for batch in batches()):
        sums, known = sums + np.nansum(own, axis=0), known + (~np.isnan(own)).sum(axis=0)
    mean = sums / known.clip(1)
    for batch in batches():
        exposed, positive = amounts(batch.values) > mean, batch.rows["label"].to_numpy()[:, None]
        counts += np.sum([exposed & positive, exposed, ~exposed & positive, ~exposed], axis=1)
    names = "exposed_cases", "exposed", "other_cases", "others"
    found = {"above": mean, **dict(zip(names, counts, strict=True)), **relative_risk(*counts)}
    table = factors.drop("places").hstack(pl.DataFrame(found).fill_nan(None))
    # Among a handful of exposed the interval is too narrow, and would lead by chance.
    is_sound = pl.min_horizontal("exposed", "others") >= _FEWEST_IN_A_GROUP
    return table.sort(is_sound, "low", descending=True, nulls_last=True, maintain_order=True)
