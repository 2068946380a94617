"""Looking after a store: checking its parts, finding a subject, and collecting garbage."""

import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from ehrscale.core.errors import StoreError
from ehrscale.core.subjects import Subjects, loose_ids, subject_hashes, subject_partitions
from ehrscale.core.threads import in_threads
from ehrscale.store.backend import Backend
from ehrscale.store.events import StoredEvents
from ehrscale.store.files import TEMPORARY, Files
from ehrscale.store.leases import LIFETIME_SECONDS, Lease
from ehrscale.store.manifest import AnyManifest
from ehrscale.store.parts import DAMAGED, PARTS, Parts
from ehrscale.store.records import PART_PATH, Part
from ehrscale.store.rows import StoredRows
from ehrscale.store.segments import segment_index
from ehrscale.store.spills import read_spills

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerifyResult:
    """What a check of a store covered, and what it found.

    Attributes:
        versions: How many were checked.
        parts: How many data files they have between them.
        size: The size of those files, in bytes.
        faults: A message for each damaged file, which names it and the versions that need it.
    """

    versions: int
    parts: int
    size: int
    faults: list[str]


@dataclass(frozen=True)
class GcResult:
    """What garbage collection removed, or in a dry run would remove.

    Attributes:
        parts: The paths of the data files within the store, sorted.
        size: Their total size, in bytes.
    """

    parts: list[str]
    size: int


def verify(backend: Backend, versions: Iterable[tuple[str, int]]) -> VerifyResult:
    """Check every byte of some versions against its checksum.

    Args:
        backend: The store.
        versions: The name and number of each. Those that were dropped are skipped.

    Returns:
        What was checked, and all the faults. Damage raises no error.
    """
    manifests, faults = [], []
    for name, number in versions:
        try:
            if manifest := backend.versions.read(name, number):
                manifests.append(manifest)
        except StoreError as error:
            faults.append(str(error))
    needed_by: dict[Part, list[str]] = defaultdict(list)
    for manifest in manifests:
        for part in set(manifest.stored_parts()):
            needed_by[part].append(manifest.reference)

    def fault_in(part: Part) -> str | None:
        try:
            backend.parts.verify(part)
        except StoreError as error:
            return f"{', '.join(needed_by[part])}: {error}"
        return None

    parts = sorted(needed_by, key=lambda part: part.path)
    faults += [fault for fault in in_threads(fault_in, parts) if fault]
    return VerifyResult(len(manifests), len(parts), sum(part.size for part in parts), faults)


def holds_subject(parts: Parts, manifest: AnyManifest, subject: int | str) -> bool:
    """Find whether a version must go if a subject is to be erased.

    Args:
        parts: Where to read.
        manifest: The version.
        subject: The id. To err towards yes, ids that differ by leading zeros or `.0` count as one.

    Returns:
        Whether it has the subject's events, labels or rows set aside, or was fitted on them.
    """
    loose = loose_ids(pl.Series([str(subject)]))
    # The id's hash decides the only places that can hold it.
    subjects = Subjects.single(subject_hashes(loose)[0])
    all_events = manifest.all_events
    ids = [StoredEvents.of(parts, events).of_subjects(subjects).ids() for events in all_events]
    # Readers pass over the events of removed files, and those must be erased too.
    for segment in (segment for events in all_events for segment in events.segments):
        if segment.has_removed_files and segment.overlaps(subjects.buckets):
            index = segment_index(parts, segment)
            ids.append(index.ids.gather(subjects.among(index.hashes)))
    tables = [events.splits for events in all_events if events.splits]
    if origin := manifest.as_pipeline().origin:
        tables.append(origin.cohort[subject_partitions(loose, len(origin.cohort))[0]])
    for cohort in manifest.all_cohorts:
        # A row that a delta has replaced or removed is still in its file.
        rows = StoredRows.of(cohort, subjects)
        tables += [*rows.base, *(file.rows for file in rows.deltas)]
        spills = [spill for of_file in cohort.tables for spill in of_file]
        ids += [frame["subject_id"] for frame in read_spills(parts, spills, subjects, {})]
    for table in tables:
        frame = parts.read_frame(table)
        ids += [column for column in frame if column.name.lower() == "subject_id"]
    if any(loose[0] in loose_ids(some) for some in ids):
        return True
    sources = [source for events in all_events for source in events.sources]
    set_aside = [part for source in sources for part in source.set_aside_parts]
    return any(_mentions(parts.read_frame(part), loose[0]) for part in set_aside)


def _mentions(set_aside: pl.DataFrame, loose_id: str) -> bool:
    """Whether any of the rows that were set aside may be this subject's."""
    if loose_id in loose_ids(set_aside["subject"]):
        return True
    # A line that could not be split into its cells counts if any of them is the id.
    as_cell = rf'(^|[,;|\t])[ "]*0*{pl.escape_regex(loose_id)}[ "]*($|[,;|\t])'
    return set_aside.filter(pl.col("subject").is_null())["row"].str.contains(as_cell).any()


def collect_garbage(backend: Backend, *, dry_run: bool) -> GcResult:
    """Remove the parts that no version needs, with their receipts and old scratch files.

    Args:
        backend: The store.
        dry_run: Whether only to list the parts.

    Returns:
        The parts that went, or would go.

    Raises:
        StoreError: If a run is using the store, or a manifest cannot be read, which leaves its
            parts unknown.
    """
    if dry_run:
        garbage, _ = _find_garbage(backend)
        return garbage
    files = backend.files
    with Lease(files, "gc", "gc") as lease:
        if runs := lease.others("run"):
            raise StoreError(
                f"A run of {', '.join(sorted(set(runs)))} is using the store, so nothing was "
                "removed. Try again when it has ended. A run that died on another machine "
                f"counts for {LIFETIME_SECONDS:.0f} seconds more."
            )
        garbage, kept = _find_garbage(backend)
        kept_names = set(map(posixpath.basename, kept))
        markers = [f"{DAMAGED}/{name}" for name in files.names(DAMAGED) if name not in kept_names]
        receipts = backend.receipts.stale_paths(kept)
        # Receipts go first, so that none outlives its parts if this process is killed.
        for path in (*receipts, *garbage.parts, *markers):
            if not lease.is_unbroken:
                raise StoreError(
                    "gc was paused for so long that runs may have begun. Run it again."
                )
            files.delete([path])
        _remove_old_scratch_files(files, now=lease.renew())
    _log.info(
        "Garbage collection removed %d parts of %d bytes, and %d receipts.",
        len(garbage.parts),
        garbage.size,
        len(receipts),
    )
    return garbage


def _find_garbage(backend: Backend) -> tuple[GcResult, set[str]]:
    """Find the parts that no version needs, and the paths of those that one does."""
    sizes = backend.files.sizes_under(PARTS)
    manifests = backend.versions.everything()
    kept = {part.path for manifest in manifests for part in manifest.stored_parts()}
    # A file that is not named like a part is somebody else's.
    paths = sorted(path for path in sizes.keys() - kept if re.match(PART_PATH, path))
    return GcResult(paths, sum(sizes[path] for path in paths)), kept


def _remove_old_scratch_files(files: Files, now: float) -> None:
    for path in files.sizes_under(TEMPORARY):
        with suppress(FileNotFoundError):
            # A young one may be a waiting run's lease on its way into place.
            if now - files.modified(path) > LIFETIME_SECONDS:
                files.delete([path])
