"""Running a study. Each fold of each candidate leaves a receipt, so a second run resumes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from ehrscale.cluster.base import Cluster, Inline
from ehrscale.core.errors import DataError, SpecError
from ehrscale.evaluation.folds import Folds
from ehrscale.kernels.jit import Array
from ehrscale.pipeline.plan import make_plan
from ehrscale.pipeline.run import cohort_of, events_of
from ehrscale.pipeline.spec import Pipeline
from ehrscale.stages.blocks import Block, prepare_blocks
from ehrscale.stages.context import Context, RunContext
from ehrscale.stages.evaluate import examples_for, find_comparators, find_facts, giveaways_in
from ehrscale.stages.examples import Examples, Scored
from ehrscale.stages.features import materialise
from ehrscale.stages.folds import Dealt, Fold, deal_folds
from ehrscale.stages.shortcuts import shortcuts_in_folds
from ehrscale.stages.train import train
from ehrscale.store.backend import Backend
from ehrscale.store.keys import reuse_key
from ehrscale.store.manifest import (
    CohortRecord,
    Contents,
    Dataset,
    EventsRecord,
    Manifest,
    ModelRecord,
    Part,
    Record,
    StudyRecord,
)
from ehrscale.store.parts import Parts
from ehrscale.studies.scoring import Entry, score_entries
from ehrscale.studies.spec import Candidate, Study

# Up to here a fold is one task, and folds run side by side. Larger ones take the whole cluster.
_MOST_ROWS_IN_ONE_TASK, _MOST_EVENTS_IN_ONE_TASK = 100_000, 30_000_000


class _Predicted(Record):
    part: Part  # A fold's rows, with `score`, and `alert` for labels that are true or false.
    classes: list[str]
    comparators: dict[str, Part]
    facts: dict[str, float]
    giveaways: dict[str, float] = {}


@dataclass(frozen=True)
class _Trial:
    """A candidate, with all that no fold has to compute again."""

    candidate: Candidate
    events: EventsRecord
    cohort: CohortRecord
    dealt: Dealt
    blocks: Mapping[str, Block]
    key: str


def run_study(study: Study, backend: Backend, cluster: Cluster) -> tuple[Manifest, bool]:
    candidates = study.candidates()
    plans = {_data_of(c.pipeline): c.pipeline for c in candidates}
    planned = {key: make_plan(pipeline, backend.files, cluster) for key, pipeline in plans.items()}
    with backend.running(study.name) as lease:
        context, data = RunContext(backend, cluster, study.name, lease), {}
        for key, pipeline in plans.items():
            events = events_of(context, pipeline, planned[key], is_only_source=len(plans) == 1)
            cohort = cohort_of(context, pipeline, planned[key], events)
            _check(study, cohort)
            data[key] = events, cohort, deal_folds(context, study.part(Folds), cohort)
        if len(kinds := {str(cohort.label_type) for _, cohort, _ in data.values()}) > 1:
            raise SpecError(
                f"The cohorts have {' and '.join(sorted(kinds))} labels, which no metric compares. "
                "Make a study for each."
            )
        trials = [_prepare(context, each, *data[_data_of(each.pipeline)]) for each in candidates]
        entries = _run_folds(context, study, trials)
        metric = study.metric or ("rmse" if trials[0].cohort.label_type == "number" else "auroc")
        results, scores = score_entries(context, entries, metric)
        groups = study.group_by, trials[0].cohort.group_by
        record = StudyRecord(
            spec=study.model_dump(mode="json", exclude_unset=True),
            factors=list(study.grid),
            metric=metric,
            folds=study.folds,
            repeats=study.repeats,
            group_by=" and ".join(dict.fromkeys(filter(None, groups))) or None,
            datasets=[
                Dataset(
                    name=_name_of(key, candidates),
                    events=events,
                    cohort=cohort,
                    rows=dealt.rows,
                    left_out=dealt.left_out,
                    shortcuts=shortcuts_in_folds(context, events, cohort, dealt),
                )
                for key, (events, cohort, dealt) in data.items()
            ],
            results=results,
            scores=scores,
        )
        first = trials[0]
        spec = first.candidate.pipeline.until("cohort").model_dump(mode="json", exclude_unset=True)
        lease.wait_for_gc()
        contents = Contents(spec=spec, events=first.events, cohort=first.cohort, study=record)
        return backend.versions.publish(study.name, contents)


def _data_of(pipeline: Pipeline) -> str:
    return reuse_key(_data_of, pipeline.events, pipeline.cohort, pipeline.partitions)


def _name_of(data: str, candidates: Sequence[Candidate]) -> str:
    """The data set's name, and the levels that choose this cohort if the grid has several."""
    own = [each for each in candidates if _data_of(each.pipeline) == data]
    beside = [each for each in candidates if each.dataset == own[0].dataset]
    levels = [
        level
        for factor, level in own[0].levels.items()
        if len({c.levels[factor] for c in own}) == 1 < len({c.levels[factor] for c in beside})
    ]
    return ", ".join(filter(None, [own[0].dataset, *levels]))


def _check(study: Study, cohort: CohortRecord) -> None:
    if cohort.label_type is None:
        raise DataError("The cohort has no labels, so there is nothing to compare.")
    if study.group_by and study.group_by not in cohort.attributes:
        raise SpecError(f"group_by names '{study.group_by}', which cohort.attributes does not.")
    known = {"number": ("rmse", "mae", "r2"), "class": ("auroc", "auprc", "accuracy")}
    allowed = known.get(cohort.label_type)
    if study.metric and (
        study.metric not in allowed if allowed else study.metric in known["number"]
    ):
        raise SpecError(f"metric: {cohort.label_type} labels have no {study.metric}.")


