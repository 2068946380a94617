"""The cohort stage: a cohort's rows, with attributes and splits, partitioned as the events are.

The stage reads the cohort's tables and sends their rows to the partitions of their subjects. What
the rows are is up to the cohort, through the contract in `cohorts/base.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from ehrscale.cohorts.attributes import attribute_values
from ehrscale.cohorts.attrition import Candidates, attrition_lines, total_attrition
from ehrscale.cohorts.base import ROW_COLUMNS, Cohort
from ehrscale.cohorts.inputs import CohortPartition, CohortSetup, WholeSource
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.splits import IS_DRAWN, assign_splits, check_groups
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.errors import DataError
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.schema import SPLITS, Split
from ehrscale.core.subjects import partition_buckets, subject_hashes
from ehrscale.features.ancestry import descendants_of
from ehrscale.sources.base import Source, SourceTable
from ehrscale.sources.mapping.labels import ATTRIBUTE, LABEL_ROW
from ehrscale.sources.mapping.units import refuse_codes_that_differ_in_unit
from ehrscale.stages.context import RunContext
from ehrscale.stages.shuffle import Spill, concat_spilled, read_spills
from ehrscale.stages.source_checks import refuse_bad_rows, refuse_lost_codes, refuse_mixed_zones
from ehrscale.stages.staging import infer_readings, list_inputs, stage_inputs
from ehrscale.store.backend import Backend
from ehrscale.store.keys import reuse_key
from ehrscale.store.layout import read_events
from ehrscale.store.manifest import (
    AttritionStep,
    CohortRecord,
    EventPartition,
    EventsRecord,
    Part,
    Reading,
    Record,
    SourceFile,
    SplitCounts,
)


def build_cohort(
    context: RunContext,
    spec: Cohort,
    label_tables: Sequence[SourceTable],
    other_tables: Sequence[SourceTable],
    source: Source,
    events: EventsRecord,
) -> CohortRecord:
    """Build a cohort, or find it in the store.

    Args:
        context: The run's store and cluster.
        spec: The cohort's settings and behaviour.
        label_tables: The tables whose rows go to `Cohort.find_rows`.
        other_tables: The tables that give splits or attributes, by subject.
        source: Where the events came from, for its hierarchy of codes.
        events: The stored events.

    Returns:
        The cohort's counts, and a part for each partition of the events.

    Raises:
        SpecError: If the settings do not fit the events.
        DataError: If a table has a fault, or the cohort is empty or matches no events.
    """
    backend = context.backend
    tables = [*label_tables, *other_tables]
    descendants = context.cluster.call(None, partial(_check_codes, backend, spec, source, events))
    inputs = list_inputs(context, tables, build_cohort)
    # A cohort that reads no events depends only on who has any.
    parts_read = [p.events if spec.reads_events else p.subjects for p in events.partitions]
    key = reuse_key(
        build_cohort,
        spec,
        [item.identity for item in inputs],
        [part.checksum for part in parts_read],
        list(descendants.values()),
        events.partial_codes,
    )
    if cohort := backend.receipts.find(key, CohortRecord):
        refuse_mixed_zones([*events.sources, *cohort.sources])
        return cohort

    readings = infer_readings(context, inputs, {})
    with stage_inputs(context, "reading labels", key, inputs, readings) as area:
        files = [staged.source for staged in area.inputs]
        refuse_bad_rows(backend, tables, files)
        refuse_mixed_zones([*events.sources, *files])
        label_inputs = sum(len(table.pieces) for table in label_tables)
        if label_tables and not any(staged.spills for staged in area.inputs[:label_inputs]):
            raise DataError(f"{files[0].url} has no rows, so the cohort is empty.")

        timelines = _TimelineReader(backend, descendants, events.partial_codes)
        scan = partial(_scan, context, timelines, events.partitions)
        whole_source = WholeSource(_codes_of(backend, events), files, scan)
        setup = spec.set_up(whole_source)
        builder = _PartitionBuilder(
            backend=backend,
            key=key,
            spec=spec,
            setup=setup,
            timelines=timelines,
            partition_count=len(events.partitions),
            label_inputs=label_inputs,
            spills=area.regrouped_spills(len(events.partitions), _spilled_columns(spec)),
        )
        cohort = _build(context, builder, events, files, area.readings)
        revised = spec.revise(setup, cohort.attrition, whole_source)
        if revised != setup:
            builder = replace(builder, key=reuse_key(build_cohort, key, revised), setup=revised)
            cohort = _build(context, builder, events, files, area.readings)
        _refuse_useless(cohort, spec, events)
        return backend.receipts.record(key, cohort)


def count_splits(rows: pl.DataFrame) -> dict[Split, SplitCounts]:
    """Count the rows, subjects, labels and positives in each split.

    Args:
        rows: `subject_id`, `split` and perhaps `label`.

    Returns:
        The counts of every split, also of an empty one. Only boolean labels can be positive.
    """
    label = pl.col("label") if "label" in rows else pl.lit(None).first()
    counts = rows.group_by("split").agg(
        rows=pl.len(),
        subjects=pl.col("subject_id").n_unique(),
        labelled=label.count(),
        positives=label.sum() if rows.schema.get("label") == pl.Boolean else 0,
    )
    by_split = counts.rows_by_key("split", named=True, unique=True)
    return {split: SplitCounts(**by_split.get(split, {})) for split in SPLITS}


def total_splits(partitions: Sequence[Mapping[Split, SplitCounts]]) -> dict[Split, SplitCounts]:
    """Add up the counts of several partitions, which share no subjects.

    Args:
        partitions: What `count_splits` gave for each.

    Returns:
        The counts of every split.
    """
    totals = {}
    for split in SPLITS:
        sums = {
            name: sum(getattr(counts[split], name) for counts in partitions)
            for name in SplitCounts.model_fields
        }
        totals[split] = SplitCounts(**sums)
    return totals


@dataclass(frozen=True)
class _TimelineReader:
    backend: Backend
    descendants: Mapping[Selector, list[str]]
    partial_codes: Sequence[str]

    def read(self, partition: EventPartition) -> Timeline:
        read_columns = partial(read_events, self.backend.parts, partition)
        return Timeline(read_columns, self.descendants, self.partial_codes)

    def summarise(
        self, summarise: Callable[[Timeline], pl.DataFrame], partition: EventPartition
    ) -> tuple[None, pl.DataFrame]:
        """A task for `map_and_merge` that has only a summary, and no result of its own."""
        return None, summarise(self.read(partition))


def _scan[ResultT](
    context: RunContext,
    timelines: _TimelineReader,
    partitions: Sequence[EventPartition],
    summarise: Callable[[Timeline], pl.DataFrame],
    merge: Callable[[list[pl.DataFrame]], pl.DataFrame],
    finish: Callable[[pl.DataFrame], ResultT],
) -> ResultT:
    """With its first three arguments bound, this is a `PartitionScan`."""
    task = partial(timelines.summarise, summarise)
    result: ResultT
    _, result = context.cluster.map_and_merge(None, task, partitions, merge, finish)
    return result


class _BuiltPartition(Record):
    part: Part
    splits: dict[Split, SplitCounts]
    attrition: list[AttritionStep]
    rows_without_events: int
    subjects_without_rows: int
    rows_with_drawn_splits: int


@dataclass(frozen=True)
class _PartitionBuilder:
    """All that a worker needs to build and store one partition's rows."""

    backend: Backend
    key: str
    spec: Cohort
    setup: CohortSetup
    timelines: _TimelineReader
    partition_count: int
    label_inputs: int  # A spilled row whose origin is below this comes from a label table.
    spills: Sequence[Spill]

    def build_once(
        self, numbered: tuple[int, EventPartition]
    ) -> tuple[_BuiltPartition, pl.DataFrame | None]:
        """The stored partition and, with `group_by`, its distinct pairs of group and split."""
        number, partition = numbered
        key = reuse_key(_PartitionBuilder, self.key, number)
        build = partial(self._build, number, partition)
        built = self.backend.receipts.once(key, _BuiltPartition, build)
        if not self.spec.group_by:
            return built, None
        rows = self.backend.parts.read_frame(built.part, [self.spec.group_by, "split"])
        return built, rows.select("split", group=self.spec.group_by).drop_nulls().unique()

    def check_groups(self, groups: pl.DataFrame | None) -> None:
        if groups is not None:
            check_groups(self.spec, groups)

    def _build(self, number: int, partition: EventPartition) -> _BuiltPartition:
        parts = self.backend.parts
        subjects = parts.read_frame(partition.subjects, ["subject_id"]).to_series()
        candidates = self._find_rows(number, partition, subjects)
        rows = candidates.rows.select(self._stored_columns(candidates.rows))
        # Partitions are runs of hashes, so this order is the same for any number of them.
        rows = rows.sort(pl.Series(subject_hashes(rows["subject_id"])), *rows.columns)
        return _BuiltPartition(
            part=parts.write_frame("cohort", rows),
            splits=count_splits(rows),
            attrition=candidates.steps,
            rows_without_events=int((~rows["subject_id"].is_in(subjects.implode())).sum()),
            subjects_without_rows=int((~subjects.is_in(rows["subject_id"].implode())).sum()),
            rows_with_drawn_splits=int(candidates.rows[IS_DRAWN].sum()),
        )

    def _find_rows(self, number: int, partition: EventPartition, subjects: pl.Series) -> Candidates:
        """The cohort's own rows, with their attributes and splits."""
        spec = self.spec
        columns = _spilled_columns(spec)
        buckets = partition_buckets(number, self.partition_count)
        spilled = concat_spilled(
            read_spills(self.backend.parts, self.spills, buckets, columns), columns
        )
        is_label = spilled["origin"] < self.label_inputs
        timeline = self.timelines.read(partition) if spec.reads_events else None

        given = CohortPartition(spilled.filter(is_label), subjects, timeline)
        candidates = spec.find_rows(given, self.setup)
        rows = candidates.rows
        attributes = attribute_values(
            spec.attributes, rows, spilled.filter(~is_label), timeline, spec.missing_markers
        )
        kept = [name for name in ROW_COLUMNS if name in rows]
        candidates.rows = rows.select(kept).with_columns(**attributes)
        assign_splits(spec, candidates, spilled.select("subject_id", "split", "file", "line"))
        return candidates

    def _stored_columns(self, rows: pl.DataFrame) -> list[str]:
        names = ["subject_id", "prediction_time"]
        if self.setup.label_type:
            names.append("label")
        names.append("split")
        if self.setup.has_stays:
            names.append("stay_start")
        names += self.spec.attributes
        if "outcome_time" in rows:
            names.append("outcome_time")
        return names


