"""Immutable data files. Every byte read is checked first.

There is a checksum per MiB, so that a query can check the little that it reads.
"""

import io
import posixpath
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ehrscale.core.errors import StoreError
from ehrscale.store.files import Files
from ehrscale.store.manifest import Part

PARTS = "parts"
DAMAGED = "damaged"
_BLOCK = 1 << 20
_DIGITS = 16


class Parts:
    def __init__(self, files: Files) -> None:
        self.files = files

    @contextmanager
    def writing(self, kind: str, suffix: str, *, durable: bool = True) -> Iterator["PartWriter"]:
        """A durable part is on disk before any receipt or manifest can name it."""
        # A cancelled task can run on beside its replacement, so no two attempts share a name.
        path = f"{PARTS}/{kind}/{uuid.uuid4().hex}.{suffix}"
        with self.files.writing(path, durable=durable) as file:
            yield PartWriter(path, file)

    def write_tables(
        self, kind: str, schema: pa.Schema, tables: Iterable[pa.Table], **options: Any
    ) -> Part:
        """Write Parquet. Each table starts a row group, and is done with before the next."""
        rows = 0
        with (
            self.writing(kind, "parquet") as sink,
            # Arrow's own schema is left out so that other tools see plain Parquet types.
            pq.ParquetWriter(sink, schema, store_schema=False, **options) as writer,
        ):
            for table in tables:
                writer.write_table(table)
                rows += table.num_rows
        return sink.part(rows)

    def write_frame(self, kind: str, frame: pl.DataFrame) -> Part:
        table = frame.rechunk().to_arrow()
        return self.write_tables(kind, table.schema, [table], compression="zstd")

    def write_bytes(self, kind: str, suffix: str, content: bytes, rows: int) -> Part:
        with self.writing(kind, suffix) as sink:
            sink.write(content)
        return sink.part(rows)

    def open(self, part: Part) -> "PartReader":
        return PartReader(self.files, part)

    def open_parquet(self, part: Part, dictionaries: Sequence[str] = ()) -> pq.ParquetFile:
        # Read with `use_threads=False`: Dask owns the threads, and the reader has one position.
        return pq.ParquetFile(self.open(part), read_dictionary=dictionaries, pre_buffer=False)

    def read_frame(self, part: Part, columns: list[str] | None = None) -> pl.DataFrame:
        return pl.read_parquet(bytes(self.open(part).read()), columns=columns)

    def verify(self, part: Part) -> None:
        """Read all of it. One that was restored from a backup is trusted again."""
        reader = self.open(part)
        while reader.read(16 * _BLOCK):
            pass
        if posixpath.basename(part.path) in self.files.names(DAMAGED):
            with suppress(StoreError):
                self.files.delete([_damage_marker(part)])

    def intact(self, parts: Sequence[Part]) -> bool:
        """Whether all are there at their size, and none has failed a checksum. Reads none."""
        if not parts:
            return True
        try:
            sizes = self.files.sizes([part.path for part in parts])
        except FileNotFoundError:
            return False
        damaged = set(self.files.names(DAMAGED))
        return sizes == [part.size for part in parts] and not any(
            posixpath.basename(part.path) in damaged for part in parts
        )


def _damage_marker(part: Part) -> str:
    return f"{DAMAGED}/{posixpath.basename(part.path)}"


class PartWriter(io.RawIOBase):
    def __init__(self, path: str, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self._size = 0
        self._hashers: list[xxhash.xxh3_64] = []

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, content: Any) -> int:
        self._file.write(content)
        rest = memoryview(content)
        while rest:
            if self._size % _BLOCK == 0:
                self._hashers.append(xxhash.xxh3_64())
            room = _BLOCK - self._size % _BLOCK
            self._hashers[-1].update(rest[:room])
            self._size += min(room, len(rest))
            rest = rest[room:]
        return len(content)

    def part(self, rows: int) -> Part:
        checksum = "".join(hasher.hexdigest() for hasher in self._hashers)
        return Part(path=self._path, rows=rows, size=self._size, checksum=checksum)


class PartReader(io.RawIOBase):
    def __init__(self, files: Files, part: Part) -> None:
        self._files, self._part = files, part
        self._position = 0
        self._held_from, self._held = 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._part.size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> Any:
        start = self._position
        end = self._part.size if size < 0 else min(start + size, self._part.size)
        if not self._held_from <= start <= end <= self._held_from + len(self._held):
            self._fetch(start // _BLOCK, -(-end // _BLOCK))
        self._position = end
        return self._held[start - self._held_from : end - self._held_from]

    def _fetch(self, first: int, stop: int) -> None:
        # One byte more than there should be shows a file that has grown.
        start, end = first * _BLOCK, min(stop * _BLOCK, self._part.size + 1)
        try:
            content = memoryview(self._files.read(self._part.path, start, end))
        except FileNotFoundError:
            raise self._damage("is missing") from None
        except StoreError:
            # Object stores refuse a range that lies past the end of a truncated file.
            if self._files.sizes([self._part.path]) == [self._part.size]:
                raise
            content = memoryview(b"")
        blocks = (content[offset : offset + _BLOCK] for offset in range(0, len(content), _BLOCK))
        found = "".join(xxhash.xxh3_64_hexdigest(block) for block in blocks)
        if found != self._part.checksum[first * _DIGITS : stop * _DIGITS]:
            with suppress(StoreError):  # A reader may have no right to write.
                self._files.replace(_damage_marker(self._part), b"")
            raise self._damage("is truncated or altered: its checksum fails")
        self._held_from, self._held = start, content

    def _damage(self, fault: str) -> StoreError:
        return StoreError(
            f"{self._files.url_of(self._part.path)} {fault}. Restore it from a backup, or run "
            "the pipeline again to rebuild it in a new version."
        )
