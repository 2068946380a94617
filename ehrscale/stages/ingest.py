"""The events stage: from a source's files to the partitioned event store.

New files are read into spills (`staging.py`). Once their rows are counted, the number of
partitions is chosen, and one task builds each (`event_partitions.py`).
"""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.schema import IdType
from ehrscale.core.subjects import BUCKETS
from ehrscale.sources.base import Piece, Source, SourceTable
from ehrscale.sources.mapping.units import mixed_units
from ehrscale.stages.context import RunContext
from ehrscale.stages.event_partitions import (
    SPILLED_COLUMNS,
    BuiltEventPartition,
    EventPartitionBuilder,
)
from ehrscale.stages.inputs import Input, InputIdentity, checksum_pieces
from ehrscale.stages.source_checks import (
    InputName,
    refuse_bad_rows,
    refuse_mixed_zones,
    refuse_repeats,
)
from ehrscale.stages.staging import (
    StagedInput,
    StagingArea,
    infer_readings,
    list_inputs,
    stage_inputs,
)
from ehrscale.store.backend import Backend
from ehrscale.store.keys import reuse_key
from ehrscale.store.manifest import EventsRecord, Omissions, Part, Reading, SourceFile

_log = logging.getLogger(__name__)

_MOST_EVENTS_PER_PARTITION = 3_000_000
_MOST_ROWS_PER_PARTITION = 1_000_000
_FEWEST_EVENTS_PER_PARTITION = 500_000
_PARTITIONS_FOR_ONE_MACHINE = 8


