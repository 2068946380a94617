"""Training a model on stored features.

The stage chooses the columns and the tuning rows, searches for settings if asked to, has the
learner train itself, and then calibrates the model and chooses its threshold.
"""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from ehrscale.cluster.base import Cluster
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.terms import LabelType
from ehrscale.evaluation.metrics import as_higher_is_better, bootstrap_metrics
from ehrscale.features.base import family_of
from ehrscale.features.wording import column_in_words
from ehrscale.models.calibration import best_threshold, calibrated, fit_calibration
from ehrscale.models.scorer import Scorer
from ehrscale.models.spec import Learner
from ehrscale.models.targets import Target, target_for
from ehrscale.models.training import Size
from ehrscale.models.tuning import search
from ehrscale.stages.context import Context
from ehrscale.stages.examples import Examples, LabelledRows, Role, Scored
from ehrscale.stages.fit_cache import forget
from ehrscale.stages.trainer import ClusterTrainer, TrainingSplit
from ehrscale.store.keys import reuse_key
from ehrscale.store.matrix import StoredMatrix, read_columns
from ehrscale.store.parts import Parts
from ehrscale.store.records import BlockRecord, CohortRecord, Part, Record
from ehrscale.store.results import LearnedRule, ModelRecord
from ehrscale.store.rows import row_partitions

_STAND_IN_SHARE = 0.15
_FEWEST_TUNING_CASES = 5
# Tuning rows are held in memory. Past both of these limits, a sample of them serves as well.
_MOST_TUNING_CELLS = 20_000_000
_TUNING_ROWS_ALWAYS_ALLOWED = 20_000
_MOST_CLASSES = 200
_ROWS_FOR_A_MEAN_RISK = 5000
_JUST_ABOVE = 1e-6  # A risk that equals the threshold is flagged.
# What a manifest calls the rows on which training stopped.
_STOPPED_ON: dict[Role | None, str | None] = {"tuning": "tuning", "stand_in": "drawn", None: None}


def train(
    context: Context, spec: Learner, cohort: CohortRecord, blocks: Mapping[str, BlockRecord]
) -> ModelRecord:
    """Train a model, or find the one that was trained from the same inputs.

    Args:
        context: The store and the cluster.
        spec: The learner.
        cohort: The rows, with their labels and splits. Held-out rows play no part.
        blocks: Their stored features, by name.

    Returns:
        The stored model.

    Raises:
        DataError: If the labels leave nothing to learn, or too few rows for an option that is set.
        SpecError: If the learner does not suit the labels, the columns or the cohort's size.
    """
    key = reuse_key(train, spec, cohort.group_by, training_inputs(cohort, blocks))
    return context.backend.receipts.once(
        key, ModelRecord, partial(_train, context, spec, cohort, blocks, key)
    )


def require_labels(cohort: CohortRecord, spec: Learner) -> LabelType:
    """Check that a learner can be trained on a cohort, which needs no features.

    Args:
        cohort: The rows.
        spec: The learner.

    Returns:
        The type of the cohort's labels.

    Raises:
        DataError: If no training row has a label.
        SpecError: If the learner cannot learn such labels.
    """
    if cohort.label_type is None or not cohort.splits["train"].labelled:
        raise DataError(
            "No training row has a label, so there is nothing to learn. Check the cohort's "
            "labels and splits, or remove `model`."
        )
    spec.check_labels(cohort.label_type)
    return cohort.label_type


def training_inputs(cohort: CohortRecord, blocks: Mapping[str, BlockRecord]) -> object:
    """List what a model is made from, for a reuse key.

    Args:
        cohort: The rows.
        blocks: Their stored features, by name.

    Returns:
        The parts that it learns from, and the families that put its rules into words.
    """
    return (
        cohort.parts,
        cohort.deltas,
        [
            (block.columns, block.layers, block.parts, type(family_of(block.spec)))
            for block in blocks.values()
        ],
    )


def _train(
    context: Context,
    learner: Learner,
    cohort: CohortRecord,
    blocks: Mapping[str, BlockRecord],
    key: str,
) -> ModelRecord:
    parts = context.backend.parts
    label_type = require_labels(cohort, learner)
    stored_columns = context.cluster.call(None, partial(_choose_columns, learner, parts, blocks))
    columns = parts.read_frame(stored_columns)
    if columns.is_empty() and not learner.gives_rules:
        raise SpecError(
            "No training row sees any event, so the model has no columns. Check the blocks' "
            "codes and windows, and that prediction times lie after the events. Or else no "
            "pattern was kept: lower `support`, or ease `selection`."
        )
    split = _split_rows(context, cohort, label_type, blocks, columns, learner.seed)
    unmet = learner.options_needing_tuning_rows(split.examples.target)
    if unmet and split.tuning_role is None:
        raise DataError(
            f"model.{unmet[0]} needs tuning rows with at least {_FEWEST_TUNING_CASES} of the "
            "rarer outcome, and the cohort has too few. Add subjects, or remove it."
        )
    tuned = {}
    try:
        if learner.tune:
            tuned = search(learner, partial(_score_trial, context, split, stored_columns, key))
        final = learner.model_copy(update=tuned)
        model = _final_model(context.cluster, final, split, stored_columns)
    finally:
        context.cluster.tell_workers(partial(forget, split.stage))
    rules = _rules(parts, model, columns, blocks) if learner.gives_rules else []
    made_up_scores = []
    if learner.runs_users_code:
        made_up_scores = context.cluster.call(None, partial(_made_up_scores, parts, model))
    return model.model_copy(
        update={"tuned": tuned, "rules": rules, "made_up_scores": made_up_scores}
    )


