"""Finding, opening and fingerprinting users' files."""

import fnmatch
import glob
import lzma
import os
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO

import pyarrow as pa
import xxhash
from fsspec.compression import compr

from ehrscale.errors import DataError
from ehrscale.locations import cause_of, is_io_error, resolve
from ehrscale.spec import fingerprint

PARQUET = (".parquet", ".pq")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_TEXTS = (".csv", ".tsv", ".psv", ".txt")
TABLES = (*PARQUET, *(t + packing for t in _TEXTS for packing in ("", *_COMPRESSIONS)), *WORKBOOKS)
_MEMBER = re.compile(r"(.*?\.zip)(?:/(.*))?", re.IGNORECASE)
_DAMAGE = (
    EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, pa.ArrowException,
)  # fmt: skip


def find_files(location: str, suffixes: tuple[str, ...], place: str) -> list[str]:
    """The file, the folder's files or the glob's matches, as sorted URLs. A .zip is a folder."""
    if suffixes == TABLES and (inside := _in_archive(location)):
        return _members(*inside, place)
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
            problem = f"the folder {location} holds no {' or '.join(suffixes[:3:2])} file"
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
    location = (_in_archive(location) or [location])[0]
    filesystem, path = resolve(location)
    with reading(location):
        return exists(location) or bool(glob.has_magic(path) and filesystem.glob(path))


def stem(url: str) -> str:
    """A file's name without its folder and without the endings of a table."""
    name = posixpath.basename(url)
    endings = [ending for ending in TABLES if name.lower().endswith(ending)]
    return name[: -len(max(endings, key=len))] if endings else name


def encoding_of(content: bytes) -> str:
    """That of a byte-order mark, else UTF-8 if the bytes are that, else Windows' Western one."""
    from bs4.dammit import UnicodeDammit

    text = UnicodeDammit(content or b" ", user_encodings=["utf-8", "windows-1252"])
    return text.original_encoding or "utf-8"


def is_packed(url: str) -> bool:
    return url.lower().endswith(tuple(_COMPRESSIONS))


def is_debris(relative_path: str) -> bool:
    """Hidden files, and what macOS, Spark and Office leave beside data."""
    return any(name.startswith((".", "_", "~$")) for name in relative_path.split("/"))


@contextmanager
def opened(url: str, *, unpack: bool = False) -> Iterator[IO[bytes]]:
    container, member = _in_archive(url) or (url, "")
    filesystem, path = resolve(container)
    compression = _COMPRESSIONS.get(posixpath.splitext(url.lower())[1]) if unpack else None
    with reading(url), ExitStack() as stack:
        # s3fs would fetch 50 MB to read a header.
        file = stack.enter_context(filesystem.open(path, "rb", 1 << 22))
        if member:
            file = stack.enter_context(stack.enter_context(zipfile.ZipFile(file)).open(member))
        yield stack.enter_context(compr[compression](file, mode="rb")) if compression else file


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
        container = (_in_archive(url) or [url])[0]
        with reading(url):
            if "://" in url:
                filesystem, path = resolve(container)
                marks.append((url, filesystem.ukey(path)))
            else:
                # The change time shows an edit even when a copy kept the modification time.
                status = os.stat(container)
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


def _in_archive(url: str) -> tuple[str, str] | None:
    """The archive and the path within it, for `extract.zip/labs.csv`."""
    found = _MEMBER.fullmatch(url)
    return (found[1], found[2] or "") if found and not os.path.isdir(found[1]) else None


def _members(archive: str, within: str, place: str) -> list[str]:
    with opened(archive) as file, zipfile.ZipFile(file) as packed:
        names = [n for n in packed.namelist() if n.lower().endswith(TABLES) and not is_debris(n)]
    patterns = [within, f"{within}/*"] if within else ["*"]
    if found := sorted({name for pattern in patterns for name in fnmatch.filter(names, pattern)}):
        return [f"{archive}/{name}" for name in found]
    raise DataError(f"{place}: {archive} holds no table{f' at {within}' * bool(within)}.")


def _walk(folder: str) -> list[str]:
    if "://" in folder:
        filesystem, path = resolve(folder)
        return list(filesystem.find(path))
    # fsspec passes over linked folders and unreadable ones, and their rows would vanish.
    walk = os.walk(folder, followlinks=True, onerror=_raise)
    return [os.path.join(parent, name) for parent, _, names in walk for name in names]


def _raise(error: OSError) -> None:
    raise error
