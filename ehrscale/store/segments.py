"""Writing a segment of events, and reading its index. `docs/format.md` describes both files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.arrays import arrow_view, read_only
from ehrscale.core.events import EMPTY_VALUES, SortedEvents
from ehrscale.core.schema import BIRTH_CODE
from ehrscale.core.subjects import buckets_spanned, subject_hashes
from ehrscale.kernels.jit import Array
from ehrscale.kernels.runs import count_each, distinct_in_runs, take
from ehrscale.kernels.tallies import NO_TIME
from ehrscale.store.parts import Parts
from ehrscale.store.records import Segment
from ehrscale.store.streams import Chunks, chunk_edges, read_index, write_index, writing_stream

# Smaller chunks make one subject quicker to fetch, and everybody slower.
EVENTS_PER_CHUNK = 1 << 13
_LARGE_SEGMENT = 1 << 20


@dataclass(frozen=True)
class SegmentIndex:
    """What a segment holds. Each subject has one run of events in it.

    Attributes:
        ids: The subjects, in order of their hash.
        hashes: Their hashes.
        edges: Subject s has the events from `edges[s]` up to `edges[s + 1]`.
        first_time: When each subject's run starts. It is `NO_TIME` if it has a static fact or a
            birth, which bear on all of a subject's events.
        last_time: When it ends.
        is_suspect: Whether the run may, by itself, hold something that ingest counts or refuses.
        codes: Each `code` with its number of `events`, in the order of their numbers.
        origins: Each pair of a `run` and an `origin` that has events. A segment of one file
            needs none.
        chunks: Where the events lie.
    """

    ids: pl.Series
    hashes: Array
    edges: Array
    first_time: Array
    last_time: Array
    is_suspect: Array
    codes: pl.DataFrame
    origins: pl.DataFrame
    chunks: Chunks

    def runs_from(self, is_wanted: Array) -> Array:
        """Find the runs that have events of some files.

        Args:
            is_wanted: For each of the segment's `inputs`.

        Returns:
            Their numbers, ascending.
        """
        has_events = np.zeros(len(self.ids), bool)
        has_events[self.origins["run"].to_numpy()[is_wanted[self.origins["origin"]]]] = True
        return np.flatnonzero(has_events)

    @property
    def nbytes(self) -> int:
        """Roughly its size in memory."""
        tables = self.ids, self.codes, self.origins
        return int(sum(table.estimated_size() for table in tables) + 40 * len(self.ids))


def write_segment(
    parts: Parts, events: SortedEvents, inputs: Sequence[str], suspects: Array
) -> Segment:
    """Store some events.

    Args:
        parts: Where to write.
        events: At least one, with their subjects in order of hash. No subject is without events.
        inputs: The `id` of the file that each `origin` stands for. Without that column, all the
            events are the first's.
        suspects: The subjects that `is_suspect` is to mark, as positions in `events.ids`.

    Returns:
        The record of the new segment, which names only the codes and the inputs that it has.
    """
    code, names = events["code"], events.codes
    if "is_deletion" in events.columns:  # A deletion is no event, so its code is null.
        code = np.where(events["is_deletion"], np.int32(0), code + 1)
        names = pl.concat([names.clear(1), names])
    code, code_counts = _renumbered(code, len(names))
    columns = {"code": code}
    for name, empty in EMPTY_VALUES.items():
        if name == "time" or (name in events.columns and not _is_all(events[name], empty)):
            columns[name] = events[name]
    if "origin" in columns:
        columns["origin"], input_counts = _renumbered(columns["origin"], len(inputs))
        inputs = [inputs[origin] for origin in np.flatnonzero(input_counts).tolist()]
    else:
        inputs = inputs[:1]
    arrays = {name: arrow_view(column) for name, column in columns.items()}
    if events.text is not None and events.text.count():
        arrays["text_value"] = events.text.rechunk().to_arrow()
    table = pa.record_batch(arrays)
    with writing_stream(parts, "events", table.schema, _codec_for(len(events))) as stream:
        stream.write(table, events.edges[chunk_edges(events.edges, EVENTS_PER_CHUNK)].tolist())
    codes = pl.DataFrame({"code": names, "events": code_counts}).filter(code_counts > 0)
    tables = {"subjects": _subjects(events, suspects), "codes": codes, "chunks": stream.chunks()}
    if len(inputs) > 1:
        pairs = distinct_in_runs(columns["origin"], read_only(events.edges), len(inputs))
        tables["origins"] = pl.DataFrame(pairs, ["run", "origin"], orient="col")
    buckets = buckets_spanned(events.ids)
    return Segment(
        first_bucket=buckets.start,
        stop_bucket=buckets.stop,
        events=stream.part(),
        index=write_index(parts, tables),
        inputs=list(inputs),
    )


def segment_index(parts: Parts, segment: Segment) -> SegmentIndex:
    """Read a segment's index, unless this process has it at hand.

    Args:
        parts: Where to read.
        segment: Any but a partition of format 1.

    Returns:
        The index.
    """
    return parts.cached(segment.index.path, partial(_read_index, parts, segment))


def _codec_for(events: int) -> pa.Codec:
    """LZ4 is quicker by a third, and a quarter larger. Small segments add up, night by night."""
    return pa.Codec("lz4") if events >= _LARGE_SEGMENT else pa.Codec("zstd", -1)


def _read_index(parts: Parts, segment: Segment) -> SegmentIndex:
    tables = read_index(parts, segment.index)
    subjects = tables["subjects"]
    return SegmentIndex(
        ids=subjects["subject_id"],
        hashes=subject_hashes(subjects["subject_id"]),
        edges=np.append(0, subjects["events"].to_numpy().cumsum()),
        first_time=subjects["first_time"].to_numpy(),
        last_time=subjects["last_time"].to_numpy(),
        is_suspect=subjects["is_suspect"].to_numpy(),
        codes=tables["codes"],
        origins=tables.get("origins", pl.DataFrame()),
        chunks=Chunks.of(tables["chunks"]),
    )


def _subjects(events: SortedEvents, suspects: Array) -> pl.DataFrame:
    first_time = events["time"][events.edges[:-1]]
    first_time[events.subject_at(events.positions_of(BIRTH_CODE))] = NO_TIME
    is_suspect = np.zeros(len(events.ids), bool)
    is_suspect[suspects] = True
    return pl.DataFrame(
        {
            "subject_id": events.ids,
            "events": np.diff(events.edges),
            "first_time": first_time,
            "last_time": events["time"][events.edges[1:] - 1],
            "is_suspect": is_suspect,
        }
    )


def _renumbered(numbers: Array, count: int) -> tuple[Array, Array]:
    """Number only what is in use, in as few bytes as that takes. Also count each old number."""
    counts = count_each(read_only(numbers), count)
    is_used = counts > 0
    dtype = np.uint16 if is_used.sum() <= 1 << 16 else np.uint32
    new_numbers = (is_used.cumsum() - 1).astype(dtype)
    return take(read_only(new_numbers), read_only(numbers.view(np.uint32))), counts


def _is_all(column: Array, empty: np.generic) -> bool:
    """Compared as bits, since NaN equals nothing. Most columns show at once that they are not."""
    bits = column.view(f"u{column.itemsize}")
    empty_bits = empty.view(bits.dtype)
    return bool(bits[-1] == empty_bits and (bits == empty_bits).all())
