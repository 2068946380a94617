"""The table of a version's codes: that of the version before, with what has come and gone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
import polars as pl

from ehrscale.sources.base import Source
from ehrscale.stages.context import Context
from ehrscale.store.changes import lacking
from ehrscale.store.events import StoredEvents
from ehrscale.store.parts import Parts
from ehrscale.store.records import EventsRecord, Part, Segment, SourceFile
from ehrscale.store.segments import segment_index

_SEGMENTS_PER_TASK = 16


def store_codes(
    context: Context,
    source: Source,
    files: list[SourceFile],
    new_segments: Sequence[Segment],
    base: EventsRecord | None,
) -> Part:
    """Store the table of all codes, with their numbers of events and their descriptions.

    Args:
        context: The store and the cluster.
        source: Knows the descriptions.
        files: All those of the new version.
        new_segments: The events of the files that `base` lacks.
        base: The events of the version that this one is made from, if any.

    Returns:
        The new part.
    """
    parts = context.backend.parts
    counters = [
        partial(_count_in_indexes, parts, segments)
        for segments in batched(new_segments, _SEGMENTS_PER_TASK, strict=False)
    ]
    if base:
        removed = StoredEvents.of(parts, base).of_files(lacking(base.sources, files))
        counters.append(partial(parts.read_frame, base.codes, ["code", "events"]))
        counters += [
            partial(_take_back, replace(removed, segments=segments))
            for segments in batched(removed.segments, _SEGMENTS_PER_TASK, strict=False)
        ]
    write = partial(_write, parts, source)
    _, part = context.cluster.map_and_merge(None, _count, counters, _add_up, write)
    assert isinstance(part, Part)
    return part


def _count(counter: Callable[[], pl.DataFrame]) -> tuple[None, pl.DataFrame]:
    return None, counter()


def _count_in_indexes(parts: Parts, segments: Sequence[Segment]) -> pl.DataFrame:
    return _add_up([segment_index(parts, segment).codes for segment in segments])


def _take_back(removed: StoredEvents) -> pl.DataFrame:
    """Count events as negative numbers. An index does not say which file has which codes."""
    counts = np.zeros(removed.codes.rows, np.int64)
    for events in removed.segment_by_segment():
        counts -= np.bincount(events["code"][events["is_deletion"] == 0], minlength=len(counts))
    return removed.parts.read_frame(removed.codes, ["code"]).with_columns(events=counts)


def _add_up(counts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(counts).drop_nulls().group_by("code").sum()


def _write(parts: Parts, source: Source, counts: pl.DataFrame) -> Part:
    counts = counts.filter(pl.col("events") > 0)
    codes = counts.join(source.describe(counts["code"]), on="code", how="left").sort("code")
    return parts.write_frame("codes", codes)
