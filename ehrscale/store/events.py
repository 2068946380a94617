"""Reading some subjects' events, which may lie in several segments.

Each segment's index says which of its runs are wanted. Those are copied side by side, and only a
subject whose runs overlap in time is sorted again.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.arrays import numpy_view, read_only
from ehrscale.core.events import EMPTY_VALUES, SortedEvents, sort_events, sort_within
from ehrscale.core.fingerprints import fingerprint
from ehrscale.core.repeats import find_repeats
from ehrscale.core.revisions import resolve_revisions
from ehrscale.core.schema import ID_DTYPES
from ehrscale.core.subjects import Subjects, power_of_two, subject_hashes
from ehrscale.core.terms import IdType
from ehrscale.kernels.jit import Array
from ehrscale.kernels.runs import copy_runs, run_positions, take
from ehrscale.store import format_1
from ehrscale.store.parts import Parts
from ehrscale.store.records import EventsRecord, Part, Segment, SourceFile
from ehrscale.store.segments import SegmentIndex, segment_index
from ehrscale.store.streams import read_chunks

MOST_EVENTS_PER_PARTITION = 3_000_000
_FEWEST_EVENTS_PER_PARTITION = 500_000
_PARTITIONS_FOR_ONE_MACHINE = 8
_REMOVED = -1  # The `origin` of an event that readers pass over.


def partitions_for(events: float) -> int:
    """Choose how many tasks are to share some events.

    Args:
        events: How many there are in all.

    Returns:
        A power of two that keeps a task's memory small, and a machine's cores busy.
    """
    for_cores = min(events // _FEWEST_EVENTS_PER_PARTITION, _PARTITIONS_FOR_ONE_MACHINE)
    return power_of_two(max(events / MOST_EVENTS_PER_PARTITION, for_cores))


@dataclass(frozen=True)
class Runs:
    """The stored runs of some subjects, in order of subject and then of time.

    The size and the times of a run take in the events of removed files.

    Attributes:
        table: For each run its `subject_id` and `hash`, its `segment` as a position in `segments`,
            its `start` there and its number of `events`, and what the segment's index says of it.
            `subject` numbers the subjects from 0.
        segments: Those that were looked in.
        indexes: Theirs.
    """

    table: pl.DataFrame
    segments: Sequence[Segment]
    indexes: Sequence[SegmentIndex]

    @property
    def overlapping(self) -> Array:
        """The subjects of which some run starts before the one before it has ended."""
        subject = self.table["subject"].to_numpy()
        overlaps = (
            self.table["first_time"].to_numpy()[1:] <= self.table["last_time"].to_numpy()[:-1]
        )
        return np.unique(subject[1:][overlaps & (subject[1:] == subject[:-1])])


@dataclass(frozen=True)
class StoredEvents:
    """A version's events, or those of some of its subjects. Nothing is read until it is asked for.

    Attributes:
        parts: The store's parts.
        segments: Those that can hold the subjects.
        inputs: The `id` of each source file, in order. An event's `origin` is a position in this.
        codes: The table of all codes.
        id_type: The type of all ids.
        drops_repeats: Whether some rows that an earlier file has too are to be passed over.
        subjects: Whose events these are.
    """

    parts: Parts
    segments: Sequence[Segment]
    inputs: Sequence[str]
    codes: Part
    id_type: IdType
    drops_repeats: bool = False
    subjects: Subjects = Subjects.shared_out(1)[0]

    @classmethod
    def of(cls, parts: Parts, record: EventsRecord) -> StoredEvents:
        """Open a version's events.

        Args:
            parts: The store's parts.
            record: The events.

        Returns:
            Those of all subjects.
        """
        inputs = [source.id for source in record.sources]
        drops_repeats = record.drops_repeats and record.repeats > 0
        return cls(parts, record.segments, inputs, record.codes, record.id_type, drops_repeats)

    def of_subjects(self, subjects: Subjects) -> StoredEvents:
        """Narrow the events down.

        Args:
            subjects: Some of those that it has.

        Returns:
            Only their events.
        """
        segments = [segment for segment in self.segments if segment.overlaps(subjects.buckets)]
        return replace(self, segments=segments, subjects=subjects)

    def of_files(self, files: Iterable[SourceFile]) -> StoredEvents:
        """Narrow the events down by where they came from.

        Args:
            files: Some of the version's sources. Format 1 cannot tell them apart, and gives all.

        Returns:
            The events of those files. Segments that they share with others stay as they are stored.
        """
        wanted = {file.id for file in files}
        segments = []
        for segment in self.segments:
            if wanted.issuperset(segment.inputs):
                segments.append(segment)
            elif not wanted.isdisjoint(segment.inputs):
                inputs = [name if name in wanted else None for name in segment.inputs]
                segments.append(segment.model_copy(update={"inputs": inputs}))
        return replace(self, segments=segments)

    def partitions(self, count: int) -> list[StoredEvents]:
        """Share all subjects' events out.

        Args:
            count: The number of partitions: any power of two.

        Returns:
            The events of each.
        """
        return [self.of_subjects(subjects) for subjects in Subjects.shared_out(count)]

    @property
    def content(self) -> str:
        """A fingerprint of its segments' data, for reuse keys. Where files lie plays no part."""
        rank = _ranks(self.inputs)
        segments = [
            (
                segment.events.checksum,
                segment.index.checksum,
                [rank[name] for name in segment.inputs],
            )
            for segment in self.segments
        ]
        return fingerprint(segments, self.id_type, self.drops_repeats)

    def ids(self) -> pl.Series:
        """List the subjects, without reading their events.

        Returns:
            Their ids, sorted.
        """
        if self._is_format_1:
            return self._chosen([self.parts.read_frame(each.index) for each in self.segments])[
                "subject_id"
            ].sort()
        return self.runs().table["subject_id"].unique(maintain_order=True)

    def read(self, *, text: bool = True) -> SortedEvents:
        """Read the events that predictions can see.

        Args:
            text: Whether text values are needed.

        Returns:
            The events by id, with their revisions resolved, and without dropped repeats.
        """
        if self._is_format_1:
            frames = [format_1.read_partition(self.parts, segment) for segment in self.segments]
            return sort_events(self._chosen(frames))
        text |= self.drops_repeats
        events = self.read_as_stored(self.runs(), text=text, origins=self.drops_repeats)
        if self.drops_repeats:
            events = events.without(find_repeats(events))
        return resolve_revisions(events)

    def runs(self, *, by_hash: bool = False) -> Runs:
        """Look the subjects up in every segment's index.

        Args:
            by_hash: Order the subjects by their hash, and not by their id.

        Returns:
            Their runs.
        """
        indexes = [segment_index(self.parts, segment) for segment in self.segments]
        chosen = list(map(self._runs_in, self.segments, indexes, strict=True))
        found = [pair for pair in zip(indexes, chosen, strict=True) if len(pair[1])]

        def column(arrays: list[Array], dtype: type = np.int64) -> Array:
            return np.concatenate([np.empty(0, dtype), *arrays])

        dtype = ID_DTYPES[self.id_type]
        ids = [_ids_at(index, runs, dtype) for index, runs in found]
        starts = column([index.edges[runs] for index, runs in found])
        table = pl.DataFrame(
            {
                "subject_id": pl.concat([pl.Series(dtype=dtype), *ids], rechunk=True),
                "hash": column([index.hashes[runs] for index, runs in found], np.uint64),
                "segment": np.repeat(np.arange(len(indexes)), list(map(len, chosen))),
                "start": starts,
                "events": column([index.edges[runs + 1] for index, runs in found]) - starts,
                "first_time": column([index.first_time[runs] for index, runs in found]),
                "last_time": column([index.last_time[runs] for index, runs in found]),
                "is_suspect": column([index.is_suspect[runs] for index, runs in found], np.bool_),
            }
        )
        subject = ["hash", "subject_id"] if by_hash else ["subject_id"]
        table = table.sort(*subject, "first_time", maintain_order=True)
        numbered = table.with_columns(subject=pl.col("subject_id").rle_id().cast(pl.Int64))
        return Runs(numbered, self.segments, indexes)

    def read_as_stored(
        self, runs: Runs, *, text: bool = True, origins: bool = True
    ) -> SortedEvents:
        """Read some runs with their repeats, deletions and revisions, but not removed files.

        Args:
            runs: As `runs` gave them.
            text: Whether text values are needed.
            origins: Whether `origin` is needed. Events with keys always get it.

        Returns:
            The events, in the order of the runs.
        """
        lengths = runs.table["events"].to_numpy()
        places = np.append(0, lengths.cumsum())
        firsts = np.flatnonzero(np.diff(runs.table["subject"].to_numpy(), prepend=-1))
        merger = _Merger(int(places[-1]), self.inputs)
        segment_of_run = runs.table["segment"].to_numpy()
        starts = runs.table["start"].to_numpy()
        in_stored_order = np.lexsort((starts, segment_of_run))
        cuts = np.flatnonzero(np.diff(segment_of_run[in_stored_order])) + 1
        codes = self.parts.cached(self.codes.path, self._read_codes)
        for own in np.split(in_stored_order, cuts) if len(lengths) else ():
            segment = runs.segments[segment_of_run[own[0]]]
            index = runs.indexes[segment_of_run[own[0]]]
            left_out = () if text else ("text_value",)
            table, offsets = read_chunks(
                self.parts, segment.events, index.chunks, starts[own], left_out
            )
            numbers = self.parts.cached(
                (segment.index.path, self.codes.path), partial(codes.numbers_of, index)
            )
            merger.add(segment, table, numbers, (offsets, lengths[own], places[own]))
        ids = runs.table["subject_id"].gather(firsts)
        edges = places[np.append(firsts, len(lengths))]
        has_removed_files = any(segment.has_removed_files for segment in merger.segments)
        needs_origins = origins or has_removed_files or "key" in merger.columns
        events = SortedEvents(ids, edges, codes.names, merger.finish(needs_origins), merger.text())
        if has_removed_files:
            events = events.where(events["origin"] != _REMOVED)
        return sort_within(events, runs.overlapping)

    def segment_by_segment(self) -> Iterator[SortedEvents]:
        """Read every row, for work that does not need whole histories.

        Yields:
            The events that each segment has, if any, as `read_as_stored` gives them.
        """
        for segment in self.segments:
            alone = replace(self, segments=[segment])
            if events := alone.read_as_stored(alone.runs()):
                yield events

    def _runs_in(self, segment: Segment, index: SegmentIndex) -> Array:
        runs = self.subjects.among(index.hashes)
        if not segment.has_removed_files:
            return runs
        is_wanted = np.array([name is not None for name in segment.inputs])
        return np.intersect1d(runs, index.runs_from(is_wanted), assume_unique=True)

    @property
    def _is_format_1(self) -> bool:
        return any(segment.is_format_1 for segment in self.segments)

    def _chosen(self, frames: list[pl.DataFrame]) -> pl.DataFrame:
        """The rows of these subjects, in frames of format 1."""
        rows = pl.concat(frames)
        hashes = subject_hashes(rows["subject_id"])
        order = np.argsort(hashes, kind="stable")
        return rows[order[self.subjects.among(hashes[order])]]

    def _read_codes(self) -> _Codes:
        return _Codes(self.parts.read_frame(self.codes, ["code"]).to_series())