def _made_up_scores(parts: Parts, model: ModelRecord) -> list[float]:
    return Scorer(parts, model, threads=1).made_up_scores()


def _choose_columns(learner: Learner, parts: Parts, blocks: Mapping[str, BlockRecord]) -> Part:
    return parts.write_frame("columns", learner.choose_columns(read_columns(parts, blocks)))


def _split_rows(
    context: Context,
    cohort: CohortRecord,
    label_type: LabelType,
    blocks: Mapping[str, BlockRecord],
    columns: pl.DataFrame,
    seed: int,
) -> TrainingSplit:
    """Give each labelled row its role, and find the rows that can serve for tuning."""
    parts = context.backend.parts
    cells_per_row = max(float(columns["prevalence"].sum()), 1)
    training_rows = max(cohort.splits["train"].labelled, 1)
    positives = cohort.splits["train"].positives
    tuning_rows = max(cohort.splits["tuning"].labelled, 1)
    most_tuning_rows = max(_MOST_TUNING_CELLS / cells_per_row, _TUNING_ROWS_ALWAYS_ALLOWED)
    labelled = LabelledRows(
        parts,
        row_partitions(cohort),
        seed,
        cohort.group_by,
        stand_in_range=(0, min(_STAND_IN_SHARE, most_tuning_rows / training_rows)),
        tuning_share=most_tuning_rows / tuning_rows,
    )
    by_label = target_for(label_type).is_categorical
    counts = labelled.count(context.cluster, by_label=by_label)
    target = _target(label_type, counts)
    tuning_role = _tuning_role(target, counts)
    if tuning_role is None and cohort.group_by:
        # Of a few hospitals, none or most may be drawn. Then single subjects are drawn instead.
        labelled = replace(labelled, group_by=None)
        tuning_role = _tuning_role(target, labelled.count(context.cluster, by_label=by_label))
    return TrainingSplit(
        Examples(labelled, StoredMatrix(parts, blocks, columns), columns, target),
        Size(training_rows, len(columns), training_rows * cells_per_row, positives),
        tuning_role,
        stage=uuid.uuid4().hex,
    )


def _target(label_type: LabelType, counts: pl.DataFrame) -> Target:
    classes = sorted(set(counts.filter(pl.col("role").is_in(["train", "stand_in"]))["label"]))
    target = target_for(label_type, classes)
    if target.is_categorical and len(classes) < 2:
        raise DataError(
            "Every training row has the same label, so there is nothing to learn. Check the "
            "labels and the splits."
        )
    if len(classes) > _MOST_CLASSES:
        raise DataError(
            f"The labels have {len(classes):,} classes, and the limit is {_MOST_CLASSES}. "
            "Group them, or set `cohort.label_type: number` if they are numbers."
        )
    return target


def _tuning_role(target: Target, counts: pl.DataFrame) -> Role | None:
    """The tuning split if it has enough cases, or else the stand-ins if training can spare them."""

    def has_enough_cases(role: Role) -> bool:
        rows_by_label = counts.filter(target.is_known(pl.col("label")), role=role)["len"]
        return target.count_informative_rows(rows_by_label.to_list()) >= _FEWEST_TUNING_CASES

    if has_enough_cases("tuning"):
        return "tuning"
    if has_enough_cases("stand_in") and has_enough_cases("train"):
        return "stand_in"
    return None


def _fit(
    cluster: Cluster, learner: Learner, split: TrainingSplit, columns: Part, *, show_progress: bool
) -> ModelRecord:
    """A model as its learner leaves it, with no calibration and no chosen threshold."""
    weights = learner.train(ClusterTrainer(cluster, split, show_progress))
    target = split.examples.target
    return ModelRecord(
        spec=learner.model_dump(mode="json"),
        label_type=target.label_type,
        classes=target.classes,
        rounds=weights.rows,
        stopped_on=_STOPPED_ON[split.tuning_role] if learner.stops_early else None,
        columns=columns,
        weights=weights,
    )


