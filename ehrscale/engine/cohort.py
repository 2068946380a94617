"""Label tables into a cohort that is partitioned as the events are."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from ehrscale.cohorts import Cohort
from ehrscale.cohorts.rows import RowBuilder
from ehrscale.engine.checks import refuse_bad_rows, refuse_mixed_zones
from ehrscale.engine.context import Context
from ehrscale.engine.intake import identify, take_in
from ehrscale.engine.shuffle import Spill, joined, read_spills
from ehrscale.errors import DataError
from ehrscale.schema import LABEL_COLUMNS, SPLITS, LabelType, Split
from ehrscale.sources.base import Table
from ehrscale.sources.labels import LABEL_ROW
from ehrscale.spec import fingerprint
from ehrscale.store.manifest import (
    CohortRecord,
    EventsRecord,
    Part,
    Record,
    SourceFile,
    SplitCounts,
)
from ehrscale.store.storage import Storage
from ehrscale.subjects import partition_buckets

# Raise this when the same labels would give other rows.
_REVISION = 1


def build_cohort(
    context: Context,
    spec: Cohort,
    label_tables: Sequence[Table],
    split_tables: Sequence[Table],
    events: EventsRecord,
) -> CohortRecord:
    storage, tables = context.storage, [*label_tables, *split_tables]
    inputs = identify(context, tables)
    subjects = [partition.subjects for partition in events.partitions]
    key = fingerprint(
        "cohort",
        _REVISION,
        [item.identity for item in inputs],
        [part.checksum for part in subjects],
        spec.splits,
        spec.seed,
    )
    if cohort := storage.receipts.find(key, CohortRecord):
        refuse_mixed_zones([*events.sources, *cohort.sources])
        return cohort

    with take_in(context, "reading labels", key, inputs, {}) as intake:
        sources = [taken.source for taken in intake.taken]
        refuse_bad_rows(storage, tables, sources)
        refuse_mixed_zones([*events.sources, *sources])
        label_count = sum(len(table.pieces) for table in label_tables)
        if not any(taken.spills for taken in intake.taken[:label_count]):
            raise DataError(f"{sources[0].url} has no rows, so the cohort is empty.")
        has_stays = any("stay_start" in source.filled for source in sources)
        builder = _PartitionBuilder(
            storage,
            key,
            RowBuilder(spec, _label_type(sources), has_stays),
            len(subjects),
            intake.spills(len(subjects), LABEL_ROW),
            label_count,
        )
        built = context.cluster.map(
            "building cohort", builder.build_once, list(enumerate(subjects))
        )
        cohort = CohortRecord(
            sources=sources,
            label_type=builder.rows.label_type,
            has_stays=has_stays,
            splits={split: _total([b.splits[split] for b in built]) for split in SPLITS},
            rows_without_events=sum(b.rows_without_events for b in built),
            subjects_without_rows=sum(b.subjects_without_rows for b in built),
            rows_with_drawn_splits=sum(b.rows_with_drawn_splits for b in built),
            parts=[b.part for b in built],
        )
        # A few matches among many misses, on both sides, are chance.
        matched = cohort.rows - cohort.rows_without_events
        if not matched or (
            matched * 10 < cohort.rows and cohort.subjects_without_rows * 2 > events.subjects
        ):
            raise DataError(
                f"{f'Only {matched:,}' if matched else 'None'} of the {cohort.rows:,} rows in "
                f"{sources[0].url} have a subject that matches any events. Check that labels and "
                "events come from one extract, and write ids alike, letter case included."
            )
        return storage.receipts.record(key, cohort)


class _Built(Record):
    part: Part
    splits: dict[Split, SplitCounts]
    rows_without_events: int
    subjects_without_rows: int
    rows_with_drawn_splits: int


@dataclass(frozen=True)
class _PartitionBuilder:
    storage: Storage
    key: str
    rows: RowBuilder
    count: int
    spills: list[Spill]
    label_inputs: int  # The origins from this one on give splits.

    def build_once(self, job: tuple[int, Part]) -> _Built:
        key = fingerprint(self.key, job[0])
        return self.storage.receipts.once(key, _Built, partial(self._build, *job))

    def _build(self, number: int, subjects_part: Part) -> _Built:
        parts, buckets = self.storage.parts, partition_buckets(number, self.count)
        spilled = joined(read_spills(parts, self.spills, buckets, LABEL_ROW), LABEL_ROW)
        is_label = spilled["origin"] < self.label_inputs
        labels, splits = spilled.filter(is_label), spilled.filter(~is_label)
        subjects = parts.read_frame(subjects_part, ["subject_id"]).to_series()
        rows, drawn = self.rows.build(labels, splits, subjects)
        label = pl.col("label") if self.rows.label_type else pl.lit(None).first()
        counts = rows.group_by("split").agg(
            rows=pl.len(),
            subjects=pl.col("subject_id").n_unique(),
            labelled=label.count(),
            positives=label.sum() if self.rows.label_type == "boolean" else 0,
        )
        found = counts.rows_by_key("split", named=True, unique=True)
        return _Built(
            part=parts.write_frame("cohort", rows),
            splits={split: SplitCounts(**found.get(split, {})) for split in SPLITS},
            rows_without_events=int((~rows["subject_id"].is_in(subjects.implode())).sum()),
            subjects_without_rows=int((~subjects.is_in(rows["subject_id"].implode())).sum()),
            rows_with_drawn_splits=drawn,
        )


def _total(counts: Sequence[SplitCounts]) -> SplitCounts:
    names = SplitCounts.model_fields
    return SplitCounts(**{name: sum(getattr(c, name) for c in counts) for name in names})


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
