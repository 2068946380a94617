"""Getting each subject's rows into one partition, through the store and out of core.

A reader writes spills: runs of rows sorted by their subject's bucket, in small blocks.
A partition then reads only the blocks that overlap its buckets. So the number of
partitions can wait until the rows have been counted.
"""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.schema import conform
from ehrscale.store.manifest import Part, Record
from ehrscale.store.parts import Parts
from ehrscale.subjects import subject_buckets

ROWS_PER_SPILL = 1 << 21
_BLOCKS_PER_SPILL = 128
_SMALLEST_BLOCK = 1024


class Spill(Record):
    part: Part
    first_buckets: list[int]  # Of each block.
    last_buckets: list[int]


def write_spill(parts: Parts, frames: list[pl.DataFrame]) -> Spill:
    rows = pl.concat(frames, how="vertical_relaxed", rechunk=True)
    buckets = subject_buckets(rows["subject_id"])
    order = np.argsort(buckets, kind="stable")  # A radix sort, for 16 bits.
    buckets = buckets[order]
    filled = [column.name for column in rows if column.null_count() < len(rows)]
    table = rows.select(filled)[order].with_columns(bucket=buckets).to_arrow()
    block = max(-(-len(rows) // _BLOCKS_PER_SPILL), _SMALLEST_BLOCK)
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with (
        parts.writing("spills", "arrow") as sink,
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
    """The rows in these buckets."""
    frames = []
    options = pa.ipc.IpcReadOptions(use_threads=False)
    for spill in spills:
        first = bisect_left(spill.last_buckets, buckets.start)
        stop = bisect_left(spill.first_buckets, buckets.stop)
        if first < stop:
            file = pa.ipc.open_file(parts.open(spill.part), options=options)
            blocks = pa.Table.from_batches([file.get_batch(i) for i in range(first, stop)])
            rows = pl.DataFrame(blocks.combine_chunks())
            start, end = np.searchsorted(rows["bucket"].to_numpy(), [buckets.start, buckets.stop])
            frames.append(conform(rows[start:end], columns))
    return frames


def joined(frames: list[pl.DataFrame], columns: dict[str, pl.DataType]) -> pl.DataFrame:
    """One frame, whose ids are text if those of any of the frames are."""
    empty = pl.DataFrame(schema={"subject_id": pl.Int64, **columns})
    return pl.concat([empty, *frames], how="vertical_relaxed")
