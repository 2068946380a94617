"""The files that a pipeline will read, listed and checked before the store is touched."""

from dataclasses import dataclass, field
from functools import partial

from ehrscale.cluster.base import Cluster
from ehrscale.cohorts import Cohort
from ehrscale.core.locations import paths_in
from ehrscale.pipeline.spec import Pipeline
from ehrscale.sources.base import SourceTable, Withheld
from ehrscale.store.files import Files
from ehrscale.store.manifest import Omissions


@dataclass(frozen=True)
class Plan:
    """The files of one run.

    Attributes:
        events: The source's tables of events.
        vocabulary: The files that describe its codes.
        omissions: The tables that a known schema lacks here, and the files that it leaves unused.
        cohort: The cohort as it is to be built. With `fitted`, it draws no splits.
        labels: The tables of prediction rows, if the cohort has any.
        splits: The tables that give subjects their splits.
        attributes: The tables that give rows their attributes.
        label_rows: An estimate of the rows in `labels`.
    """

    events: list[SourceTable]
    vocabulary: list[str]
    omissions: Omissions
    cohort: Cohort | None = None
    labels: list[SourceTable] = field(default_factory=list)
    splits: list[SourceTable] = field(default_factory=list)
    attributes: list[SourceTable] = field(default_factory=list)
    label_rows: int = 0


def make_plan(pipeline: Pipeline, files: Files, cluster: Cluster) -> Plan:
    """List a pipeline's files, and check their headers.

    Args:
        pipeline: The pipeline.
        files: The store's folder, which every worker must be able to reach.
        cluster: One of its workers lists the files, so a client needs no access to them.

    Returns:
        The plan.
    """
    cluster.check(files, list(paths_in(pipeline.model_dump(mode="json"))))
    return cluster.call_without_queueing(partial(_plan, pipeline))


def _plan(pipeline: Pipeline) -> Plan:
    source = pipeline.events
    cohort = pipeline.cohort
    if cohort and pipeline.fitted:
        cohort = cohort.model_copy(update={"splits": {"held_out": 1.0}, "group_by": None})
    with source.advising():
        events = source.event_tables(cohort.withheld() if cohort else Withheld())
        vocabulary = source.vocabulary_files()
    if not cohort:
        return Plan(events, vocabulary, source.omissions())
    labels, splits = cohort.tables(source, needs_label=pipeline.model is not None)
    return Plan(
        events=events,
        vocabulary=vocabulary,
        omissions=source.omissions(),
        cohort=cohort,
        labels=cohort.with_split_names(labels),
        splits=cohort.with_split_names(splits),
        attributes=cohort.attribute_tables(source.local_timezone()),
        label_rows=sum(
            table.reader.estimate_rows(piece) for table in labels for piece in table.pieces
        ),
    )
