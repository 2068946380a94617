"""The files under a path. Each is read or named, unless it is known to hold no records."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from pathlib import Path
from urllib.parse import unquote

from ehrscale.core.errors import DataError
from ehrscale.core.locations import resolve
from ehrscale.sources.endings import PARQUET, TABLES, is_debris, other_format
from ehrscale.sources.readers.delta import current_files
from ehrscale.sources.readers.files import (
    archive_at,
    exists,
    explain_read_errors,
    size_of,
    split_archive,
)

_STORE_MARKER = "ehrscale-store.json"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_FILES_PER_GROUP = 500
_MOST_SINGLE_FILES = 5000  # A file a night, for 13 years.
_SMALL_FILE_BYTES = 1 << 16


def find_files(location: str, endings: tuple[str, ...], place: str) -> list[str]:
    """Find the files of one table.

    Args:
        location: A file, a folder or a glob. With `TABLES` as the endings, it may be a .zip.
        endings: Those that a file in a folder must have. A file that the path or the glob
            itself names may have any.
        place: The option that gave the location, for messages.

    Returns:
        Their URLs, sorted. There is at least one.

    Raises:
        DataError: If there is none, or if a folder holds a file that would go unread.
    """
    files = _files_at(location, place, opens_archives=endings == TABLES)
    for url, is_named in files.items():
        if not (is_named or url.lower().endswith(endings)):
            raise DataError(f"{place}: {_why_unread(url, endings)}")
    return list(files)


def list_files(location: str, place: str) -> list[str]:
    """List the files under a path, whether or not they are tables.

    Args:
        location: A file, a folder, a glob or a .zip.
        place: The option that gave the location, for messages.

    Returns:
        Their URLs, sorted, without those that are known to hold no records.
    """
    return list(_files_at(location, place, opens_archives=True))


def is_reachable(location: str) -> bool:
    """Tell whether this machine can see an input, as each worker must.

    Args:
        location: A file, a folder or a glob. For a path into a .zip, the archive is enough.

    Returns:
        Whether it exists, or matches anything.
    """
    location, _ = split_archive(location)
    filesystem, path = resolve(location)
    with explain_read_errors(location):
        return exists(location) or bool(glob.has_magic(path) and filesystem.glob(path))


def partition_cells(url: str) -> dict[str, str | None]:
    """Read the columns that Spark and Hive keep in the names of folders.

    Args:
        url: A file, such as `labels/split=train/0.parquet`.

    Returns:
        Each column's cell, such as `{"split": "train"}`. Hive's name for null gives None.
    """
    pairs = re.findall(r"/([^/=]+)=([^/]*)(?=/)", url) if "=" in url else []
    return {unquote(name): None if cell == _HIVE_NULL else unquote(cell) for name, cell in pairs}


def _why_unread(url: str, endings: tuple[str, ...]) -> str:
    narrow = "move it away, or narrow the path to a glob such as"
    if endings != TABLES:
        return (
            f"{url} is no {endings[0]} file, so it would go unread. Either {narrow} *{endings[0]}."
        )
    if kind := other_format(url):
        return f"{url} is {kind}, which is not read. Save it as CSV or Parquet, {narrow} *.csv."
    return (
        f"{url} has no ending of a table, so it would go unread. If it is one, give it the ending "
        f".csv or {PARQUET[0]}. If not, {narrow} *.csv."
    )


def _files_at(location: str, place: str, *, opens_archives: bool) -> dict[str, bool]:
    """Each file, and whether the location names it outright, and not just a folder above it."""
    with explain_read_errors(location):
        matches = _matches(location, opens_archives)
        is_named = {url: True for url, is_folder in matches.items() if not is_folder}
        folders = [url for url, is_folder in matches.items() if is_folder]
        for folder in folders:
            for url in _files_in(folder):
                is_named.setdefault(url, False)
        if opens_archives:
            for archive in list(filter(_is_archive, is_named)):
                del is_named[archive]
                is_named.update(dict.fromkeys(_files_in(archive), False))
    urls = [location] if location in is_named else current_files(list(is_named))
    if not urls:
        raise DataError(f"{place}: {_why_no_files(location, has_matches=bool(matches))}")
    return {url: is_named.get(url, False) for url in sorted(urls, key=_in_natural_order)}


def _why_no_files(location: str, *, has_matches: bool) -> str:
    if has_matches:
        problem = f"{location} holds no table"
    elif glob.has_magic(location):
        problem = f"no file matches {location}"
    else:
        problem = f"{location} does not exist"
    advice = "Check the path; a relative one starts at the pipeline file."
    if "\\" in location:
        advice += " On this system, folders are parted by / and not by \\."
    return f"{problem}. {advice}"


def _is_archive(url: str) -> bool:
    return url.lower().endswith(".zip") and not split_archive(url)[1]


def _matches(location: str, opens_archives: bool) -> dict[str, bool]:
    """What a path or a glob names, and whether each is a folder."""
    archive, member = split_archive(location) if opens_archives else (location, "")
    filesystem, path = (archive_at(archive), member) if member else resolve(location)
    if filesystem.exists(path):
        return {location: filesystem.isdir(path)}
    if not glob.has_magic(path):
        return {}
    fixed_folder = posixpath.dirname(re.split(r"[*?[]", path)[0])
    matches = {}
    for match, info in filesystem.glob(path, detail=True).items():
        if is_debris(match.removeprefix(fixed_folder)):
            continue
        is_folder = info["type"] == "directory"
        if member:
            matches[f"{archive}/{match.rstrip('/')}"] = is_folder
        else:
            url = filesystem.unstrip_protocol(match) if "://" in location else match
            matches[url] = is_folder or os.path.isdir(match)  # It may be a link to a folder.
    return matches


def _files_in(folder: str) -> list[str]:
    """The files at any depth, without debris, and without those of an ehrscale store."""
    urls = list(_walk(folder))
    stores = tuple(url.removesuffix(_STORE_MARKER) for url in urls if url.endswith(_STORE_MARKER))
    return [url for url in urls if not (url.startswith(stores) or is_debris(url[len(folder) :]))]


def _walk(folder: str) -> Iterator[str]:
    archive, member = split_archive(folder)
    if member or (_is_archive(folder) and not os.path.isdir(folder)):
        yield from (f"{archive}/{name}" for name in archive_at(archive).find(member))
    elif "://" in folder:
        filesystem, path = resolve(folder)
        yield from map(filesystem.unstrip_protocol, filesystem.find(path))
    else:
        # fsspec passes over linked folders and unreadable ones, and their rows would vanish.
        for parent, _, names in os.walk(folder, followlinks=True, onerror=_raise):
            start = Path(parent).as_posix()
            yield from (f"{start}/{name}" for name in names)


def _raise(error: OSError) -> None:
    raise error


def in_groups(urls: Sequence[str]) -> list[tuple[str, ...]]:
    """Gather files into the groups that are read as one.

    A change to one file costs its whole group. So files are grouped only if there are very many,
    and the larger ones only if there are too many to list one by one in a manifest.

    Args:
        urls: In their order, which the groups keep.

    Returns:
        The files of each group.
    """
    if len(urls) <= _FILES_PER_GROUP:
        return [(url,) for url in urls]

    def is_grouped(url: str) -> bool:
        return len(urls) > _MOST_SINGLE_FILES or size_of(url) < _SMALL_FILE_BYTES

    groups: list[tuple[str, ...]] = []
    for are_grouped, run in groupby(urls, key=is_grouped):
        groups += batched(run, _FILES_PER_GROUP if are_grouped else 1, strict=False)
    return groups


def _in_natural_order(url: str) -> tuple[str, str]:
    """`night_9` comes before `night_10`, since a later file's rows may replace an earlier's."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), url), url
