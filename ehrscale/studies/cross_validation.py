"""Training each candidate in each fold, and storing what it predicts for the held-out rows.

Each fold of each candidate leaves a receipt, so a second run computes only what is missing.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import polars as pl

from ehrscale.cluster.base import Inline
from ehrscale.kernels.jit import Array
from ehrscale.models.targets import Target
from ehrscale.sources import Source
from ehrscale.stages.blocks import Block, prepare_blocks
from ehrscale.stages.context import Context, RunContext
from ehrscale.stages.evaluate import examples_for, find_comparators, find_facts, find_leakage
from ehrscale.stages.examples import Examples, Scored
from ehrscale.stages.features import materialise
from ehrscale.stages.folds import Fold, FoldAssignment
from ehrscale.stages.train import train
from ehrscale.store.events import StoredEvents
from ehrscale.store.keys import reuse_key
from ehrscale.store.parts import Parts
from ehrscale.store.records import CohortRecord, EventsRecord, Part, Record
from ehrscale.store.results import ModelRecord
from ehrscale.studies.scoring import Entry, FoldPredictions
from ehrscale.studies.spec import Candidate, Study

# Up to here a fold is one task, and folds run side by side. Larger ones take the whole cluster.
_MOST_ROWS_IN_ONE_TASK = 100_000
_MOST_EVENTS_IN_ONE_TASK = 30_000_000
# The columns of the cohort that predictions keep, if it has them.
_KEPT_COLUMNS = ("subject_id", "prediction_time", "label", "stay_start", "outcome_time")


@dataclass(frozen=True, eq=False)
class FoldedData:
    """A data set that is ready for cross-validation. Its candidates share this one object.

    Attributes:
        source: Where the events came from.
        events: Stored once for all folds.
        cohort: With its own splits, which each fold replaces.
        target: The type of its labels. Each fold's model has its own classes.
        folds: Which fold each row is in.
    """

    source: Source
    events: EventsRecord
    cohort: CohortRecord
    target: Target
    folds: FoldAssignment

    @property
    def fits_in_one_task(self) -> bool:
        """Whether it is small enough for one thread to run a whole fold."""
        return (
            self.cohort.rows <= _MOST_ROWS_IN_ONE_TASK
            and self.events.rows <= _MOST_EVENTS_IN_ONE_TASK
        )


@dataclass(frozen=True, eq=False)
class PreparedCandidate:
    """A candidate, with all that is the same in each of its folds.

    Attributes:
        candidate: Its name and its pipeline.
        data: What it is tried on.
        blocks: Its features, not yet fitted.
        key: The reuse key of all this, to which each fold adds its place.
    """

    candidate: Candidate
    data: FoldedData
    blocks: Mapping[str, Block]
    key: str

    @classmethod
    def of(cls, context: RunContext, candidate: Candidate, data: FoldedData) -> PreparedCandidate:
        """Check a candidate against its data, and prepare its blocks.

        Args:
            context: The store and the cluster.
            candidate: Its pipeline has a model.
            data: The events and cohort of that pipeline.

        Returns:
            The candidate, with no feature computed yet.

        Raises:
            SpecError: If its model or its comparators do not suit the labels.
        """
        pipeline = candidate.pipeline
        events = data.events
        assert pipeline.model
        pipeline.model.check_labels(data.target.label_type)
        pipeline.check_comparators(data.target.label_type)
        blocks = prepare_blocks(context, pipeline.features, data.source, pipeline.cohort, events)
        content = StoredEvents.of(context.backend.parts, events).content
        inputs = events.codes, content, data.cohort.parts, data.cohort.deltas, data.folds.parts
        key = reuse_key(cross_validate, blocks, pipeline.model, pipeline.comparators, inputs)
        return cls(candidate, data, blocks, key)


class _FoldReceipt(Record):
    """What one candidate made in one fold."""

    predictions: Part
    classes: list[str]
    comparators: dict[str, Part]  # The predictions of each.
    facts: dict[str, float]
    leakage: dict[str, float] = {}  # Only the first fold looks for it.


@dataclass(frozen=True)
class _FoldTask:
    """One fold, with all candidates that share its data and so its cohort."""

    fold: Fold
    candidates: list[PreparedCandidate]


@dataclass(frozen=True)
class _FinishedFold:
    fold: Fold
    receipt: _FoldReceipt


def cross_validate(
    context: RunContext, study: Study, candidates: Sequence[PreparedCandidate]
) -> list[Entry]:
    """Run every fold of every candidate.

    Args:
        context: The store and the cluster.
        study: It gives the number of folds and repeats, and their grouping.
        candidates: Of all data sets.

    Returns:
        The candidates in their given order, and then each data set's comparators.
    """
    by_data: dict[FoldedData, list[PreparedCandidate]] = defaultdict(list)
    for prepared in candidates:
        by_data[prepared.data].append(prepared)
    tasks = []
    for data, sharing in by_data.items():
        folds = list(_folds_of(study, data))
        _compute_unlearned_features(context, sharing, folds[0])
        tasks += [_FoldTask(fold, sharing) for fold in folds]

    if all(data.fits_in_one_task for data in by_data):
        inline = Context(context.backend, Inline())
        receipts = context.cluster.map("running folds", partial(_run_fold, inline), tasks)
    else:
        receipts = [_run_fold(context, task) for task in tasks]

    finished: dict[PreparedCandidate, list[_FinishedFold]] = {key: [] for key in candidates}
    for task, task_receipts in zip(tasks, receipts, strict=True):
        for prepared, receipt in zip(task.candidates, task_receipts, strict=True):
            finished[prepared].append(_FinishedFold(task.fold, receipt))
    return _entries(finished)


def _folds_of(study: Study, data: FoldedData) -> Iterator[Fold]:
    group_by = data.cohort.group_by or study.group_by
    for repeat in range(study.repeats):
        for number in range(study.folds):
            yield Fold(data.cohort, data.folds, group_by, repeat, number)


def _compute_unlearned_features(
    context: Context, candidates: Sequence[PreparedCandidate], fold: Fold
) -> None:
    """Have the whole cluster compute the cells that are the same in every fold, once."""
    cohort = fold.as_cohort(context)
    for prepared in candidates:
        blocks = {name: block for name, block in prepared.blocks.items() if not block.family.learns}
        materialise(context, blocks, prepared.data.events, cohort)


def _run_fold(context: Context, task: _FoldTask) -> list[_FoldReceipt]:
    """Run each of the task's candidates that has no receipt for this fold."""
    fold = task.fold
    # The fold's cohort is written only if some candidate needs it.
    fold_cohort = cache(partial(fold.as_cohort, context))
    is_first_fold = fold.repeat == 0 and fold.number == 0

    def compute(prepared: PreparedCandidate) -> _FoldReceipt:
        return _train_and_predict(context, prepared, fold_cohort(), checks_leakage=is_first_fold)

    receipts = []
    for prepared in task.candidates:
        key = reuse_key(_run_fold, prepared.key, fold.group_by, fold.repeat, fold.number)
        receipt = context.backend.receipts.once(key, _FoldReceipt, partial(compute, prepared))
        receipts.append(receipt)
    return receipts


