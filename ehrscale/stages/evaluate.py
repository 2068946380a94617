"""Evaluating a model on the held-out rows, beside what it has to beat."""

from collections.abc import Mapping, Sequence
from functools import partial

import polars as pl

from ehrscale.evaluation.alerts import count_alerts, is_monitoring
from ehrscale.evaluation.comparators import ELAPSED, Comparator
from ehrscale.evaluation.leakage import find_leaking_columns
from ehrscale.evaluation.metrics import (
    Replicates,
    bootstrap_metrics,
    class_counts,
    resamples_for,
    to_evaluation,
)
from ehrscale.kernels.jit import Array
from ehrscale.models.predictor import Predictor
from ehrscale.models.scorer import Scorer
from ehrscale.models.spec import learner_of
from ehrscale.models.targets import BooleanTarget, target_for
from ehrscale.stages.context import Context
from ehrscale.stages.examples import Examples, LabelledRows, Role, Scored
from ehrscale.stages.shortcuts import shortcuts_held_out
from ehrscale.stages.train import training_inputs
from ehrscale.store.events import StoredEvents
from ehrscale.store.keys import reuse_key
from ehrscale.store.matrix import FeatureBatch, StoredMatrix
from ehrscale.store.records import BlockRecord, CohortRecord, EventsRecord
from ehrscale.store.results import Evaluation, ModelRecord
from ehrscale.store.rows import row_partitions

# A sample of features has about so many cells, within these numbers of rows.
_SAMPLED_CELLS = 2_000_000
_FEWEST_SAMPLED_ROWS = 1000
_MOST_SAMPLED_ROWS = 20_000
_TRAINING_ROWS_FOR_A_COMPARATOR = 1_000_000


def examples_for(
    context: Context, model: ModelRecord, cohort: CohortRecord, blocks: Mapping[str, BlockRecord]
) -> Examples:
    """Gather a cohort's labelled rows with the stored features that a model reads.

    Args:
        context: It gives the store.
        model: Its columns and classes are used.
        cohort: With labels of the model's type.
        blocks: The cohort's stored features.

    Returns:
        The examples, in which each row's role is its split.
    """
    parts = context.backend.parts
    columns = parts.read_frame(model.columns)
    target = target_for(model.label_type, model.classes)
    matrix = StoredMatrix(parts, blocks, columns)
    return Examples(LabelledRows(parts, row_partitions(cohort)), matrix, columns, target)


def evaluate_held_out(
    context: Context,
    model: ModelRecord,
    events: EventsRecord,
    cohort: CohortRecord,
    blocks: Mapping[str, BlockRecord],
    comparators: Sequence[str],
) -> Evaluation:
    """Score the held-out rows and evaluate that, unless the result is stored already.

    Args:
        context: The store and the cluster.
        model: Trained on this cohort, or fitted elsewhere.
        events: Where the shortcuts are measured.
        cohort: With labels of the model's type.
        blocks: The cohort's stored features.
        comparators: The attributes that hold existing scores.

    Returns:
        The metrics and the shortcuts. For a risk, also the comparators, alerts and leakage.
    """

    def compute() -> Evaluation:
        examples = examples_for(context, model, cohort, blocks)
        evaluate = partial(_evaluate, examples, model, comparators)
        step = "scoring held-out rows"
        evaluation, replicates = examples.scored(context.cluster, step, model, "held_out", evaluate)
        shortcuts = shortcuts_held_out(context, events, cohort, examples.target, replicates)
        return evaluation.model_copy(update={"shortcuts": shortcuts})

    data = StoredEvents.of(context.backend.parts, events).content, training_inputs(cohort, blocks)
    learners = learner_of(model.spec["kind"]).loading_classes(model.spec)
    key = reuse_key(evaluate_held_out, model, learners, comparators, data)
    return context.backend.receipts.once(key, Evaluation, compute)