@dataclass(frozen=True)
class Partitioning:
    """How the number of partitions is chosen, once the events have been counted.

    Attributes:
        fixed: The number that the user asked for. None leaves the choice to `count`.
        fewest: The least that keeps each partition's share of the cohort small enough.
    """

    fixed: int | None
    fewest: int

    @classmethod
    def of(cls, fixed: int | None, cohort_rows: int) -> Partitioning:
        """Make the rule for a pipeline.

        Args:
            fixed: The pipeline's `partitions`, if it sets them.
            cohort_rows: An estimate of its number of prediction rows.

        Returns:
            A rule that is equal for similar estimates, so that they share a reuse key.
        """
        return cls(fixed, _power_of_two(math.ceil(cohort_rows / _MOST_ROWS_PER_PARTITION)))

    def count(self, events: int) -> int:
        """Choose the number of partitions.

        Args:
            events: How many are to be stored in all.

        Returns:
            A power of two that keeps a task's memory small, and a machine's cores busy.
        """
        for_cores = min(events // _FEWEST_EVENTS_PER_PARTITION, _PARTITIONS_FOR_ONE_MACHINE)
        for_memory = math.ceil(events / _MOST_EVENTS_PER_PARTITION)
        return self.fixed or _power_of_two(max(for_memory, for_cores, self.fewest))


def ingest(
    context: RunContext,
    source: Source,
    tables: Sequence[SourceTable],
    vocabulary: Sequence[str],
    omissions: Omissions,
    partitioning: Partitioning,
    previous: EventsRecord | None,
) -> EventsRecord:
    """Store a source's events, reading only the files that are not stored yet.

    Args:
        context: The run.
        source: The pipeline's `events`.
        tables: The source's tables, with their files listed.
        vocabulary: The URLs of the files that describe its codes.
        omissions: The tables and files that the source did not find or use, for the record.
        partitioning: How to choose the number of partitions.
        previous: The events of the latest version. They are added to if none of their files has
            changed or gone. None reads every file, unless a receipt has the whole result.

    Returns:
        The stored events.

    Raises:
        DataError: If the files have no events, too many bad rows, or rows that conflict.
    """
    inputs = list_inputs(context, tables, ingest)
    run = _IngestRun(context, source, tables, inputs, omissions, partitioning)
    key = run.request_key(vocabulary)
    events = run.reusable_events(key, previous)
    if events:
        _log.info("All %d inputs of events are already stored.", len(inputs))
    elif previous and run.can_extend(previous):
        events = run.store(key, base=previous)
    else:
        events = run.store(key, base=None)
    # Limits such as `max_bad_rows` are no part of the key, so reused events are checked too.
    run.check(events.sources)
    source.check_codes(context.backend.parts.read_frame(events.codes, ["code"]).to_series())
    if source.repeated_rows is None:
        refuse_repeats(events)
    return events


@dataclass(frozen=True)
class _IngestRun:
    """The steps of one call of `ingest`, whose arguments its fields hold."""

    context: RunContext
    source: Source
    tables: Sequence[SourceTable]
    inputs: Sequence[Input]
    omissions: Omissions
    partitioning: Partitioning

    @property
    def drops_repeats(self) -> bool:
        return self.source.repeated_rows == "drop"

    def request_key(self, vocabulary: Sequence[str]) -> str:
        identities = [item.identity for item in self.inputs]
        contents = checksum_pieces(self.context, [Piece.file(url) for url in vocabulary])
        checksums = [content.checksum for content in contents]
        dictionary = [type(self.source), self.source.dictionary_settings(), checksums]
        return reuse_key(
            ingest, identities, self.drops_repeats, self.partitioning, dictionary, self.omissions
        )

    def reusable_events(self, key: str, previous: EventsRecord | None) -> EventsRecord | None:
        """Find stored events that answer this very request: the latest version's, or any."""
        if previous and previous.request == key and self.can_extend(previous):
            return previous
        return self.context.backend.receipts.find(key, EventsRecord)

    def can_extend(self, previous: EventsRecord) -> bool:
        """Whether all of these stored events are still wanted, as they are."""
        stored = {InputIdentity.of(source) for source in previous.sources}
        if not stored <= {item.identity for item in self.inputs}:
            return False
        if previous.repeats and previous.drops_repeats != self.drops_repeats:
            return False
        return self.context.backend.parts.intact(list(previous.stored_parts()))

    def check(self, sources: Sequence[SourceFile]) -> None:
        """Refuse files that give no events, or events that cannot be trusted."""
        refuse_bad_rows(self.context.backend, self.tables, sources)
        refuse_mixed_zones(sources)
        if not any(source.kept for source in sources):
            raise DataError(f"There are no events in {sources[0].url}. Check events.path.")
        mixed = mixed_units(sources) if self.source.is_mapped() else {}
        if mixed:
            code, units = next(iter(mixed.items()))
            raise DataError(
                f"The code '{code}' has values in several units ({', '.join(units[:5])}), which "
                "must not be averaged. Set `unit: unit` on its table to make the unit part of "
                "each code, or `unit: null` if that column holds something else."
            )

    def store(self, key: str, base: EventsRecord | None) -> EventsRecord:
        """Read the inputs that `base` lacks, store them with its events, and record the result."""
        old_sources = base.sources if base else []
        old_readings = base.readings if base else {}
        stored = {InputIdentity.of(source) for source in old_sources}
        new_inputs = [item for item in self.inputs if item.identity not in stored]
        readings = infer_readings(self.context, new_inputs, old_readings)
        if any(_reads_differently(old, readings[table]) for table, old in old_readings.items()):
            _log.info("New files change how dates or numbers are read, so all are read again.")
            return self.store(key, base=None)

        _log.info("Reading %d inputs of events; %d are stored.", len(new_inputs), len(stored))
        with stage_inputs(self.context, "reading events", key, new_inputs, readings) as area:
            sources = [*old_sources, *(staged.source for staged in area.inputs)]
            self.check(sources)
            event_count = sum(source.kept for source in sources)
            count = self.partitioning.count(event_count)
            _log.info("Storing %d events in %d partitions.", event_count, count)
            builder = EventPartitionBuilder(
                backend=self.context.backend,
                key=reuse_key(EventPartitionBuilder, key, sorted(stored), readings),
                count=count,
                id_type=_id_type(base, area.inputs),
                drops_repeats=self.drops_repeats,
                is_mapped=self.source.is_mapped(),
                base=base,
                origins=[InputName(item.table, item.piece.url) for item in new_inputs],
                spills=area.regrouped_spills(count, SPILLED_COLUMNS),
            )
            built, codes = self.context.cluster.map_and_merge(
                "storing events",
                builder.build_once,
                range(count),
                _merge_code_counts,
                partial(_write_codes, self.context.backend, self.source),
            )
            events = EventsRecord(
                request=key,
                sources=self._in_input_order([*old_sources, *_with_repeats(area, built)]),
                readings=_with_date_columns(readings, sources),
                read_by_first_release=False,
                omissions=self.omissions,
                id_type=builder.id_type,
                subjects=sum(partition.stored.subjects.rows for partition in built),
                drops_repeats=self.drops_repeats,
                codes=codes,
                partitions=[partition.stored for partition in built],
            )
            return self.context.backend.receipts.record(key, events)

    def _in_input_order(self, sources: Sequence[SourceFile]) -> list[SourceFile]:
        by_identity = {InputIdentity.of(source): source for source in sources}
        return [by_identity[item.identity] for item in self.inputs]


def _power_of_two(at_least: int) -> int:
    """Round up to a power of two, but not past the number of buckets."""
    return min(1 << (max(at_least, 1) - 1).bit_length(), BUCKETS)


def _reads_differently(old: Reading, new: Reading) -> bool:
    """Whether stored files would now be read in another way."""
    return old.day_first != new.day_first or (old.decimal or ".") != (new.decimal or ".")


def _id_type(base: EventsRecord | None, new: Sequence[StagedInput]) -> IdType:
    """One id that is no integer, old or new, makes all of them text."""
    was_text = base is not None and base.id_type == "text"
    return "text" if was_text or any(staged.text_ids for staged in new) else "integer"


def _with_repeats(area: StagingArea, built: Sequence[BuiltEventPartition]) -> list[SourceFile]:
    """Give each new input's record its number of repeated rows, over all partitions."""
    repeats: Counter[int] = Counter()
    for partition in built:
        repeats.update(partition.repeats)
    return [
        staged.source.model_copy(update={"repeats": repeats[origin]})
        for origin, staged in enumerate(area.inputs)
    ]


def _with_date_columns(
    readings: dict[str, Reading], sources: Sequence[SourceFile]
) -> dict[str, Reading]:
    """Note which time columns held only dates in all of a table's files.

    Fresh events are later read on the assumption that theirs do too.
    """
    holds_dates: dict[str, dict[str, bool]] = {table: {} for table in readings}
    for source in sources:
        by_column = holds_dates.setdefault(source.table, {})
        for column, precisions in source.precisions.items():
            by_column[column] = by_column.get(column, True) and precisions == ["date"]
    return {
        table: reading.model_copy(update={"holds_dates": holds_dates[table]})
        for table, reading in readings.items()
    }


def _merge_code_counts(counts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(counts).group_by("code").sum()


def _write_codes(backend: Backend, source: Source, counts: pl.DataFrame) -> Part:
    """Store the table of all codes, with their numbers of events and their descriptions."""
    codes = counts.join(source.describe(counts["code"]), on="code", how="left").sort("code")
    return backend.parts.write_frame("codes", codes)