def _build(
    context: RunContext,
    builder: _PartitionBuilder,
    events: EventsRecord,
    files: list[SourceFile],
    readings: dict[str, Reading],
) -> CohortRecord:
    """Build every partition, and add up their counts."""
    numbered = list(enumerate(events.partitions))
    built, _ = context.cluster.map_and_merge(
        "building cohort", builder.build_once, numbered, _merge_groups, builder.check_groups
    )
    return CohortRecord(
        sources=files,
        readings=readings,
        label_type=builder.setup.label_type,
        has_stays=builder.setup.has_stays,
        attributes=list(builder.spec.attributes),
        group_by=builder.spec.group_by,
        attrition=total_attrition([partition.attrition for partition in built]),
        splits=total_splits([partition.splits for partition in built]),
        rows_without_events=sum(partition.rows_without_events for partition in built),
        subjects_without_rows=sum(partition.subjects_without_rows for partition in built),
        rows_with_drawn_splits=sum(partition.rows_with_drawn_splits for partition in built),
        parts=[partition.part for partition in built],
    )


def _merge_groups(tables: list[pl.DataFrame | None]) -> pl.DataFrame | None:
    present = [table for table in tables if table is not None]
    return pl.concat(present).unique() if present else None


def _spilled_columns(spec: Cohort) -> dict[str, pl.DataType]:
    return LABEL_ROW | {ATTRIBUTE + name: pl.String() for name in spec.attributes}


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
