"""Checking a store's parts, and removing those that no version needs."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from ehrscale.core.errors import StoreError
from ehrscale.core.subjects import loose_ids, subject_partitions
from ehrscale.core.threads import in_threads
from ehrscale.store.backend import Backend
from ehrscale.store.files import TEMPORARY
from ehrscale.store.leases import LIFETIME_SECONDS, Lease
from ehrscale.store.manifest import PART_PATH, Manifest, Part
from ehrscale.store.parts import DAMAGED, PARTS, Parts


@dataclass(frozen=True)
class Verified:
    versions: int
    parts: int
    size: int
    faults: list[str]  # Each names a file, and the versions that need it.


@dataclass(frozen=True)
class Collected:
    parts: list[str]
    size: int


def verify(backend: Backend, versions: Iterable[tuple[str, int]]) -> Verified:
    """Read every byte of these versions against its checksum."""
    users: dict[Part, list[str]] = defaultdict(list)
    faults, count = [], 0
    for name, number in versions:
        try:
            if manifest := backend.versions.read(name, number):
                count += 1
                for part in set(manifest.stored_parts()):
                    users[part].append(manifest.reference)
        except StoreError as error:
            faults.append(str(error))

    def fault(part: Part) -> str | None:
        try:
            backend.parts.verify(part)
        except StoreError as error:
            return f"{', '.join(users[part])}: {error}"
        return None

    parts = sorted(users, key=lambda part: part.path)
    found = in_threads(fault, parts)
    return Verified(count, len(parts), sum(p.size for p in parts), [*faults, *filter(None, found)])


def holds_subject(parts: Parts, manifest: Manifest, subject: int | str) -> bool:
    """Whether a version has the subject's events, labels or rows set aside, or was fitted on it.

    It errs towards yes: ids that differ by leading zeros or a `.0` count as one.
    """
    ids = loose_ids(pl.Series([str(subject)]))
    tables = [[partition.subjects for partition in manifest.events.partitions]]
    tables += [manifest.cohort.parts] if manifest.cohort else []
    tables += [manifest.origin.cohort] if manifest.origin else []
    datasets = manifest.study.datasets if manifest.study else []
    for dataset in datasets:
        tables += [[p.subjects for p in dataset.events.partitions], dataset.cohort.parts]
    for table in tables:
        part = table[subject_partitions(ids, len(table))[0]]
        if ids[0] in loose_ids(parts.read_frame(part, ["subject_id"]).to_series()):
            return True
    sources = [*manifest.events.sources, *(s for each in datasets for s in each.events.sources)]
    aside = (part for source in sources for part in source.set_aside_parts)
    # A line that could not be split into its cells counts if any of them is the id.
    as_cell = rf'(^|[,;|\t])[ "]*0*{pl.escape_regex(ids[0])}[ "]*($|[,;|\t])'
    return any(
        ids[0] in loose_ids(rows["subject"])
        or rows.filter(pl.col("subject").is_null())["row"].str.contains(as_cell).any()
        for rows in map(parts.read_frame, aside)
    )


def collect_garbage(backend: Backend, *, dry_run: bool) -> Collected:
    if dry_run:
        return _garbage(backend)[0]
    files = backend.files
    with Lease(files, "gc", "gc") as lease:
        if runs := lease.others("run"):
            raise StoreError(
                f"A run of {', '.join(sorted(set(runs)))} is using the store, so nothing was "
                "removed. Try again when it has ended. A run that died on another machine "
                f"counts for {LIFETIME_SECONDS:.0f} seconds more."
            )
        garbage, kept = _garbage(backend)
        kept_names = set(map(posixpath.basename, kept))
        markers = [f"{DAMAGED}/{name}" for name in files.names(DAMAGED) if name not in kept_names]
        # Receipts go first, so that none outlives its parts if this process is killed.
        for path in (*backend.receipts.beyond(kept), *garbage.parts, *markers):
            if not lease.unbroken:
                raise StoreError(
                    "gc was paused for so long that runs may have begun. Run it again."
                )
            files.delete([path])
        # A young one may be a waiting run's lease on its way into place.
        now = lease.renew()
        for path in files.sizes_under(TEMPORARY):
            with suppress(FileNotFoundError):
                if now - files.modified(path) > LIFETIME_SECONDS:
                    files.delete([path])
    return garbage


def _garbage(backend: Backend) -> tuple[Collected, set[str]]:
    """The parts that no version needs, and those that one does.

    A manifest that cannot be read raises, since its parts are then unknown.
    """
    sizes = backend.files.sizes_under(PARTS)
    manifests = backend.versions.everything()
    kept = {part.path for manifest in manifests for part in manifest.stored_parts()}
    paths = sorted(path for path in sizes.keys() - kept if re.match(PART_PATH, path))
    return Collected(paths, sum(sizes[path] for path in paths)), kept
