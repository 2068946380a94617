"""The files that a pipeline will read, listed and checked before the store is touched."""

from dataclasses import dataclass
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
    events: list[SourceTable]
    vocabulary: list[str]
    omissions: Omissions
    cohort: Cohort | None
    labels: list[SourceTable]
    splits: list[SourceTable]
    attributes: list[SourceTable]
    label_rows: int  # An estimate.


def make_plan(pipeline: Pipeline, files: Files, cluster: Cluster) -> Plan:
    """A worker lists the files, so a client needs no access to them."""
    cluster.check(files, list(paths_in(pipeline.model_dump(mode="json"))))
    return cluster.call_at_once(partial(_plan, pipeline))


def _plan(pipeline: Pipeline) -> Plan:
    source, cohort = pipeline.events, pipeline.cohort
    if cohort and pipeline.fitted:
        cohort = cohort.model_copy(update={"splits": {"held_out": 1.0}, "group_by": None})
    withheld = cohort.withheld() if cohort else Withheld()
    with source.advising():
        events, vocabulary = source.event_tables(withheld), source.vocabulary_files()
    needs_label = pipeline.model is not None
    labels, splits = cohort.tables(source, needs_label=needs_label) if cohort else ([], [])
    if cohort:
        labels, splits = cohort.with_split_names(labels), cohort.with_split_names(splits)
    rows = sum(table.reader.estimate_rows(piece) for table in labels for piece in table.pieces)
    attributes = cohort.attribute_tables(source.local_timezone()) if cohort else []
    return Plan(events, vocabulary, source.omissions(), cohort, labels, splits, attributes, rows)
