"""Measuring each row's shortcuts in the events, and judging them as a model is judged."""

import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl

from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.arrays import filled
from ehrscale.core.subjects import subject_draws
from ehrscale.evaluation.metrics import Replicates, resamples_for, summarised
from ehrscale.evaluation.shortcuts import CALENDAR, EVENTS, HISTORY, SHORTCUTS, replicate_shortcut
from ehrscale.kernels.timeline import count_known
from ehrscale.models.targets import Target, target_for
from ehrscale.stages.context import Context
from ehrscale.stages.folds import Dealt
from ehrscale.store.keys import reuse_key
from ehrscale.store.layout import read_events
from ehrscale.store.manifest import (
    CohortRecord,
    Evaluation,
    EventPartition,
    EventsRecord,
    Part,
    Record,
)
from ehrscale.store.parts import Parts

_MOST_TRAINING_ROWS = 500_000
_SEED = 2**41  # No split, fold or resample takes it.
# Rows to learn from, and rows to judge on.
Trial = tuple[pl.DataFrame, pl.DataFrame]


class _Judged(Record):
    shortcuts: dict[str, Evaluation]


def shortcuts_held_out(
    context: Context, events: EventsRecord, cohort: CohortRecord, target: Target, model: Replicates
) -> dict[str, Evaluation]:
    """Each shortcut on the held-out rows, with the gain of a model that has these replicates."""
    share = _MOST_TRAINING_ROWS / max(cohort.splits["train"].labelled, 1)
    measure = partial(_measure_splits, context.backend.parts, share)
    jobs = list(zip(events.partitions, cohort.parts, strict=True))
    judge = partial(_judge_held_out, target, model)
    judged: dict[str, Evaluation] = context.cluster.map_and_merge(
        "", measure, jobs, pl.concat, judge
    )[1]
    return judged


def shortcuts_in_folds(
    context: Context, events: EventsRecord, cohort: CohortRecord, dealt: Dealt
) -> dict[str, Evaluation]:
    """Each shortcut's mean over the folds of a study's first repeat."""

    def compute() -> _Judged:
        measure = partial(_measure_folds, context.backend.parts)
        jobs = list(zip(events.partitions, cohort.parts, dealt.parts, strict=True))
        judge = partial(_judge_folds, cohort)
        return _Judged(
            shortcuts=context.cluster.map_and_merge("", measure, jobs, pl.concat, judge)[1]
        )

    key = reuse_key(shortcuts_in_folds, events.partitions, cohort.parts, dealt.parts)
    return context.backend.receipts.once(key, _Judged, compute).shortcuts


def _measure_splits(
    parts: Parts, training_share: float, job: tuple[EventPartition, Part]
) -> tuple[None, pl.DataFrame]:
    rows = parts.read_frame(job[1], ["subject_id", "prediction_time", "label", "split"])
    is_drawn = pl.Series(subject_draws(rows["subject_id"], _SEED) < training_share)
    rows = rows.filter((rows["split"] == "held_out") | ((rows["split"] == "train") & is_drawn))
    return None, _measured(parts, job[0], rows.drop_nulls("label"))


def _measure_folds(
    parts: Parts, job: tuple[EventPartition, Part, Part]
) -> tuple[None, pl.DataFrame]:
    rows = parts.read_frame(job[1], ["subject_id", "prediction_time", "label"])
    rows = rows.with_columns(fold=parts.read_frame(job[2]).to_series())
    return None, _measured(parts, job[0], rows.drop_nulls("fold"))


def _measured(parts: Parts, partition: EventPartition, rows: pl.DataFrame) -> pl.DataFrame:
    timeline = Timeline(partial(read_events, parts, partition), {})
    events, time = timeline.clinical, filled(rows["prediction_time"], 0).copy()
    subject = timeline.subjects_of(rows["subject_id"])
    counts, firsts = count_known(events.edges, events.time, events.known, subject, time)
    measures = {CALENDAR: time, HISTORY: np.maximum(time - firsts, 0), EVENTS: counts}
    return rows.drop("prediction_time").with_columns(
        pl.Series(name, values, pl.Float64) for name, values in measures.items()
    )


def _judge_held_out(target: Target, model: Replicates, rows: pl.DataFrame) -> dict[str, Evaluation]:
    training, held_out = rows.filter(split="train"), rows.filter(split="held_out")
    trials = [(training, held_out)]
    if len(training) < len(held_out) / 10:  # As when a fit is applied elsewhere.
        is_first = pl.Series(subject_draws(held_out["subject_id"], _SEED) < 0.5)
        first, second = held_out.filter(is_first), held_out.filter(~is_first)
        trials = [(first, second), (second, first)]
    return _judged(target, trials, model)


def _judge_folds(cohort: CohortRecord, rows: pl.DataFrame) -> dict[str, Evaluation]:
    assert cohort.label_type
    classes = rows["label"].unique().sort().to_list() if cohort.label_type == "class" else []
    trials = [
        (rows.filter(pl.col("fold") != fold), rows.filter(fold=fold))
        for fold in rows["fold"].unique().sort()
    ]
    return _judged(target_for(cohort.label_type, classes), trials, {})


def _judged(target: Target, trials: Sequence[Trial], model: Replicates) -> dict[str, Evaluation]:
    if not all(len(rows) for trial in trials for rows in trial):
        return {}
    count, judged = sum(len(rows) for _, rows in trials), {}
    for name in SHORTCUTS:
        each = [replicate_shortcut(target, name, *t, resamples_for(count)) for t in trials]
        (metric,) = each[0]
        with warnings.catch_warnings(action="ignore"):  # NumPy's, where no trial has both labels.
            found = {metric: np.nanmean([own[metric] for own in each], axis=0)}
        if model:
            found["gain"] = model[metric] - found[metric]
        judged[name] = summarised(found, count, {})
    return judged
