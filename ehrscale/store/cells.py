"""Storing a block's cells, and finding them again by their rows' keys.

A block's cells lie in layers. A run adds a layer with only the rows that are new or have changed,
and a row has the cells of the last layer that holds its key.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, pairwise, starmap

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.arrays import arrow_view, numpy_view, read_only
from ehrscale.core.cells import ENTRIES_PER_BATCH, PackedCells, entries_of
from ehrscale.core.subjects import Subjects, buckets_spanned, subject_hashes
from ehrscale.kernels.cells import Entries
from ehrscale.kernels.jit import Array
from ehrscale.kernels.runs import count_each
from ehrscale.store.parts import Parts
from ehrscale.store.records import CellFile, Part
from ehrscale.store.streams import (
    Chunks,
    chunk_edges,
    read_chunks,
    read_index,
    write_index,
    writing_stream,
)

_ENTRIES_PER_CHUNK = 1 << 15
# The constants of `kernels/cells.py`, as an index spells them.
_OF_SINGLE = ("empty", "one", "one_if_value", "value", "square")
_PLACE = ("code", "window", "last_window")


@dataclass(frozen=True)
class CellIndex:
    """What a file of cells holds.

    Attributes:
        keys: The rows' `subject_id`, `prediction_time` and perhaps `stay_start`, in stored order.
        hashes: Their subjects' hashes.
        entries: The running total of the rows' entries, from 0.
        codes: The names that the cells' codes point at. One that no cell has is null.
        windows: Likewise for windows.
        measures: The name of each measure.
        of_single: As for `PackedCells`.
        chunks: Where the rows lie.
    """

    keys: pl.DataFrame
    hashes: Array
    entries: Array
    codes: pa.Array
    windows: pa.Array
    measures: list[str]
    of_single: Array
    chunks: Chunks

    @property
    def nbytes(self) -> int:
        """Roughly its size in memory."""
        return int(self.keys.estimated_size() + 16 * len(self.keys) + self.codes.nbytes)


@dataclass(frozen=True)
class Located:
    """Where some rows' cells lie.

    Attributes:
        files: Those that were looked in.
        file: For each row, a position in `files`.
        position: Its position in that file.
        entries: Its number of entries.
    """

    files: Sequence[CellFile]
    file: Array
    position: Array
    entries: Array

    def in_batches(self, entries: int = ENTRIES_PER_BATCH) -> Iterator[tuple[slice, Located]]:
        """Divide the rows so that the cells of each share fit in the processor's cache.

        Args:
            entries: The usual number in a share.

        Yields:
            A run of the rows, and where those lie.
        """
        edges = chunk_edges(np.append(0, self.entries.cumsum()), entries)
        for run in starmap(slice, pairwise(edges)):
            yield run, Located(self.files, self.file[run], self.position[run], self.entries[run])

    def read(self, parts: Parts) -> Iterator[tuple[Array, PackedCells, Array]]:
        """Read the rows' cells, file by file.

        Args:
            parts: Where to read.

        Yields:
            The positions of some of these rows, a batch with their cells, and their places in it.
        """
        for number in np.unique(self.file):
            file = self.files[number]
            index = cell_index(parts, file)
            rows = np.flatnonzero(self.file == number)
            rows = rows[np.argsort(self.position[rows], kind="stable")]
            table, offsets = read_chunks(parts, file.cells, index.chunks, self.position[rows])
            full, single = (
                _as_entries(table[name].combine_chunks()) for name in ("full", "single")
            )
            yield (
                rows,
                PackedCells(full, single, index.of_single, index.codes, index.windows),
                offsets,
            )


def locate(parts: Parts, layers: Sequence[Sequence[CellFile]], rows: pl.DataFrame) -> Located:
    """Find some rows in the layers of a block.

    Args:
        parts: Where to read.
        layers: The block's, oldest first.
        rows: At least one row that the layers hold, with its keys, in order of its subject's hash.

    Returns:
        Where the latest cells of each lie.
    """
    buckets = buckets_spanned(rows["subject_id"])
    subjects = Subjects(buckets, np.unique(subject_hashes(rows["subject_id"])))
    files = [file for layer in layers for file in layer if file.overlaps(buckets)]
    located = Located(files, *np.full((3, len(rows)), -1))
    for number, file in enumerate(files):
        index = cell_index(parts, file)
        near = subjects.among(index.hashes)
        if len(near):
            keys = index.keys.columns
            stored = index.keys[near].with_columns(_position=near)
            wanted = rows.select(keys).cast(index.keys.schema).with_row_index("_row")
            found = wanted.join(stored, keys, nulls_equal=True)
            row, position = found["_row"].to_numpy(), found["_position"].to_numpy()
            located.file[row], located.position[row] = number, position
            located.entries[row] = index.entries[position + 1] - index.entries[position]
    assert (located.file >= 0).all()
    return located


def cell_index(parts: Parts, file: CellFile) -> CellIndex:
    """Read a file's index, unless this process has it at hand.

    Args:
        parts: Where to read.
        file: The cells.

    Returns:
        The index.
    """
    return parts.cached(file.index.path, partial(_read_index, parts, file.index))


def write_cells(
    parts: Parts, keys: pl.DataFrame, measures: Sequence[str], batches: Iterable[PackedCells]
) -> list[CellFile]:
    """Store the cells of some rows.

    Args:
        parts: Where to write.
        keys: What identifies each row. They are distinct, and in order of their subject's hash.
        measures: The name of each of the cells' measures.
        batches: Together they have every row. Each is written before the next is asked for.

    Returns:
        One file, or with no rows none. Batches that number their codes differently get a file each.
    """
    files = []
    for _, alike in groupby(batches, key=lambda cells: (cells.codes, cells.windows)):
        files.append(_write_file(parts, keys, measures, alike))
        keys = keys[files[-1].cells.rows :]
    return files


def read_state(parts: Parts, state: Mapping[str, Part]) -> dict[str, pl.DataFrame]:
    """Read the tables that a block has learned or looked up.

    Args:
        parts: Where to read.
        state: The `state` of the block's record.

    Returns:
        The tables, under the same names.
    """
    return {name: parts.read_frame(part) for name, part in state.items()}


def _write_file(
    parts: Parts, keys: pl.DataFrame, measures: Sequence[str], batches: Iterator[PackedCells]
) -> CellFile:
    first = next(batches)
    uses = np.zeros(len(first.codes), np.int64)
    entries = []
    schema = _as_table(first, measures).schema
    with writing_stream(parts, "features", schema, pa.Codec("lz4")) as stream:
        for cells in chain([first], batches):
            ends = cells.full.ends + cells.single.ends
            stream.write(_as_table(cells, measures), chunk_edges(ends, _ENTRIES_PER_CHUNK))
            entries.append(np.diff(ends))
            for each in (cells.full, cells.single):
                uses += count_each(read_only(each.code[: each.ends[-1]]), len(uses))
    part = stream.part()
    rows = keys[: part.rows].with_columns(entries=np.concatenate(entries))
    codes = pl.select(code=pl.when(pl.Series(uses > 0)).then(pl.Series(first.codes)))
    of_single = [_OF_SINGLE[rule] for rule in first.of_single]
    tables = {
        "rows": rows,
        "codes": codes,
        "windows": pl.Series("window", first.windows).to_frame(),
        "measures": pl.DataFrame({"aggregation": list(measures), "of_single": of_single}),
        "chunks": stream.chunks(),
    }
    buckets = buckets_spanned(rows["subject_id"])
    return CellFile(
        first_bucket=buckets.start,
        stop_bucket=buckets.stop,
        cells=part,
        index=write_index(parts, tables),
    )


def _as_table(cells: PackedCells, measures: Sequence[str]) -> pa.RecordBatch:
    """A record for each row, with its entries as two lists."""
    code_type = np.min_scalar_type(len(cells.codes))
    window_type = np.min_scalar_type(len(cells.windows))
    lists = {}
    for name, entries, names in (
        ("full", cells.full, measures),
        ("single", cells.single, ["value"]),
    ):
        size = entries.ends[-1]
        arrays = [
            entries.code[:size].astype(code_type),
            entries.window[:size].astype(window_type),
            entries.last_window[:size].astype(window_type),
            *entries.values[:, :size],
        ]
        fields = pa.StructArray.from_arrays(list(map(arrow_view, arrays)), [*_PLACE, *names])
        lists[name] = pa.ListArray.from_arrays(arrow_view(entries.ends), fields)
    return pa.record_batch(lists)


def _as_entries(lists: pa.ListArray) -> Entries:
    code, window, last_window, *values = map(numpy_view, lists.values.flatten())
    return entries_of(numpy_view(lists.offsets), code, window, last_window, np.stack(values))


def _read_index(parts: Parts, part: Part) -> CellIndex:
    tables = read_index(parts, part)
    rows, measures = tables["rows"], tables["measures"]
    return CellIndex(
        keys=rows.drop("entries"),
        hashes=subject_hashes(rows["subject_id"]),
        entries=np.append(0, rows["entries"].to_numpy().cumsum(dtype=np.int64)),
        codes=tables["codes"]["code"].to_arrow(),
        windows=tables["windows"]["window"].to_arrow(),
        measures=measures["aggregation"].to_list(),
        of_single=np.array([_OF_SINGLE.index(rule) for rule in measures["of_single"]], np.int8),
        chunks=Chunks.of(tables["chunks"]),
    )
