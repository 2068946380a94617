"""Tests of whether methods really differ.

`scores` has a row for each block (a data set or a fold) and a column for each method, and higher
is better. scipy and statsmodels do what they can. The latter is slow to import, so it loads late.
"""

import warnings
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import polars as pl
from scipy import stats
lazy from statsmodels.stats.anova import AnovaRM
lazy from statsmodels.stats.multitest import multipletests

from ehrscale.kernels.jit import Array

Pair = tuple[int, int]  # Two methods by position, the lower first.
# Bergmann and Hommel's correction tries every partition of the methods, and ten have 115,975.
MOST_FOR_BERGMANN_HOMMEL = 9
_DIGITS = 9  # Scores are rounded to these, because rounding noise would hide ties.


def mean_ranks(scores: Array) -> Array:
    """Rank the methods within each block.

    Args:
        scores: Blocks by methods.

    Returns:
        Each method's mean rank. The highest score ranks 1, and ties share their ranks.
    """
    return np.asarray(stats.rankdata(-scores.round(_DIGITS), axis=1).mean(axis=0))


def wilcoxon(differences: Array) -> tuple[float, float]:
    """Run the two-sided signed-rank test of two methods.

    Args:
        differences: One method's score less the other's, in each block.

    Returns:
        The statistic and p, which is exact unless a difference is 0 or two are tied.
    """
    rounded = differences.round(_DIGITS)
    nonzero = rounded[rounded != 0]
    if not len(nonzero):
        return 0, 1
    is_exact = len(np.unique(np.abs(nonzero))) == len(rounded)
    result = stats.wilcoxon(nonzero, method="exact" if is_exact else "approx", correction=True)
    return float(result.statistic), float(result.pvalue)


def friedman(scores: Array) -> tuple[float, float]:
    """Run Friedman's test of whether any of three or more methods differ.

    Args:
        scores: Blocks by methods.

    Returns:
        Chi squared and p. They are 0 and 1 if the methods tie in every block.
    """
    rounded = scores.round(_DIGITS)
    if (rounded == rounded[:, :1]).all():
        return 0, 1
    result = stats.friedmanchisquare(*rounded.T)
    return float(result.statistic), float(result.pvalue)


def pairwise(ranks: Array, blocks: int) -> dict[Pair, float]:
    """Test each pair of methods, after Friedman's test.

    Args:
        ranks: Each method's mean rank.
        blocks: How many blocks those are means of.

    Returns:
        Each pair's p, by Bergmann and Hommel's correction, or by Holm's for many methods.
    """
    methods = len(ranks)
    standard_error = np.sqrt(methods * (methods + 1) / (6 * blocks))
    raw = {
        (i, j): 2 * stats.norm.sf(abs(ranks[i] - ranks[j]) / standard_error)
        for i, j in combinations(range(methods), 2)
    }
    return _holm(raw) if methods > MOST_FOR_BERGMANN_HOMMEL else _bergmann_hommel(raw, methods)


def overlap_factor(blocks: int, folds: int) -> float:
    """Compute how much more a mean varies when folds share training rows (Nadeau and Bengio).

    Args:
        blocks: The folds of all repeats.
        folds: Those of one repeat.

    Returns:
        The factor on the variance that independent folds would give.
    """
    return 1 + blocks / (folds - 1)


def corrected_t(scores: Array, folds: int) -> tuple[float, dict[Pair, float]]:
    """Run a paired t test on each pair of methods, with the variance of overlapping folds.

    Args:
        scores: With a row for each fold of each repeat.
        folds: How many one repeat has.

    Returns:
        The greatest t of any pair, and each pair's p after Holm's correction.
    """
    blocks, methods = scores.shape
    pairs = list(combinations(range(methods), 2))
    differences = np.array([scores[:, i] - scores[:, j] for i, j in pairs]).round(_DIGITS)
    variance = differences.var(axis=1, ddof=1) / blocks * overlap_factor(blocks, folds)
    t = np.abs(differences.mean(axis=1)) / np.maximum(np.sqrt(variance), 10.0**-_DIGITS)
    raw = dict(zip(pairs, 2 * stats.t.sf(t, blocks - 1), strict=True))
    return float(t.max()), _holm(raw)


def repeated_measures(
    table: pl.DataFrame, factors: Sequence[str], overlap: float = 1
) -> pl.DataFrame:
    """Run a repeated-measures ANOVA of the factors and their interactions.

    Args:
        table: A `score` for each `block` and each combination of the factors' levels.
        factors: The columns that hold the levels.
        overlap: What F is divided by. Give `overlap_factor` if the blocks are folds.

    Returns:
        A row for each `effect`, with `f`, `df`, `error_df` and `p`. F and p are null for the
        effects of a factor that changes no score.
    """
    # statsmodels evaluates a formula made of the names, so it never gets the user's.
    factor_of = {f"f{number}": factor for number, factor in enumerate(factors)}
    aliases = list(factor_of)
    levels = [pl.col(factor).alias(alias) for alias, factor in factor_of.items()]
    frame = table.select("block", "score", *levels).to_pandas()
    with warnings.catch_warnings(action="ignore"):  # It warns of scores that do not vary.
        anova = AnovaRM(frame, "score", "block", aliases).fit().anova_table
    effects = [row.split(":") for row in anova.index]
    f = anova["F Value"].to_numpy() / overlap
    df = anova["Num DF"].to_numpy()
    error_df = anova["Den DF"].to_numpy()
    # A factor that changes nothing has an F of 0 over 0, which rounding turns into any number.
    for alias in aliases:
        others = [other for other in aliases if other != alias]
        scores = frame.groupby(["block", *others])["score"]
        if (scores.max() - scores.min()).round(_DIGITS).max() == 0:
            f[[alias in effect for effect in effects]] = np.nan
    return pl.DataFrame(
        {
            "effect": [" by ".join(factor_of[alias] for alias in effect) for effect in effects],
            "f": f,
            "df": df.astype(int),
            "error_df": error_df.astype(int),
            "p": stats.f.sf(f, df, error_df),
        }
    ).fill_nan(None)


def _holm(raw: dict[Pair, float]) -> dict[Pair, float]:
    _, adjusted, *_ = multipletests(list(raw.values()), method="holm")
    return dict(zip(raw, map(float, adjusted), strict=True))


def _bergmann_hommel(raw: dict[Pair, float], methods: int) -> dict[Pair, float]:
    """A pair's p is the greatest Bonferroni bound of any exhaustive set that holds it.

    An exhaustive set is the pairs that can all be equal while all others differ. Those are the
    pairs within the groups of one partition of the methods.
    """
    adjusted = dict.fromkeys(raw, 0.0)
    for partition in _partitions(list(range(methods))):
        equal_pairs = [pair for group in partition for pair in combinations(group, 2)]
        least_p = min((raw[pair] for pair in equal_pairs), default=0)
        bound = float(min(len(equal_pairs) * least_p, 1))
        for pair in equal_pairs:
            adjusted[pair] = max(adjusted[pair], bound)
    return adjusted


def _partitions(items: list[int]) -> Iterator[list[list[int]]]:
    """Every way to divide the items into groups."""
    if not items:
        yield []
        return
    *earlier, last = items
    for groups in _partitions(earlier):
        yield [*groups, [last]]
        for i, group in enumerate(groups):
            yield [*groups[:i], [*group, last], *groups[i + 1 :]]
