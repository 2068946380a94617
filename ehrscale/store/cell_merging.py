"""Copying the latest cells of some rows out of several layers, into one new file."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ehrscale.core.arrays import read_only, to_numpy_filled
from ehrscale.core.cells import PackedCells, entries_of
from ehrscale.core.subjects import Subjects, subject_hashes
from ehrscale.kernels.cells import Entries
from ehrscale.kernels.jit import Array
from ehrscale.kernels.runs import copy_runs, take
from ehrscale.store.cells import Located, cell_index, locate, write_cells
from ehrscale.store.parts import Parts
from ehrscale.store.records import CellFile, CohortRecord
from ehrscale.store.rows import StoredRows, in_stored_order

# Each batch decodes a chunk in vain at either end of each file, so a merge takes large ones.
_ENTRIES_AT_ONCE = 1 << 20


def merge_layers(
    parts: Parts,
    layers: Sequence[Sequence[CellFile]],
    cohort: CohortRecord,
    key_columns: list[str],
    subjects: Subjects,
) -> list[CellFile]:
    """Store some subjects' latest cells again, side by side. Nothing is computed.

    Args:
        parts: The store's parts.
        layers: A block's newest layers, oldest first.
        cohort: The cells of rows that it no longer has are left out.
        key_columns: What identifies a row's cells.
        subjects: Whose to copy.

    Returns:
        One file, or with no rows none.
    """
    stored = []
    for file in chain.from_iterable(layers):
        if file.overlaps(subjects.buckets):
            index = cell_index(parts, file)
            stored.append(index.keys[subjects.among(index.hashes)])
    if not stored:
        return []
    keys = pl.concat(stored).unique()
    rows = StoredRows.of(cohort, subjects.only(subject_hashes(keys["subject_id"]))).read(parts)
    keys = in_stored_order(keys.join(rows, key_columns, "semi", nulls_equal=True).sort(key_columns))
    if keys.is_empty():
        return []
    located = locate(parts, layers, keys)
    indexes = [cell_index(parts, file) for file in located.files]
    codes = pa.concat_arrays([index.codes for index in indexes]).drop_null().unique().sort()
    # An entry's run of windows stays a run: only a windowed block has any, and always the same.
    windows = pa.concat_arrays([index.windows for index in indexes]).unique()
    return write_cells(parts, keys, indexes[0].measures, _batches(parts, located, codes, windows))


def _batches(
    parts: Parts, located: Located, codes: pa.Array, windows: pa.Array
) -> Iterator[PackedCells]:
    for _, some in located.in_batches(_ENTRIES_AT_ONCE):
        full, single = [], []
        for rows, cells, offsets in some.read(parts):
            code_of = to_numpy_filled(pc.index_in(cells.codes, codes), 0)
            window_of = to_numpy_filled(pc.index_in(cells.windows, windows), 0)
            full.append((rows, _renumbered(cells.full, code_of, window_of), offsets))
            single.append((rows, _renumbered(cells.single, code_of, window_of), offsets))
        yield PackedCells(_interleaved(full), _interleaved(single), cells.of_single, codes, windows)


def _renumbered(entries: Entries, code_of: Array, window_of: Array) -> Entries:
    def looked_up(table: Array, numbers: Array) -> Array:
        return take(read_only(table), read_only(numbers.view(np.uint32)))

    return entries._replace(
        code=looked_up(code_of, entries.code),
        window=looked_up(window_of, entries.window),
        last_window=looked_up(window_of, entries.last_window),
    )


def _interleaved(sources: Sequence[tuple[Array, Entries, Array]]) -> Entries:
    """Each source gives its rows' new positions, its entries, and the rows' positions there."""
    lengths = np.zeros(sum(len(rows) for rows, _, _ in sources), np.int64)
    for rows, entries, offsets in sources:
        lengths[rows] = np.diff(entries.ends)[offsets]
    ends = np.append(0, lengths.cumsum())
    numbers = np.empty((3, ends[-1]), np.int32)
    values = np.empty((len(sources[0][1].values), ends[-1]), np.float32)
    for rows, entries, offsets in sources:
        starts = entries.ends[offsets].astype(np.int64)
        columns = entries.code, entries.window, entries.last_window, *entries.values
        for source, target in zip(columns, (*numbers, *values), strict=True):
            copy_runs(read_only(source), starts, lengths[rows], target, ends[rows])
    code, window, last_window = numbers
    return entries_of(ends, code, window, last_window, values)
