"""Getting each subject's rows into one partition, through the store and out of core.

A reader writes spills: runs of rows sorted by their subject's bucket, in small blocks.
A partition then reads only the blocks that overlap its buckets. So the number of
partitions can wait until the rows have been counted.

If every partition read from every spill, that would grow as the square of the data. So
large unsorted sources are first regrouped, into spills that each span few partitions.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.schema import conform
from ehrscale.core.subjects import BUCKETS, subject_buckets
from ehrscale.store.manifest import Part, Record
from ehrscale.store.parts import Parts

ROWS_PER_SPILL = 1 << 21
ORIGIN: dict[str, pl.DataType] = {"origin": pl.Int32()}
_BLOCKS_PER_SPILL = 128
_SMALLEST_BLOCK = 1024
_FAN_OUT = 32
_MOST_PARTITIONS_PER_SPILL = 64


class Spill(Record):
    part: Part
    first_buckets: list[int]  # Of each block.
    last_buckets: list[int]
    origin: int | None = None  # Which input all its rows came from; else a column says.

    @property
    def buckets(self) -> range:
        return range(self.first_buckets[0], self.last_buckets[-1] + 1)


def write_spill(parts: Parts, frames: list[pl.DataFrame]) -> Spill:
    rows = pl.concat(frames, how="vertical_relaxed", rechunk=False)
    rows = rows.select(column.name for column in rows if column.count()).rechunk()
    buckets = subject_buckets(rows["subject_id"])
    order = np.argsort(buckets, kind="stable")  # A radix sort, for 16 bits.
    buckets = buckets[order]
    table = rows[order].with_columns(bucket=buckets).to_arrow()
    block = max(-(-len(rows) // _BLOCKS_PER_SPILL), _SMALLEST_BLOCK)
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with (
        parts.writing("spills", "arrow", durable=False) as sink,
        pa.ipc.new_file(sink, table.schema, options=options) as writer,
    ):
        writer.write_table(table, max_chunksize=block)
    return Spill(
        part=sink.part(len(rows)),
        first_buckets=buckets[::block].tolist(),
        last_buckets=[*buckets[block - 1 : -1 : block].tolist(), int(buckets[-1])],
    )


def read_spills(
    parts: Parts, spills: Iterable[Spill], buckets: range, columns: dict[str, pl.DataType]
) -> list[pl.DataFrame]:
    """The rows in these buckets, with their `origin`."""
    frames = []
    # Converting each of many small spills would take longer than reading them.
    for _, alike in groupby(_slices(parts, spills, buckets), key=lambda rows: rows.schema):
        rows = pl.DataFrame(pa.concat_tables(alike).combine_chunks())
        frames.append(conform(rows, columns | ORIGIN))
    return frames


def _slices(parts: Parts, spills: Iterable[Spill], buckets: range) -> Iterator[pa.Table]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    for spill in spills:
        first = bisect_left(spill.last_buckets, buckets.start)
        stop = bisect_left(spill.first_buckets, buckets.stop)
        if first < stop:
            file = pa.ipc.open_file(parts.open(spill.part), options=options)
            rows = pa.Table.from_batches([file.get_batch(i) for i in range(first, stop)])
            start, end = np.searchsorted(rows["bucket"].to_numpy(), [buckets.start, buckets.stop])
            rows = rows.slice(start, end - start)
            if spill.origin is not None:
                origin = np.full(len(rows), spill.origin, np.int32)
                rows = rows.append_column("origin", pa.array(origin))
            yield rows


def joined(frames: list[pl.DataFrame], columns: dict[str, pl.DataType]) -> pl.DataFrame:
    """One frame, whose ids are text if those of any of the frames are."""
    empty = pl.DataFrame(schema={"subject_id": pl.Int64, **columns, **ORIGIN})
    return pl.concat([empty, *frames], how="vertical_relaxed", rechunk=False)


def regroupings(
    spills: Sequence[Spill], partitions: int
) -> tuple[list[Spill], list[tuple[list[Spill], range]]]:
    """The spills that can stay, and groups of the rest, each with buckets to make a spill of."""
    staying, by_span = [], defaultdict(list)
    for spill in spills:
        # The smallest aligned run of buckets that holds it.
        width = 1 << (spill.buckets[0] ^ spill.buckets[-1]).bit_length()
        start = spill.buckets[0] // width * width
        by_span[range(start, start + width)].append(spill)
    jobs = []
    for span, alike in by_span.items():
        if len(span) * partitions <= _MOST_PARTITIONS_PER_SPILL * BUCKETS or len(alike) < 4:
            staying += alike
            continue
        groups: list[list[Spill]] = [[]]
        for spill in alike:
            if sum(member.part.rows for member in groups[-1]) >= _FAN_OUT * ROWS_PER_SPILL:
                groups.append([])
            groups[-1].append(spill)
        step = len(span) // _FAN_OUT
        jobs += [(group, range(start, start + step)) for group in groups for start in span[::step]]
    return staying, jobs