def find_comparators(
    examples: Examples, model: ModelRecord, names: Sequence[str], rows: pl.DataFrame
) -> dict[str, Comparator]:
    """Make the comparators of a model that predicts a risk. Other models have none.

    Args:
        examples: Their training rows fit each comparator.
        model: Elapsed time alerts as often as it does.
        names: The attributes that hold existing scores.
        rows: The held-out rows.

    Returns:
        The named ones, and then elapsed time if the rows are repeated predictions in stays.
    """
    if not examples.target.predicts_risk:
        return {}
    monitors_stays = is_monitoring(rows)
    if not (names or monitors_stays):
        return {}
    by_partition = examples.labelled.first("train", _TRAINING_ROWS_FOR_A_COMPARATOR)
    training = pl.concat(partition_rows for _, partition_rows in by_partition)
    comparators = {name: Comparator.of_attribute(name, training, rows) for name in names}
    sample = _sample(examples, "train") if monitors_stays else None
    if sample:
        scores = Scorer(examples.labelled.parts, model, threads=1).scores(sample.values)
        alert_share = float((scores >= model.threshold).mean())
        comparators[ELAPSED] = Comparator.of_elapsed_time(training, rows, alert_share)
    return comparators


def find_leakage(examples: Examples) -> dict[str, float]:
    """Find the columns that nearly decide a boolean label in a sample of the training rows.

    Args:
        examples: Only the model's columns are searched.

    Returns:
        The AUROC that each has alone, by name. Empty for other labels.
    """
    if not examples.target.predicts_risk:
        return {}
    sample = _sample(examples, "train")
    if not sample:
        return {}
    return find_leaking_columns(sample.values, examples.columns, sample.rows["label"].to_numpy())


def find_facts(examples: Examples, model: ModelRecord) -> dict[str, float]:
    """Ask a model for what it reports about itself.

    Args:
        examples: The model sees a sample of their held-out rows.
        model: Of any learner.

    Returns:
        What its `Predictor.facts` gives, which for most learners is nothing.
    """
    predictor = Scorer(examples.labelled.parts, model, threads=1).predictor
    if type(predictor).facts is Predictor.facts:  # It reports nothing, so spare the sample.
        return {}
    sample = _sample(examples, "held_out")
    if not sample:
        return {}
    return predictor.facts(sample.values, examples.target.encode(sample.rows["label"]))


def _evaluate(
    examples: Examples, model: ModelRecord, comparator_names: Sequence[str], scored: Scored
) -> tuple[Evaluation, Replicates]:
    """All of the evaluation but the shortcuts, and the replicates that those are set against."""
    rows, scores = scored
    target = examples.target
    replicates = bootstrap_metrics(target, rows, scores, model.threshold, resamples_for(len(rows)))
    evaluation = to_evaluation(replicates, len(rows), class_counts(target, rows))
    if not target.predicts_risk:
        return evaluation, replicates
    monitors_stays = is_monitoring(rows)
    comparators = {
        name: _evaluate_comparator(comparator, rows, scores, model.threshold, monitors_stays)
        for name, comparator in find_comparators(examples, model, comparator_names, rows).items()
    }
    additions = {
        "alerts": count_alerts(rows, scores >= model.threshold) if monitors_stays else None,
        "comparators": comparators,
        "giveaways": find_leakage(examples),
        "facts": find_facts(examples, model),
    }
    return evaluation.model_copy(update=additions), replicates


def _evaluate_comparator(
    comparator: Comparator,
    rows: pl.DataFrame,
    model_scores: Array,
    model_threshold: float,
    monitors_stays: bool,
) -> Evaluation:
    """A comparator's metrics, and the model's gain over it, on the rows that have both."""
    resamples = resamples_for(len(rows))
    shared_rows = rows.filter(comparator.has_score)
    shared_scores = model_scores[comparator.has_score]
    model = bootstrap_metrics(
        BooleanTarget(), shared_rows, shared_scores, model_threshold, resamples
    )
    replicates = comparator.bootstrap_metrics(rows, resamples)
    for metric in ("auroc", "auprc"):
        replicates[f"{metric}_gain"] = model[metric] - replicates[metric]
    evaluation = to_evaluation(replicates, len(shared_rows), {})
    if not monitors_stays:
        return evaluation
    alerts = count_alerts(shared_rows, comparator.scores >= comparator.threshold)
    return evaluation.model_copy(update={"alerts": alerts})


def _sample(examples: Examples, role: Role) -> FeatureBatch | None:
    """Some rows with their features, few enough to hold in memory. None if the role has none."""
    cells_per_row = max(float(examples.columns["prevalence"].sum()), 1)
    count = int(min(max(_SAMPLED_CELLS / cells_per_row, _FEWEST_SAMPLED_ROWS), _MOST_SAMPLED_ROWS))
    return next(examples.matrix.batches(examples.labelled.sample(role, count), count), None)
