"""Measuring each row's shortcuts in the events, and evaluating them as a model is evaluated.

`ehrscale.evaluation.shortcuts` says what they are. Each partition measures its own rows, and one
task then evaluates all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.arrays import integers
from ehrscale.core.subjects import Subjects, subject_draws, subject_hashes
from ehrscale.core.terms import LabelType
from ehrscale.evaluation.metrics import Replicates, mean_over_folds, resamples_for, to_evaluation
from ehrscale.evaluation.shortcuts import CALENDAR, EVENTS, HISTORY, SHORTCUTS, bootstrap_shortcut
from ehrscale.kernels.timeline import count_known
from ehrscale.models.targets import Target, target_for
from ehrscale.stages.context import Context
from ehrscale.stages.folds import FoldAssignment
from ehrscale.store.events import StoredEvents
from ehrscale.store.keys import reuse_key
from ehrscale.store.parts import Parts
from ehrscale.store.records import CohortRecord, EventsRecord, Record
from ehrscale.store.results import Evaluation
from ehrscale.store.rows import row_partition

_MOST_TRAINING_ROWS = 100_000  # Plenty for the means of twenty bins.
_SEED = 2**41  # No split, fold or resample takes it.
_COLUMNS = ["subject_id", "prediction_time", "label"]


class _ShortcutsReceipt(Record):
    shortcuts: dict[str, Evaluation]


@dataclass(frozen=True)
class _TrainTestRows:
    training: pl.DataFrame
    test: pl.DataFrame


def shortcuts_held_out(
    context: Context, events: EventsRecord, cohort: CohortRecord, target: Target, model: Replicates
) -> dict[str, Evaluation]:
    """Evaluate each shortcut on the held-out rows.

    Args:
        context: The store and the cluster.
        events: Where the shortcuts are measured.
        cohort: Its training rows fit each shortcut.
        target: What the model predicts.
        model: The model's metrics on the same held-out rows.

    Returns:
        By shortcut, the target's unitless metric and the model's `gain` in it. Empty if there
        are too few rows.
    """
    training_share = _MOST_TRAINING_ROWS / max(cohort.splits["train"].labelled, 1)
    measure = partial(_measure_splits, context.backend.parts, events, cohort, training_share)
    evaluate = partial(_evaluate_held_out, target, model)
    partitions = range(len(cohort.parts))
    _, shortcuts = context.cluster.map_and_merge(None, measure, partitions, pl.concat, evaluate)
    return dict(shortcuts)


def shortcuts_in_folds(
    context: Context, events: EventsRecord, cohort: CohortRecord, folds: FoldAssignment
) -> dict[str, Evaluation]:
    """Evaluate each shortcut in the folds of a study's first repeat.

    Args:
        context: The store and the cluster.
        events: Where the shortcuts are measured.
        cohort: With labels.
        folds: For each of them, the other folds fit the shortcuts.

    Returns:
        By shortcut, the mean of the target's unitless metric. Empty if a fold has no rows.
    """

    def compute() -> _ShortcutsReceipt:
        assert cohort.label_type
        measure = partial(_measure_folds, context.backend.parts, events, cohort, folds)
        evaluate = partial(_evaluate_folds, cohort.label_type)
        partitions = range(len(cohort.parts))
        _, shortcuts = context.cluster.map_and_merge(None, measure, partitions, pl.concat, evaluate)
        return _ShortcutsReceipt(shortcuts=shortcuts)

    content = StoredEvents.of(context.backend.parts, events).content
    key = reuse_key(shortcuts_in_folds, content, cohort.parts, cohort.deltas, folds.parts)
    return context.backend.receipts.once(key, _ShortcutsReceipt, compute).shortcuts


def _measure_splits(
    parts: Parts, events: EventsRecord, cohort: CohortRecord, training_share: float, partition: int
) -> tuple[None, pl.DataFrame]:
    """Measure the held-out rows, and those of a share of the training subjects."""
    stored = row_partition(cohort, partition)
    rows = stored.read(parts).select(*_COLUMNS, "split")
    is_drawn = pl.Series(subject_draws(rows["subject_id"], _SEED) < training_share)
    rows = rows.filter((rows["split"] == "held_out") | ((rows["split"] == "train") & is_drawn))
    return None, _with_shortcuts(parts, events, stored.subjects, rows.drop_nulls("label"))


def _measure_folds(
    parts: Parts, events: EventsRecord, cohort: CohortRecord, folds: FoldAssignment, partition: int
) -> tuple[None, pl.DataFrame]:
    """Measure the rows that are in a fold of the first repeat."""
    stored = row_partition(cohort, partition)
    rows = stored.read(parts).select(_COLUMNS)
    rows = rows.with_columns(fold=parts.read_frame(folds.parts[partition]).to_series(0))
    return None, _with_shortcuts(parts, events, stored.subjects, rows.drop_nulls("fold"))


def _with_shortcuts(
    parts: Parts, record: EventsRecord, of_partition: Subjects, rows: pl.DataFrame
) -> pl.DataFrame:
    """The rows with a column for each shortcut, in place of `prediction_time`."""
    subjects = of_partition.only(subject_hashes(rows["subject_id"]))
    timeline = Timeline(StoredEvents.of(parts, record).of_subjects(subjects).read(text=False), {})
    shortcuts = timeline.as_it_stood(timeline.subjects_and_times(rows), _shortcuts)
    return rows.drop("prediction_time").hstack(shortcuts)


def _shortcuts(timeline: Timeline, rows: pl.DataFrame) -> pl.DataFrame:
    events, times = timeline.clinical, integers(rows, "time")
    counts, first_times = count_known(
        events.edges, events.time, events.known, integers(rows, "subject"), times
    )
    shortcuts = {CALENDAR: times, HISTORY: np.maximum(times - first_times, 0), EVENTS: counts}
    return pl.DataFrame(shortcuts).cast(pl.Float64)


def _evaluate_held_out(
    target: Target, model: Replicates, rows: pl.DataFrame
) -> dict[str, Evaluation]:
    training = rows.filter(split="train")
    held_out = rows.filter(split="held_out")
    if len(training) >= min(len(held_out), _MOST_TRAINING_ROWS) / 10:
        return _evaluate(target, [_TrainTestRows(training, held_out)], model)
    # Where a fit is applied to other data, nearly all rows are held out. So each half of them
    # fits the shortcuts for the other.
    is_first = pl.Series(subject_draws(held_out["subject_id"], _SEED) < 0.5)
    first = held_out.filter(is_first)
    second = held_out.filter(~is_first)
    return _evaluate(target, [_TrainTestRows(first, second), _TrainTestRows(second, first)], model)


def _evaluate_folds(label_type: LabelType, rows: pl.DataFrame) -> dict[str, Evaluation]:
    target = target_for(label_type)
    if target.is_categorical:
        target = target_for(label_type, rows["label"].unique().sort().to_list())
    folds = [
        _TrainTestRows(rows.filter(pl.col("fold") != fold), rows.filter(fold=fold))
        for fold in rows["fold"].unique().sort()
    ]
    return _evaluate(target, folds, model=None)


def _evaluate(
    target: Target, folds: Sequence[_TrainTestRows], model: Replicates | None
) -> dict[str, Evaluation]:
    """Each shortcut's mean over the folds, and the gain over it of any model."""
    if any(fold.training.is_empty() or fold.test.is_empty() for fold in folds):
        return {}
    rows = sum(len(fold.test) for fold in folds)
    resamples = resamples_for(rows)
    metric = target.unitless_metric
    evaluations = {}
    for name in SHORTCUTS:
        means = mean_over_folds(
            [
                bootstrap_shortcut(target, name, fold.training, fold.test, resamples)
                for fold in folds
            ]
        )
        if model:
            with np.errstate(invalid="ignore"):  # Where both are undefined, so is the gain.
                means["gain"] = model[metric] - means[metric]
        evaluations[name] = to_evaluation(means, rows, {})
    return evaluations
