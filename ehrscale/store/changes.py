"""Whose events differ between two versions, and from what time on."""

import numpy as np
import polars as pl

from ehrscale.core.events import EMPTY_VALUES, SortedEvents
from ehrscale.core.revisions import recording_times
from ehrscale.core.schema import BIRTH_CODE
from ehrscale.core.subjects import Subjects, subject_hashes
from ehrscale.kernels.jit import Array
from ehrscale.kernels.revisions import NO_KEY
from ehrscale.kernels.tallies import NO_TIME
from ehrscale.store.events import StoredEvents
from ehrscale.store.parts import Parts
from ehrscale.store.records import EventsRecord, SourceFile

_CHANGES = {"hash": pl.UInt64, "since": pl.Int64, "digest": pl.UInt64}


def are_comparable(old: EventsRecord, new: EventsRecord) -> bool:
    """Say whether `changed_subjects` can tell two versions' events apart.

    Args:
        old: One version's.
        new: The other's.

    Returns:
        Whether they share a file's name, and differ only by their files' rows.
    """
    if old.segments == new.segments and old.request == new.request:
        return True
    has_ids = all(source.id for source in (*old.sources, *new.sources))
    shares_a_file = not {s.url for s in old.sources}.isdisjoint(s.url for s in new.sources)
    reads_alike = (old.id_type, old.drops_repeats) == (new.id_type, new.drops_repeats)
    return has_ids and shares_a_file and reads_alike


def lacking(some: list[SourceFile], others: list[SourceFile]) -> list[SourceFile]:
    """Find the files that one list has and another has not.

    Args:
        some: Where to look.
        others: What to compare with.

    Returns:
        Those of `some` that are absent from `others`, or have other rows there.
    """
    ids = {source.id for source in others}
    return [source for source in some if source.id not in ids]


def most_changed_subjects(old: list[SourceFile], new: list[SourceFile]) -> int:
    """Bound the number of subjects whose rows differ, without reading any.

    Args:
        old: One version's files.
        new: Another's.

    Returns:
        The subjects of the files that only one of them has.
    """
    return sum(source.subjects for source in (*lacking(old, new), *lacking(new, old)))


def changed_share(old: EventsRecord, new: EventsRecord, others: int = 0) -> float:
    """Bound the share of subjects that differ between two versions, without reading any.

    Args:
        old: The earlier version's events.
        new: The later one's.
        others: How many subjects differ in something else than their events.

    Returns:
        From 0 to 1.
    """
    return min((most_changed_subjects(old.sources, new.sources) + others) / old.subjects, 1)


def changed_subjects(
    parts: Parts, old: EventsRecord, new: EventsRecord, subjects: Subjects
) -> pl.DataFrame:
    """Find whose events differ. Only the subjects of files that one version lacks are read.

    Args:
        parts: Where to read.
        old: One version's events.
        new: Another's, for which `are_comparable` holds.
        subjects: Those to look at.

    Returns:
        Each such subject's `hash`, and the time `since` which a prediction can tell, as an integer.
    """
    removed = lacking(old.sources, new.sources)
    added = lacking(new.sources, old.sources)
    # A file that was exported again has most of its rows as before. Their digests cancel.
    may_cancel = not {source.url for source in removed}.isdisjoint(source.url for source in added)
    frames = [pl.DataFrame(schema=_CHANGES)]
    for record, files, sign in ((old, removed, -1), (new, added, 1)):
        stored = StoredEvents.of(parts, record).of_subjects(subjects).of_files(files)
        for events in stored.segment_by_segment():
            digests = (
                _digests(events, record) * np.int64(sign).view(np.uint64) if may_cancel else None
            )
            frames.append(_by_subject(events, digests))
    changes = pl.concat(frames).group_by("hash").agg(pl.min("since"), pl.sum("digest"))
    return changes.filter(pl.col("digest") != 0).drop("digest")


def _by_subject(events: SortedEvents, digests: Array | None) -> pl.DataFrame:
    known_time = events["known_time"]
    since = np.maximum(events["time"], known_time)
    if "key" in events.columns:  # A revision hides the one before from the moment it is recorded.
        keyed = np.flatnonzero(events["key"] != NO_KEY)
        since[keyed] = np.minimum(recording_times(events, keyed), since[keyed])
    since[events.positions_of(BIRTH_CODE)] = NO_TIME  # It hides the events long before it.
    starts = events.edges[:-1]
    by_subject = {
        "hash": subject_hashes(events.ids),
        "since": np.minimum.reduceat(since, starts),
        "digest": np.ones(len(starts), np.uint64)
        if digests is None
        else np.add.reduceat(digests, starts),
    }
    return pl.DataFrame(by_subject, _CHANGES)


def _digests(events: SortedEvents, record: EventsRecord) -> Array:
    """A hash of each event, with the table and the file that it is in."""
    files = pl.Series([f"{source.table} {source.url}" for source in record.sources])
    columns = {name: events[name] for name in EMPTY_VALUES} | {
        "origin": files.hash().to_numpy()[events["origin"]],
        "code": events.codes.hash().to_numpy()[events["code"]],
        "subject": np.repeat(events.ids.hash().to_numpy(), np.diff(events.edges)),
    }
    digests = pl.DataFrame(columns).hash_rows().to_numpy()
    if events.text is None:
        return digests
    with_text = pl.DataFrame({"rest": digests, "text": events.text}).hash_rows().to_numpy()
    return np.where(events.text.is_null().to_numpy(), digests, with_text)
