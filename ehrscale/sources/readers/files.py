"""Opening and fingerprinting users' files, also inside a .zip."""

import bz2
import gzip
import lzma
import os
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import IO, Any

import pyarrow as pa
import xxhash
from fsspec import AbstractFileSystem
from fsspec.implementations.zip import ZipFileSystem

from ehrscale.core.errors import DataError
from ehrscale.core.locations import cause_of, is_io_error, resolve
from ehrscale.core.spec import fingerprint

_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}
_BLOCK_BYTES = 1 << 22  # By default, s3fs would fetch 50 MB to read a header.
_IN_ARCHIVE = re.compile(r"(.*?\.zip)(?:/(.*))?", re.IGNORECASE)
_UTF8_LETTER = re.compile(rb"\xc3[\x80-\xbf][ -~]")
_DAMAGE = (
    EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, pa.ArrowException,
)  # fmt: skip
# A file with a UTF-16 or UTF-32 mark is that. Windows-1252 fits nearly any bytes, so it is last.
_ENCODINGS = ("utf_32", "utf_16", "utf_8", "cp1252")


def exists(url: str) -> bool:
    filesystem, path = resolve(url)
    with reading(url):
        return bool(filesystem.exists(path))


def split_archive(url: str) -> tuple[str, str]:
    """`extract.zip` and `labs.csv` for `extract.zip/labs.csv`. Other URLs have no second part."""
    found = _IN_ARCHIVE.fullmatch(url)
    return (found[1], found[2] or "") if found and not os.path.isdir(found[1]) else (url, "")


def archive_at(url: str) -> AbstractFileSystem:
    """A .zip as a file system."""
    with reading(url):
        return _open_archive(url, stamp([url]))


@lru_cache(maxsize=4)
def _open_archive(url: str, version: str) -> AbstractFileSystem:
    """It stays open, since reading its index for each of many members would take too long."""
    filesystem, path = resolve(url)
    archive = ZipFileSystem(filesystem.open(path, "rb", _BLOCK_BYTES))
    if len(archive.zip.NameToInfo) < len(archive.zip.infolist()):
        raise DataError(f"{url} holds two files of one name. Pack it again, with both renamed.")
    for member in archive.zip.infolist():
        if member.flag_bits & 1:
            raise DataError(f"{url} has a password. Unpack it, and give the folder.")
        if member.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
            zipfile.ZIP_BZIP2,
            zipfile.ZIP_LZMA,
        ):
            raise DataError(
                f"{url} is packed by a method that Python cannot unpack, such as Deflate64, "
                "which Windows uses for large files. Unpack it, and give the folder."
            )
    return archive


@contextmanager
def opened(url: str, *, unpack: bool = False) -> Iterator[IO[bytes]]:
    """The file's bytes. With `unpack`, those of a file such as `labs.csv.gz` are decompressed."""
    archive, member = split_archive(url)
    filesystem, path = (archive_at(archive), member) if member else resolve(url)
    decompress = _DECOMPRESSORS.get(posixpath.splitext(url.lower())[1]) if unpack else None
    with reading(url), ExitStack() as stack:
        file = stack.enter_context(filesystem.open(path, "rb", _BLOCK_BYTES))
        yield stack.enter_context(decompress(file)) if decompress else file


@contextmanager
def reading(url: str) -> Iterator[None]:
    """Turn a failure to read, or damage, into a message that names the file."""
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


def encoding_of(content: bytes) -> str:
    """The first of the usual encodings that fits the bytes. Any other must be named."""
    from charset_normalizer import from_bytes

    # One stray byte is not to garble all the other letters.
    if b"\0" not in content and _UTF8_LETTER.search(content):
        return "utf-8"
    # Tables look like noise to the library's measure of prose, so that is switched off.
    fits = from_bytes(
        content, cp_isolation=list(_ENCODINGS), threshold=float("inf"), preemptive_behaviour=False
    )
    names = {name for fit in fits for name in fit.could_be_from_charset}
    return next((name for name in _ENCODINGS if name in names), "utf_8").replace("_", "-")


def stamp(urls: Sequence[str]) -> str:
    """A fingerprint, from metadata alone, that changes whenever the files may have."""
    marks: list[object] = []
    for url in urls:
        container = split_archive(url)[0]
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
    """The size and XXH3-128 of a file. Several count with their paths, which may hold cells."""
    size, hasher = 0, xxhash.xxh3_128()
    for url in urls:
        if len(urls) > 1:
            hasher.update(url.encode(errors="surrogateescape"))
        with opened(url) as file:
            while content := file.read(_BLOCK_BYTES):
                hasher.update(content)
                size += len(content)
    return size, hasher.hexdigest()
