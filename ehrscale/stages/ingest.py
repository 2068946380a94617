"""The events stage: from a source's files to the stored events.

A run starts from the events of an earlier version, if one has some of the same files. It reads
only the other files (`staging.py`, `event_writing.py`), passes over those that have gone
(`erasure.py`), checks the subjects that this touches (`findings.py`), and merges segments where
that is due (`compaction.py`).
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from ehrscale.core.errors import DataError
from ehrscale.core.subjects import Subjects
from ehrscale.sources.base import Piece, Source, SourceTable
from ehrscale.sources.readers.files import opened
from ehrscale.sources.readers.parquet import count_rows
from ehrscale.stages.code_counts import store_codes
from ehrscale.stages.compaction import compact
from ehrscale.stages.context import RunContext
from ehrscale.stages.erasure import erase_vanished_subjects
from ehrscale.stages.event_writing import SPILLED_COLUMNS, EventWriter, Written, store_spilled
from ehrscale.stages.findings import with_findings
from ehrscale.stages.inputs import Input, InputIdentity, checksum_pieces
from ehrscale.stages.source_checks import (
    refuse_bad_rows,
    refuse_lone_deletions,
    refuse_mixed_zones,
    refuse_repeats,
)
from ehrscale.stages.staging import StagingArea, infer_readings, list_inputs, stage_inputs
from ehrscale.store.events import StoredEvents, partitions_for
from ehrscale.store.keys import reuse_key
from ehrscale.store.parts import Parts
from ehrscale.store.records import EventsRecord, Omissions, Part, Reading, Segment, SourceFile
from ehrscale.store.units import mixed_units

_log = logging.getLogger(__name__)


def ingest(
    context: RunContext,
    source: Source,
    tables: Sequence[SourceTable],
    vocabulary: Sequence[str],
    split_file: str | None,
    omissions: Omissions,
    earlier: Iterable[EventsRecord],
) -> EventsRecord:
    """Store a source's events, reading only the files that are not stored yet.

    Args:
        context: The run.
        source: The pipeline's `events`.
        tables: The source's tables, with their files listed.
        vocabulary: The URLs of the files that describe its codes.
        split_file: The URL of its own splits, which are kept for other pipelines' cohorts.
        omissions: The tables and files that the source did not find or use, for the record.
        earlier: Other versions' events. The first that has any of these files is built on.

    Returns:
        The stored events.

    Raises:
        DataError: If the files have no events, too many bad rows, or rows that conflict.
    """
    inputs = list_inputs(context, tables, ingest)
    run = _IngestRun(context, source, tables, inputs, split_file, omissions)
    key = run.request_key(vocabulary)
    events = context.backend.receipts.find(key, EventsRecord)
    if events:
        _log.info("All %d inputs of events are already stored.", len(inputs))
    else:
        base = next(filter(run.can_build_on, earlier), None)
        events = base if base and base.request == key else run.store(key, base)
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
    split_file: str | None
    omissions: Omissions

    @property
    def drops_repeats(self) -> bool:
        return self.source.repeated_rows == "drop"

    def request_key(self, vocabulary: Sequence[str]) -> str:
        identities = [item.identity for item in self.inputs]
        urls = [*vocabulary, self.split_file] if self.split_file else vocabulary
        contents = checksum_pieces(self.context, [Piece.file(url) for url in urls])
        checksums = [content.checksum for content in contents]
        metadata = [type(self.source), self.source.dictionary_settings(), checksums]
        return reuse_key(ingest, identities, self.drops_repeats, metadata, self.omissions)

    def can_build_on(self, events: EventsRecord) -> bool:
        wanted = {item.identity for item in self.inputs}
        if wanted.isdisjoint(map(InputIdentity.of, events.sources)):
            return False
        return self.context.backend.parts.intact(list(events.stored_parts()))

    def check(self, sources: Sequence[SourceFile]) -> None:
        """Refuse files that give no events, or events that cannot be trusted."""
        refuse_bad_rows(self.context.backend, self.tables, sources)
        refuse_mixed_zones(sources)
        if not any(source.kept for source in sources):
            raise DataError(f"There are no events in {sources[0].url}. Check events.path.")
        refuse_lone_deletions(sources)
        mixed = mixed_units(sources) if self.source.is_mapped() else {}
        if mixed:
            code, units = next(iter(mixed.items()))
            raise DataError(
                f"The code '{code}' has values in several units ({', '.join(units[:5])}), which "
                "must not be averaged. Set `unit: unit` on its table to make the unit part of "
                "each code, or `unit: null` if that column holds something else."
            )

    def store(self, key: str, base: EventsRecord | None) -> EventsRecord:
        """Read the inputs that `base` lacks, add them to the rest of it, and record the result."""
        context = self.context
        old_sources = base.sources if base else []
        readings = infer_readings(context, self.inputs, old_sources, base.readings if base else {})
        by_id = {item.id_under(readings[item.table]): item for item in self.inputs}
        stored = {source.id: source for source in old_sources if source.id in by_id}
        new_inputs = [item for name, item in by_id.items() if name not in stored]
        _log.info("Reading %d inputs of events; %d are stored.", len(new_inputs), len(stored))
        area = stage_inputs(context, "reading events", key, new_inputs, readings, EventWriter)
        read = stored | {staged.source.id: staged.source for staged in area.inputs}
        sources = [read[name] for name in by_id]
        self.check(sources)

        old_segments = []
        if base:
            staying = StoredEvents.of(context.backend.parts, base).of_files(stored.values())
            old_segments = list(staying.segments)
        new_segments = _new_segments(area, key)
        events = EventsRecord(
            request=key,
            sources=sources,
            readings=_with_date_columns(readings, sources),
            read_by_first_release=False,
            omissions=self.omissions,
            # One id that is no integer makes all of them text.
            id_type="text" if any(source.has_text_ids for source in sources) else "integer",
            subjects=0,
            drops_repeats=self.drops_repeats,
            codes=store_codes(context, self.source, sources, new_segments, base),
            segments=old_segments + new_segments,
            splits=self._store_splits(base),
        )
        if base:
            events = erase_vanished_subjects(area, events, base)
        if base and (base.id_type, base.drops_repeats) != (events.id_type, events.drops_repeats):
            base = None  # Its findings do not carry over.
        events = with_findings(context, events, base, is_mapped=self.source.is_mapped())
        events = context.backend.receipts.record(key, compact(area, events))
        area.discard(events)
        return events

    def _store_splits(self, base: EventsRecord | None) -> Part | None:
        if not self.split_file:
            return None
        copy = partial(
            _copy_splits, self.context.backend.parts, self.split_file, base.splits if base else None
        )
        return self.context.cluster.call(None, copy)


def _new_segments(area: StagingArea, key: str) -> list[Segment]:
    """The segments of the staged inputs, and new ones for whatever they have spilled."""
    segments = [segment for staged in area.inputs for segment in staged.segments]
    by_input = [staged.spills for staged in area.inputs]
    if spilled := sum(spill.part.rows for spills in by_input for spill in spills):
        count = partitions_for(spilled)
        spills = area.regrouped(by_input, count, SPILLED_COLUMNS)
        ids = [staged.source.id for staged in area.inputs]
        store = partial(store_spilled, area.context.backend.parts, spills, ids)
        tasks = {
            reuse_key(store_spilled, area.context.name, key, ids, number, count): subjects
            for number, subjects in enumerate(Subjects.shared_out(count))
        }
        for written in area.map("storing events", store, Written, tasks):
            segments += written.segments
    return segments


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


def _copy_splits(parts: Parts, url: str, earlier: Part | None) -> Part:
    with opened(url) as file:
        content = file.read()
    if earlier and parts.open(earlier).read() == content:
        return earlier
    return parts.write_bytes("splits", "parquet", content, count_rows(url))