def _ranks(inputs: Sequence[str]) -> dict[str | None, int]:
    """The `origin` that stands for each entry of a segment's `inputs`."""
    return {None: _REMOVED} | {name: position for position, name in enumerate(inputs)}


def _ids_at(index: SegmentIndex, runs: Array, dtype: pl.DataType) -> pl.Series:
    """A partition's subjects stand together, and slicing is far quicker than gathering."""
    are_together = runs[-1] - runs[0] + 1 == len(runs)
    ids = index.ids.slice(int(runs[0]), len(runs)) if are_together else index.ids.gather(runs)
    return ids if ids.dtype == dtype else ids.cast(dtype)


@dataclass(frozen=True)
class _Codes:
    """All the codes of a version, sorted."""

    names: pl.Series

    @property
    def nbytes(self) -> int:
        return int(self.names.estimated_size())

    def numbers_of(self, index: SegmentIndex) -> Array:
        """Each of a segment's codes as a position in `names`, or any if no seen event has it."""
        own = index.codes["code"]
        numbers = self.names.search_sorted(own).to_numpy().astype(np.int32)
        return read_only(np.where(numbers < len(self.names), numbers, 0))


class _Merger:
    """Copies runs from one segment after another to their places."""

    def __init__(self, size: int, inputs: Sequence[str]) -> None:
        self.columns: dict[str, Array] = {
            "code": np.empty(size, np.int32),
            "time": np.empty(size, np.int64),
        }
        self._size = size
        self._rank = _ranks(inputs)
        self._added: list[tuple[Segment, pa.Table, tuple[Array, Array, Array]]] = []

    def add(
        self, segment: Segment, table: pa.Table, codes: Array, runs: tuple[Array, Array, Array]
    ) -> None:
        """Take runs that are given by their starts in the table, their lengths and their places."""
        copied = [name for name in table.column_names if name not in ("origin", "text_value")]
        for name in copied:
            source = numpy_view(table[name])
            self._copy(name, take(codes, source) if name == "code" else source, runs)
        self._added.append((segment, table.drop_columns(copied), runs))

    @property
    def segments(self) -> list[Segment]:
        return [segment for segment, _, _ in self._added]

    def finish(self, needs_origins: bool) -> dict[str, Array]:
        if "numeric_value" not in self.columns:
            self.columns["numeric_value"] = np.full(self._size, EMPTY_VALUES["numeric_value"])
        for segment, table, runs in self._added if needs_origins else ():
            ranks = np.array([self._rank[name] for name in segment.inputs], np.int32)
            if "origin" in table.column_names:
                origins = take(read_only(ranks), numpy_view(table["origin"]))
            else:
                origins = np.full(table.num_rows, ranks[0])
            self._copy("origin", origins, runs)
        return self.columns

    def text(self) -> pl.Series | None:
        texts = [pl.Series(dtype=pl.String).clear(1)]
        positions = None
        count = 1
        for _, table, (starts, lengths, places) in self._added:
            if "text_value" in table.column_names:
                if positions is None:
                    positions = np.zeros(self._size, np.uint32)  # The first text is null.
                positions[run_positions(places, lengths)] = run_positions(starts + count, lengths)
                texts.append(pl.Series(table["text_value"]))
                count += table.num_rows
        return None if positions is None else pl.concat(texts, rechunk=True).gather(positions)

    def _copy(self, name: str, source: Array, runs: tuple[Array, Array, Array]) -> None:
        if name not in self.columns:
            self.columns[name] = np.full(self._size, EMPTY_VALUES[name])
        starts, lengths, places = runs
        copy_runs(read_only(source), starts, lengths, self.columns[name], places)
