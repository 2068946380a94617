"""Getting each subject's rows into one partition, through the store and out of core.

A subject's bucket is the top bits of its id's hash, and a partition is a run of buckets.
A reader writes spills: files of rows that are sorted by bucket, in small blocks.
A partition then reads only the blocks that overlap its buckets. So the number of
partitions can wait until the rows have been counted.

If every partition read from every spill, that would grow as the square of the data. So
large unsorted sources are first regrouped, into spills that each span few partitions.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.arrays import arrow_view, numpy_view
from ehrscale.core.schema import conform
from ehrscale.core.subjects import (
    BUCKETS,
    Subjects,
    buckets_of_hashes,
    subject_buckets,
    subject_hashes,
)
from ehrscale.store.parts import PARTS, Parts
from ehrscale.store.records import Part, Spill

ROWS_PER_SPILL = 1 << 21
# The column that says which input a row came from, as a position in the list of inputs.
ORIGIN: dict[str, pl.DataType] = {"origin": pl.Int32()}
_BLOCKS_PER_SPILL = 128
_FEWEST_ROWS_PER_BLOCK = 1024
# One round of regrouping narrows a spill's span of buckets by this factor.
_FAN_OUT = 32
_MOST_PARTITIONS_PER_SPILL = 64
_FEWEST_SPILLS_TO_REGROUP = 4


@dataclass(frozen=True)
class Regrouping:
    """The plan for one new spill, which spans fewer buckets than those that it is made from.

    Attributes:
        spills: The spills to read.
        buckets: Whose rows to take from them.
    """

    spills: list[Spill]
    buckets: range


def write_spill(parts: Parts, frames: list[pl.DataFrame], *, durable: bool = False) -> Spill:
    """Sort rows by their subject's bucket, and store them as a spill.

    Args:
        parts: Where to write.
        frames: Tables with the same columns, among them `subject_id`, and at least one row in all.
        durable: Whether a version is to keep it.

    Returns:
        The new spill. Within a bucket, its rows keep their order.
    """
    rows = pl.concat(frames, how="diagonal_relaxed", rechunk=False)
    # Columns that have no value are left out, and reading puts them back.
    rows = rows.select(column.name for column in rows if column.count()).rechunk()
    buckets = subject_buckets(rows["subject_id"])
    order = np.argsort(buckets, kind="stable")  # A radix sort, for 16 bits.
    buckets = buckets[order]
    table = rows[order].with_columns(bucket=buckets).to_arrow()
    block_rows = max(math.ceil(len(rows) / _BLOCKS_PER_SPILL), _FEWEST_ROWS_PER_BLOCK)
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with (
        parts.writing("tables" if durable else "spills", "arrow", durable=durable) as sink,
        pa.ipc.new_file(sink, table.schema, options=options) as writer,
    ):
        writer.write_table(table, max_chunksize=block_rows)
    return Spill(
        part=sink.part(len(rows)),
        first_buckets=buckets[::block_rows].tolist(),
        last_buckets=[*buckets[block_rows - 1 : -1 : block_rows].tolist(), int(buckets[-1])],
    )


def read_spills(
    parts: Parts, spills: Iterable[Spill], subjects: Subjects, columns: dict[str, pl.DataType]
) -> list[pl.DataFrame]:
    """Read the rows of some subjects, and fetch only the blocks that hold them.

    Args:
        parts: Where to read.
        spills: Any that may have such rows.
        subjects: Those of a partition or a regrouping, or single ones.
        columns: The type of each column besides `subject_id` and `origin`.

    Returns:
        Frames in the order of the spills. Some may be empty, and their ids may differ in type.
    """
    frames = []
    # Converting each of many small spills would take longer than reading them, so neighbours
    # with the same columns are converted together.
    for _, tables in groupby(_slices(parts, spills, subjects), key=lambda rows: rows.schema):
        rows = pl.DataFrame(pa.concat_tables(tables).combine_chunks())
        if subjects.hashes is not None:
            rows = rows.filter(np.isin(subject_hashes(rows["subject_id"]), subjects.hashes))
        frames.append(conform(rows, columns | ORIGIN))
    return frames


def _slices(parts: Parts, spills: Iterable[Spill], subjects: Subjects) -> Iterator[pa.Table]:
    """Read each spill's rows in these subjects' buckets, with their `origin`."""
    buckets = subjects.buckets
    is_wanted = np.zeros(BUCKETS, bool)
    if subjects.hashes is not None:
        is_wanted[buckets_of_hashes(subjects.hashes)] = True
    options = pa.ipc.IpcReadOptions(use_threads=False)
    for spill in spills:
        first = bisect_left(spill.last_buckets, buckets.start)
        stop = bisect_left(spill.first_buckets, buckets.stop)
        if first >= stop:
            continue
        file = pa.ipc.open_file(parts.open(spill.part), options=options)
        rows = pa.Table.from_batches([file.get_batch(i) for i in range(first, stop)])
        start, end = np.searchsorted(numpy_view(rows["bucket"]), [buckets.start, buckets.stop])
        rows = rows.slice(start, end - start)
        if subjects.hashes is not None and len(rows):
            rows = rows.take(arrow_view(np.flatnonzero(is_wanted[numpy_view(rows["bucket"])])))
        if spill.origin is not None:
            origin = np.full(len(rows), spill.origin, np.int32)
            rows = rows.append_column("origin", arrow_view(origin))
        yield rows


def is_scratch(part: Part) -> bool:
    """Say whether a part is a spill that no version can keep.

    Args:
        part: Any part.

    Returns:
        Whether it was written without `durable`.
    """
    return part.path.startswith(f"{PARTS}/spills/")


def with_origins(spills: Sequence[Sequence[Spill]]) -> list[Spill]:
    """Number spills by their input.

    Args:
        spills: Those of each input.

    Returns:
        All of them, each with its input's position as its `origin`.
    """
    return [
        spill.model_copy(update={"origin": origin})
        for origin, of_input in enumerate(spills)
        for spill in of_input
    ]


def concat_spilled(frames: list[pl.DataFrame], columns: dict[str, pl.DataType]) -> pl.DataFrame:
    """Concatenate rows that were read from spills.

    Args:
        frames: What `read_spills` gave. There may be none.
        columns: The same as were given to `read_spills`.

    Returns:
        One frame, whose ids are text if those of any of the frames are.
    """
    empty = pl.DataFrame(schema={"subject_id": pl.Int64, **columns, **ORIGIN})
    return pl.concat([empty, *frames], how="vertical_relaxed", rechunk=False)


def plan_regroupings(
    spills: Sequence[Spill], partitions: int
) -> tuple[list[Spill], list[Regrouping]]:
    """Plan one round of regrouping, for the spills that too many partitions would each read.

    Args:
        spills: All that there are after the rounds so far.
        partitions: How many partitions will read them.

    Returns:
        The spills that can stay as they are, and the plans that replace the rest.
    """
    by_span = defaultdict(list)
    for spill in spills:
        by_span[_aligned_span(spill.buckets)].append(spill)
    staying, regroupings = [], []
    for span, members in by_span.items():
        readers = len(span) * partitions / BUCKETS
        if readers <= _MOST_PARTITIONS_PER_SPILL or len(members) < _FEWEST_SPILLS_TO_REGROUP:
            staying += members
            continue
        # Each group is cut into `_FAN_OUT` runs of buckets, so a new spill has the usual size.
        width = len(span) // _FAN_OUT
        for group in _groups_of(members, rows=_FAN_OUT * ROWS_PER_SPILL):
            for start in span[::width]:
                regroupings.append(Regrouping(group, range(start, start + width)))
    return staying, regroupings


def _aligned_span(buckets: range) -> range:
    """Widen a run of buckets to all those that share its leading bits."""
    width = 1 << (buckets[0] ^ buckets[-1]).bit_length()
    start = buckets[0] // width * width
    return range(start, start + width)


def _groups_of(spills: Sequence[Spill], rows: int) -> list[list[Spill]]:
    """Cut spills into consecutive groups, each of which ends once it has so many rows."""
    groups: list[list[Spill]] = [[]]
    for spill in spills:
        if sum(member.part.rows for member in groups[-1]) >= rows:
            groups.append([])
        groups[-1].append(spill)
    return groups
