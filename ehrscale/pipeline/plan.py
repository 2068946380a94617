"""The files that a pipeline will read, listed and checked before the store is touched."""

from dataclasses import dataclass, field, replace
from functools import partial

from ehrscale.cluster.base import Cluster
from ehrscale.cohorts import Cohort
from ehrscale.core.locations import paths_in
from ehrscale.core.subjects import power_of_two
from ehrscale.pipeline.spec import Pipeline
from ehrscale.sources import Stored, source_of
from ehrscale.sources.base import SourceTable, Withheld
from ehrscale.store.backend import Backend
from ehrscale.store.events import partitions_for
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.records import EventsRecord, Omissions

_MOST_ROWS_PER_PARTITION = 1_000_000


@dataclass(frozen=True)
class Plan:
    """The files of one run.

    Attributes:
        pipeline: As it is to run. If it names stored events, it has their source in that place.
        stored: The version whose events it names, if it does. It then has no tables of events.
        events: The source's tables of events.
        vocabulary: The files that describe its codes.
        split_file: Its file of splits.
        omissions: The tables that a known schema lacks here, and the files that it leaves unused.
        cohort: The cohort as it is to be built. With `fitted`, it draws no splits.
        labels: The tables of prediction rows, if the cohort has any.
        splits: The tables that give subjects their splits.
        attributes: The tables that give rows their attributes.
        label_rows: An estimate of the rows in `labels`.
    """

    pipeline: Pipeline
    stored: PipelineManifest | None = None
    events: list[SourceTable] = field(default_factory=list)
    vocabulary: list[str] = field(default_factory=list)
    split_file: str | None = None
    omissions: Omissions = field(default_factory=Omissions)
    cohort: Cohort | None = None
    labels: list[SourceTable] = field(default_factory=list)
    splits: list[SourceTable] = field(default_factory=list)
    attributes: list[SourceTable] = field(default_factory=list)
    label_rows: int = 0

    def partitions(self, events: EventsRecord) -> int:
        """Choose how many partitions the cohort and its features are to have.

        Args:
            events: The stored events.

        Returns:
            The pipeline's own number, or one that keeps a task's events and rows few enough.
        """
        for_rows = power_of_two(self.label_rows / _MOST_ROWS_PER_PARTITION)
        return self.pipeline.partitions or max(partitions_for(events.rows), for_rows)


def make_plan(pipeline: Pipeline, backend: Backend, cluster: Cluster) -> Plan:
    """List a pipeline's files, and check their headers.

    Args:
        pipeline: The pipeline.
        backend: The store, which every worker must be able to reach. Nothing is written to it.
        cluster: One of its workers lists the files, so a client needs no access to them.

    Returns:
        The plan.
    """
    paths = list(paths_in(pipeline.model_dump(mode="json")))
    stored = None
    source = pipeline.events
    if isinstance(source, Stored):
        backend.require()
        stored = backend.versions.get(source.version).as_pipeline()
        source = source_of(stored.spec["events"])
    elif pipeline.fitted:  # Its codes must be named as they were for the fit.
        source = source.as_fitted(backend.versions.get(pipeline.fitted.version).as_pipeline())
    cluster.check(backend.files, paths)
    plan = Plan(pipeline.model_copy(update={"events": source}), stored)
    return cluster.call_without_queueing(partial(_with_files, plan, backend))


def _with_files(plan: Plan, backend: Backend) -> Plan:
    pipeline = plan.pipeline
    source = pipeline.events
    cohort = pipeline.cohort
    if cohort and pipeline.fitted:
        cohort = cohort.model_copy(update={"splits": {"held_out": 1.0}, "group_by": None})
    withheld = cohort.withheld() if cohort else Withheld()
    if plan.stored:
        events = plan.stored.events
        codes = backend.parts.read_frame(events.codes, ["code"]).to_series()
        source.refuse_stored_labels(withheld, events.sources, codes)
        if events.splits:
            backend.parts.verify(events.splits)
            source = source.with_split_file(backend.files.url_of(events.splits.path))
    else:
        with source.advising():
            plan = replace(
                plan, events=source.event_tables(withheld), vocabulary=source.vocabulary_files()
            )
        plan = replace(plan, split_file=source.split_file(), omissions=source.omissions())
    if not cohort:
        return plan
    labels, splits = cohort.tables(source, needs_label=pipeline.model is not None)
    return replace(
        plan,
        cohort=cohort,
        labels=cohort.with_split_names(labels),
        splits=cohort.with_split_names(splits),
        attributes=cohort.attribute_tables(source.local_timezone()),
        label_rows=sum(
            table.reader.estimate_rows(piece) for table in labels for piece in table.pieces
        ),
    )
