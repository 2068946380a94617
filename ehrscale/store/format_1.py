"""Reading what release 0.1.0 stored: Parquet partitions of events, and cells by position."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

lazy import numpy as np
lazy import polars as pl
lazy import pyarrow.parquet as pq

from ehrscale.store.parts import Parts
from ehrscale.store.records import Part, Segment
lazy from ehrscale.core.cells import Cells
lazy from ehrscale.core.schema import EVENT_COLUMNS, conform
lazy from ehrscale.core.subjects import partition_buckets
lazy from ehrscale.kernels.jit import Array


def migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """Restate a manifest of format 1 in today's keys. No file changes.

    Args:
        fields: Its stored JSON, which is changed in place.

    Returns:
        The same JSON, in which each partition of events is a segment.
    """
    datasets = fields["study"]["datasets"] if fields.get("study") else []
    for events in (fields["events"], *(dataset["events"] for dataset in datasets)):
        partitions = events.pop("partitions")
        events["segments"] = []
        for number, partition in enumerate(partitions):
            buckets = partition_buckets(number, len(partitions))
            events["segments"].append(
                {
                    "first_bucket": buckets.start,
                    "stop_bucket": buckets.stop,
                    "events": partition["events"],
                    "index": partition["subjects"],
                    "inputs": [],
                }
            )
        events["before_birth"] = sum(partition.get("before_birth", 0) for partition in partitions)
        events["conflicting_facts"] = Counter(
            code for partition in partitions for code in partition.get("torn_facts", [])
        )
    return fields


def read_partition(parts: Parts, segment: Segment) -> pl.DataFrame:
    """Read one partition of events. Repeats that were to be dropped are not among them.

    Args:
        parts: Where to read.
        segment: The partition, as `migrated` restates it.

    Returns:
        `subject_id` and the `EVENT_COLUMNS`.
    """
    table = parts.open_parquet(segment.events, ["code"]).read(use_threads=False)
    return conform(pl.DataFrame(table), EVENT_COLUMNS)


def read_cells(parts: Parts, part: Part, measures: Sequence[str], rows: Array) -> Iterator[Cells]:
    """Read one block's cells for one partition.

    Args:
        parts: Where to read.
        part: One of the block's `parts`.
        measures: Those to read, in the order that `values` is to have.
        rows: Ascending positions in the partition's cohort. Row groups that span none of them are
            skipped.

    Yields:
        Whole row groups in order, which may hold other rows too.
    """
    file = parts.open_parquet(part, ["code", "window"])
    for group in range(file.num_row_groups):
        if not _spans_any(file.metadata.row_group(group), rows):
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


def _spans_any(group: pq.RowGroupMetaData, rows: Array) -> bool:
    """Whether any of the ascending rows lies between a row group's first and last `row`."""
    span = group.column(0).statistics
    return bool(np.searchsorted(rows, span.min) < np.searchsorted(rows, span.max, side="right"))
