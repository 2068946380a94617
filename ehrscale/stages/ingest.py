"""Sources into the partitioned event store."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.errors import DataError
from ehrscale.core.events import EventSorter
from ehrscale.core.schema import EVENT_COLUMNS, ID_DTYPES, IdType, conform
from ehrscale.core.subjects import BUCKETS, partition_buckets, subject_partitions
from ehrscale.sources.base import Source, SourceTable
from ehrscale.sources.mapping.events import FILE_NUMBER
from ehrscale.sources.mapping.units import mixed_units
from ehrscale.stages.context import RunContext
from ehrscale.stages.shuffle import ORIGIN, Spill, joined, read_spills
from ehrscale.stages.source_checks import (
    find_torn_facts,
    refuse_bad_rows,
    refuse_mixed_zones,
    refuse_near_ids,
    refuse_repeats,
    refuse_torn_facts,
)
from ehrscale.stages.staging import (
    Input,
    checksums,
    identify,
    identity_of,
    survey,
    take_in,
)
from ehrscale.store.backend import Backend
from ehrscale.store.keys import reuse_key
from ehrscale.store.layout import read_events, write_events
from ehrscale.store.manifest import (
    EventPartition,
    EventsRecord,
    Omissions,
    Part,
    Reading,
    Record,
    SourceFile,
)

_SPILLED = EVENT_COLUMNS | FILE_NUMBER
_MOST_EVENTS_PER_PARTITION = 3_000_000
_MOST_ROWS_PER_PARTITION = 1_000_000
_FEWEST_EVENTS_PER_PARTITION = 500_000
_PARTITIONS_FOR_ONE_MACHINE = 8


@dataclass(frozen=True)
class Partitioning:
    fixed: int | None
    fewest: int

    @classmethod
    def of(cls, fixed: int | None, cohort_rows: int) -> "Partitioning":
        return cls(fixed, _power_of_two(-(-cohort_rows // _MOST_ROWS_PER_PARTITION)))

    def count(self, events: int) -> int:
        """A power of two that keeps a task's memory small, and a machine's cores busy."""
        for_cores = min(events // _FEWEST_EVENTS_PER_PARTITION, _PARTITIONS_FOR_ONE_MACHINE)
        for_memory = -(-events // _MOST_EVENTS_PER_PARTITION)
        return self.fixed or _power_of_two(max(for_memory, for_cores, self.fewest))


def _power_of_two(at_least: int) -> int:
    return min(1 << (max(at_least, 1) - 1).bit_length(), BUCKETS)


def ingest(
    context: RunContext,
    source: Source,
    tables: Sequence[SourceTable],
    vocabulary: Sequence[str],
    omissions: Omissions,
    partitioning: Partitioning,
    previous: EventsRecord | None,
) -> EventsRecord:
    """Store the source's events, reading only the files that `previous` does not hold."""
    inputs = identify(context, tables, ingest)
    job = _Ingest(context, source, tables, omissions, partitioning)
    identities = [item.identity for item in inputs]
    described = type(source), source.dictionary_settings(), checksums(context, vocabulary)
    key = reuse_key(ingest, identities, job.drops_repeats, partitioning, described, omissions)
    if previous and previous.request == key and job.can_extend(previous, inputs):
        events = previous
    elif found := context.backend.receipts.find(key, EventsRecord):
        events = found
    elif previous and job.can_extend(previous, inputs):
        events = job.run(key, inputs, previous)
    else:
        events = job.run(key, inputs, None)
    job.check(events.sources)
    source.check_codes(context.backend.parts.read_frame(events.codes, ["code"]).to_series())
    if source.repeated_rows is None:
        refuse_repeats(events)
    return events


def _differ(one: Reading, other: Reading) -> bool:
    """Whether stored files would now be read in another way."""
    return one.day_first != other.day_first or (one.decimal or ".") != (other.decimal or ".")


def _with_date_columns(reading: Reading, sources: Sequence[SourceFile]) -> Reading:
    """Note which time columns held dates in all of a table's files, as fresh events will too."""
    found: dict[str, bool] = {}
    for source in sources:
        for role, precisions in source.precisions.items():
            found[role] = found.get(role, True) and precisions == ["date"]
    return reading.model_copy(update={"holds_dates": found})


