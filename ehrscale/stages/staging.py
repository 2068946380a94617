"""Staging: reading the source files that the store does not hold yet.

Events and labels both go through three steps:

1. `list_inputs` lists the inputs, each with a checksum of its files.
2. `infer_readings` works out how each table writes its dates and numbers.
3. `stage_inputs` reads each new input, and later deletes whatever has only served as scratch.

Each task records a receipt, so a run that broke off reads no finished input again.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.subjects import Subjects
from ehrscale.sources.base import Piece, Reader, SourceTable
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.readers import files
from ehrscale.stages.context import RunContext
from ehrscale.stages.inputs import FileContent, Input, InputIdentity, checksum_pieces
from ehrscale.stages.source_tally import SourceTally
from ehrscale.store.backend import Backend
from ehrscale.store.keys import reuse_key
from ehrscale.store.parts import Parts
from ehrscale.store.records import Part, Reading, Record, Segment, SourceFile, Spill
from ehrscale.store.spills import (
    ROWS_PER_SPILL,
    Regrouping,
    is_scratch,
    plan_regroupings,
    read_spills,
    with_origins,
    write_spill,
)

_log = logging.getLogger(__name__)


_NO_FILES = FileContent(size=0, checksum="", stamp="")


class StagedInput(Record):
    """One input, after it has been read.

    Attributes:
        source: The account of its rows, for the manifest.
        segments: Those of its usable rows that are stored as events already.
        spills: The others.
    """

    source: SourceFile
    segments: list[Segment]
    spills: list[Spill]


class RowWriter(Protocol):
    """Takes one input's usable rows.

    Attributes:
        segments: What it has stored as events.
        spills: What it has spilled.
        subjects: How many those have, each counted by itself.
    """

    segments: list[Segment]
    spills: list[Spill]
    subjects: int

    def add(self, batch: RowBatch) -> None:
        """Take more rows.

        Args:
            batch: The next that the reader gave.
        """

    def finish(self) -> None:
        """Write what is still held back."""


# Makes the writer of an input, given its `id`.
type OpenWriter = Callable[[Parts, str], RowWriter]


class StagingArea:
    """The work in progress of one step. What its result does not keep is deleted in the end.

    Attributes:
        inputs: The inputs that were read, in their given order.
        context: The run.
    """

    def __init__(self, context: RunContext) -> None:
        self.inputs: list[StagedInput] = []
        self.context = context
        self._scratch_by_receipt: dict[str, list[Part]] = {}

    def map[ItemT, ResultT: Record](
        self,
        label: str,
        work: Callable[[ItemT], ResultT],
        kind: type[ResultT],
        items: Mapping[str, ItemT],
    ) -> list[ResultT]:
        """Run tasks that write parts, each unless a receipt shows that it has run.

        Args:
            label: What progress shows meanwhile.
            work: The task.
            kind: The class of its result.
            items: Each task's argument, by a reuse key that only this step uses.

        Returns:
            The results, in order.
        """
        once = partial(_once, self.context.backend, work, kind)
        results = self.context.cluster.map(label, once, list(items.items()))
        for key, (result, is_new) in zip(items, results, strict=True):
            # What an earlier run left behind may be in one of its versions, unless it is a spill.
            parts = [part for part in result.stored_parts() if is_new or is_scratch(part)]
            self._scratch_by_receipt[key] = parts
        return [result for result, _ in results]

    def regrouped(
        self, spills: Sequence[Sequence[Spill]], partitions: int, columns: dict[str, pl.DataType]
    ) -> list[Spill]:
        """Regroup spills on the cluster, as often as it takes to make them cheap to read.

        Args:
            spills: Those of each input.
            partitions: How many partitions will read them.
            columns: The type of each column besides `subject_id`.

        Returns:
            Spills that hold each row once, with its input's position as its `origin`.
        """
        regrouped = with_origins(spills)
        regroup = partial(_regroup, self.context.backend.parts, columns)
        while True:
            regrouped, plans = plan_regroupings(regrouped, partitions)
            if not plans:
                return regrouped
            _log.info("Regrouping spills in %d tasks.", len(plans))
            by_key = {self._regrouping_key(plan): plan for plan in plans}
            for result in self.map("regrouping", regroup, _Regrouped, by_key):
                regrouped += result.spills

    def discard(self, result: Record) -> None:
        """Delete the receipts, and the parts that have served, unless another run may need them.

        Args:
            result: The step's result, as it is recorded. Its parts stay.
        """
        # Only a run of the same name shares them. One that starts after this look finds the
        # recorded result, and needs none of them.
        if self.context.name in self.context.lease.others("run"):
            return
        backend = self.context.backend
        kept = {part.path for part in result.stored_parts()}
        for key, parts in self._scratch_by_receipt.items():
            backend.receipts.retire(key)
            backend.files.delete([part.path for part in parts if part.path not in kept])

    def _regrouping_key(self, plan: Regrouping) -> str:
        # This key goes by the spills' paths and not their content, since each run deletes its own.
        spills = [(spill.part.path, spill.origin) for spill in plan.spills]
        return reuse_key(_regroup, self.context.name, spills, plan.buckets.start, plan.buckets.stop)


def list_inputs(context: RunContext, tables: Sequence[SourceTable], stage: object) -> list[Input]:
    """List the inputs of some tables, each with a checksum of its files.

    Args:
        context: The run.
        tables: What is to be read.
        stage: The function that stores the rows. A change to its code makes every input new.

    Returns:
        One input for each piece, table by table.
    """
    # Several tables may read one file, which is checksummed only once.
    pieces = list(dict.fromkeys(piece for table in tables for piece in table.pieces if piece.files))
    contents = dict(zip(pieces, checksum_pieces(context, pieces), strict=True))
    inputs = []
    for table in tables:
        reader_key = reuse_key(stage, table.reader)
        for piece in table.pieces:
            content = contents.get(piece, _NO_FILES)
            inputs.append(Input(table.name, piece, table.reader, reader_key, content))
    return inputs


def infer_readings(
    context: RunContext,
    inputs: Sequence[Input],
    stored: Sequence[SourceFile],
    known: Mapping[str, Reading],
) -> dict[str, Reading]:
    """Work out how each table writes its dates and numbers, which all its files must share.

    Args:
        context: The run.
        inputs: All of them, stored or not.
        stored: The files that an earlier version has read.
        known: By table, what those have shown.

    Returns:
        A reading for each table of `inputs`.
    """
    wanted = {item.identity for item in inputs}
    identities = set(map(InputIdentity.of, stored))
    # What a file has shown no longer counts once that file has gone.
    outdated = {identity.table for identity in identities - wanted}
    readings = {table: known[table] for table in known.keys() - outdated}
    by_table: dict[str, list[Input]] = defaultdict(list)
    for item in inputs:
        if item.table in outdated or item.identity not in identities:
            by_table[item.table].append(item)
    tasks = [
        _InferenceTask(
            items[0].reader, [item.piece for item in items], readings.get(table, Reading())
        )
        for table, items in by_table.items()
    ]
    readings.update(zip(by_table, context.cluster.map(None, _infer_reading, tasks), strict=True))
    return {item.table: readings[item.table] for item in inputs}


def stage_inputs(
    context: RunContext,
    label: str,
    key: str,
    inputs: Sequence[Input],
    readings: dict[str, Reading],
    open_writer: OpenWriter,
) -> StagingArea:
    """Read inputs, one task each.

    Args:
        context: The run.
        label: What progress shows meanwhile.
        key: The reuse key of the step's result.
        inputs: What to read.
        readings: By table, how to read dates and numbers.
        open_writer: Makes what stores each input's usable rows.

    Returns:
        The staged inputs. Until they are discarded, a run that broke off resumes from them.

    Raises:
        DataError: If a file cannot be read, or changes meanwhile.
    """
    tasks = {}
    for item in inputs:
        reading = readings[item.table]
        tasks[reuse_key(_stage, context.name, key, item.identity, reading)] = item, reading
    stage = partial(_stage, context.backend.parts, open_writer)
    area = StagingArea(context)
    area.inputs = area.map(label, stage, StagedInput, tasks)
    return area


def _once[ItemT, ResultT: Record](
    backend: Backend, work: Callable[[ItemT], ResultT], kind: type[ResultT], task: tuple[str, ItemT]
) -> tuple[ResultT, bool]:
    """The task's result, and whether this very call has made it."""
    key, item = task
    if found := backend.receipts.find(key, kind):
        return found, False
    made = work(item)
    recorded = backend.receipts.record(key, made)
    return recorded, recorded is made


