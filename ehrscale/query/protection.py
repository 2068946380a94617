"""Keeping an export from replacing, or joining, the files that a store was made from."""

import fnmatch
import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress

from ehrscale.core.errors import EhrscaleError, SpecError
from ehrscale.core.locations import absolute, paths_in
from ehrscale.sources import source_of
from ehrscale.sources.endings import is_debris
from ehrscale.sources.readers.files import exists
from ehrscale.store.files import Files
from ehrscale.store.manifest import Manifest
from ehrscale.store.parts import Parts
from ehrscale.store.versions import Versions

_STORE_FOLDERS = ("parts", "versions", "tags", "receipts", "jobs", "leases", "ehrscale-store.json")


def refuse_overwriting(output: str | os.PathLike[str], files: Files, manifest: Manifest) -> None:
    """Refuse an output that this version, or the latest of any pipeline, reads or would read."""
    target = _real(absolute(output))
    if any(_lies_in(target, _real(files.url_of(name))) for name in _STORE_FOLDERS):
        raise SpecError(f"{output} lies among the store's own files. Name another place.")
    if target.lower().endswith((".yaml", ".yml")):
        raise SpecError(f"{output} has the name of a pipeline file. Name another file.")
    is_there = exists(target)
    for version in (manifest, *_latest_versions(files)):
        if _would_read(version, target) or (is_there and _has_read(version, target)):
            harm = "replace a source file" if is_there else "be read as a source"
            raise SpecError(f"{output} would {harm} of {version.reference}. Name another file.")


def _latest_versions(files: Files) -> Iterator[Manifest]:
    versions = Versions(files, Parts(files))
    for name in versions.names():
        with suppress(EhrscaleError):  # Another pipeline's damaged manifest is no reason to stop.
            if latest := versions.latest(name):
                yield latest


def _would_read(manifest: Manifest, target: str) -> bool:
    """Whether a file, folder or glob in its spec takes in the target."""
    spec = manifest.spec
    # Such a folder may hold other files too: its format says which are read.
    schema_folder = spec["events"].get("path")
    is_seen = not is_debris(posixpath.basename(target))
    if is_seen and spec["events"]["format"] == "meds" and _lies_in(target, _real(schema_folder)):
        shards = f"{schema_folder}/data"
        if _lies_in(target, _real(shards)) or not exists(shards):
            return True
    for given in paths_in([spec, manifest.study.spec if manifest.study else None]):
        path = _real(given)
        if target == path or fnmatch.fnmatchcase(target, path) or _lies_in(path, target):
            return True
        if is_seen and given != schema_folder and _lies_in(target, path):
            return True
    return False


def _has_read(manifest: Manifest, target: str) -> bool:
    sources = [*manifest.source_files, *(manifest.origin.sources if manifest.origin else ())]
    for dataset in manifest.study.datasets if manifest.study else ():
        sources += [*dataset.events.sources, *dataset.cohort.sources]
    urls = [source.url for source in sources]
    folder = manifest.spec["events"].get("path")
    if folder and _lies_in(target, _real(folder)):
        with suppress(EhrscaleError):  # The source may be gone.
            urls += source_of(manifest.spec["events"]).every_file()
    return any(_lies_in(_real(url), target) or _lies_in(target, _real(url)) for url in urls)


def _real(url: str) -> str:
    return url if "://" in url else os.path.realpath(url)


def _lies_in(path: str, folder: str) -> bool:
    """An archive counts as a folder."""
    return path == folder or path.startswith(f"{folder}/")
