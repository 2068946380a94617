"""Running a pipeline's stages in order, and publishing what they made."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ehrscale.cluster.base import Cluster
from ehrscale.pipeline.fitted import StoredFit, read_as_fitted
from ehrscale.pipeline.plan import Plan, make_plan
from ehrscale.pipeline.spec import Pipeline, Stage
from ehrscale.pipeline.summary import Summary, as_text, summarise, summary_lines
from ehrscale.stages.blocks import prepare_blocks
from ehrscale.stages.cohort import build_cohort
from ehrscale.stages.context import RunContext
from ehrscale.stages.evaluate import evaluate_held_out
from ehrscale.stages.features import materialise
from ehrscale.stages.ingest import Partitioning, ingest
from ehrscale.stages.train import require_labels, train
from ehrscale.store.backend import Backend
from ehrscale.store.manifest import CohortRecord, EventsRecord, PipelineContents, PipelineManifest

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
    pipeline = read_as_fitted(pipeline, backend)
    plan = make_plan(pipeline, backend.files, cluster)
    timer = _Timer(pipeline.name)
    with backend.running(pipeline.name) as lease:
        context = RunContext(backend, cluster, pipeline.name, lease)
        contents = _run_stages(context, pipeline, plan, timer)
        # If this process slept, a collector may have taken its lease for expired.
        lease.wait_for_gc()
        cluster.progress.check(now=True)
        manifest, is_new = backend.versions.publish(pipeline.name, contents)
    _log.info("%s %s.", manifest.reference, "is published" if is_new else "is unchanged")
    return PublishedRun(manifest.as_pipeline(), is_new, timer.seconds, backend.files.url)


def ingest_pipeline_events(
    context: RunContext, pipeline: Pipeline, plan: Plan, *, is_only_source: bool = True
) -> EventsRecord:
    """Run the first stage: store a pipeline's events.

    Args:
        context: The store, the cluster and the run's name.
        pipeline: The pipeline.
        plan: Its files.
        is_only_source: Whether the name has no other source, as a study may have. Only then can
            it build on the events of its latest version.

    Returns:
        The stored events.
    """
    latest = context.backend.versions.latest(context.name) if is_only_source else None
    previous = latest.as_pipeline().events if latest else None
    partitioning = Partitioning.of(pipeline.partitions, plan.label_rows)
    source = pipeline.events
    with source.advising():
        return ingest(
            context, source, plan.events, plan.vocabulary, plan.omissions, partitioning, previous
        )


def build_pipeline_cohort(
    context: RunContext, pipeline: Pipeline, plan: Plan, events: EventsRecord
) -> CohortRecord:
    """Run the second stage: store the rows of a pipeline's cohort.

    Args:
        context: The store, the cluster and the run's name.
        pipeline: A pipeline that has a cohort.
        plan: Its files.
        events: Its stored events.

    Returns:
        The stored cohort.
    """
    assert plan.cohort
    by_subject = plan.splits + plan.attributes
    return build_cohort(context, plan.cohort, plan.labels, by_subject, pipeline.events, events)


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


def _run_stages(
    context: RunContext, pipeline: Pipeline, plan: Plan, timer: _Timer
) -> PipelineContents:
    spec = pipeline.model_dump(mode="json", exclude_unset=True)
    stored_fit = StoredFit.of(context.backend, pipeline.fitted) if pipeline.fitted else None

    with timer.stage("events"):
        events = ingest_pipeline_events(context, pipeline, plan)
        # A slip in a block's codes should stop the run before the cohort is built.
        wanted = prepare_blocks(context, pipeline.features, pipeline.events, plan.cohort, events)
    if not plan.cohort:
        return PipelineContents(spec=spec, events=events)

    with timer.stage("cohort"):
        if stored_fit:
            plan = replace(plan, splits=stored_fit.split_tables(context.backend))
        cohort = build_pipeline_cohort(context, pipeline, plan, events)
        pipeline.check_comparators(cohort.label_type)
        if pipeline.model:
            require_labels(cohort, pipeline.model)
    if not (wanted or stored_fit):
        return PipelineContents(spec=spec, events=events, cohort=cohort)

    with timer.stage("features"):
        if stored_fit:
            blocks = stored_fit.materialise(context, pipeline.events, events, cohort)
        else:
            blocks = materialise(context, wanted, events, cohort)

    model = stored_fit.manifest.model if stored_fit else None
    held_out = None
    if cohort.label_type and (model or pipeline.model):
        with timer.stage("model"):
            if pipeline.model:
                model = train(context, pipeline.model, cohort, blocks)
            assert model
            held_out = evaluate_held_out(
                context, model, events, cohort, blocks, pipeline.comparators
            )
    return PipelineContents(
        spec=spec,
        events=events,
        cohort=cohort,
        features=blocks,
        model=model,
        held_out=held_out,
        origin=stored_fit.origin if stored_fit else None,
    )
