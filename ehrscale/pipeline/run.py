"""Running a pipeline's stages in order, and publishing what they made."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ehrscale.cluster.base import Cluster
from ehrscale.core.errors import StoreError
from ehrscale.pipeline.fitted import StoredFit
from ehrscale.pipeline.plan import Plan, make_plan
from ehrscale.pipeline.spec import Pipeline, Stage
from ehrscale.pipeline.summary import Summary, as_text, summarise, summary_lines
from ehrscale.sources.readers.files import forget_small_contents
from ehrscale.stages.blocks import prepare_blocks
from ehrscale.stages.cohort import build_cohort
from ehrscale.stages.context import RunContext
from ehrscale.stages.evaluate import evaluate_held_out
from ehrscale.stages.features import materialise
from ehrscale.stages.ingest import ingest
from ehrscale.stages.train import require_labels, train
from ehrscale.store.backend import Backend
from ehrscale.store.manifest import PipelineContents, PipelineManifest
from ehrscale.store.records import CohortRecord, EventsRecord

_log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class PublishedRun:
    """What a run made. Printing it gives the summary.

    Attributes:
        manifest: The record of its version.
        is_new: False if the run equalled the latest version, and so made none.
        seconds: The time that each stage took.
        url: Where the store is.
    """

    manifest: PipelineManifest
    is_new: bool
    seconds: dict[Stage, float]
    url: str

    def summary(self) -> Summary:
        """Sum up the run for a program.

        Returns:
            Plain data, as `ehrscale run --json` prints it.
        """
        seconds = {stage: round(taken, 3) for stage, taken in self.seconds.items()}
        return summarise(self.manifest) | {"new_version": self.is_new, "seconds": seconds}

    def __repr__(self) -> str:
        verb = "written to" if self.is_new else "is unchanged in"
        seconds = ", ".join(f"{stage} {taken:.1f}" for stage, taken in self.seconds.items())
        version = "version", f"{self.manifest.reference} {verb} {self.url}"
        return as_text([version, *summary_lines(self.summary()), ("seconds", seconds)])


def run_pipeline(pipeline: Pipeline, backend: Backend, cluster: Cluster) -> PublishedRun:
    """Run a pipeline's stages, and publish their results as a version.

    Args:
        pipeline: What to run. It ends at the last stage that it gives.
        backend: The store.
        cluster: Where the stages' tasks run.

    Returns:
        The version, which is the latest one if nothing has changed.
    """
    plan = make_plan(pipeline, backend, cluster)
    timer = _Timer(pipeline.name)
    with backend.running(pipeline.name) as lease:
        context = RunContext(backend, cluster, pipeline.name, lease)
        run_stages = _train_only if pipeline.features_from else _run_stages
        contents = run_stages(context, plan, timer)
        # If this process slept, a collector may have taken its lease for expired.
        lease.wait_for_gc()
        cluster.progress.check(now=True)
        manifest, is_new = backend.versions.publish(pipeline.name, contents)
    _log.info("%s %s.", manifest.reference, "is published" if is_new else "is unchanged")
    return PublishedRun(manifest.as_pipeline(), is_new, timer.seconds, backend.files.url)


def ingest_pipeline_events(context: RunContext, plan: Plan) -> EventsRecord:
    """Run the first stage: store a pipeline's events, or take those that it names.

    Args:
        context: The store, the cluster and the run's name.
        plan: The pipeline and its files.

    Returns:
        The stored events.
    """
    if plan.stored:
        return plan.stored.events
    source = plan.pipeline.events
    earlier = (version.events for version in _latest_versions(context))
    with source.advising():
        return ingest(
            context, source, plan.events, plan.vocabulary, plan.split_file, plan.omissions, earlier
        )


def build_pipeline_cohort(context: RunContext, plan: Plan, events: EventsRecord) -> CohortRecord:
    """Run the second stage: store the rows of a pipeline's cohort.

    Args:
        context: The store, the cluster and the run's name.
        plan: A pipeline that has a cohort, and its files.
        events: Its stored events.

    Returns:
        The stored cohort.
    """
    assert plan.cohort
    return build_cohort(
        context,
        plan.cohort,
        label_tables=plan.labels,
        other_tables=plan.splits + plan.attributes,
        source=plan.pipeline.events,
        events=events,
        partitions=plan.partitions(events),
        previous=_own_latest_version(context),
    )


def _own_latest_version(context: RunContext) -> PipelineManifest | None:
    latest = context.backend.versions.latest(context.name)
    return latest.as_pipeline() if latest else None


def _latest_versions(context: RunContext) -> Iterator[PipelineManifest]:
    """What a run may build on: its own name's latest version, and then those of the others."""
    if own := _own_latest_version(context):
        yield own
    for version in context.backend.versions.latest_of_each(but=context.name):
        yield version.as_pipeline()


