"""Arrow streams whose chunks can be fetched alone, and the index that goes with each.

Events and cells are stored so. A stream is a schema and then small record batches, here called
chunks. Its index says where each chunk lies and has its checksum, so that one subject's data can be
fetched and checked without the rest. The schema and any chunks, end to end, are again a stream.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from ehrscale.kernels.jit import Array
from ehrscale.store.parts import Parts, PartWriter
from ehrscale.store.records import Part

_BYTES_PER_WRITE = 1 << 21


@dataclass(frozen=True)
class Chunks:
    """Where a stream's chunks lie. The first is its schema, which has no records.

    Attributes:
        offsets: In bytes, the start of each chunk and the end of the last.
        records: The position of each chunk's first record, and the number of all.
        checksums: The XXH3-64 of each.
    """

    offsets: Array
    records: Array
    checksums: list[int]

    @classmethod
    def of(cls, table: pl.DataFrame) -> Chunks:
        """Read the table `chunks` of an index.

        Args:
            table: As `StreamWriter.chunks` gave it.

        Returns:
            The same, with running totals.
        """
        offsets = np.append(0, table["size"].to_numpy().cumsum())
        records = np.append(0, table["records"].to_numpy().cumsum())
        return cls(offsets, records, table["checksum"].to_list())


class StreamWriter:
    """Writes chunks to a new part, and notes where they lie."""

    def __init__(self, sink: PartWriter, schema: pa.Schema, codec: pa.Codec | None) -> None:
        self._sink = sink
        self._schema = schema
        self._options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
        self._chunks: list[tuple[int, int, int]] = []
        self._schema_size = len(schema.serialize())
        self._append(schema.serialize(), [self._schema_size], [0])

    def write(self, table: pa.RecordBatch, edges: Sequence[int]) -> None:
        """Append records.

        Args:
            table: With the stream's schema.
            edges: The start of each chunk among its records, and the end of the last.
        """
        chunks = (table.slice(start, stop - start) for start, stop in pairwise(edges))
        while self._write_some(chunks):
            pass

    def part(self) -> Part:
        """Describe the finished file.

        Returns:
            Its record.
        """
        return self._sink.part(sum(records for _, records, _ in self._chunks))

    def chunks(self) -> pl.DataFrame:
        """List the chunks, for the index.

        Returns:
            The `size`, `records` and `checksum` of each.
        """
        schema = {"size": pl.Int64, "records": pl.Int64, "checksum": pl.UInt64}
        return pl.DataFrame(self._chunks, schema, orient="row")

    def _write_some(self, chunks: Iterator[pa.RecordBatch]) -> bool:
        """Encode in memory first: Arrow would call a Python file once for every small buffer."""
        encoded = pa.BufferOutputStream()
        writer = pa.ipc.new_stream(encoded, self._schema, options=self._options)
        ends, records = [self._schema_size], []
        for chunk in chunks:
            writer.write_batch(chunk)
            ends.append(encoded.tell())
            records.append(chunk.num_rows)
            if ends[-1] >= _BYTES_PER_WRITE:
                break
        if records:
            self._append(encoded.getvalue()[ends[0] : ends[-1]], np.diff(ends).tolist(), records)
        return bool(records)

    def _append(self, content: pa.Buffer, sizes: list[int], records: list[int]) -> None:
        view = memoryview(content)
        self._sink.write(view)
        for size, count in zip(sizes, records, strict=True):
            self._chunks.append((size, count, xxhash.xxh3_64_intdigest(view[:size])))
            view = view[size:]


@contextmanager
def writing_stream(
    parts: Parts, kind: str, schema: pa.Schema, codec: pa.Codec | None = None
) -> Iterator[StreamWriter]:
    """Open a new stream.

    Args:
        parts: Where to write.
        kind: The folder under `parts/`.
        schema: That of its records. It must have no dictionaries.
        codec: What compresses each chunk, if anything does.

    Yields:
        The writer, whose `part` and `chunks` describe the file once the block has ended.
    """
    with parts.writing(kind, "arrows") as sink:
        yield StreamWriter(sink, schema, codec)


def read_chunks(
    parts: Parts, part: Part, chunks: Chunks, starts: Array, leave_out: Sequence[str] = ()
) -> tuple[pa.Table, Array]:
    """Read the chunks in which some records lie.

    Args:
        parts: Where to read.
        part: The stream.
        chunks: From its index.
        starts: The positions of the records, ascending. There must be at least one.
        leave_out: Columns that need not be decoded.

    Returns:
        All the records of those chunks, and the position among them of each of `starts`.
    """
    chunk_of = np.searchsorted(chunks.records, starts, "right") - 1
    is_new = np.diff(chunk_of, prepend=0) > 0
    wanted = np.append(0, chunk_of[is_new])
    content = _fetch(parts, part, chunks, wanted)
    schema = pa.ipc.read_schema(content)
    fields = [number for number, name in enumerate(schema.names) if name not in leave_out]
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    table = pa.ipc.open_stream(content, options=options).read_all()
    skipped = (
        chunks.records[wanted + 1] - (chunks.records[wanted + 1] - chunks.records[wanted]).cumsum()
    )
    return table, starts - skipped[is_new.cumsum()]


def _fetch(parts: Parts, part: Part, chunks: Chunks, wanted: Array) -> pa.Buffer:
    """Fetch and check some chunks. Neighbours come in one request."""
    begins, ends = chunks.offsets[wanted], chunks.offsets[wanted + 1]
    has_gap = begins[1:] != ends[:-1]
    ranges = begins[np.append(True, has_gap)].tolist(), ends[np.append(has_gap, True)].tolist()
    content = b"".join(parts.read_unchecked(part, *ranges))
    rest = memoryview(content)
    for number, size in zip(wanted.tolist(), (ends - begins).tolist(), strict=True):
        if xxhash.xxh3_64_intdigest(rest[:size]) != chunks.checksums[number]:
            parts.refuse_damaged(part)
        rest = rest[size:]
    return pa.py_buffer(content)


def chunk_edges(ends: Array, size: int) -> list[int]:
    """Gather runs, such as subjects' events, into chunks, so that no run is divided.

    Args:
        ends: The running total of the runs' lengths, from 0.
        size: The usual length of a chunk.

    Returns:
        The number of each chunk's first run, and the number of all runs.
    """
    firsts = np.flatnonzero(np.diff(ends[:-1] // size, prepend=-1))
    return [*firsts.tolist(), len(ends) - 1]


def write_index(parts: Parts, tables: Mapping[str, pl.DataFrame]) -> Part:
    """Store several small tables in one file, whose only row has each as a list.

    Args:
        parts: Where to write.
        tables: By name.

    Returns:
        The new part.
    """
    columns = [table.to_struct(name).implode() for name, table in tables.items()]
    content = io.BytesIO()
    pl.DataFrame(columns).write_parquet(content, statistics=False)
    return parts.write_bytes("indexes", "parquet", content.getvalue(), rows=1)


def read_index(parts: Parts, part: Part) -> dict[str, pl.DataFrame]:
    """Read the tables that `write_index` stored.

    Args:
        parts: Where to read.
        part: The index.

    Returns:
        The tables by name.
    """
    return {column.name: column[0].struct.unnest() for column in parts.read_frame(part)}