def _prepare(
    context: RunContext,
    candidate: Candidate,
    events: EventsRecord,
    cohort: CohortRecord,
    dealt: Dealt,
) -> _Trial:
    pipeline = candidate.pipeline
    assert pipeline.model
    assert cohort.label_type
    pipeline.model.check_labels(cohort.label_type)
    pipeline.check_comparators(cohort.label_type)
    blocks = prepare_blocks(context, pipeline.features, pipeline.events, pipeline.cohort, events)
    data = events.codes, events.partitions, cohort.parts, dealt.parts
    key = reuse_key(run_study, blocks, pipeline.model, pipeline.comparators, data)
    return _Trial(candidate, events, cohort, dealt, blocks, key)


def _run_folds(context: RunContext, study: Study, trials: Sequence[_Trial]) -> list[Entry]:
    by_cohort: dict[str, list[_Trial]] = defaultdict(list)
    for trial in trials:
        by_cohort[_data_of(trial.candidate.pipeline)].append(trial)
    jobs = [
        (own, Fold(own[0].cohort, own[0].dealt, own[0].cohort.group_by or study.group_by, *place))
        for own in by_cohort.values()
        for place in ((r, n) for r in range(study.repeats) for n in range(study.folds))
    ]
    # What learns nothing is computed here, once and by the whole cluster.
    for own, fold in jobs[:: study.repeats * study.folds]:
        first = fold.as_cohort(context)
        for trial in own:
            fixed = {name: block for name, block in trial.blocks.items() if not block.family.learns}
            materialise(context, fixed, trial.events, first)
    if all(
        t.cohort.rows <= _MOST_ROWS_IN_ONE_TASK and t.events.rows <= _MOST_EVENTS_IN_ONE_TASK
        for t in trials
    ):
        inline = Context(context.backend, Inline())
        found = context.cluster.map("running folds", partial(_run_fold, inline), jobs)
    else:
        found = [_run_fold(context, job) for job in jobs]
    by_trial: dict[int, list[tuple[Fold, _Predicted]]] = defaultdict(list)
    for (own, fold), predictions in zip(jobs, found, strict=True):
        for trial, predicted in zip(own, predictions, strict=True):
            by_trial[id(trial)].append((fold, predicted))
    return _entries([(trial, by_trial[id(trial)]) for trial in trials])


def _entries(runs: Sequence[tuple[_Trial, list[tuple[Fold, _Predicted]]]]) -> list[Entry]:
    """The candidates, and then once for each data set its comparators."""
    entries, others = [], dict[tuple[str, str], Entry]()
    for trial, folds in runs:
        candidate, label_type = trial.candidate, trial.cohort.label_type
        assert label_type
        entry = partial(Entry, candidate.dataset, label_type)
        own = [(f.repeat, f.number, p.part, p.classes, p.facts) for f, p in folds]
        entries.append(entry(candidate.name, candidate.levels, own, folds[0][1].giveaways))
        rows = sum(p.part.rows for _, p in folds)
        for name in (
            n for n in folds[0][1].comparators if all(n in p.comparators for _, p in folds)
        ):
            own = [(f.repeat, f.number, p.comparators[name], [], {}) for f, p in folds]
            is_partial = sum(fold[2].rows for fold in own) < rows
            others.setdefault((candidate.dataset, name), entry(name, {}, own, {}, is_partial))
    return [*entries, *others.values()]


def _run_fold(context: Context, job: tuple[list[_Trial], Fold]) -> list[_Predicted]:
    trials, fold = job
    cohort: CohortRecord | None = None

    def predict(trial: _Trial) -> _Predicted:
        nonlocal cohort
        cohort, pipeline = cohort or fold.as_cohort(context), trial.candidate.pipeline
        assert pipeline.model
        blocks = materialise(context, trial.blocks, trial.events, cohort)
        model = train(context, pipeline.model, cohort, blocks)
        examples = examples_for(context, model, cohort, blocks)
        facts = {name: value for block in blocks.values() for name, value in block.facts.items()}
        keep = partial(_keep, examples, model, pipeline.comparators, facts)
        predicted = examples.scored(context.cluster, "", model, "held_out", keep)
        if fold.repeat or fold.number:
            return predicted
        found = context.cluster.call("", partial(giveaways_in, examples))
        return predicted.model_copy(update={"giveaways": found})

    keys = [reuse_key(_run_fold, t.key, fold.group_by, fold.repeat, fold.number) for t in trials]
    return [
        context.backend.receipts.once(key, _Predicted, partial(predict, trial))
        for key, trial in zip(keys, trials, strict=True)
    ]


def _keep(
    examples: Examples,
    model: ModelRecord,
    comparators: Sequence[str],
    facts: dict[str, float],
    scored: Scored,
) -> _Predicted:
    (rows, scores), parts = scored, examples.labelled.parts
    others = {
        name: _write(
            parts, rows.filter(other.has_score), other.scores, other.threshold, other.are_risks
        )
        for name, other in find_comparators(examples, model, comparators, rows).items()
    }
    own = scores.reshape(-1, len(model.classes)) if model.classes else scores
    facts = {"columns": float(model.columns.rows)} | facts | find_facts(examples, model)
    part = _write(parts, rows, own, model.threshold, are_risks=True)
    return _Predicted(part=part, classes=model.classes, comparators=others, facts=facts)


def _write(
    parts: Parts, rows: pl.DataFrame, scores: Array, threshold: float, are_risks: bool
) -> Part:
    kept = [
        c
        for c in ("subject_id", "prediction_time", "label", "stay_start", "outcome_time")
        if c in rows
    ]
    table = rows.select(kept).with_columns(
        score=pl.Series(scores), threshold=pl.lit(threshold, pl.Float64), is_risk=are_risks
    )
    return parts.write_frame("predictions", table)