@dataclass
class _Timer:
    name: str
    seconds: dict[Stage, float] = field(default_factory=dict)

    @contextmanager
    def stage(self, stage: Stage) -> Iterator[None]:
        _log.info("%s: starting the %s stage.", self.name, stage)
        started = time.perf_counter()
        yield
        self.seconds[stage] = time.perf_counter() - started
        _log.info("%s: the %s stage took %.1f s.", self.name, stage, self.seconds[stage])


def _run_stages(context: RunContext, plan: Plan, timer: _Timer) -> PipelineContents:
    pipeline = plan.pipeline
    stored_fit = StoredFit.of(context, pipeline.fitted) if pipeline.fitted else None

    with timer.stage("events"):
        events = ingest_pipeline_events(context, plan)
        # A slip in a block's codes should stop the run before the cohort is built.
        wanted = prepare_blocks(context, pipeline.features, pipeline.events, plan.cohort, events)
    contents = PipelineContents(
        spec=pipeline.model_dump(mode="json", exclude_unset=True),
        events=events,
        built_on=plan.stored.reference if plan.stored else None,
    )
    if not plan.cohort:
        _forget_source_files(context)
        return contents

    with timer.stage("cohort"):
        if stored_fit:
            plan = replace(plan, splits=stored_fit.split_tables(context.backend))
        cohort = build_pipeline_cohort(context, plan, events)
        _check_labels(pipeline, cohort)
        _forget_source_files(context)
    contents = contents.model_copy(update={"cohort": cohort})
    if not (wanted or stored_fit):
        return contents

    with timer.stage("features"):
        earlier = _latest_versions(context)
        if stored_fit:
            blocks = stored_fit.materialise(context, pipeline.events, events, cohort, earlier)
            fit = {"model": stored_fit.manifest.model, "origin": stored_fit.origin}
            contents = contents.model_copy(update=fit)
        else:
            blocks = materialise(context, wanted, events, cohort, earlier)
    return _with_model(context, pipeline, contents.model_copy(update={"features": blocks}), timer)


def _forget_source_files(context: RunContext) -> None:
    forget_small_contents()
    context.cluster.tell_workers(forget_small_contents)


def _train_only(context: RunContext, plan: Plan, timer: _Timer) -> PipelineContents:
    """Run a pipeline that takes its events, cohort and features from another version."""
    pipeline, stored = plan.pipeline, plan.stored
    assert stored
    if not (stored.cohort and stored.features):
        raise StoreError(
            f"features_from: {stored.reference} has no features. Name another version."
        )
    if stored.origin:
        raise StoreError(
            f"features_from: {stored.reference} only applies the fit of {stored.origin.reference}, "
            "so it has no training rows of its own. Name that version."
        )
    pipeline.check_comparator_names(stored.cohort.attributes)
    _check_labels(pipeline, stored.cohort)
    own_spec = pipeline.model_dump(mode="json", exclude_unset=True, exclude={"features_from"})
    contents = PipelineContents(
        spec={key: stored.spec[key] for key in ("cohort", "features")} | own_spec,
        events=stored.events,
        cohort=stored.cohort,
        features=stored.features,
        built_on=stored.reference,
    )
    return _with_model(context, pipeline, contents, timer)


def _check_labels(pipeline: Pipeline, cohort: CohortRecord) -> None:
    pipeline.check_comparators(cohort.label_type)
    if pipeline.model:
        require_labels(cohort, pipeline.model)


def _with_model(
    context: RunContext, pipeline: Pipeline, contents: PipelineContents, timer: _Timer
) -> PipelineContents:
    """Train the pipeline's model, or keep that of a fit, and evaluate it if there are labels."""
    cohort, blocks, model = contents.cohort, contents.features, contents.model
    if not (cohort and cohort.label_type and (model or pipeline.model)):
        return contents
    with timer.stage("model"):
        if pipeline.model:
            model = train(context, pipeline.model, cohort, blocks)
        assert model
        held_out = evaluate_held_out(
            context, model, contents.events, cohort, blocks, pipeline.comparators
        )
    return contents.model_copy(update={"model": model, "held_out": held_out})
