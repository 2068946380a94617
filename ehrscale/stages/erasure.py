"""Keeping a version free of the subjects who have left its source.

The events of a removed file stay in the segments that it shares with other files, and readers pass
over them. But a subject with no event left may be a patient who is to be erased.
"""

from functools import partial

import numpy as np
import polars as pl

from ehrscale.core.subjects import Subjects
from ehrscale.stages.compaction import rewrite
from ehrscale.stages.staging import StagingArea
from ehrscale.store.changes import changed_share, lacking
from ehrscale.store.events import StoredEvents, partitions_for
from ehrscale.store.parts import Parts
from ehrscale.store.records import EventsRecord
from ehrscale.store.segments import segment_index


def erase_vanished_subjects(
    area: StagingArea, events: EventsRecord, base: EventsRecord
) -> EventsRecord:
    """Rewrite the segments that still hold a subject who has no event any more.

    Args:
        area: The run's work in progress.
        events: Those of the new version.
        base: Those of the version that it was made from.

    Returns:
        The same events, perhaps in other segments.
    """
    has_removed_files = any(segment.has_removed_files for segment in events.segments)
    if not (has_removed_files and lacking(base.sources, events.sources)):
        return events
    tasks = Subjects.shared_out(partitions_for(changed_share(base, events) * base.rows))
    find = partial(_segments_of_vanished_subjects, area.context.backend.parts, events, base)
    paths = area.context.cluster.map(None, find, tasks)
    return rewrite(area, events, set().union(*paths))


def _segments_of_vanished_subjects(
    parts: Parts, events: EventsRecord, base: EventsRecord, subjects: Subjects
) -> set[str]:
    old = StoredEvents.of(parts, base).of_subjects(subjects)
    affected = old.of_files(lacking(base.sources, events.sources)).runs().table
    stored = StoredEvents.of(parts, events).of_subjects(subjects.only(affected["hash"].to_numpy()))
    # Ids are compared as text, since the removed file may have had the only one that was text.
    is_left = affected["subject_id"].cast(pl.String).is_in(stored.ids().cast(pl.String).implode())
    vanished = affected["hash"].filter(~is_left).to_numpy()
    return {
        segment.events.path
        for segment in stored.segments
        if segment.has_removed_files
        and np.isin(vanished, segment_index(parts, segment).hashes).any()
    }