def _train_and_predict(
    context: Context, prepared: PreparedCandidate, cohort: CohortRecord, *, checks_leakage: bool
) -> _FoldReceipt:
    pipeline = prepared.candidate.pipeline
    assert pipeline.model
    blocks = materialise(context, prepared.blocks, prepared.data.events, cohort)
    model = train(context, pipeline.model, cohort, blocks)
    examples = examples_for(context, model, cohort, blocks)
    facts = {"columns": float(model.columns.rows)}
    for block in blocks.values():
        facts |= block.facts
    store = partial(_store_predictions, examples, model, pipeline.comparators, facts)
    receipt = examples.scored(context.cluster, None, model, "held_out", store)
    if not checks_leakage:
        return receipt
    leakage = context.cluster.call(None, partial(find_leakage, examples))
    return receipt.model_copy(update={"leakage": leakage})


def _store_predictions(
    examples: Examples,
    model: ModelRecord,
    comparator_names: Sequence[str],
    facts: dict[str, float],
    scored: Scored,
) -> _FoldReceipt:
    """Store the held-out scores of the model and of its comparators. It runs on a worker."""
    rows, scores = scored
    parts = examples.labelled.parts
    comparators = {}
    for name, comparator in find_comparators(examples, model, comparator_names, rows).items():
        comparators[name] = _write_predictions(
            parts,
            rows.filter(comparator.has_score),
            comparator.scores,
            comparator.threshold,
            are_risks=comparator.are_risks,
        )
    scores = examples.target.shape_scores(scores)
    return _FoldReceipt(
        predictions=_write_predictions(parts, rows, scores, model.threshold, are_risks=True),
        classes=model.classes,
        comparators=comparators,
        facts=facts | find_facts(examples, model),
    )


def _write_predictions(
    parts: Parts, rows: pl.DataFrame, scores: Array, threshold: float, *, are_risks: bool
) -> Part:
    table = rows.select(name for name in _KEPT_COLUMNS if name in rows).with_columns(
        score=pl.Series(scores), threshold=pl.lit(threshold, pl.Float64), is_risk=are_risks
    )
    return parts.write_frame("predictions", table)


def _entries(finished: Mapping[PreparedCandidate, Sequence[_FinishedFold]]) -> list[Entry]:
    candidates = []
    comparators: dict[tuple[str, str], Entry] = {}
    for prepared, folds in finished.items():
        candidate = _candidate_entry(prepared, folds)
        candidates.append(candidate)
        # Every candidate brings the comparators. On each data set, those of the first are kept.
        for comparator in _comparator_entries(candidate, folds):
            comparators.setdefault((comparator.dataset, comparator.name), comparator)
    return [*candidates, *comparators.values()]


def _candidate_entry(prepared: PreparedCandidate, folds: Sequence[_FinishedFold]) -> Entry:
    candidate = prepared.candidate
    predictions = [
        FoldPredictions(
            repeat=finished.fold.repeat,
            number=finished.fold.number,
            part=finished.receipt.predictions,
            target=prepared.data.target.from_classes(finished.receipt.classes),
            facts=finished.receipt.facts,
        )
        for finished in folds
    ]
    leakage = folds[0].receipt.leakage
    return Entry(candidate.dataset, candidate.name, predictions, candidate.levels, leakage)


def _comparator_entries(candidate: Entry, folds: Sequence[_FinishedFold]) -> Iterator[Entry]:
    """The comparators that a candidate has in all of its folds."""
    for name in folds[0].receipt.comparators:
        if not all(name in finished.receipt.comparators for finished in folds):
            continue
        predictions = [
            replace(fold, part=finished.receipt.comparators[name], facts={})
            for fold, finished in zip(candidate.folds, folds, strict=True)
        ]
        rows = sum(fold.part.rows for fold in predictions)
        yield Entry(candidate.dataset, name, predictions, is_partial=rows < candidate.rows)
