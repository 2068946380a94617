"""A cohort, from label tables or from the events, partitioned as the events are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from ehrscale.cohorts import Cohort, Labels
from ehrscale.cohorts.attributes import with_attributes
from ehrscale.cohorts.attrition import Candidates, attrition_lines
from ehrscale.cohorts.derived import Coverage, Derived
from ehrscale.cohorts.matching import matched_ids
from ehrscale.cohorts.observation import count_last_days, end_of_extract, merge_last_days
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.splits import assign_splits, check_groups
from ehrscale.cohorts.stays import (
    count_stays_by_day,
    has_many_open_stays,
    merge_stays_by_day,
    start_of_open_stays,
)
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.errors import DataError
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.schema import LABEL_COLUMNS, SPLITS, LabelType, Split
from ehrscale.core.subjects import partition_buckets, subject_hashes
from ehrscale.features.ancestry import descendants_of
from ehrscale.kernels.timeline import NEVER
from ehrscale.sources.base import Source, SourceTable
from ehrscale.sources.mapping.labels import ATTRIBUTE, LABEL_ROW
from ehrscale.sources.mapping.units import refuse_codes_that_differ_in_unit
from ehrscale.stages.context import RunContext
from ehrscale.stages.shuffle import Spill, joined, read_spills
from ehrscale.stages.source_checks import refuse_bad_rows, refuse_lost_codes, refuse_mixed_zones
from ehrscale.stages.staging import identify, survey, take_in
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
    """The other tables give splits or attributes, by subject."""
    backend, tables = context.backend, [*label_tables, *other_tables]
    codes = backend.parts.read_frame(events.codes, ["code"]).to_series()
    descendants = context.cluster.call("", partial(_checked_codes, backend, spec, source, events))
    inputs = identify(context, tables, build_cohort)
    reads_events = isinstance(spec, Derived) or bool(spec.selectors())
    data = [(p.events if reads_events else p.subjects).checksum for p in events.partitions]
    identities = [item.identity for item in inputs]
    of_codes = list(descendants.values()), events.partial_codes
    key = reuse_key(build_cohort, identities, data, spec, of_codes)
    if cohort := backend.receipts.find(key, CohortRecord):
        refuse_mixed_zones([*events.sources, *cohort.sources])
        return cohort

    with take_in(context, "reading labels", key, inputs, survey(context, inputs, {})) as intake:
        sources = [taken.source for taken in intake.taken]
        refuse_bad_rows(backend, tables, sources)
        refuse_mixed_zones([*events.sources, *sources])
        label_inputs = sum(len(table.pieces) for table in label_tables)
        if label_tables and not any(taken.spills for taken in intake.taken[:label_inputs]):
            raise DataError(f"{sources[0].url} has no rows, so the cohort is empty.")
        has_stays = any("stay_start" in source.filled for source in sources)
        find_end = partial(_find_end, context, events, descendants)
        builder = _CohortBuilder(
            backend=backend,
            key=key,
            spec=spec,
            label_type="boolean" if isinstance(spec, Derived) else _label_type(sources),
            has_stays=spec.has_stays if isinstance(spec, Derived) else has_stays,
            extract=spec.survey(codes, find_end) if isinstance(spec, Derived) else None,
            descendants=descendants,
            partial_codes=events.partial_codes,
            readings=intake.readings,
            count=len(events.partitions),
            label_inputs=label_inputs,
        )
        builder = replace(builder, spills=intake.spills(builder.count, builder.columns))
        cohort = _build(context, builder, events, sources)
        # This takes another pass, which few extracts need.
        if builder.extract and has_many_open_stays(cohort.attrition):
            _, open_from = context.cluster.map_and_merge(
                "", builder.count_stays, events.partitions, merge_stays_by_day, start_of_open_stays
            )
            if open_from < NEVER:
                extract = replace(builder.extract, open_from=open_from)
                builder = replace(
                    builder, key=reuse_key(build_cohort, key, open_from), extract=extract
                )
                cohort = _build(context, builder, events, sources)
        _refuse_useless(cohort, spec, events)
        return backend.receipts.record(key, cohort)


def _build(
    context: RunContext, builder: "_CohortBuilder", events: EventsRecord, sources: list[SourceFile]
) -> CohortRecord:
    jobs = list(enumerate(events.partitions))
    built, _ = context.cluster.map_and_merge(
        "building cohort", builder.build_once, jobs, _distinct, builder.check_groups
    )
    return builder.record(built, sources)


def _checked_codes(
    backend: Backend, spec: Cohort, source: Source, events: EventsRecord
) -> dict[Selector, list[str]]:
    """The descendants of each selector that asks for them, once its codes prove to exist."""
    codes, descendants = backend.parts.read_frame(events.codes, ["code"]).to_series(), {}
    for place, selector in spec.selectors().items():
        if selector.descendants:
            descendants[selector] = descendants_of(source, codes, selector.codes, f"cohort.{place}")
    below = [code for found in descendants.values() for code in found]
    refuse_lost_codes(backend, events.sources, [*spec.defining(codes), *below])
    for place, selector in spec.selectors().items():
        if not selector.descendants:
            require_matches(codes, selector.codes, f"cohort.{place}", "codes")
    if isinstance(spec, Derived):
        spec.check_codes(codes)
    for place, selector in spec.measured().items():
        chosen = codes.filter(matches(codes, [*selector.codes, *descendants.get(selector, [])]))
        refuse_codes_that_differ_in_unit(events.sources, chosen, f"cohort.{place}")
    return descendants


def _find_end(
    context: RunContext,
    events: EventsRecord,
    descendants: Mapping[Selector, list[str]],
    ends: Selector | None,
) -> int:
    count = partial(_count_last_days, context.backend, descendants, ends)
    _, end = context.cluster.map_and_merge(
        "", count, events.partitions, merge_last_days, end_of_extract
    )
    return int(end)


def _count_last_days(
    backend: Backend,
    descendants: Mapping[Selector, list[str]],
    ends: Selector | None,
    partition: EventPartition,
) -> tuple[None, pl.DataFrame]:
    timeline = Timeline(partial(read_events, backend.parts, partition), descendants)
    return None, count_last_days(timeline, timeline.select(ends) if ends else None)


def _refuse_useless(cohort: CohortRecord, spec: Cohort, events: EventsRecord) -> None:
    if not cohort.rows:
        lines = attrition_lines([step.model_dump() for step in cohort.attrition])
        raise DataError(
            "\n  ".join(["The cohort is empty. These rows are left by each rule:", *lines])
        )
    if isinstance(spec, Derived):
        spec.check_counts(cohort.attrition, sum(own.positives for own in cohort.splits.values()))
    # A few matches among many misses, on both sides, are chance.
    matched = cohort.rows - cohort.rows_without_events
    if not matched or (
        matched * 10 < cohort.rows and cohort.subjects_without_rows * 2 > events.subjects
    ):
        raise DataError(
            f"{f'Only {matched:,}' if matched else 'None'} of the {cohort.rows:,} rows in "
            f"{cohort.sources[0].url} have a subject that matches any events. Check that labels "
            "and events come from one extract, and write ids alike, letter case included."
        )


class _BuiltRows(Record):
    part: Part
    splits: dict[Split, SplitCounts]
    attrition: list[AttritionStep]
    rows_without_events: int
    subjects_without_rows: int
    rows_with_drawn_splits: int


@dataclass(frozen=True)
class _CohortBuilder:
    backend: Backend
    key: str
    spec: Cohort
    label_type: LabelType | None
    has_stays: bool
    extract: Coverage | None
    descendants: Mapping[Selector, list[str]]
    partial_codes: Sequence[str]
    readings: dict[str, Reading]
    count: int
    label_inputs: int  # The origins from this one on are other tables.
    spills: Sequence[Spill] = ()

    @property
    def columns(self) -> dict[str, pl.DataType]:
        return LABEL_ROW | {ATTRIBUTE + name: pl.String() for name in self.spec.attributes}

    def build_once(self, job: tuple[int, EventPartition]) -> tuple[_BuiltRows, pl.DataFrame | None]:
        key = reuse_key(_CohortBuilder, self.key, job[0])
        built = self.backend.receipts.once(key, _BuiltRows, partial(self._build, *job))
        if not (group := self.spec.group_by):
            return built, None
        groups = self.backend.parts.read_frame(built.part, [group, "split"])
        return built, groups.select("split", group=group).drop_nulls().unique()

    def count_stays(self, partition: EventPartition) -> tuple[None, pl.DataFrame]:
        timeline = self._timeline(partition)
        assert isinstance(self.spec, Derived)
        assert timeline
        assert self.extract
        return None, count_stays_by_day(self.spec.find_stays(timeline, self.extract))

    def check_groups(self, groups: pl.DataFrame | None) -> None:
        if groups is not None:
            check_groups(self.spec, groups)

    def record(self, built: Sequence[_BuiltRows], sources: list[SourceFile]) -> CohortRecord:
        return CohortRecord(
            sources=sources,
            readings=self.readings,
            label_type=self.label_type,
            has_stays=self.has_stays,
            attributes=list(self.spec.attributes),
            group_by=self.spec.group_by,
            attrition=[
                AttritionStep(
                    rule=steps[0].rule,
                    rows=sum(step.rows for step in steps),
                    subjects=sum(step.subjects for step in steps),
                )
                for steps in zip(*(b.attrition for b in built), strict=True)
            ],
            splits=total_splits([b.splits for b in built]),
            rows_without_events=sum(b.rows_without_events for b in built),
            subjects_without_rows=sum(b.subjects_without_rows for b in built),
            rows_with_drawn_splits=sum(b.rows_with_drawn_splits for b in built),
            parts=[b.part for b in built],
        )

    def _build(self, number: int, partition: EventPartition) -> _BuiltRows:
        parts, spec = self.backend.parts, self.spec
        buckets = partition_buckets(number, self.count)
        spilled = joined(read_spills(parts, self.spills, buckets, self.columns), self.columns)
        is_label = spilled["origin"] < self.label_inputs
        subjects = parts.read_frame(partition.subjects, ["subject_id"]).to_series()
        timeline = self._timeline(partition)
        funnel = self._candidates(spilled.filter(is_label), subjects, timeline)
        funnel.rows = with_attributes(spec, funnel.rows, spilled.filter(~is_label), timeline)
        assign_splits(spec, funnel, spilled.select("subject_id", "split", "file", "line"))
        rows = funnel.rows.select(
            "subject_id",
            "prediction_time",
            *["label"] * bool(self.label_type),
            "split",
            *["stay_start"] * self.has_stays,
            *spec.attributes,
            *["outcome_time"] * ("outcome_time" in funnel.rows),
        )
        # Partitions are runs of hashes, so this order is the same for any number of them.
        rows = rows.sort(pl.Series(subject_hashes(rows["subject_id"])), *rows.columns)
        return _BuiltRows(
            part=parts.write_frame("cohort", rows),
            splits=count_splits(rows),
            attrition=funnel.steps,
            rows_without_events=int((~rows["subject_id"].is_in(subjects.implode())).sum()),
            subjects_without_rows=int((~subjects.is_in(rows["subject_id"].implode())).sum()),
            rows_with_drawn_splits=int(funnel.rows["drawn"].sum()),
        )

    def _timeline(self, partition: EventPartition) -> Timeline | None:
        if not (self.spec.selectors() or isinstance(self.spec, Derived)):
            return None
        read = partial(read_events, self.backend.parts, partition)
        return Timeline(read, self.descendants, self.partial_codes)

    def _candidates(
        self, labels: pl.DataFrame, subjects: pl.Series, timeline: Timeline | None
    ) -> Candidates:
        if isinstance(self.spec, Derived) and timeline and self.extract:
            return self.spec.rows(timeline, self.extract)
        assert isinstance(self.spec, Labels)
        label = pl.col(LABEL_COLUMNS[self.label_type or "boolean"])
        return self.spec.rows(labels.with_columns(matched_ids(labels, subjects), label=label))


def count_splits(rows: pl.DataFrame) -> dict[Split, SplitCounts]:
    label = pl.col("label") if "label" in rows else pl.lit(None).first()
    counts = rows.group_by("split").agg(
        rows=pl.len(),
        subjects=pl.col("subject_id").n_unique(),
        labelled=label.count(),
        positives=label.sum() if rows.schema.get("label") == pl.Boolean else 0,
    )
    found = counts.rows_by_key("split", named=True, unique=True)
    return {split: SplitCounts(**found.get(split, {})) for split in SPLITS}


def total_splits(counts: Sequence[Mapping[Split, SplitCounts]]) -> dict[Split, SplitCounts]:
    names = SplitCounts.model_fields
    return {
        split: SplitCounts(**{n: sum(getattr(c[split], n) for c in counts) for n in names})
        for split in SPLITS
    }


def _distinct(groups: list[pl.DataFrame | None]) -> pl.DataFrame | None:
    found = [each for each in groups if each is not None]
    return pl.concat(found).unique() if found else None


def _label_type(sources: Sequence[SourceFile]) -> LabelType | None:
    """The type of the one label column that has values. ACES writes the others as nulls."""
    found = {
        label_type: source.url
        for source in sources
        for label_type, column in LABEL_COLUMNS.items()
        if column in source.filled
    }
    if len(found) > 1:
        kinds = " and ".join(f"{label_type} labels ({url})" for label_type, url in found.items())
        raise DataError(f"The cohort has {kinds}. Choose one column with cohort.label.")
    return next(iter(found), None)
