"""How events and cells are laid out in Parquet. `docs/format.md` describes the result."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.arrays import borrowed
from ehrscale.core.cells import Cells
from ehrscale.core.events import SortedEvents
from ehrscale.kernels.jit import Array
from ehrscale.store.manifest import EventPartition, Part
from ehrscale.store.parts import Parts

_TEXT_BY_INDEX = pa.dictionary(pa.int32(), pa.large_string())
# Past this size Parquet gives up on a dictionary, and writes every text out.
_DICTIONARY_BYTES = 1 << 28


def write_events(parts: Parts, events: SortedEvents) -> EventPartition:
    part = parts.write_tables(
        "events",
        events.table.schema,
        [events.table],
        compression="lz4",
        use_dictionary=["code", "text_value"],
        dictionary_pagesize_limit=_DICTIONARY_BYTES,
        write_statistics=["subject_id", "text_value", "known_time"],
        write_batch_size=1 << 16,
        max_rows_per_page=1 << 17,
    )
    subjects = parts.write_frame("subjects", events.subjects)
    return EventPartition(events=part, subjects=subjects, before_birth=len(events.before_birth()))


def read_events(parts: Parts, partition: EventPartition, columns: Sequence[str]) -> SortedEvents:
    """Some columns of the events. `known_time` and `text_value` are left out where all null."""
    file = parts.open_parquet(partition.events, ["code"])
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    for name in {"known_time", "text_value"} & {*columns}:
        chunks = [g.column(file.schema_arrow.get_field_index(name)) for g in groups if g.num_rows]
        if all(c.statistics and c.statistics.null_count == c.num_values for c in chunks):
            columns = [each for each in columns if each != name]
    return SortedEvents(file.read(columns, use_threads=False), parts.read_frame(partition.subjects))


def read_state(parts: Parts, state: Mapping[str, Part]) -> dict[str, pl.DataFrame]:
    return {name: parts.read_frame(part) for name, part in state.items()}


def write_cells(parts: Parts, measures: Sequence[str], batches: Iterable[Cells]) -> Part:
    """One row group per batch.

    Writing is the largest cost of a feature job. Required columns with NaN for an empty
    cell, no dictionary for numbers and LZ4 take half the time of Parquet's defaults.
    """
    types = {"row": pa.int32(), "code": _TEXT_BY_INDEX, "window": _TEXT_BY_INDEX}
    types |= dict.fromkeys(measures, pa.float32())
    schema = pa.schema(pa.field(name, dtype, nullable=False) for name, dtype in types.items())
    tables = (
        pa.Table.from_arrays(
            [
                borrowed(cells.row),
                pa.DictionaryArray.from_arrays(borrowed(cells.code), cells.codes, safe=False),
                pa.DictionaryArray.from_arrays(borrowed(cells.window), cells.windows, safe=False),
                *map(borrowed, cells.values),
            ],
            schema=schema,
        )
        for cells in batches
        if len(cells.row)
    )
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
    """The row groups that hold any of the ascending `rows`, with just these measures."""
    file = parts.open_parquet(part, ["code", "window"])
    for group in range(file.num_row_groups):
        if rows is not None:
            span = file.metadata.row_group(group).column(0).statistics
            if np.searchsorted(rows, span.min) == np.searchsorted(rows, span.max, side="right"):
                continue
        table = file.read_row_group(group, ["row", "code", "window", *measures], use_threads=False)
        code, window = (table[name].combine_chunks() for name in ("code", "window"))
        yield Cells(
            row=pl.Series(table["row"]).to_numpy(writable=True),
            code=pl.Series(code.indices).to_numpy(writable=True),
            window=pl.Series(window.indices).to_numpy(writable=True),
            values=np.stack([pl.Series(table[name]).to_numpy() for name in measures]),
            codes=code.dictionary,
            windows=window.dictionary,
        )
