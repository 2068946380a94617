"""Running a pipeline's stages in order, and publishing what they made."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ehrscale.engine.cluster import Cluster
from ehrscale.engine.cohort import build_cohort
from ehrscale.engine.context import Context
from ehrscale.engine.ingest import Partitioning, ingest
from ehrscale.engine.materialise import materialise, prepare_blocks
from ehrscale.engine.training import evaluate_held_out, require_labels, train
from ehrscale.pipeline.fitted import Application
from ehrscale.pipeline.plan import make_plan
from ehrscale.pipeline.spec import Pipeline, Stage
from ehrscale.pipeline.summary import Summary, as_text, summarise, summary_lines
from ehrscale.store.manifest import Contents, Manifest
from ehrscale.store.storage import Storage


@dataclass(frozen=True, repr=False)
class Outcome:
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


def run_pipeline(pipeline: Pipeline, storage: Storage, cluster: Cluster) -> Outcome:
    plan, source = make_plan(pipeline, storage.files, cluster), pipeline.events
    partitioning = Partitioning.of(pipeline.partitions, plan.label_rows)
    seconds: dict[Stage, float] = {}

    @contextmanager
    def timed(stage: Stage) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[stage] = time.perf_counter() - started

    with storage.running(pipeline.name) as lease:
        context = Context(pipeline.name, storage, cluster, lease)
        applied = Application.of(storage, pipeline.fitted) if pipeline.fitted else None
        cohort = model = held_out = None
        blocks = {}
        with timed("events"):
            latest = storage.versions.latest(pipeline.name)
            previous = latest.events if latest else None
            events = ingest(context, source, plan.events, plan.vocabulary, partitioning, previous)
            prepared = prepare_blocks(context, pipeline.features, source, plan.cohort, events)
        if plan.cohort:
            with timed("cohort"):
                others = (
                    applied.split_tables(storage) if applied else plan.splits
                ) + plan.attributes
                cohort = build_cohort(context, plan.cohort, plan.labels, others, source, events)
        if cohort and applied:
            with timed("features"):
                blocks = applied.materialise(context, source, events, cohort)
            model = applied.manifest.model
        elif cohort and pipeline.features:
            if pipeline.model:
                require_labels(cohort)
            with timed("features"):
                blocks = materialise(context, prepared, events, cohort)
        if cohort and (pipeline.model or (model and cohort.label_type)):
            with timed("model"):
                model = train(context, pipeline.model, cohort, blocks) if pipeline.model else model
                held_out = model and evaluate_held_out(context, model, cohort, blocks)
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
        manifest, is_new = storage.versions.publish(pipeline.name, contents)
    return Outcome(manifest, is_new, seconds, storage.files.url)
