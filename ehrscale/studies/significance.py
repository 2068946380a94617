"""Choosing and running the tests of whether a study's candidates really differ."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from ehrscale.evaluation import statistics
from ehrscale.evaluation.metrics import as_higher_is_better
from ehrscale.store.results import StudyRecord

_FOLDS = "folds"
_DATA_SETS = "data sets"


@dataclass(frozen=True)
class Tests:
    """Whether a study's candidates differ in one metric.

    Attributes:
        metric: The one that was tested.
        blocks: How many data sets or folds have a value for every candidate. Statisticians
            call them blocks, and they have nothing to do with features. 0 if there is no test.
        over: What the blocks are: "data sets" if there are several, and otherwise "folds".
        ranks: Each candidate's mean rank over the blocks, best first.
        test: "Corrected t", "Wilcoxon" or "Friedman". None with under two blocks or candidates.
        statistic: That of the test. For t, it is the greatest of any pair.
        p: Of the hypothesis that no candidates differ.
        correction: How the pairs' p values allow for their number. None for a single pair.
        pairs: The corrected p of each pair of candidates.
        anova: A row for each factor and interaction. None unless the grid is complete and has
            a factor that varies.
    """

    metric: str
    blocks: int
    over: str
    ranks: dict[str, float]
    test: str | None = None
    statistic: float | None = None
    p: float | None = None
    correction: str | None = None
    pairs: dict[tuple[str, str], float] = field(default_factory=dict)
    anova: pl.DataFrame | None = None

    def differ(self, a: str, b: str, level: float = 0.05) -> bool:
        """Tell whether two candidates differ significantly.

        Args:
            a: A candidate's name.
            b: Another's. Their order does not matter.
            level: The significance level.

        Returns:
            Whether their corrected p is below `level`. False for a pair that was not tested.
        """
        return self.pairs.get((a, b), self.pairs.get((b, a), 1)) < level


def run_tests(study: StudyRecord, folds: pl.DataFrame, metric: str) -> Tests:
    """Test a study's candidates, and the comparators that all rows have.

    Args:
        study: Its design and results.
        folds: Its table of each fold's metrics.
        metric: A column of that table.

    Returns:
        A corrected t test over folds, or Wilcoxon's or Friedman's test over data sets.
    """
    unranked = [result.candidate for result in study.results if result.is_partial]
    folds = folds.filter(~pl.col("candidate").is_in(unranked))
    over = _DATA_SETS if folds["dataset"].n_unique() > 1 else _FOLDS
    table, names = _complete_blocks(folds, metric, over)
    blocks = table["block"].n_unique()
    if len(names) < 2 or blocks < 2:
        return Tests(metric, 0, over, {})

    ordered = table.sort("block", pl.col("candidate").cast(pl.Enum(names)))
    scores = as_higher_is_better(metric, ordered["score"].to_numpy().reshape(blocks, len(names)))
    ranks = statistics.mean_ranks(scores)
    overlap = 1.0  # Folds share training rows, which inflates F. Data sets do not.
    if over == _FOLDS:
        test = "Corrected t"
        correction = "Holm" if len(names) > 2 else None
        statistic, pairs = statistics.corrected_t(scores, study.folds)
        p = min(pairs.values())
        overlap = statistics.overlap_factor(blocks, study.folds)
    elif len(names) == 2:
        test = "Wilcoxon"
        correction = None
        statistic, p = statistics.wilcoxon(scores[:, 0] - scores[:, 1])
        pairs = {(0, 1): p}
    else:
        test = "Friedman"
        are_few = len(names) <= statistics.MOST_FOR_BERGMANN_HOMMEL
        correction = "Bergmann-Hommel" if are_few else "Holm"
        statistic, p = statistics.friedman(scores)
        pairs = statistics.pairwise(ranks, blocks)

    best_first = np.lexsort((-scores.mean(axis=0), ranks))  # The mean score breaks ties.
    return Tests(
        metric=metric,
        blocks=blocks,
        over=over,
        ranks={names[i]: float(ranks[i]) for i in best_first},
        test=test,
        statistic=statistic,
        p=p,
        correction=correction,
        pairs={(names[i], names[j]): pair_p for (i, j), pair_p in pairs.items()},
        anova=_anova(study, table, overlap),
    )


def _complete_blocks(folds: pl.DataFrame, metric: str, over: str) -> tuple[pl.DataFrame, list[str]]:
    """A `score` for each `block` and `candidate`, and the names of those candidates.

    A candidate that has no score at all is left out, and then any block that some candidate lacks.
    """
    block = pl.col("dataset") if over == _DATA_SETS else pl.format("{} {}", "repeat", "fold")
    table = folds.group_by(block.alias("block"), "candidate", maintain_order=True).agg(
        score=pl.col(metric).mean()
    )
    defined = pl.col("score").count()
    table = table.filter(defined.over("candidate") > 0)
    names = table["candidate"].unique(maintain_order=True).to_list()
    return table.filter(defined.over("block") == len(names)), names


def _anova(study: StudyRecord, table: pl.DataFrame, overlap: float) -> pl.DataFrame | None:
    candidates = [result for result in study.results if result.levels]
    levels = pl.DataFrame(
        [{"candidate": result.candidate} | result.levels for result in candidates]
    )
    factors = [factor for factor in study.factors if levels[factor].n_unique() > 1]
    if not factors:
        return None
    table = table.join(levels.unique(), on="candidate")
    if table["candidate"].n_unique() < levels["candidate"].n_unique():
        return None  # It needs a score for every combination of levels.
    return statistics.repeated_measures(table, factors, overlap)
