"""Judging a model on held-out rows, beside what it has to beat."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl

from ehrscale.evaluation.alerts import count_alerts, is_monitoring
from ehrscale.evaluation.comparators import ELAPSED, Comparator
from ehrscale.evaluation.leakage import find_leaking_columns
from ehrscale.evaluation.metrics import (
    Replicates,
    class_counts,
    replicate,
    resamples_for,
    summarised,
)
from ehrscale.features.matrix import FeatureBatch, StoredMatrix
from ehrscale.models.scorer import Scorer
from ehrscale.models.spec import Predictor, learner_of
from ehrscale.models.targets import target_for
from ehrscale.stages.context import Context
from ehrscale.stages.examples import Examples, Labelled, Role, Scored
from ehrscale.stages.shortcuts import shortcuts_held_out
from ehrscale.stages.train import training_data
from ehrscale.store.keys import reuse_key
from ehrscale.store.manifest import (
    BlockRecord,
    CohortRecord,
    Evaluation,
    EventsRecord,
    ModelRecord,
)

_SAMPLED_ROWS, _SAMPLED_CELLS = 20_000, 2_000_000
_ROWS_FOR_A_COMPARATOR = 1_000_000


def examples_for(
    context: Context, model: ModelRecord, cohort: CohortRecord, blocks: Mapping[str, BlockRecord]
) -> Examples:
    parts = context.backend.parts
    columns = parts.read_frame(model.columns)
    target: Any = target_for(model.label_type, model.classes)
    matrix = StoredMatrix(parts, blocks, columns)
    return Examples(Labelled(parts, cohort.parts), matrix, columns, target)


def evaluate_held_out(
    context: Context,
    model: ModelRecord,
    events: EventsRecord,
    cohort: CohortRecord,
    blocks: Mapping[str, BlockRecord],
    comparators: Sequence[str],
) -> Evaluation:
    def compute() -> Evaluation:
        examples = examples_for(context, model, cohort, blocks)
        judge = partial(_judge, examples, model, comparators)
        step = "scoring held-out rows"
        evaluation, replicates = examples.scored(context.cluster, step, model, "held_out", judge)
        target = target_for(model.label_type, model.classes)
        shortcuts = shortcuts_held_out(context, events, cohort, target, replicates)
        return evaluation.model_copy(update={"shortcuts": shortcuts})

    data = events.partitions, training_data(cohort, blocks)
    key = reuse_key(evaluate_held_out, model, learner_of(model.spec["kind"]), comparators, data)
    return context.backend.receipts.once(key, Evaluation, compute)


def find_comparators(
    examples: Examples, model: ModelRecord, names: Sequence[str], rows: pl.DataFrame
) -> dict[str, Comparator]:
    """The named attributes, and the clock if these held-out rows monitor stays."""
    if model.label_type != "boolean" or not (names or is_monitoring(rows)):
        return {}
    training = pl.concat(r for _, r in examples.labelled.first("train", _ROWS_FOR_A_COMPARATOR))
    found = {name: Comparator.of_attribute(name, training, rows) for name in names}
    if is_monitoring(rows) and (sample := _sample(examples)):
        scores = Scorer(examples.labelled.parts, model, threads=1).scores(sample.values)
        share = float((scores >= model.threshold).mean())
        found[ELAPSED] = Comparator.of_elapsed_time(training, rows, share)
    return found


def _judge(
    examples: Examples, model: ModelRecord, names: Sequence[str], scored: Scored
) -> tuple[Evaluation, Replicates]:
    (rows, scores), target = scored, examples.target
    resamples = resamples_for(len(rows))
    replicates = replicate(target, rows, scores, model.threshold, resamples)
    evaluation = summarised(replicates, len(rows), class_counts(target, rows))
    if target.label_type != "boolean":
        return evaluation, replicates
    monitors, others = is_monitoring(rows), {}
    for name, other in find_comparators(examples, model, names, rows).items():
        shared = rows.filter(other.has_score)
        theirs = other.replicate(rows, resamples)
        ours = replicate(target, shared, scores[other.has_score], model.threshold, resamples)
        gains = {f"{metric}_gain": ours[metric] - theirs[metric] for metric in ("auroc", "auprc")}
        alerts = count_alerts(shared, other.scores >= other.threshold) if monitors else None
        others[name] = summarised(theirs | gains, len(shared), {}).model_copy(
            update={"alerts": alerts}
        )
    alerts = count_alerts(rows, scores >= model.threshold) if monitors else None
    found = {"alerts": alerts, "comparators": others, "giveaways": giveaways_in(examples)}
    found["facts"] = find_facts(examples, model)
    return evaluation.model_copy(update=found), replicates


def giveaways_in(examples: Examples) -> dict[str, float]:
    if examples.target.label_type != "boolean" or not (sample := _sample(examples)):
        return {}
    return find_leaking_columns(sample.values, examples.columns, sample.rows["label"].to_numpy())


def find_facts(examples: Examples, model: ModelRecord) -> dict[str, float]:
    predictor = Scorer(examples.labelled.parts, model, threads=1).predictor
    if type(predictor).facts is Predictor.facts or not (sample := _sample(examples, "held_out")):
        return {}
    return predictor.facts(sample.values, examples.target.encode(sample.rows["label"]))


def _sample(examples: Examples, role: Role = "train") -> FeatureBatch | None:
    fitting = _SAMPLED_CELLS / max(float(examples.columns["prevalence"].sum()), 1)
    count = int(min(max(fitting, 1000), _SAMPLED_ROWS))
    return next(examples.matrix.batches(examples.labelled.sample(role, count), count), None)