@dataclass(frozen=True)
class _Ingest:
    context: RunContext
    source: Source
    tables: Sequence[SourceTable]
    omissions: Omissions
    partitioning: Partitioning

    @property
    def drops_repeats(self) -> bool:
        return self.source.repeated_rows == "drop"

    def can_extend(self, previous: EventsRecord | None, inputs: Sequence[Input]) -> bool:
        return (
            previous is not None
            and {identity_of(s) for s in previous.sources} <= {item.identity for item in inputs}
            and (previous.drops_repeats == self.drops_repeats or not previous.repeats)
            and self.context.backend.parts.intact(list(previous.stored_parts()))
        )

    def check(self, sources: Sequence[SourceFile]) -> None:
        refuse_bad_rows(self.context.backend, self.tables, sources)
        refuse_mixed_zones(sources)
        if not any(source.kept for source in sources):
            raise DataError(f"There are no events in {sources[0].url}. Check events.path.")
        if self.source.is_mapped() and (mixed := mixed_units(sources)):
            code, units = next(iter(mixed.items()))
            raise DataError(
                f"The code '{code}' has values in several units ({', '.join(units[:5])}), which "
                "must not be averaged. Set `unit: unit` on its table to make the unit part of "
                "each code, or `unit: null` if that column holds something else."
            )

    def run(self, key: str, inputs: Sequence[Input], base: EventsRecord | None) -> EventsRecord:
        backend = self.context.backend
        held = {identity_of(source): source for source in base.sources} if base else {}
        new = [item for item in inputs if item.identity not in held]
        readings = survey(self.context, new, base.readings if base else {})
        if base and any(_differ(known, readings[table]) for table, known in base.readings.items()):
            return self.run(key, inputs, None)
        with take_in(self.context, "reading events", key, new, readings) as intake:
            sources = [*held.values(), *(taken.source for taken in intake.taken)]
            self.check(sources)
            text_ids = any(t.text_ids for t in intake.taken) or (base and base.id_type == "text")
            count = self.partitioning.count(sum(source.kept for source in sources))
            builder = _EventsBuilder(
                backend=backend,
                key=reuse_key(_EventsBuilder, key, sorted(held), intake.readings),
                count=count,
                id_type="text" if text_ids else "integer",
                drops_repeats=self.drops_repeats,
                is_mapped=self.source.is_mapped(),
                base=base,
                origins=[(item.table, item.piece.url) for item in new],
                spills=intake.spills(count, _SPILLED),
            )
            built, codes = self.context.cluster.map_and_merge(
                "storing events",
                builder.build_once,
                range(builder.count),
                _merge_codes,
                partial(_write_codes, backend, self.source),
            )
            repeats = sum((Counter(partition.repeats) for partition in built), Counter())
            for origin, taken in enumerate(intake.taken):
                source = taken.source.model_copy(update={"repeats": repeats[origin]})
                held[identity_of(source)] = source
            events = EventsRecord(
                request=key,
                sources=[held[item.identity] for item in inputs],
                readings={
                    table: _with_date_columns(reading, [s for s in sources if s.table == table])
                    for table, reading in intake.readings.items()
                },
                read_by_first_release=False,
                omissions=self.omissions,
                id_type=builder.id_type,
                subjects=sum(partition.stored.subjects.rows for partition in built),
                drops_repeats=self.drops_repeats,
                codes=codes,
                partitions=[partition.stored for partition in built],
            )
            return backend.receipts.record(key, events)


class _BuiltEvents(Record):
    stored: EventPartition
    repeats: dict[int, int]  # By position among the new inputs.


@dataclass(frozen=True)
class _EventsBuilder:
    backend: Backend
    key: str
    count: int
    id_type: IdType
    drops_repeats: bool
    is_mapped: bool
    base: EventsRecord | None
    spills: list[Spill]
    origins: list[tuple[str, str]]  # The table and the URL of each new input.

    def build_once(self, number: int) -> tuple[_BuiltEvents, pl.DataFrame]:
        key = reuse_key(_EventsBuilder, self.key, number, self.count)
        if built := self.backend.receipts.find(key, _BuiltEvents):
            table = None
        else:
            built, table = self._build(number)
            built = self.backend.receipts.record(key, built)
        if table is None:
            table = read_events(self.backend.parts, built.stored, ["code"]).table
        code = table["code"].combine_chunks()
        events = np.bincount(pl.Series(code.indices).to_numpy(), minlength=len(code.dictionary))
        counts = pl.DataFrame({"code": pl.Series(code.dictionary), "events": events})
        return built, counts.filter(events > 0)

    def _build(self, number: int) -> tuple[_BuiltEvents, pa.Table | None]:
        buckets = partition_buckets(number, self.count)
        parts = self.backend.parts
        new = read_spills(parts, self.spills, buckets, _SPILLED)
        base = self.base
        if (
            base
            and not any(map(len, new))
            and (len(base.partitions), base.id_type) == (self.count, self.id_type)
        ):
            return _BuiltEvents(stored=base.partitions[number], repeats={}), None
        old = self._stored_rows(base, number) if base else []
        events = joined([*old, *new], _SPILLED)
        sorter = EventSorter(events.cast({"subject_id": ID_DTYPES[self.id_type]}))
        origin = events["origin"].to_numpy()
        if self.id_type == "text":
            refuse_near_ids(events.select("subject_id", "origin"), self.origins)
        torn = find_torn_facts(events)
        if self.is_mapped:
            refuse_torn_facts(torn, self.origins)
        file = origin
        if events["file_number"].count():
            # One input may be several files, whose numbers fit in the low 16 bits.
            file = (origin.astype(np.int64) << 16) + events["file_number"].fill_null(0).to_numpy()
        repeated = sorter.repeats_across(file)
        ordered = sorter.sorted(repeated if self.drops_repeats else None)
        repeats = Counter(origin[repeated].tolist())
        stored = write_events(parts, ordered)
        stored = stored.model_copy(update={"torn_facts": sorted(set(torn["code"]))})
        return _BuiltEvents(stored=stored, repeats=repeats), ordered.table

    def _stored_rows(self, base: EventsRecord, number: int) -> list[pl.DataFrame]:
        """This partition's share of the earlier ones, of which there may be more or fewer."""
        first = number * len(base.partitions) // self.count
        frames = []
        for partition in base.partitions[
            first : first + max(len(base.partitions) // self.count, 1)
        ]:
            table = read_events(self.backend.parts, partition, ["subject_id", *EVENT_COLUMNS]).table
            rows = conform(pl.DataFrame(table).with_columns(origin=-1), _SPILLED | ORIGIN)
            frames.append(rows.filter(subject_partitions(rows["subject_id"], self.count) == number))
        return frames


def _merge_codes(counts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(counts).group_by("code").sum()


def _write_codes(backend: Backend, source: Source, counts: pl.DataFrame) -> Part:
    codes = counts.join(source.describe(counts["code"]), on="code", how="left").sort("code")
    return backend.parts.write_frame("codes", codes)
