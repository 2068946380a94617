"""Keeping an export from replacing, or joining, the files that a store was made from."""

import fnmatch
import os
import posixpath
from contextlib import suppress

from ehrscale.core.errors import EhrscaleError, SpecError
from ehrscale.core.locations import absolute, paths_in
from ehrscale.sources import source_of
from ehrscale.sources.endings import is_debris
from ehrscale.sources.readers.files import exists
from ehrscale.store.files import Files
from ehrscale.store.manifest import AnyManifest, Origin
from ehrscale.store.parts import Parts
from ehrscale.store.versions import Versions

_STORE_ENTRIES = ("parts", "versions", "tags", "receipts", "jobs", "leases", "ehrscale-store.json")


def refuse_overwriting(output: str | os.PathLike[str], files: Files, manifest: AnyManifest) -> None:
    """Refuse an export that would damage the store, a pipeline file or a source.

    The sources that count are those of this version, and of the latest version of every pipeline.

    Args:
        output: The file that is about to be written.
        files: The store's files.
        manifest: The version that is being exported.

    Raises:
        SpecError: If the output would replace one of those, or be read as a source by a later run.
    """
    target = _real(absolute(output))
    if any(_lies_in(target, _real(files.url_of(name))) for name in _STORE_ENTRIES):
        raise SpecError(f"{output} lies among the store's own files. Name another place.")
    if target.lower().endswith((".yaml", ".yml")):
        raise SpecError(f"{output} has the name of a pipeline file. Name another file.")
    target_exists = exists(target)
    for version in (manifest, *Versions(files, Parts(files)).latest_of_each()):
        if _would_read(version, target) or (target_exists and _has_read(version, target)):
            harm = "replace a source file" if target_exists else "be read as a source"
            raise SpecError(f"{output} would {harm} of {version.reference}. Name another file.")


def _would_read(manifest: AnyManifest, target: str) -> bool:
    """Whether the target falls under a file, folder or glob that the version's spec names."""
    events = manifest.spec["events"]
    # A format such as OMOP reads only the files of its folder that it knows, so others are safe.
    format_folder = events.get("path")
    is_listed = not is_debris(posixpath.basename(target))  # Readers skip hidden files and the like.
    if is_listed and events["format"] == "meds" and _is_meds_shard(target, format_folder):
        return True
    for named in paths_in(manifest.all_specs):
        path = _real(named)
        if target == path or fnmatch.fnmatchcase(target, path) or _lies_in(path, target):
            return True
        if is_listed and named != format_folder and _lies_in(target, path):
            return True
    return False


def _is_meds_shard(target: str, folder: str) -> bool:
    """MEDS reads every file under `data`, or every file of a folder that has no `data`."""
    if not _lies_in(target, _real(folder)):
        return False
    shards = f"{folder}/data"
    return _lies_in(target, _real(shards)) or not exists(shards)


def _has_read(manifest: AnyManifest, target: str) -> bool:
    """Whether the target is, holds or lies in a file that the version was made from."""
    urls = [source.url for events in manifest.all_events for source in events.sources]
    for cohort in manifest.all_cohorts:
        # The splits of an applied fit are listed as a source, but are no file of the user's.
        urls += [source.url for source in cohort.sources if source.table != Origin.TABLE]
    if origin := manifest.as_pipeline().origin:
        urls += [source.url for source in origin.sources]
    folder = manifest.spec["events"].get("path")
    if folder and _lies_in(target, _real(folder)):
        with suppress(EhrscaleError):  # The source may be gone.
            urls += source_of(manifest.spec["events"]).every_file()
    return any(_lies_in(_real(url), target) or _lies_in(target, _real(url)) for url in urls)


def _real(url: str) -> str:
    """Follow symbolic links, so that two names of one file compare equal."""
    return url if "://" in url else os.path.realpath(url)


def _lies_in(path: str, folder: str) -> bool:
    """An archive counts as a folder."""
    return path == folder or path.startswith(f"{folder}/")
