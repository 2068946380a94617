"""Running a pipeline's stages in order, and publishing what they made."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ehrscale.engine.cluster import Cluster
from ehrscale.engine.cohort import build_cohort
from ehrscale.engine.context import Context
from ehrscale.engine.ingest import ingest
from ehrscale.engine.materialise import check_codes, materialise
from ehrscale.engine.training import evaluate_held_out, require_labels, train
from ehrscale.pipeline.fitted import Application
from ehrscale.pipeline.spec import Pipeline, Stage
from ehrscale.store.manifest import Contents, Manifest
from ehrscale.store.storage import Storage


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    is_new: bool  # False if the run equalled the latest version, and so made none.
    seconds: dict[Stage, float]


def run_pipeline(pipeline: Pipeline, storage: Storage, cluster: Cluster) -> Outcome:
    rows = pipeline.cohort
    if rows and pipeline.fitted:
        rows = rows.model_copy(update={"splits": {"held_out": 1.0}})
    # Files and headers are checked before the store is touched.
    event_tables = pipeline.events.event_tables()
    label_tables, split_tables = (
        rows.tables(pipeline.events, needs_label=pipeline.model is not None) if rows else ([], [])
    )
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
            events = ingest(context, pipeline.events, event_tables, pipeline.partitions, previous)
            check_codes(storage, pipeline.features, events)
        if rows:
            with timed("cohort"):
                split_tables = applied.split_tables(storage) if applied else split_tables
                cohort = build_cohort(context, rows, label_tables, split_tables, events)
        if cohort and applied:
            with timed("features"):
                blocks = applied.materialise(context, events, cohort)
            model = applied.manifest.model
        elif cohort and pipeline.features:
            if pipeline.model:
                require_labels(cohort)
            with timed("features"):
                blocks = materialise(context, pipeline.features, events, cohort)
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
        manifest, is_new = storage.versions.publish(pipeline.name, contents)
    return Outcome(manifest, is_new, seconds)
