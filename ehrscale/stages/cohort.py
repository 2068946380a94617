"""The cohort stage: a cohort's rows, with attributes and splits, in partitions of subjects.

The stage reads the cohort's tables and sends their rows to the partitions of their subjects. What
the rows are is up to the cohort, through the contract in `cohorts/base.py`. Where little has
changed since the last version, `cohort_update.py` finds only the difference.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from ehrscale.cohorts.base import Cohort
from ehrscale.cohorts.inputs import WholeSource
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.splits import check_groups
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.attrition_table import attrition_lines
from ehrscale.core.errors import DataError
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.subjects import Subjects
from ehrscale.features.ancestry import descendants_of
from ehrscale.sources.base import Source, SourceTable
from ehrscale.stages.cohort_rows import RowCounts, RowFinder, TimelineReader, table_columns
from ehrscale.stages.cohort_update import CohortData, update_cohort
from ehrscale.stages.context import RunContext
from ehrscale.stages.inputs import Input
from ehrscale.stages.source_checks import refuse_bad_rows, refuse_lost_codes, refuse_mixed_zones
from ehrscale.stages.staging import (
    StagingArea,
    TableWriter,
    infer_readings,
    list_inputs,
    stage_inputs,
)
from ehrscale.store.backend import Backend
from ehrscale.store.events import StoredEvents
from ehrscale.store.keys import reuse_key
from ehrscale.store.manifest import PipelineContents
from ehrscale.store.parts import Parts
from ehrscale.store.records import CohortRecord, EventsRecord, Part, Record, Spill
from ehrscale.store.rows import StoredRows, row_partitions
from ehrscale.store.units import refuse_codes_that_differ_in_unit


def build_cohort(
    context: RunContext,
    spec: Cohort,
    label_tables: Sequence[SourceTable],
    other_tables: Sequence[SourceTable],
    source: Source,
    events: EventsRecord,
    partitions: int,
    previous: PipelineContents | None,
) -> CohortRecord:
    """Build a cohort, or find it in the store.

    Args:
        context: The run's store and cluster.
        spec: The cohort's settings and behaviour.
        label_tables: The tables whose rows go to `Cohort.find_rows`.
        other_tables: The tables that give splits or attributes, by subject.
        source: Where the events came from, for its hierarchy of codes.
        events: The stored events.
        partitions: How many to divide the subjects into.
        previous: The latest version of the run's name, whose cohort is built on if it can be.

    Returns:
        The cohort's counts and its stored rows.

    Raises:
        SpecError: If the settings do not fit the events.
        DataError: If a table has a fault, or the cohort is empty or matches no events.
    """
    backend = context.backend
    tables = [*label_tables, *other_tables]
    descendants = context.cluster.call(None, partial(_check_codes, backend, spec, source, events))
    inputs = list_inputs(context, tables, build_cohort)
    stored_events = StoredEvents.of(backend.parts, events)
    rules = reuse_key(
        build_cohort, spec, list(descendants.values()), events.partial_codes, partitions
    )
    key = reuse_key(build_cohort, rules, [item.identity for item in inputs], stored_events.content)
    if cohort := backend.receipts.find(key, CohortRecord):
        refuse_mixed_zones([*events.sources, *cohort.sources])
        return cohort

    old = previous.cohort if previous else None
    if old and not (old.patch_key and backend.parts.intact(list(old.stored_parts()))):
        old = None
    area, data = _read_tables(context, key, inputs, old, events)
    refuse_bad_rows(backend, tables, data.sources)
    refuse_mixed_zones([*events.sources, *data.sources])
    label_inputs = sum(len(table.pieces) for table in label_tables)
    if label_tables and not any(data.tables[:label_inputs]):
        raise DataError(f"{data.sources[0].url} has no rows, so the cohort is empty.")

    timelines = TimelineReader(stored_events, descendants, events.partial_codes)
    scan = partial(_scan, context, timelines, partitions)
    whole_source = WholeSource(_codes_of(backend, events), data.sources, scan)
    finder = RowFinder(spec, spec.set_up(whole_source), timelines, label_inputs)
    builder = _Builder(area, data, key, rules, partitions)
    cohort = None
    if previous and old:
        cohort = builder.update(finder, previous.events, old, {each.name for each in label_tables})
    cohort = cohort or builder.build(finder)
    revised = spec.revise(finder.setup, cohort.attrition, whole_source)
    if revised != finder.setup:
        cohort = builder.build(replace(finder, setup=revised))
    _check_groups(context, spec, cohort)
    _refuse_useless(cohort, spec, events)
    cohort = backend.receipts.record(key, cohort)
    area.discard(cohort)
    return cohort


def _read_tables(
    context: RunContext,
    key: str,
    inputs: Sequence[Input],
    old: CohortRecord | None,
    events: EventsRecord,
) -> tuple[StagingArea, CohortData]:
    """Read those of the cohort's files that `old` has not kept a copy of."""
    readings = infer_readings(
        context, inputs, old.sources if old else [], old.readings if old else {}
    )
    read = {}
    if old:
        read = {
            file.id: (file, spills) for file, spills in zip(old.sources, old.tables, strict=True)
        }
    by_id = {item.id_under(readings[item.table]): item for item in inputs}
    new_inputs = [item for name, item in by_id.items() if name not in read]
    area = stage_inputs(context, "reading labels", key, new_inputs, readings, TableWriter)
    read |= {staged.source.id: (staged.source, staged.spills) for staged in area.inputs}
    files = [read[name] for name in by_id]
    sources, tables = [file for file, _ in files], [spills for _, spills in files]
    return area, CohortData(events, sources, tables, readings)


