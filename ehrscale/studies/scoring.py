"""From each fold's predictions to a study's results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from ehrscale.core.schema import ROW_KEYS
from ehrscale.evaluation.alerts import count_alerts, is_monitoring
from ehrscale.evaluation.metrics import (
    Replicates,
    as_higher_is_better,
    bootstrap_metrics,
    mean_over_folds,
    resamples_for,
    to_evaluation,
    without_risk_metrics,
)
from ehrscale.models.targets import Target
from ehrscale.stages.context import Context
from ehrscale.store.parts import Parts
from ehrscale.store.records import Part
from ehrscale.store.results import Alerts, StudyResult


@dataclass(frozen=True)
class FoldPredictions:
    """What a candidate or a comparator predicted for the rows of one fold.

    Attributes:
        repeat: Counts from 0.
        number: The fold's, from 0 within the repeat.
        part: The rows, with `score`, `threshold` and `is_risk`.
        target: With the classes that this fold's model learned.
        facts: Numbers about that model and its features.
    """

    repeat: int
    number: int
    part: Part
    target: Target
    facts: dict[str, float]


@dataclass(frozen=True)
class Entry:
    """A candidate or a comparator on one data set.

    Attributes:
        dataset: The levels of `across`, in words.
        name: The levels of `grid` in words, or the comparator's name.
        folds: By repeat, and then by number.
        levels: By factor. A comparator has none.
        leakage: Columns that nearly decide the label, with the AUROC that each has alone.
        is_partial: Whether it is a comparator that only some rows have.
    """

    dataset: str
    name: str
    folds: list[FoldPredictions]
    levels: dict[str, str] = field(default_factory=dict)
    leakage: dict[str, float] = field(default_factory=dict)
    is_partial: bool = False

    @property
    def rows(self) -> int:
        """How many predictions it has over all repeats."""
        return sum(fold.part.rows for fold in self.folds)


@dataclass(frozen=True)
class _ScoredEntry:
    entry: Entry
    means: Replicates
    fold_metrics: list[dict[str, Any]]  # Its rows of the study's table of folds.
    alerts: Alerts | None


def score_entries(
    context: Context, entries: Sequence[Entry], metric: str
) -> tuple[list[StudyResult], Part]:
    """Compute each entry's metrics as means over its folds.

    All entries share their resamples, so the difference from the best one has an interval.

    Args:
        context: The store and the cluster.
        entries: The candidates and comparators of all data sets.
        metric: What chooses the best entry of each data set.

    Returns:
        A result for each entry, in order, and the stored table of each fold's metrics.
    """
    parts = context.backend.parts
    score = partial(_score, parts, resamples_for(max(entry.rows for entry in entries)))
    scored_entries = context.cluster.map("scoring", score, entries)
    results = []
    for scored in scored_entries:
        best = _best_on(scored.entry.dataset, scored_entries, metric)
        if scored.entry.is_partial:
            best = context.cluster.call(None, partial(score, best.entry, within=scored.entry))
        results.append(_result(scored, best, metric))
    rows = [row for scored in scored_entries for row in scored.fold_metrics]
    table = pl.DataFrame(rows, infer_schema_length=None).fill_nan(None)
    return results, parts.write_frame("scores", table)


def _best_on(dataset: str, scored_entries: Sequence[_ScoredEntry], metric: str) -> _ScoredEntry:
    """The best of the entries that have all of a data set's rows. Of equals, it is the first."""

    def quality(scored: _ScoredEntry) -> float:
        value = float(as_higher_is_better(metric, scored.means[metric])[0])
        return -np.inf if np.isnan(value) else value

    rivals = [
        scored
        for scored in scored_entries
        if scored.entry.dataset == dataset and not scored.entry.is_partial
    ]
    return max(rivals, key=quality)


def _result(scored: _ScoredEntry, best: _ScoredEntry, metric: str) -> StudyResult:
    entry = scored.entry
    replicates = scored.means | {"behind_best": scored.means[metric] - best.means[metric]}
    rows = sum(fold.part.rows for fold in entry.folds if fold.repeat == 0)
    additions = {"alerts": scored.alerts, "giveaways": entry.leakage}
    mean_facts = {
        name: float(np.mean([fold.facts[name] for fold in entry.folds if name in fold.facts]))
        for name in entry.folds[0].facts
    }
    return StudyResult(
        dataset=entry.dataset,
        candidate=entry.name,
        levels=entry.levels,
        evaluation=to_evaluation(replicates, rows, {}).model_copy(update=additions),
        facts=mean_facts,
        predictions=[fold.part for fold in entry.folds],
        is_partial=entry.is_partial,
    )


def _score(parts: Parts, resamples: int, entry: Entry, within: Entry | None = None) -> _ScoredEntry:
    """Score an entry on all of its rows, or only on those that `within` has too."""
    by_fold = []
    fold_metrics = []
    first_repeat = []
    for position, fold in enumerate(entry.folds):
        rows = parts.read_frame(fold.part)
        if within:
            shared = parts.read_frame(within.folds[position].part)
            rows = rows.join(shared, on=ROW_KEYS, how="semi", maintain_order="left")
        replicates = _replicate_fold(fold.target, rows, resamples)
        by_fold.append(replicates)
        fold_metrics.append(
            {
                "dataset": entry.dataset,
                "candidate": entry.name,
                "repeat": fold.repeat,
                "fold": fold.number,
                "rows": len(rows),
                **{name: float(values[0]) for name, values in replicates.items()},
            }
        )
        if fold.repeat == 0:
            first_repeat.append(rows)
    alerts = _alerts(pl.concat(first_repeat)) if entry.folds[0].target.predicts_risk else None
    return _ScoredEntry(entry, mean_over_folds(by_fold), fold_metrics, alerts)


def _replicate_fold(target: Target, rows: pl.DataFrame, resamples: int) -> Replicates:
    threshold = rows["threshold"][0] if len(rows) else 0
    # With several outputs, a score is stored as a list.
    scores = np.array(rows["score"].to_list()) if target.classes else rows["score"].to_numpy()
    replicates = bootstrap_metrics(target, rows, scores, threshold, resamples)
    return replicates if rows["is_risk"].all() else without_risk_metrics(replicates)


def _alerts(rows: pl.DataFrame) -> Alerts | None:
    """Count alerts, each by its own fold's threshold, if the rows are repeated predictions."""
    if not is_monitoring(rows):
        return None
    return count_alerts(rows, (rows["score"] >= rows["threshold"]).to_numpy())