def _final_model(
    cluster: Cluster, learner: Learner, split: TrainingSplit, columns: Part
) -> ModelRecord:
    """The model that is kept, with its calibration and threshold."""
    examples = split.examples
    predicts_risk = examples.target.predicts_risk
    needs_stand_ins = learner.stops_early or (predicts_risk and learner.adjusts_on_unseen_rows)
    if split.tuning_role == "stand_in" and not needs_stand_ins:
        split = replace(split, tuning_role=None)
    model = _fit(cluster, learner, split, columns, show_progress=True)
    if not predicts_risk:
        return model
    if split.tuning_role and (learner.calibrate or learner.chooses_threshold):
        adjust = partial(_with_calibration_and_threshold, learner, model)
        return examples.scored(cluster, None, model, split.tuning_role, adjust)
    if learner.chooses_threshold:
        threshold = cluster.call(None, partial(_threshold_at_mean_risk, examples, model))
        return model.model_copy(update={"chosen_threshold": threshold})
    return model


def _with_calibration_and_threshold(
    learner: Learner, model: ModelRecord, scored: Scored
) -> ModelRecord:
    rows, scores = scored
    positive = rows["label"].to_numpy()
    update: dict[str, Any] = {}
    if learner.calibrate:
        update["calibration"] = fit_calibration(learner.calibrate, scores, positive)
        scores = calibrated(scores, update["calibration"])
    if isinstance(learner.threshold, str):
        threshold = best_threshold(learner.threshold, scores, positive)
        if learner.threshold == "youden" and (scores >= threshold).all():
            # Flagging nobody does as well as flagging everybody, and costs no alert.
            threshold = float(scores.max()) + _JUST_ABOVE
        update["chosen_threshold"] = threshold
    return model.model_copy(update=update)


def _threshold_at_mean_risk(examples: Examples, model: ModelRecord) -> float:
    """For calibrated risks, this is the threshold that Youden's index would choose."""
    rows = examples.labelled.first("train", _ROWS_FOR_A_MEAN_RISK)
    scorer = Scorer(examples.labelled.parts, model, threads=1)
    batches = examples.matrix.batches(rows, _ROWS_FOR_A_MEAN_RISK)
    risks = [scorer.scores(batch.values) for batch in batches]
    if not risks:
        return 0.5
    # Just above, so that a model that gives everyone one risk flags nobody.
    return float(np.concatenate(risks, dtype=np.float64).mean()) + _JUST_ABOVE


class _TrialScores(Record):
    values: list[float | None]  # One for each fold. None where its labels leave that undefined.


def _score_trial(
    context: Context, split: TrainingSplit, columns: Part, key: str, learner: Learner
) -> float:
    """How well some settings do on rows that they did not learn from. Higher is better."""

    def compute() -> _TrialScores:
        values = []
        for fold in _trial_splits(learner, split):
            assert fold.tuning_role
            model = _fit(context.cluster, learner, fold, columns, show_progress=False)
            judge = partial(_score_predictions, fold.examples.target)
            values.append(
                fold.examples.scored(context.cluster, None, model, fold.tuning_role, judge)
            )
        return _TrialScores(values=values)

    # Each trial is recorded, so that a search that is interrupted goes on where it was.
    scores = context.backend.receipts.once(reuse_key(search, key, learner), _TrialScores, compute)
    defined = [value for value in scores.values if value is not None]
    return float(np.mean(defined)) if defined else np.nan


def _trial_splits(learner: Learner, split: TrainingSplit) -> list[TrainingSplit]:
    """The split itself, or with `tune.folds` one for each fold of the training rows."""
    assert learner.tune
    folds = learner.tune.folds
    if not folds:
        return [split]
    splits = []
    for fold in range(folds):
        draws = (fold / folds, (fold + 1) / folds)
        labelled = replace(split.examples.labelled, stand_in_range=draws)
        examples = replace(split.examples, labelled=labelled)
        splits.append(replace(split, examples=examples, tuning_role="stand_in"))
    return splits


def _score_predictions(target: Target, scored: Scored) -> float | None:
    rows, scores = scored
    metric = target.default_metric
    metrics = bootstrap_metrics(target, rows, scores, threshold=0.5, resamples=0)
    score = float(as_higher_is_better(metric, metrics[metric])[0])
    return None if np.isnan(score) else score


def _rules(
    parts: Parts, model: ModelRecord, columns: pl.DataFrame, blocks: Mapping[str, BlockRecord]
) -> list[LearnedRule]:
    families = {name: family_of(block.spec) for name, block in blocks.items()}
    words = [column_in_words(families[column["block"]], column) for column in columns.to_dicts()]
    described = columns.with_columns(words=pl.Series(words, dtype=pl.String))
    return Scorer(parts, model, threads=1).predictor.rules(described)
