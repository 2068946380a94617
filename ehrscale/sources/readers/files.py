"""Opening and fingerprinting users' files, also inside a .zip."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from threading import Lock
from typing import IO, Any

import pyarrow as pa
import xxhash
from cachetools import LRUCache, cached
from fsspec import AbstractFileSystem
from fsspec.implementations.zip import ZipFileSystem
lazy from charset_normalizer import from_bytes

from ehrscale.core.errors import DataError
from ehrscale.core.fingerprints import fingerprint
from ehrscale.core.locations import cause_of, is_io_error, resolve

_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}
_BLOCK_BYTES = 1 << 22  # By default, s3fs would fetch 50 MB to read a header.
_SMALL_BYTES = 1 << 18
_CACHED_BYTES = 1 << 28
_IN_ARCHIVE = re.compile(r"(.*?\.zip)(?:/(.*))?", re.IGNORECASE)
_UTF8_LETTER = re.compile(rb"\xc3[\x80-\xbf][ -~]")
_DAMAGE_ERRORS = (
    EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, pa.ArrowException,
)  # fmt: skip
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
# These are in order of preference. UTF-32 and UTF-16 fit only a file with their byte order mark,
# and Windows-1252 fits nearly any bytes.
_ENCODINGS = ("utf_32", "utf_16", "utf_8", "cp1252")


def exists(url: str) -> bool:
    """Tell whether a file or a folder is there.

    Args:
        url: A local path or a URL. It is not looked for inside a .zip.

    Returns:
        False only if it is absent. A failure to find out is a `DataError`.
    """
    filesystem, path = resolve(url)
    with explain_read_errors(url):
        return bool(filesystem.exists(path))


def split_archive(url: str) -> tuple[str, str]:
    """Separate a .zip from the path inside it.

    Args:
        url: Such as `extract.zip/labs.csv`.

    Returns:
        `extract.zip` and `labs.csv`. Any other URL comes back whole, with "" as its second part.
    """
    match = _IN_ARCHIVE.fullmatch(url) if ".zip" in url.lower() else None
    if not match or os.path.isdir(match[1]):
        return url, ""
    return match[1], match[2] or ""


def archive_at(url: str) -> AbstractFileSystem:
    """Open a .zip.

    Args:
        url: The archive itself.

    Returns:
        A file system of its members. It is shared with other callers, so do not close it.
    """
    with explain_read_errors(url):
        return _open_archive(url, stamp([url]))


@lru_cache(maxsize=4)
def _open_archive(url: str, version: str) -> AbstractFileSystem:
    """Keep an archive open until its `version` changes, since its index is slow to read."""
    filesystem, path = resolve(url)
    archive = ZipFileSystem(filesystem.open(path, "rb", _BLOCK_BYTES))
    if len(archive.zip.NameToInfo) < len(archive.zip.infolist()):
        raise DataError(f"{url} holds two files of one name. Pack it again, with both renamed.")
    for member in archive.zip.infolist():
        if member.flag_bits & 1:
            raise DataError(f"{url} has a password. Unpack it, and give the folder.")
        if member.compress_type not in _ZIP_METHODS:
            raise DataError(
                f"{url} is packed by a method that Python cannot unpack, such as Deflate64, "
                "which Windows uses for large files. Unpack it, and give the folder."
            )
    return archive


@contextmanager
def opened(url: str, *, unpack: bool = False) -> Iterator[IO[bytes]]:
    """Open a user's file, which may lie inside a .zip.

    Args:
        url: The file.
        unpack: Whether to decompress a file such as `labs.csv.gz`.

    Yields:
        Its bytes. A failure to read them inside the `with` block is a `DataError`.
    """
    archive, member = split_archive(url)
    decompress = _DECOMPRESSORS.get(posixpath.splitext(url.lower())[1]) if unpack else None
    with explain_read_errors(url), ExitStack() as stack:
        if member or "://" in url:
            filesystem, path = (archive_at(archive), member) if member else resolve(url)
            file = stack.enter_context(filesystem.open(path, "rb", _BLOCK_BYTES))
        else:  # Through fsspec, opening a small file takes far longer than reading it.
            file = stack.enter_context(open(url, "rb"))
        yield stack.enter_context(decompress(file)) if decompress else file


@contextmanager
def explain_read_errors(url: str) -> Iterator[None]:
    """Turn a failure to read a file, or damage to it, into a `DataError`.

    Args:
        url: The file that the message names.
    """
    try:
        yield
    except Exception as error:
        if not (is_io_error(error) or isinstance(error, _DAMAGE_ERRORS)):
            raise
        cause = cause_of(error)
        raise DataError(
            f"Cannot read {url}: {cause}. Check that it is complete, readable, and of the "
            "format that its name says."
        ) from None


def encoding_of(content: bytes) -> str:
    """Detect a text's encoding among the usual ones. Any other must be named by the user.

    Args:
        content: The text, or its first lines.

    Returns:
        The first of UTF-32, UTF-16, UTF-8 and Windows-1252 that fits, and else `utf-8`.
    """
    # UTF-8 with one stray byte would fit Windows-1252, which would garble every accented letter.
    if b"\0" not in content and _UTF8_LETTER.search(content):
        return "utf-8"
    # Tables look like noise to the library's measure of prose, so that is switched off.
    fits = from_bytes(
        content, cp_isolation=list(_ENCODINGS), threshold=float("inf"), preemptive_behaviour=False
    )
    names = {name for fit in fits for name in fit.could_be_from_charset}
    return next((name for name in _ENCODINGS if name in names), "utf_8").replace("_", "-")


def size_of(url: str) -> int:
    """Find a file's size without reading it.

    Args:
        url: The file, which may be a member of a .zip.

    Returns:
        Its number of bytes.
    """
    container, member = split_archive(url)
    with explain_read_errors(url):
        filesystem, path = (archive_at(container), member) if member else resolve(url)
        return int(filesystem.size(path))


def stamp(urls: Sequence[str]) -> str:
    """Fingerprint some files from their metadata, without reading them.

    Args:
        urls: The files. A member of a .zip goes by the whole archive.

    Returns:
        A hash that changes whenever their content may have.
    """
    metadata_by_file: list[str] = []
    for url in urls:
        container = split_archive(url)[0]
        with explain_read_errors(url):
            if "://" in url:
                filesystem, path = resolve(container)
                metadata_by_file.append(f"{url} {filesystem.ukey(path)}")
            else:
                # The change time shows an edit even when a copy kept the modification time.
                status = os.stat(container)
                times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
                metadata_by_file.append(f"{url} {status.st_size} {times}")
    return fingerprint(metadata_by_file)


def checksum(urls: Sequence[str]) -> tuple[int, str]:
    """Fingerprint some files by their content.

    Args:
        urls: The files. If there are several, their paths count too, since a path may hold cells.

    Returns:
        Their total size in bytes, and their XXH3-128 in hexadecimal.
    """
    size = 0
    hasher = xxhash.xxh3_128()
    small = small_contents(urls)
    for url in urls:
        if len(urls) > 1:
            hasher.update(url.encode(errors="surrogateescape"))
        with io.BytesIO(small[url]) if url in small else opened(url) as file:
            while content := file.read(_BLOCK_BYTES):
                hasher.update(content)
                size += len(content)
    return size, hasher.hexdigest()


def small_contents(urls: Sequence[str]) -> Mapping[str, bytes]:
    """Read the small files of a group, or take them from memory if they have not changed.

    A run needs them for their headers, their checksum, their events and often their labels.

    Args:
        urls: The files of one piece.

    Returns:
        The bytes of each that is small, as they lie on disk. A file on its own is left unread.
    """
    return _read_small_files(tuple(urls), stamp(urls)) if len(urls) > 1 else {}


def forget_small_contents() -> None:
    """Free the memory of the small files that this process has read."""
    _read_small_files.cache_clear()


def _total_size(contents: Mapping[str, bytes]) -> int:
    return sum(map(len, contents.values())) + 1


@cached(LRUCache(_CACHED_BYTES, getsizeof=_total_size), lock=Lock())
def _read_small_files(urls: tuple[str, ...], version: str) -> Mapping[str, bytes]:
    contents = {}
    room = _CACHED_BYTES
    for url in urls:
        with opened(url) as file:
            content = file.read(_SMALL_BYTES + 1)
        if len(content) <= min(_SMALL_BYTES, room):
            contents[url] = content
            room -= len(content)
    return contents