@dataclass(frozen=True)
class _InferenceTask:
    reader: Reader
    pieces: list[Piece]
    known: Reading


def _infer_reading(task: _InferenceTask) -> Reading:
    return task.reader.infer_reading(task.pieces, task.known)


def _stage(parts: Parts, open_writer: OpenWriter, task: tuple[Input, Reading]) -> StagedInput:
    """Read one input in batches. Usable rows go to its writer, and the rest to set-aside parts."""

    def write_set_aside(frames: list[pl.DataFrame]) -> Part:
        return parts.write_frame("set_aside", pl.concat(frames).sort("file", "line"))

    item, reading = task
    input_id = item.id_under(reading)
    usable = open_writer(parts, input_id)
    set_aside = _BufferedWriter(write_set_aside, ROWS_PER_SPILL // 8)
    tally = SourceTally()
    for batch in item.reader.read(item.piece, reading):
        tally.add(batch)
        usable.add(batch)
        set_aside.add(batch.set_aside)
    usable.finish()
    set_aside_parts = set_aside.finish()
    if item.piece.files and files.stamp(item.piece.read) != item.content.stamp:
        raise DataError(
            f"{item.piece.url} changed while it was read. Run again once it is complete."
        )
    source = tally.source_file(item, input_id, usable.subjects, set_aside_parts)
    return StagedInput(source=source, segments=usable.segments, spills=usable.spills)


class TableWriter:
    """A `RowWriter` for a cohort's tables, whose spills are kept."""

    def __init__(self, parts: Parts, input_id: str) -> None:
        self.segments: list[Segment] = []
        self.spills: list[Spill] = []
        self.subjects = 0
        self._parts = parts
        self._buffer = _BufferedWriter(self._spill, ROWS_PER_SPILL)

    def add(self, batch: RowBatch) -> None:
        """Take more rows.

        Args:
            batch: The next that the reader gave.
        """
        self._buffer.add([batch.rows])

    def finish(self) -> None:
        """Write what is still held back."""
        self.spills = self._buffer.finish()

    def _spill(self, frames: list[pl.DataFrame]) -> Spill:
        self.subjects += sum(frame["subject_id"].n_unique() for frame in frames)
        return write_spill(self._parts, frames, durable=True)


class _BufferedWriter[WrittenT]:
    """Holds frames back until they have enough rows between them to be worth a file."""

    def __init__(self, write: Callable[[list[pl.DataFrame]], WrittenT], rows_per_file: int) -> None:
        self._write = write
        self._rows_per_file = rows_per_file
        self._waiting: list[pl.DataFrame] = []
        self._written: list[WrittenT] = []

    def add(self, frames: list[pl.DataFrame]) -> None:
        self._waiting += [frame for frame in frames if len(frame)]
        if sum(map(len, self._waiting)) >= self._rows_per_file:
            self._flush()

    def finish(self) -> list[WrittenT]:
        """Write what is left, and list all the files in order."""
        self._flush()
        return self._written

    def _flush(self) -> None:
        if self._waiting:
            self._written.append(self._write(self._waiting))
            self._waiting = []


class _Regrouped(Record):
    spills: list[Spill]  # One, or none if the buckets have no rows.


def _regroup(parts: Parts, columns: dict[str, pl.DataType], plan: Regrouping) -> _Regrouped:
    frames = read_spills(parts, plan.spills, Subjects(plan.buckets), columns)
    frames = [frame for frame in frames if len(frame)]
    return _Regrouped(spills=[write_spill(parts, frames)] if frames else [])