def _scan[ResultT](
    context: RunContext,
    timelines: TimelineReader,
    partitions: int,
    summarise: Callable[[Timeline], pl.DataFrame],
    merge: Callable[[list[pl.DataFrame]], pl.DataFrame],
    finish: Callable[[pl.DataFrame], ResultT],
) -> ResultT:
    """With its first three arguments bound, this is a `PartitionScan`."""
    task = partial(timelines.summarise, summarise)
    result: ResultT
    _, result = context.cluster.map_and_merge(
        None, task, Subjects.shared_out(partitions), merge, finish
    )
    return result


class _BuiltPartition(Record):
    part: Part
    counts: RowCounts


@dataclass(frozen=True)
class _Builder:
    """Builds a cohort, from nothing or from that of an earlier version."""

    area: StagingArea
    data: CohortData
    key: str  # Of the cohort with its data.
    rules: str  # Of all but its data.
    partitions: int

    def patch_key(self, finder: RowFinder) -> str:
        return reuse_key(build_cohort, self.rules, finder.setup)

    def update(
        self, finder: RowFinder, old_events: EventsRecord, old: CohortRecord, label_tables: set[str]
    ) -> CohortRecord | None:
        context = self.area.context
        if old.patch_key != self.patch_key(finder):
            return None
        if not context.backend.parts.intact(list(old_events.stored_parts())):
            return None
        old_data = CohortData(old_events, old.sources, old.tables, old.readings)
        return update_cohort(context, finder, self.data, old_data, old, label_tables)

    def build(self, finder: RowFinder) -> CohortRecord:
        context = self.area.context
        spills = self.area.regrouped(self.data.tables, self.partitions, table_columns(finder.spec))
        key = reuse_key(_build_partition, self.key, finder.setup)
        task = partial(_build_partition, context.backend, key, finder, spills)
        built = context.cluster.map("building cohort", task, Subjects.shared_out(self.partitions))
        return CohortRecord(
            sources=self.data.sources,
            readings=self.data.readings,
            label_type=finder.setup.label_type,
            has_stays=finder.setup.has_stays,
            attributes=list(finder.spec.attributes),
            group_by=finder.spec.group_by,
            parts=[partition.part for partition in built],
            tables=self.data.tables,
            patch_key=self.patch_key(finder),
            **dict(RowCounts.total([partition.counts for partition in built])),
        )


def _build_partition(
    backend: Backend, key: str, finder: RowFinder, spills: Sequence[Spill], subjects: Subjects
) -> _BuiltPartition:
    def build() -> _BuiltPartition:
        rows, counts = finder.find(subjects, finder.read_tables(spills, subjects))
        return _BuiltPartition(part=backend.parts.write_frame("cohort", rows), counts=counts)

    own_key = reuse_key(_build_partition, key, subjects.buckets.start)
    return backend.receipts.once(own_key, _BuiltPartition, build)


def _check_groups(context: RunContext, spec: Cohort, cohort: CohortRecord) -> None:
    if spec.group_by:
        task = partial(_groups_in, context.backend.parts, spec.group_by)
        check = partial(check_groups, spec)
        context.cluster.map_and_merge(None, task, row_partitions(cohort), _merge_groups, check)


def _groups_in(parts: Parts, group_by: str, partition: StoredRows) -> tuple[None, pl.DataFrame]:
    return None, partition.read(parts).select("split", group=group_by).drop_nulls().unique()


def _merge_groups(tables: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(tables).unique()


def _codes_of(backend: Backend, events: EventsRecord) -> pl.Series:
    return backend.parts.read_frame(events.codes, ["code"]).to_series()


def _check_codes(
    backend: Backend, spec: Cohort, source: Source, events: EventsRecord
) -> dict[Selector, list[str]]:
    """Check the cohort's codes, and return the descendants of each selector that asks for them."""
    codes = _codes_of(backend, events)
    descendants = {
        selector: descendants_of(source, codes, selector.codes, f"cohort.{key}")
        for key, selector in spec.selectors().items()
        if selector.descendants
    }
    all_descendants = [code for below in descendants.values() for code in below]
    refuse_lost_codes(backend, events.sources, [*spec.defining_globs(codes), *all_descendants])
    for key, selector in spec.selectors().items():
        if not selector.descendants:
            require_matches(codes, selector.codes, f"cohort.{key}", "codes")
    spec.check_codes(codes)
    for key, selector in spec.value_selectors().items():
        chosen = codes.filter(matches(codes, [*selector.codes, *descendants.get(selector, [])]))
        refuse_codes_that_differ_in_unit(events.sources, chosen, f"cohort.{key}")
    return descendants


def _refuse_useless(cohort: CohortRecord, spec: Cohort, events: EventsRecord) -> None:
    if not cohort.rows:
        lines = attrition_lines([step.model_dump() for step in cohort.attrition])
        raise DataError(
            "\n  ".join(["The cohort is empty. These rows are left by each rule:", *lines])
        )
    spec.check_counts(cohort.attrition, sum(split.positives for split in cohort.splits.values()))
    matched = cohort.rows - cohort.rows_without_events
    # A few matches among many misses, on both sides, are chance.
    is_chance = matched * 10 < cohort.rows and cohort.subjects_without_rows * 2 > events.subjects
    if not matched or is_chance:
        how_many = f"Only {matched:,}" if matched else "None"
        raise DataError(
            f"{how_many} of the {cohort.rows:,} rows in {cohort.sources[0].url} have a subject "
            "that matches any events. Check that labels and events come from one extract, and "
            "write ids alike, letter case included."
        )
