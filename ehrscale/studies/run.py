"""Running a study: prepare each data set, cross-validate each candidate, score and publish."""

from collections.abc import Sequence

from ehrscale.cluster.base import Cluster
from ehrscale.core.errors import DataError, SpecError
from ehrscale.evaluation.folds import Folds
from ehrscale.models.targets import Target, target_for
from ehrscale.pipeline.plan import Plan, make_plan
from ehrscale.pipeline.run import build_pipeline_cohort, ingest_pipeline_events
from ehrscale.stages.context import RunContext
from ehrscale.stages.folds import store_folds
from ehrscale.stages.shortcuts import shortcuts_in_folds
from ehrscale.store.backend import Backend
from ehrscale.store.keys import reuse_key
from ehrscale.store.manifest import AnyManifest, StudyContents
from ehrscale.store.records import CohortRecord
from ehrscale.store.results import Dataset, StudyRecord
from ehrscale.studies.cross_validation import FoldedData, PreparedCandidate, cross_validate
from ehrscale.studies.scoring import score_entries
from ehrscale.studies.spec import Candidate, Study


def run_study(study: Study, backend: Backend, cluster: Cluster) -> tuple[AnyManifest, bool]:
    """Run a study and publish its results. A second run resumes from the finished folds.

    Args:
        study: Each of its pipelines is checked before any work starts.
        backend: The store to publish in.
        cluster: Where the folds run.

    Returns:
        The study's version, and whether it is new.

    Raises:
        SpecError: If the candidates cannot be compared, or the metric does not suit the labels.
        DataError: If a cohort has no labels, or too few subjects for the folds.
    """
    candidates = study.candidates()
    # Candidates that differ only in their features or their model share their data.
    pipelines = {_data_key(candidate): candidate.pipeline for candidate in candidates}
    plans = {key: make_plan(pipeline, backend, cluster) for key, pipeline in pipelines.items()}
    with backend.running(study.name) as lease:
        context = RunContext(backend, cluster, study.name, lease)
        data = {key: _prepare_data(context, study, plan) for key, plan in plans.items()}
        _require_one_label_type(list(data.values()))
        record = _compare(context, study, candidates, data)
        first_pipeline = plans[_data_key(candidates[0])].pipeline.until("cohort")
        spec = first_pipeline.model_dump(mode="json", exclude_unset=True)
        lease.wait_for_gc()
        return backend.versions.publish(study.name, StudyContents(spec=spec, study=record))


def _data_key(candidate: Candidate) -> str:
    """What is equal for candidates that have the same events and cohort."""
    pipeline = candidate.pipeline
    return reuse_key(_data_key, pipeline.events, pipeline.cohort, pipeline.partitions)


def _prepare_data(context: RunContext, study: Study, plan: Plan) -> FoldedData:
    events = ingest_pipeline_events(context, plan)
    cohort = build_pipeline_cohort(context, plan, events)
    target = _checked_target(study, cohort)
    return FoldedData(
        plan.pipeline.events,
        events,
        cohort,
        target,
        store_folds(context, study.as_base(Folds), cohort),
    )


def _checked_target(study: Study, cohort: CohortRecord) -> Target:
    """The cohort's target, once it is clear that the cohort suits the study."""
    if cohort.label_type is None:
        raise DataError("The cohort has no labels, so there is nothing to compare.")
    if study.group_by and study.group_by not in cohort.attributes:
        raise SpecError(f"group_by names '{study.group_by}', which cohort.attributes does not.")
    target = target_for(cohort.label_type)
    if study.metric and study.metric not in target.metrics:
        raise SpecError(f"metric: {target.label_type} labels have no {study.metric}.")
    return target


def _require_one_label_type(datasets: Sequence[FoldedData]) -> None:
    label_types = sorted({data.target.label_type for data in datasets})
    if len(label_types) > 1:
        raise SpecError(
            f"The cohorts have {' and '.join(label_types)} labels, which no metric compares. "
            "Make a study for each."
        )


def _compare(
    context: RunContext, study: Study, candidates: Sequence[Candidate], data: dict[str, FoldedData]
) -> StudyRecord:
    """Cross-validate and score the candidates, given their data by `_data_key`."""
    prepared = [
        PreparedCandidate.of(context, candidate, data[_data_key(candidate)])
        for candidate in candidates
    ]
    entries = cross_validate(context, study, prepared)
    first = prepared[0].data
    metric = study.metric or first.target.default_metric
    results, scores = score_entries(context, entries, metric)
    datasets = [
        Dataset(
            name=_dataset_name(key, candidates),
            events=folded.events,
            cohort=folded.cohort,
            rows=folded.folds.rows,
            left_out=folded.folds.left_out,
            shortcuts=shortcuts_in_folds(context, folded.events, folded.cohort, folded.folds),
        )
        for key, folded in data.items()
    ]
    groupings = dict.fromkeys(name for name in (study.group_by, first.cohort.group_by) if name)
    return StudyRecord(
        spec=study.model_dump(mode="json", exclude_unset=True),
        factors=list(study.grid),
        metric=metric,
        folds=study.folds,
        repeats=study.repeats,
        group_by=" and ".join(groupings) or None,
        datasets=datasets,
        results=results,
        scores=scores,
    )


def _dataset_name(data_key: str, candidates: Sequence[Candidate]) -> str:
    """The levels of `across` that choose these data, and then any levels of `grid` that do."""
    users = [candidate for candidate in candidates if _data_key(candidate) == data_key]
    first = users[0]
    rivals = [candidate for candidate in candidates if candidate.dataset == first.dataset]
    names = [first.dataset]
    for factor, level in first.levels.items():
        is_shared_by_users = all(user.levels[factor] == level for user in users)
        varies_among_rivals = any(rival.levels[factor] != level for rival in rivals)
        if is_shared_by_users and varies_among_rivals:
            names.append(level)
    return ", ".join(name for name in names if name)
