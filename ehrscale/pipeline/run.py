"""Running a pipeline's stages in order, and publishing what they made."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ehrscale.cluster.base import Cluster
from ehrscale.pipeline.fitted import Application, read_as_fitted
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
from ehrscale.store.manifest import CohortRecord, Contents, EventsRecord, Manifest


@dataclass(frozen=True, repr=False)
class PublishedRun:
    """What a run made. Printing it gives the summary."""

    manifest: Manifest
    is_new: bool  # False if the run equalled the latest version, and so made none.
    seconds: dict[Stage, float]
    url: str

    def summary(self) -> Summary:
        seconds = {stage: round(taken, 3) for stage, taken in self.seconds.items()}
        return summarise(self.manifest) | {"new_version": self.is_new, "seconds": seconds}

    def __repr__(self) -> str:
        fate = "written to" if self.is_new else "is unchanged in"
        seconds = ", ".join(f"{stage} {taken:.1f}" for stage, taken in self.seconds.items())
        version = "version", f"{self.manifest.reference} {fate} {self.url}"
        return as_text([version, *summary_lines(self.summary()), ("seconds", seconds)])


def run_pipeline(pipeline: Pipeline, backend: Backend, cluster: Cluster) -> PublishedRun:
    pipeline = read_as_fitted(pipeline, backend)
    plan, seconds = make_plan(pipeline, backend.files, cluster), dict[Stage, float]()

    @contextmanager
    def timed(stage: Stage) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[stage] = time.perf_counter() - started

    with backend.running(pipeline.name) as lease:
        context = RunContext(backend, cluster, pipeline.name, lease)
        applied = Application.of(backend, pipeline.fitted) if pipeline.fitted else None
        cohort, model, held_out, blocks = None, applied and applied.manifest.model, None, {}
        with timed("events"):
            events = events_of(context, pipeline, plan)
            wanted = prepare_blocks(
                context, pipeline.features, pipeline.events, plan.cohort, events
            )
        if plan.cohort:
            with timed("cohort"):
                plan = replace(plan, splits=applied.split_tables(backend)) if applied else plan
                cohort = cohort_of(context, pipeline, plan, events)
                pipeline.check_comparators(cohort.label_type)
                if pipeline.model:
                    require_labels(cohort, pipeline.model)
        if cohort and (applied or wanted):
            with timed("features"):
                if applied:
                    blocks = applied.materialise(context, pipeline.events, events, cohort)
                else:
                    blocks = materialise(context, wanted, events, cohort)
        if cohort and cohort.label_type and (model or pipeline.model):
            with timed("model"):
                model = train(context, pipeline.model, cohort, blocks) if pipeline.model else model
                assert model
                held_out = evaluate_held_out(
                    context, model, events, cohort, blocks, pipeline.comparators
                )
        contents = Contents(
            spec=pipeline.model_dump(mode="json", exclude_unset=True),
            events=events,
            cohort=cohort,
            features=blocks,
            model=model,
            held_out=held_out,
            origin=applied.origin if applied else None,
        )
        # If this process slept, a collector may have taken its lease for expired.
        lease.wait_for_gc()
        cluster.progress.check(now=True)
        manifest, is_new = backend.versions.publish(pipeline.name, contents)
    return PublishedRun(manifest, is_new, seconds, backend.files.url)


def events_of(
    context: RunContext, pipeline: Pipeline, plan: Plan, *, is_only_source: bool = True
) -> EventsRecord:
    """A name with one source builds on the events of its latest version."""
    latest = context.backend.versions.latest(context.name) if is_only_source else None
    partitioning = Partitioning.of(pipeline.partitions, plan.label_rows)
    previous = latest.events if latest else None
    source = pipeline.events
    with source.advising():
        return ingest(
            context, source, plan.events, plan.vocabulary, plan.omissions, partitioning, previous
        )


def cohort_of(
    context: RunContext, pipeline: Pipeline, plan: Plan, events: EventsRecord
) -> CohortRecord:
    assert plan.cohort
    others = plan.splits + plan.attributes
    return build_cohort(context, plan.cohort, plan.labels, others, pipeline.events, events)
