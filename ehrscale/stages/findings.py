"""Keeping the findings of `subject_checks.py` up to date, by reading as few subjects as can be.

The findings are counts that add up over subjects. So a run takes the counts of the version
before, and looks again only at the subjects of the files that differ. Even of those, it reads only
the ones whose runs overlap in time, or that their segment's index marks as suspect.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

import polars as pl

from ehrscale.core.subjects import Subjects
from ehrscale.kernels.jit import Array
from ehrscale.stages.context import Context
from ehrscale.stages.subject_checks import Findings, check_subjects
from ehrscale.store.changes import changed_share, lacking
from ehrscale.store.events import Runs, StoredEvents, partitions_for
from ehrscale.store.parts import Parts
from ehrscale.store.records import EventsRecord


def with_findings(
    context: Context, events: EventsRecord, base: EventsRecord | None, *, is_mapped: bool
) -> EventsRecord:
    """Check stored events, and fill in what their record says of whole subjects.

    Args:
        context: The store and the cluster.
        events: With their segments and their codes.
        base: An earlier version's events, whose findings hold for the subjects that are the same.
        is_mapped: Whether the user's own mapping made the events. Only then does a static fact
            with several values stop the run, since only then can the user mend it.

    Returns:
        The whole record.

    Raises:
        DataError: If ids differ only by leading zeros, static facts conflict, or a revision
            lacks its time.
    """
    total = _recorded_in(base) if base else Findings()
    share = changed_share(base, events) if base else 1
    tasks = Subjects.shared_out(partitions_for(share * sum(s.events.rows for s in events.segments)))
    look = partial(_difference, context.backend.parts, events, base, is_mapped)
    for change in context.cluster.map("checking events", look, tasks):
        total = total.plus(change)
    sources = [
        each.model_copy(update={"repeats": total.repeats[each.id]}) for each in events.sources
    ]
    return events.model_copy(
        update={
            "sources": sources,
            "subjects": total.subjects,
            "scattered": max(total.scattered, 0),  # Small merges since then were not counted.
            "before_birth": total.before_birth,
            "idle_deletions": total.idle_deletions,
            "conflicting_facts": dict(sorted((+total.conflicting_facts).items())),
        }
    )


def _recorded_in(events: EventsRecord) -> Findings:
    return Findings(
        subjects=events.subjects,
        scattered=events.scattered,
        before_birth=events.before_birth,
        idle_deletions=events.idle_deletions,
        conflicting_facts=Counter(events.conflicting_facts),
        repeats=Counter({source.id: source.repeats for source in events.sources}),
    )


def _difference(
    parts: Parts,
    events: EventsRecord,
    base: EventsRecord | None,
    is_mapped: bool,
    subjects: Subjects,
) -> Findings:
    """By how much these subjects' findings differ from those in the base."""
    stored = StoredEvents.of(parts, events).of_subjects(subjects)
    if base is None:
        runs = stored.runs()
        return _sizes(runs).plus(
            _read_and_check(stored, events, runs, _may_conflict(runs), is_mapped)
        )
    changed = subjects.only(_subjects_of_differing_files(parts, events, base, subjects))
    stored = stored.of_subjects(changed)
    old_stored = StoredEvents.of(parts, base).of_subjects(changed)
    runs, old_runs = stored.runs(), old_stored.runs()
    findings = _sizes(runs).plus(_sizes(old_runs), sign=-1)
    is_looked_at = _may_conflict(runs)
    if base.before_birth or base.idle_deletions or base.conflicting_facts or base.repeats:
        before = _read_and_check(
            old_stored, base, old_runs, _may_conflict(old_runs), is_mapped=False
        )
        findings = findings.plus(before, sign=-1)
    elif not lacking(base.sources, events.sources) and events.id_type == "integer":
        # Nothing was wrong before, so only what is added can be. Most of it simply comes later.
        # Text ids still need their check for leading zeros.
        is_looked_at &= _is_more_than_an_append(runs, base)
    return findings.plus(_read_and_check(stored, events, runs, is_looked_at, is_mapped))


def _subjects_of_differing_files(
    parts: Parts, events: EventsRecord, base: EventsRecord, subjects: Subjects
) -> Array:
    """The hashes of all who have events in a file that only one of the two has."""
    hashes = []
    for record, other in ((events, base), (base, events)):
        stored = StoredEvents.of(parts, record).of_subjects(subjects)
        hashes.append(stored.of_files(lacking(record.sources, other.sources)).runs().table["hash"])
    return pl.concat(hashes).to_numpy()


def _sizes(runs: Runs) -> Findings:
    longest = runs.table.group_by("subject").agg(pl.max("events"))["events"]
    return Findings(
        subjects=len(longest), scattered=int(runs.table["events"].sum()) - int(longest.sum())
    )


def _may_conflict(runs: Runs) -> pl.Series:
    """For each run, whether there may be something to find in its subject's events."""
    # Ids that differ only by leading zeros have one hash.
    shares_hash = pl.col("subject").n_unique().over("hash") > 1
    is_suspect = pl.col("is_suspect") | pl.col("subject").is_in(runs.overlapping) | shares_hash
    return _of_whole_subjects(runs, is_suspect)


def _is_more_than_an_append(runs: Runs, base: EventsRecord) -> pl.Series:
    """For each run, whether its subject has anything else than one new run after all the old."""
    old = {segment.events.path for segment in base.segments}
    is_new = pl.col("segment").is_in(
        [number for number, each in enumerate(runs.segments) if each.events.path not in old]
    )
    old_end = pl.when(~is_new).then("last_time").max().over("subject")
    is_early = (pl.col("first_time") <= old_end).fill_null(False)
    is_one_of_several = is_new.sum().over("subject") > 1
    return _of_whole_subjects(runs, is_new & (pl.col("is_suspect") | is_early | is_one_of_several))


def _of_whole_subjects(runs: Runs, condition: pl.Expr) -> pl.Series:
    marked = runs.table.with_columns(is_marked=condition)
    return marked.select(pl.col("is_marked").any().over("subject")).to_series()


def _read_and_check(
    stored: StoredEvents, record: EventsRecord, runs: Runs, is_looked_at: pl.Series, is_mapped: bool
) -> Findings:
    """Read some whole subjects' runs, and count or refuse what they hold."""
    looked_at = runs.table.filter(is_looked_at)
    if looked_at.is_empty():
        return Findings()
    renumbered = looked_at.with_columns(pl.col("subject").rle_id().cast(pl.Int64))
    events = stored.read_as_stored(replace(runs, table=renumbered))
    return check_subjects(events, record, is_mapped=is_mapped)
