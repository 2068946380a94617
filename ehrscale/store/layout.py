"""How events and cells are laid out in Parquet. `docs/format.md` describes the result."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ehrscale.core.arrays import arrow_view
from ehrscale.core.cells import Cells
from ehrscale.core.events import SortedEvents
from ehrscale.kernels.jit import Array
from ehrscale.store.manifest import EventPartition, Part
from ehrscale.store.parts import Parts

_TEXT_BY_INDEX = pa.dictionary(pa.int32(), pa.large_string())
# Past this size Parquet gives up on a dictionary, and writes every text out.
_DICTIONARY_BYTES = 1 << 28
_OFTEN_EMPTY = ("text_value", "known_time")


def write_events(parts: Parts, events: SortedEvents) -> EventPartition:
    """Store one partition's events, and the table of its subjects.

    Args:
        parts: Where to write.
        events: Whole subjects' events.

    Returns:
        The record of the two new parts.
    """
    part = parts.write_tables(
        "events",
        events.table.schema,
        [events.table],
        compression="lz4",
        use_dictionary=["code", "text_value"],
        dictionary_pagesize_limit=_DICTIONARY_BYTES,
        write_statistics=["subject_id", *_OFTEN_EMPTY],
        write_batch_size=1 << 16,
        max_rows_per_page=1 << 17,
    )
    subjects = parts.write_frame("subjects", events.subjects)
    return EventPartition(events=part, subjects=subjects, before_birth=len(events.before_birth()))


def read_events(parts: Parts, partition: EventPartition, columns: Sequence[str]) -> SortedEvents:
    """Read some columns of one partition's events.

    Args:
        parts: Where to read.
        partition: Which events.
        columns: The columns wanted. `known_time` and `text_value` are left out if all null.

    Returns:
        The events in their stored order, with `code` as a dictionary.
    """
    file = parts.open_parquet(partition.events, ["code"])
    empty = [name for name in _OFTEN_EMPTY if name in columns and _is_all_null(file, name)]
    table = file.read([name for name in columns if name not in empty], use_threads=False)
    return SortedEvents(table, parts.read_frame(partition.subjects))


def read_state(parts: Parts, state: Mapping[str, Part]) -> dict[str, pl.DataFrame]:
    """Read the tables that a block has learned or looked up.

    Args:
        parts: Where to read.
        state: The `state` of the block's record.

    Returns:
        The tables, under the same names.
    """
    return {name: parts.read_frame(part) for name, part in state.items()}


def write_cells(parts: Parts, measures: Sequence[str], batches: Iterable[Cells]) -> Part:
    """Store one block's cells for one partition.

    Writing is the largest cost of a feature job. Required columns with NaN for an empty
    cell, no dictionary for numbers and LZ4 take half the time of Parquet's defaults.

    Args:
        parts: Where to write.
        measures: A column name for each row of a batch's `values`.
        batches: Each becomes a row group, and is written before the next is asked for.

    Returns:
        The new part.
    """
    types = {"row": pa.int32(), "code": _TEXT_BY_INDEX, "window": _TEXT_BY_INDEX}
    types |= dict.fromkeys(measures, pa.float32())
    schema = pa.schema(pa.field(name, dtype, nullable=False) for name, dtype in types.items())
    tables = (_as_table(cells, schema) for cells in batches if len(cells.row))
    return parts.write_tables(
        "features",
        schema,
        tables,
        compression="lz4",
        use_dictionary=["code", "window"],
        dictionary_pagesize_limit=_DICTIONARY_BYTES,
        write_statistics=["row"],
        write_batch_size=1 << 16,
        max_rows_per_page=1 << 16,
    )


def read_cells(
    parts: Parts, part: Part, measures: Sequence[str], rows: Array | None = None
) -> Iterator[Cells]:
    """Read one block's cells for one partition.

    Args:
        parts: Where to read.
        part: What `write_cells` returned.
        measures: Those to read, in the order that `values` is to have.
        rows: Ascending positions in the partition's cohort. Row groups that span none of them are
            skipped. None reads all.

    Yields:
        Whole row groups in order, which may hold other rows too.
    """
    file = parts.open_parquet(part, ["code", "window"])
    for group in range(file.num_row_groups):
        if rows is not None and not _spans_any(file.metadata.row_group(group), rows):
            continue
        table = file.read_row_group(group, ["row", "code", "window", *measures], use_threads=False)
        code = table["code"].combine_chunks()
        window = table["window"].combine_chunks()
        yield Cells(
            row=pl.Series(table["row"]).to_numpy(writable=True),
            code=pl.Series(code.indices).to_numpy(writable=True),
            window=pl.Series(window.indices).to_numpy(writable=True),
            values=np.stack([pl.Series(table[name]).to_numpy() for name in measures]),
            codes=code.dictionary,
            windows=window.dictionary,
        )


def _is_all_null(file: pq.ParquetFile, column: str) -> bool:
    """Whether the file's statistics show that a column has no value."""
    index = file.schema_arrow.get_field_index(column)
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    chunks = [group.column(index) for group in groups if group.num_rows]
    return all(
        chunk.statistics and chunk.statistics.null_count == chunk.num_values for chunk in chunks
    )


def _as_table(cells: Cells, schema: pa.Schema) -> pa.Table:
    """View cells as an Arrow table, without copying them."""
    codes = pa.DictionaryArray.from_arrays(arrow_view(cells.code), cells.codes, safe=False)
    windows = pa.DictionaryArray.from_arrays(arrow_view(cells.window), cells.windows, safe=False)
    arrays = [arrow_view(cells.row), codes, windows, *map(arrow_view, cells.values)]
    return pa.Table.from_arrays(arrays, schema=schema)


def _spans_any(group: pq.RowGroupMetaData, rows: Array) -> bool:
    """Whether any of the ascending rows lies between a row group's first and last `row`."""
    span = group.column(0).statistics
    return bool(np.searchsorted(rows, span.min) < np.searchsorted(rows, span.max, side="right"))
