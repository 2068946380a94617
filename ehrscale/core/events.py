"""Whole subjects' events in canonical order, as plain arrays.

Events are ordered by all their fields, so that no sum depends on the order of a source.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from ehrscale.core import durations
from ehrscale.core.arrays import read_only, to_numpy_filled
from ehrscale.core.globs import matches
from ehrscale.core.schema import BIRTH_CODE, EVENT_COLUMNS, TIME, conform
from ehrscale.core.subjects import subject_hashes
from ehrscale.kernels.jit import Array
from ehrscale.kernels.ordering import SortKeys, sort_subjects
from ehrscale.kernels.revisions import NO_KEY
from ehrscale.kernels.runs import count_each, group_runs, take
from ehrscale.kernels.tallies import NO_TIME

# Where only the year of a birth or an age is known, real events can precede it by up to a year.
_GRACE_BEFORE_BIRTH = durations.microseconds("366d")

# The columns of numbers besides `code`, each with what stands for "none".
EMPTY_VALUES: dict[str, np.generic] = {
    "time": np.int64(NO_TIME),
    "numeric_value": np.float32(np.nan),
    "known_time": np.int64(NO_TIME),
    "key": np.int64(NO_KEY),
    "line": np.int64(0),
    "recorded_at": np.int64(NO_TIME),
    "is_deletion": np.uint8(0),
    "origin": np.int32(0),
    "file_number": np.uint16(0),
}
_ALWAYS_PRESENT = ("time", "numeric_value")


@dataclass(frozen=True)
class SortedEvents:
    """Events by subject and time, with each subject's static facts first.

    Attributes:
        ids: The subjects.
        edges: Subject s has the events from `edges[s]` up to `edges[s + 1]`.
        codes: The names that the column `code` points at, sorted. Some may have no event.
        columns: `time`, `code` and `numeric_value`, and those others of `EMPTY_VALUES` that some
            event fills. `origin` and `file_number` say which input and file an event came from.
        text: Each event's text value. None if no event has one, or they were not read.
    """

    ids: pl.Series
    edges: Array
    codes: pl.Series
    columns: dict[str, Array]
    text: pl.Series | None = None

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __getitem__(self, name: str) -> Array:
        """A column. One that no event fills is made up, and takes no memory."""
        if name in self.columns:
            return self.columns[name]
        return np.broadcast_to(EMPTY_VALUES[name], len(self))

    def subject_of_each(self) -> Array:
        """Find whose every event is. For all events, this is quicker than `subject_at`.

        Returns:
            For each, a position in `ids`.
        """
        return np.repeat(np.arange(len(self.ids), dtype=np.int32), np.diff(self.edges))

    def subject_at(self, positions: Array) -> Array:
        """Find whose some events are.

        Args:
            positions: Among the events.

        Returns:
            For each, a position in `ids`.
        """
        return np.searchsorted(self.edges, positions, "right") - 1

    def positions_of(self, glob: str) -> Array:
        """Find the events of some codes.

        Args:
            glob: A code, or a glob of codes.

        Returns:
            Their positions, ascending.
        """
        is_chosen = matches(self.codes, [glob]).to_numpy()
        if not is_chosen.any():
            return np.empty(0, np.int64)
        return np.flatnonzero(take(read_only(is_chosen), read_only(self["code"].view(np.uint32))))

    def taken(self, positions: Array) -> SortedEvents:
        """Gather every column. The caller sets `ids` and `edges`, unless they still hold.

        Args:
            positions: Among the events.

        Returns:
            The events at those positions.
        """
        positions = read_only(positions.astype(np.uint32, copy=False))
        columns = {name: take(read_only(each), positions) for name, each in self.columns.items()}
        text = None if self.text is None else self.text.gather(positions)
        return replace(self, columns=columns, text=text)

    def where(self, is_kept: Array) -> SortedEvents:
        """Keep some events. A subject stays, even with none.

        Args:
            is_kept: A boolean for each event.

        Returns:
            Those for which it is true.
        """
        kept = np.flatnonzero(is_kept)
        return replace(self.taken(kept), edges=np.searchsorted(kept, self.edges))

    def without(self, positions: Array) -> SortedEvents:
        """Leave out some events. A subject stays, even with none.

        Args:
            positions: Among the events. There may be none.

        Returns:
            The others.
        """
        if not len(positions):
            return self
        is_kept = np.ones(len(self), bool)
        is_kept[positions] = False
        return self.where(is_kept)

    def without_columns(self, *names: str) -> SortedEvents:
        """Leave out some columns.

        Args:
            *names: They need not be there.

        Returns:
            The same events with the other columns.
        """
        columns = {name: column for name, column in self.columns.items() if name not in names}
        return replace(self, columns=columns)

    def to_frame(self, positions: Array | None = None) -> pl.DataFrame:
        """Give events as a table, with nulls where they have no value.

        Args:
            positions: Those to give. None gives all.

        Returns:
            `subject_id` and the `EVENT_COLUMNS`, with `code` as text.
        """
        if positions is None:
            events = self
            subject = self.subject_of_each()
        else:
            events = self.taken(positions)
            subject = self.subject_at(positions)
        columns = {
            "subject_id": self.ids.gather(subject),
            "code": self.codes.gather(events["code"]),
            "numeric_value": pl.Series(events["numeric_value"], nan_to_null=True),
        }
        for name in {"time", "known_time"} & events.columns.keys():
            columns[name] = pl.Series(events[name]).replace(NO_TIME, None).cast(TIME)
        if events.text is not None:
            columns["text_value"] = events.text
        return conform(pl.DataFrame(columns), EVENT_COLUMNS | {"code": pl.String()})

    @cached_property
    def before_birth(self) -> Array:
        """The positions of the events that lie over a year before their subject's birth.

        They have placeholder dates, such as 1900-01-01, and are not part of any history.
        """
        time = self["time"]
        births = self.positions_of(BIRTH_CODE)
        births = births[time[births] != NO_TIME]
        subject, first_birth = np.unique(self.subject_at(births), return_index=True)
        births = births[first_birth]

        # Most births begin their subject's events or follow a static fact, and need no search.
        follows_timed_event = (births > self.edges[subject]) & (time[births - 1] != NO_TIME)
        births = births[follows_timed_event]
        counts = births - self.edges[subject[follows_timed_event]]

        # These are the positions from each subject's first event up to its birth, end to end.
        earlier = np.repeat(births - counts.cumsum(), counts) + np.arange(counts.sum())
        cutoff = np.repeat(time[births] - _GRACE_BEFORE_BIRTH, counts)
        return np.asarray(earlier[(time[earlier] != NO_TIME) & (time[earlier] < cutoff)])


def sort_events(events: pl.DataFrame, *, by_hash: bool = False) -> SortedEvents:
    """Put a table of events in order. Each subject's rows move as one, if they stand together.

    Args:
        events: `subject_id` and the `EVENT_COLUMNS`, and perhaps others of `EMPTY_VALUES`.
        by_hash: Order the subjects by their hash, as the store does, and not by their id.

    Returns:
        The same events.
    """
    runs = events["subject_id"].rle().struct.unnest()
    ids, subject = _ranks(runs["value"].alias("subject_id"))
    if by_hash:
        hash_order = np.argsort(subject_hashes(ids), kind="stable")
        ids = ids.gather(hash_order)
        subject = np.argsort(hash_order).astype(np.int32)[subject]
    order = np.empty(len(events), np.uint32)
    edges = group_runs(subject, len(ids), runs["len"].cast(pl.Int64).to_numpy(writable=True), order)
    codes, code = _ranks(events["code"])
    columns = {"code": code}
    for name, empty in EMPTY_VALUES.items():
        if name in _ALWAYS_PRESENT or (name in events and events[name].count()):
            columns[name] = to_numpy_filled(events[name], empty.item())
    text = events["text_value"].rechunk() if events["text_value"].count() else None
    unsorted = SortedEvents(ids, edges, codes, columns, text)
    return _sorted(unsorted, order, np.arange(len(ids)))


def sort_within(events: SortedEvents, subjects: Array) -> SortedEvents:
    """Restore the order of subjects whose events were put together from several places.

    Args:
        events: Grouped by subject. All but those of `subjects` are in order already.
        subjects: Positions in `events.ids`.

    Returns:
        The same events.
    """
    if not len(subjects):
        return events
    return _sorted(events, np.arange(len(events), dtype=np.uint32), subjects)


def _sorted(events: SortedEvents, order: Array, subjects: Array) -> SortedEvents:
    keys = (
        events["time"],
        events["code"],
        events["numeric_value"].view(np.uint32),
        np.empty(0, np.int32) if events.text is None else _ranks(events.text)[1],
        events.columns.get("known_time", np.empty(0, np.int64)),
    )
    sort_subjects(order, events.edges.copy(), subjects, SortKeys(*map(read_only, keys)))
    return events.taken(order)


def _ranks(values: pl.Series) -> tuple[pl.Series, Array]:
    """The distinct values in order, and each value's position among them. Null is -1."""
    if values.null_count() == len(values):
        dtype = pl.String if values.dtype == pl.Categorical else values.dtype
        return pl.Series(values.name, dtype=dtype), np.full(len(values), -1, np.int32)
    if values.dtype == pl.Categorical:
        physical = read_only(to_numpy_filled(values.to_physical(), 0))
        counts = count_each(physical, int(physical.max()) + 1)
        distinct = pl.Series(np.flatnonzero(counts), dtype=pl.UInt32).cat.to(values.dtype).sort()
        rank_of = np.empty(len(counts), np.int32)
        rank_of[distinct.to_physical().to_numpy()] = np.arange(len(distinct))
        return distinct.cast(pl.String), take(read_only(rank_of), physical)
    encoded = values.to_arrow().dictionary_encode()
    distinct = pl.Series(values.name, encoded.dictionary)
    order = distinct.arg_sort().to_numpy()
    rank_of = np.full(len(distinct) + 1, -1, np.int32)  # The last entry serves nulls.
    rank_of[order] = np.arange(len(distinct))
    return distinct.gather(order), rank_of[to_numpy_filled(encoded.indices, -1)]
