"""Is the difference real? Tests on a table of blocks (data sets or folds) by methods."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import polars as pl
from scipy import stats

from ehrscale.kernels.jit import Array

Pair = tuple[int, int]
# Ten methods have 115,975 partitions. Beyond these, Holm's correction takes over.
MOST_FOR_BERGMANN_HOMMEL = 9
_DIGITS = 9  # Rounding noise would hide ties.


def mean_ranks(scores: Array) -> Array:
    """The highest score of a block ranks 1."""
    return np.asarray(stats.rankdata(-scores.round(_DIGITS), axis=1).mean(axis=0))


def wilcoxon(differences: Array) -> tuple[float, float]:
    """The two-sided statistic and p: exact, unless a difference is 0 or two are tied."""
    rounded = differences.round(_DIGITS)
    kept = rounded[rounded != 0]
    if not len(kept):
        return 0, 1
    is_exact = len(np.unique(np.abs(kept))) == len(rounded)
    found = stats.wilcoxon(kept, method="exact" if is_exact else "approx", correction=True)
    return float(found.statistic), float(found.pvalue)


def friedman(scores: Array) -> tuple[float, float]:
    rounded = scores.round(_DIGITS)
    if (rounded == rounded[:, :1]).all():
        return 0, 1
    found = stats.friedmanchisquare(*rounded.T)
    return float(found.statistic), float(found.pvalue)


def pairwise(ranks: Array, blocks: int) -> dict[Pair, float]:
    """Each pair's p, by Bergmann and Hommel's correction."""
    k = len(ranks)
    error = np.sqrt(k * (k + 1) / (6 * blocks))
    pairs = list(combinations(range(k), 2))
    raw = {(i, j): 2 * stats.norm.sf(abs(ranks[i] - ranks[j]) / error) for i, j in pairs}
    if k > MOST_FOR_BERGMANN_HOMMEL:
        from statsmodels.stats.multitest import multipletests

        return dict(zip(pairs, multipletests(list(raw.values()), method="holm")[1], strict=True))
    adjusted = dict.fromkeys(pairs, 0.0)
    for partition in _partitions(list(range(k))):
        # The hypotheses that can all be true while all others are false.
        together = [pair for block in partition for pair in combinations(block, 2)]
        bound = min(len(together) * min((raw[pair] for pair in together), default=0), 1)
        adjusted |= {pair: max(adjusted[pair], float(bound)) for pair in together}
    return adjusted


def overlap_factor(blocks: int, folds: int) -> float:
    """How much more a mean varies over folds that share training rows (Nadeau and Bengio)."""
    return 1 + blocks / (folds - 1)


def corrected_t(scores: Array, folds: int) -> tuple[float, dict[Pair, float]]:
    """The greatest t over the pairs of methods, and each pair's p after Holm's correction."""
    from statsmodels.stats.multitest import multipletests

    blocks, methods = scores.shape
    pairs = list(combinations(range(methods), 2))
    differences = np.array([scores[:, i] - scores[:, j] for i, j in pairs]).round(_DIGITS)
    variance = differences.var(axis=1, ddof=1) / blocks * overlap_factor(blocks, folds)
    t = np.abs(differences.mean(axis=1)) / np.maximum(np.sqrt(variance), 10.0**-_DIGITS)
    adjusted = multipletests(2 * stats.t.sf(t, blocks - 1), method="holm")[1]
    return float(t.max()), dict(zip(pairs, map(float, adjusted), strict=True))


def repeated_measures(
    table: pl.DataFrame, factors: Sequence[str], overlap: float = 1
) -> pl.DataFrame:
    """ANOVA of `score` over `block`, for each factor and interaction. F is divided by `overlap`."""
    from statsmodels.stats.anova import AnovaRM

    # It builds a formula from the names, and users' names must stay text.
    names = {f"f{number}": factor for number, factor in enumerate(factors)}
    frame = table.select("block", "score", **{n: pl.col(f) for n, f in names.items()}).to_pandas()
    with warnings.catch_warnings(action="ignore"):  # Of scores that do not vary.
        found = AnovaRM(frame, "score", "block", list(names)).fit().anova_table
    found["F Value"] /= overlap
    found["Pr > F"] = stats.f.sf(found["F Value"], found["Num DF"], found["Den DF"])
    # A factor that changes nothing has an F of 0 over 0, which rounding turns into any number.
    for name in names:
        others = frame.groupby(["block", *(other for other in names if other != name)])["score"]
        if (others.max() - others.min()).round(_DIGITS).max() == 0:
            found.loc[[name in row.split(":") for row in found.index], ["F Value", "Pr > F"]] = (
                np.nan
            )
    return pl.DataFrame(
        {
            "effect": [" by ".join(names[n] for n in row.split(":")) for row in found.index],
            "f": found["F Value"].to_numpy(),
            "df": found["Num DF"].to_numpy().astype(int),
            "error_df": found["Den DF"].to_numpy().astype(int),
            "p": found["Pr > F"].to_numpy(),
        }
    ).fill_nan(None)


def _partitions(items: list[int]) -> Iterator[list[list[int]]]:
    if not items:
        yield []
        return
    for rest in _partitions(items[:-1]):
        yield [*rest, items[-1:]]
        for place, block in enumerate(rest):
            yield [*rest[:place], block + items[-1:], *rest[place + 1 :]]
