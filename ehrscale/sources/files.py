"""Finding, opening and fingerprinting users' files."""

import glob
import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import xxhash

from ehrscale.errors import DataError
from ehrscale.locations import cause_of, is_io_error, resolve
from ehrscale.spec import fingerprint

PARQUET = (".parquet", ".pq")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
TABLES = PARQUET + tuple(
    text + packing for text in (".csv", ".tsv", ".psv", ".txt") for packing in ("", *_COMPRESSIONS)
)
_DAMAGE = (
    EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, pa.ArrowException,
)  # fmt: skip


def find_files(location: str, suffixes: tuple[str, ...], place: str) -> list[str]:
    """The file, the folder's files or the glob's matches, as sorted URLs."""
    filesystem, path = resolve(location)
    with reading(location):
        if filesystem.isfile(path):
            return [location]
        if filesystem.isdir(path):
            paths = [
                found
                for found in _walk(location)
                if found.lower().endswith(suffixes) and not is_debris(found[len(path) :])
            ]
            problem = f"the folder {location} holds no {' or '.join(suffixes[::2][:2])} file"
        elif glob.has_magic(path):
            matches = filesystem.glob(path, detail=True)
            paths = [
                found
                for found, info in matches.items()
                if info["type"] != "directory" and not is_debris(posixpath.basename(found))
            ]
            problem = f"no file matches {location}"
        else:
            paths, problem = [], f"{location} does not exist"
    if not paths:
        raise DataError(
            f"{place}: {problem}. Check the path; a relative one starts at the pipeline file."
        )
    remote = "://" in location
    return sorted(filesystem.unstrip_protocol(found) if remote else found for found in paths)


def exists(url: str) -> bool:
    filesystem, path = resolve(url)
    with reading(url):
        return bool(filesystem.exists(path))


def is_reachable(location: str) -> bool:
    filesystem, path = resolve(location)
    with reading(location):
        return bool(filesystem.exists(path) or (glob.has_magic(path) and filesystem.glob(path)))


def is_packed(url: str) -> bool:
    return url.lower().endswith(tuple(_COMPRESSIONS))


def is_debris(relative_path: str) -> bool:
    """Hidden files, and what macOS, Spark and Office leave beside data."""
    return any(name.startswith((".", "_", "~$")) for name in relative_path.split("/"))


@contextmanager
def opened(url: str, *, unpack: bool = False) -> Iterator[IO[bytes]]:
    filesystem, path = resolve(url)
    compression = _COMPRESSIONS.get(posixpath.splitext(path.lower())[1]) if unpack else None
    # s3fs would fetch 50 MB to read a header.
    with reading(url), filesystem.open(path, "rb", 1 << 22, compression=compression) as file:
        yield file


@contextmanager
def reading(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (is_io_error(error) or isinstance(error, _DAMAGE)):
            raise
        cause = cause_of(error)
        raise DataError(
            f"Cannot read {url}: {cause}. Check that it is complete, readable, and of the "
            "format that its name says."
        ) from None


def stamp(urls: Sequence[str]) -> str:
    """A fingerprint, from metadata alone, that changes whenever the files may have."""
    marks: list[object] = []
    for url in urls:
        with reading(url):
            if "://" in url:
                filesystem, path = resolve(url)
                marks.append((url, filesystem.ukey(path)))
            else:
                # The change time shows an edit even when a copy kept the modification time.
                status = os.stat(url)
                marks.append((url, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return fingerprint(marks)


def checksum(urls: Sequence[str]) -> tuple[int, str]:
    """The size and XXH3-128 of a file. Several files count with their names."""
    size, hasher = 0, xxhash.xxh3_128()
    for url in urls:
        if len(urls) > 1:
            hasher.update(posixpath.basename(url).encode())
        with opened(url) as file:
            while content := file.read(1 << 22):
                hasher.update(content)
                size += len(content)
    return size, hasher.hexdigest()


def _walk(folder: str) -> list[str]:
    if "://" in folder:
        filesystem, path = resolve(folder)
        return list(filesystem.find(path))
    # fsspec passes over linked folders and unreadable ones, and their rows would vanish.
    walk = os.walk(folder, followlinks=True, onerror=_raise)
    return [os.path.join(parent, name) for parent, _, names in walk for name in names]


def _raise(error: OSError) -> None:
    raise error
