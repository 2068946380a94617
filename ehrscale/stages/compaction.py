"""Merging segments of events, so that reading stays fast however many files have been added.

Two things slow a reader down, and each has its cure:

- Many thin segments, each with a sliver for every partition. Those of like size are merged once
  there are enough of them, so an event is rewritten only a few times.
- Events that lie apart from most of their subject's, or whose file has been removed. Past a share
  of all events, everything is merged.

A merge only writes new parts, and the old ones stay for the versions that need them.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

import numpy as np

from ehrscale.core.subjects import BUCKETS, Subjects, power_of_two
from ehrscale.kernels.jit import Array
from ehrscale.stages.event_writing import Written, store_events
from ehrscale.stages.staging import StagingArea
from ehrscale.store.events import MOST_EVENTS_PER_PARTITION, StoredEvents, partitions_for
from ehrscale.store.keys import reuse_key
from ehrscale.store.records import EventsRecord, Segment
from ehrscale.store.segments import EVENTS_PER_CHUNK

_log = logging.getLogger(__name__)

_FEWEST_TO_MERGE = 16
_MOST_TO_MERGE = 64
_MOST_SCATTERED_SHARE = 1 / 5


@dataclass(frozen=True)
class _Merge:
    """The plan for one new segment."""

    segments: Sequence[Segment]
    subjects: Subjects


def compact(area: StagingArea, events: EventsRecord) -> EventsRecord:
    """Merge those segments that are due.

    Args:
        area: The run's work in progress.
        events: Whole and checked.

    Returns:
        The same events, perhaps in other segments.
    """
    stored = StoredEvents.of(area.context.backend.parts, events)
    segments = events.segments
    total = sum(segment.events.rows for segment in segments)
    partitions = partitions_for(total)
    is_scattered = events.scattered + _most_removed(events, total) > total * _MOST_SCATTERED_SHARE
    # Where all are to be merged anyway, only a great many are worth merging beforehand.
    fewest = _MOST_TO_MERGE + 1 if is_scattered else _FEWEST_TO_MERGE
    while thin := _crowded_tier(segments, partitions, fewest):
        _log.info("Merging %d small segments of events.", len(thin))
        thin.sort(key=lambda segment: segment.first_bucket * partitions // BUCKETS)
        groups = batched(thin, _MOST_TO_MERGE, strict=False)
        merges = [merge for group in groups for merge in _plan(group, partitions)]
        merged = {segment.events.path for segment in thin}
        staying = [segment for segment in segments if segment.events.path not in merged]
        segments = staying + _run(area, stored, events.request, merges)
    if not is_scattered:
        return events.model_copy(update={"segments": segments})
    _log.info("Merging all %d segments of events.", len(segments))
    merges = [_Merge(segments, subjects) for subjects in Subjects.shared_out(partitions)]
    segments = _run(area, stored, events.request, merges)
    return events.model_copy(update={"segments": segments, "scattered": 0})


def rewrite(area: StagingArea, events: EventsRecord, paths: Collection[str]) -> EventsRecord:
    """Write some segments again, without the events of removed files.

    Args:
        area: The run's work in progress.
        events: Those of the new version.
        paths: Where those segments' events lie.

    Returns:
        The same events.
    """
    stored = StoredEvents.of(area.context.backend.parts, events)
    staying = [segment for segment in events.segments if segment.events.path not in paths]
    merges = [
        _Merge([segment], stored.subjects)
        for segment in events.segments
        if segment.events.path in paths
    ]
    segments = staying + _run(area, stored, events.request, merges)
    return events.model_copy(update={"segments": segments})


def _most_removed(events: EventsRecord, stored_rows: int) -> int:
    """Bound the number of rows that readers pass over because their file has been removed."""
    if not any(segment.has_removed_files for segment in events.segments):
        return 0
    return stored_rows - sum(source.kept for source in events.sources)


def _crowded_tier(segments: Sequence[Segment], partitions: int, fewest: int) -> list[Segment]:
    """The thin segments of like size, of which some partition has to read `fewest` or more."""
    tiers = defaultdict(list)
    for segment in segments:
        per_partition = segment.events.rows / len(_partitions_of(segment, partitions))
        if per_partition < EVENTS_PER_CHUNK:
            tiers[int(math.log(per_partition + 1, _FEWEST_TO_MERGE))].append(segment)
    for _, members in sorted(tiers.items()):
        read = np.concatenate([_partitions_of(segment, partitions) for segment in members])
        if np.bincount(read).max() >= fewest:
            return members
    return []


def _plan(segments: Sequence[Segment], partitions: int) -> list[_Merge]:
    """Share a merge out among as few tasks as memory allows."""
    events = np.zeros(partitions)
    for segment in segments:
        readers = _partitions_of(segment, partitions)
        events[readers] += segment.events.rows / len(readers)
    # With two tasks to a partition's worth of events, a night's merge keeps two cores busy.
    count = min(power_of_two(2 * events.max() * partitions / MOST_EVENTS_PER_PARTITION), partitions)
    return [_Merge(segments, subjects) for subjects in Subjects.shared_out(count)]


def _partitions_of(segment: Segment, partitions: int) -> Array:
    width = BUCKETS // partitions
    return np.arange(segment.first_bucket // width, (segment.stop_bucket - 1) // width + 1)


def _run(
    area: StagingArea, stored: StoredEvents, key: str, merges: Sequence[_Merge]
) -> list[Segment]:
    by_key = {}
    for merge in merges:
        buckets = merge.subjects.buckets
        if segments := [segment for segment in merge.segments if segment.overlaps(buckets)]:
            read = [(segment.events.path, segment.inputs) for segment in segments]
            task_key = reuse_key(_merge, area.context.name, key, read, buckets.start, buckets.stop)
            by_key[task_key] = _Merge(segments, merge.subjects)
    work = partial(_merge, replace(stored, segments=[]))
    results = area.map("merging events", work, Written, by_key)
    return [segment for result in results for segment in result.segments]


def _merge(stored: StoredEvents, merge: _Merge) -> Written:
    stored = replace(stored, segments=merge.segments, subjects=merge.subjects)
    events = stored.read_as_stored(stored.runs(by_hash=True))
    return store_events(stored.parts, events, stored.inputs)
