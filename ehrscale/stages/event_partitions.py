"""Building one partition of events, from new spills and from what an earlier version stored."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.events import EventSorter
from ehrscale.core.schema import EVENT_COLUMNS, ID_DTYPES, IdType, conform
from ehrscale.core.subjects import partition_buckets, subject_partitions
from ehrscale.kernels.jit import Array
from ehrscale.sources.mapping.events import FILE_NUMBER
from ehrscale.stages.shuffle import ORIGIN, Spill, concat_spilled, read_spills
from ehrscale.stages.source_checks import (
    InputName,
    find_conflicting_facts,
    refuse_conflicting_facts,
    refuse_near_ids,
)
from ehrscale.store.backend import Backend
from ehrscale.store.keys import reuse_key
from ehrscale.store.layout import read_events, write_events
from ehrscale.store.manifest import EventPartition, EventsRecord, Record

SPILLED_COLUMNS = EVENT_COLUMNS | FILE_NUMBER
# The origin of events that are already stored. Of two equal rows, the lower origin's is kept.
_STORED_ORIGIN = -1


class BuiltEventPartition(Record):
    """One finished partition.

    Attributes:
        stored: Its parts.
        repeats: By position among the new inputs, how many rows an earlier file has too.
    """

    stored: EventPartition
    repeats: dict[int, int]


@dataclass(frozen=True)
class EventPartitionBuilder:
    """All that a task needs in order to sort, check and store any one partition.

    Attributes:
        backend: The store.
        key: A reuse key of all the inputs and settings, which each partition's key extends.
        count: The number of partitions.
        id_type: The type that all subject ids are stored in.
        drops_repeats: Whether to drop a row that an earlier file has too.
        is_mapped: Whether the user's own mapping made the events. Only then does a static fact
            with several values stop the run, since only then can the user mend it.
        base: The stored events that the new ones are added to. None starts afresh.
        spills: The new events.
        origins: The new inputs, by the `origin` of their rows.
    """

    backend: Backend
    key: str
    count: int
    id_type: IdType
    drops_repeats: bool
    is_mapped: bool
    base: EventsRecord | None
    spills: list[Spill]
    origins: list[InputName]

    def build_once(self, number: int) -> tuple[BuiltEventPartition, pl.DataFrame]:
        """Build a partition, unless a receipt shows that it is built.

        Args:
            number: Which partition, from 0.

        Returns:
            The partition, and a table of each `code` in it with its number of `events`.

        Raises:
            DataError: If ids differ only by leading zeros, or static facts conflict.
        """
        key = reuse_key(EventPartitionBuilder, self.key, number, self.count)
        events = None
        built = self.backend.receipts.find(key, BuiltEventPartition)
        if built is None:
            built, events = self._build(number)
            built = self.backend.receipts.record(key, built)
        if events is None:
            events = read_events(self.backend.parts, built.stored, ["code"]).table
        return built, _count_codes(events)

    def _build(self, number: int) -> tuple[BuiltEventPartition, pa.Table | None]:
        """Build a partition. Its events come back too, unless it is the base's, unchanged."""
        buckets = partition_buckets(number, self.count)
        new = read_spills(self.backend.parts, self.spills, buckets, SPILLED_COLUMNS)
        if self.base is None:
            return self._sort_and_store(new)
        has_same_layout = (
            len(self.base.partitions) == self.count and self.base.id_type == self.id_type
        )
        if has_same_layout and not any(map(len, new)):
            return BuiltEventPartition(stored=self.base.partitions[number], repeats={}), None
        return self._sort_and_store([*self._stored_events(self.base, number), *new])

    def _sort_and_store(self, frames: list[pl.DataFrame]) -> tuple[BuiltEventPartition, pa.Table]:
        events = concat_spilled(frames, SPILLED_COLUMNS)
        sorter = EventSorter(events.cast({"subject_id": ID_DTYPES[self.id_type]}))
        if self.id_type == "text":
            refuse_near_ids(events.select("subject_id", "origin"), self.origins)
        conflicts = find_conflicting_facts(events)
        if self.is_mapped:
            refuse_conflicting_facts(conflicts, self.origins)
        origin = events["origin"].to_numpy()
        repeated = sorter.repeats_across(_file_ids(origin, events["file_number"]))
        ordered = sorter.sorted(repeated if self.drops_repeats else None)
        stored = write_events(self.backend.parts, ordered)
        stored = stored.model_copy(update={"torn_facts": sorted(set(conflicts["code"]))})
        repeats = Counter(origin[repeated].tolist())
        return BuiltEventPartition(stored=stored, repeats=repeats), ordered.table

    def _stored_events(self, base: EventsRecord, number: int) -> list[pl.DataFrame]:
        """Read this partition's share of the base, which may have more partitions or fewer."""
        # Both counts are powers of two, so it is a part of one old partition, or several whole.
        first = number * len(base.partitions) // self.count
        overlapping = max(len(base.partitions) // self.count, 1)
        frames = []
        for partition in base.partitions[first : first + overlapping]:
            table = read_events(self.backend.parts, partition, ["subject_id", *EVENT_COLUMNS]).table
            rows = pl.DataFrame(table).with_columns(origin=_STORED_ORIGIN)
            rows = conform(rows, SPILLED_COLUMNS | ORIGIN)
            frames.append(rows.filter(subject_partitions(rows["subject_id"], self.count) == number))
        return frames


def _file_ids(origin: Array, file_number: pl.Series) -> Array:
    """Number each row's file, in the order of the inputs and then of the files within one."""
    if not file_number.count():
        return origin
    # One input may be several files, whose numbers fit in the low 16 bits.
    ids: Array = (origin.astype(np.int64) << 16) + file_number.fill_null(0).to_numpy()
    return ids


def _count_codes(events: pa.Table) -> pl.DataFrame:
    code = events["code"].combine_chunks()
    counts = np.bincount(pl.Series(code.indices).to_numpy(), minlength=len(code.dictionary))
    return pl.DataFrame({"code": pl.Series(code.dictionary), "events": counts}).filter(counts > 0)
