"""Staging: reading source tables into spills, from which partitions are then built.

Events and labels both go through three steps:

1. `list_inputs` lists the inputs, each with a checksum of its files.
2. `infer_readings` works out how each table writes its dates and numbers.
3. `stage_inputs` reads each input into spills, and deletes those once they have served.

Each task records a receipt, so a run that broke off reads no finished input again.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.sources.base import Piece, Reader, SourceTable
from ehrscale.sources.readers import files
from ehrscale.stages.context import RunContext
from ehrscale.stages.inputs import FileContent, Input, checksum_pieces
from ehrscale.stages.shuffle import (
    ROWS_PER_SPILL,
    Regrouping,
    Spill,
    plan_regroupings,
    read_spills,
    write_spill,
)
from ehrscale.stages.source_tally import SourceTally
from ehrscale.store.backend import Backend
from ehrscale.store.keys import reuse_key
from ehrscale.store.manifest import Part, Reading, Record, SourceFile

_log = logging.getLogger(__name__)


_NO_FILES = FileContent(size=0, checksum="", stamp="")


class StagedInput(Record):
    """One input, after it has been read.

    Attributes:
        source: The account of its rows, for the manifest.
        spills: Its usable rows.
        text_ids: Whether some subject id in it is not an integer.
    """

    source: SourceFile
    spills: list[Spill]
    text_ids: bool


class StagingArea:
    """The spills of some inputs, which last for the length of a `stage_inputs` block.

    Attributes:
        inputs: The inputs in their given order. A row's `origin` is a position in this list.
        readings: By table, how its dates and numbers were read.
    """

    def __init__(
        self, context: RunContext, by_key: dict[str, StagedInput], readings: dict[str, Reading]
    ) -> None:
        self.inputs = list(by_key.values())
        self.readings = readings
        self._context = context
        self._spills_by_receipt = {key: staged.spills for key, staged in by_key.items()}

    def regrouped_spills(self, partitions: int, columns: dict[str, pl.DataType]) -> list[Spill]:
        """Regroup the spills on the cluster, as often as it takes to make them cheap to read.

        Args:
            partitions: How many partitions will read them.
            columns: The type of each column besides `subject_id`.

        Returns:
            Spills that hold each staged row once, with its `origin`.
        """
        spills = [
            spill.model_copy(update={"origin": origin})
            for origin, staged in enumerate(self.inputs)
            for spill in staged.spills
        ]
        regroup = partial(_regroup_once, self._context.backend, columns)
        while True:
            spills, regroupings = plan_regroupings(spills, partitions)
            if not regroupings:
                return spills
            _log.info("Regrouping spills in %d tasks.", len(regroupings))
            tasks = [_RegroupTask(_regrouping_key(plan), plan) for plan in regroupings]
            results = self._context.cluster.map("regrouping", regroup, tasks)
            for task, result in zip(tasks, results, strict=True):
                self._spills_by_receipt[task.key] = result.spills
                spills += result.spills

    def discard(self) -> None:
        """Delete the spills and their receipts, unless another run may be reading them."""
        # Only a run of the same name shares them. One that starts after this look finds the
        # recorded result, and needs no spills.
        if self._context.name in self._context.lease.others("run"):
            return
        backend = self._context.backend
        for key, spills in self._spills_by_receipt.items():
            backend.receipts.retire(key)
            backend.files.delete([spill.part.path for spill in spills])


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
    context: RunContext, inputs: Sequence[Input], known: Mapping[str, Reading]
) -> dict[str, Reading]:
    """Work out how each table writes its dates and numbers, which all its files must share.

    Args:
        context: The run.
        inputs: The inputs that are about to be read.
        known: By table, what its files that are already stored have shown.

    Returns:
        A reading for each table of `inputs` or `known`.
    """
    by_table: dict[str, list[Input]] = defaultdict(list)
    for item in inputs:
        by_table[item.table].append(item)
    tasks = [
        _InferenceTask(items[0].reader, [item.piece for item in items], known.get(table, Reading()))
        for table, items in by_table.items()
    ]
    readings = context.cluster.map(None, _infer_reading, tasks)
    return {**known, **dict(zip(by_table, readings, strict=True))}


@contextmanager
def stage_inputs(
    context: RunContext, label: str, key: str, inputs: Sequence[Input], readings: dict[str, Reading]
) -> Iterator[StagingArea]:
    """Read inputs into spills, one task each.

    The block must record its result, since the spills are deleted when it ends. After an error
    they stay, for the next run to resume from.

    Args:
        context: The run.
        label: What progress shows meanwhile.
        key: The reuse key of the result that the block will record.
        inputs: What to read.
        readings: By table, how to read dates and numbers.

    Yields:
        The staged inputs.

    Raises:
        DataError: If a file cannot be read, or changes meanwhile.
    """
    tasks = []
    for item in inputs:
        reading = readings[item.table]
        task_key = reuse_key(_stage, context.name, key, item.identity, reading)
        tasks.append(_StagingTask(task_key, item, reading))
    results = context.cluster.map(label, partial(_stage_once, context.backend), tasks)
    by_key = {task.key: staged for task, staged in zip(tasks, results, strict=True)}
    area = StagingArea(context, by_key, readings)
    yield area
    area.discard()


@dataclass(frozen=True)
class _InferenceTask:
    reader: Reader
    pieces: list[Piece]
    known: Reading


def _infer_reading(task: _InferenceTask) -> Reading:
    return task.reader.infer_reading(task.pieces, task.known)


@dataclass(frozen=True)
class _StagingTask:
    key: str
    item: Input
    reading: Reading


def _stage_once(backend: Backend, task: _StagingTask) -> StagedInput:
    stage = partial(_stage, backend, task.item, task.reading)
    return backend.receipts.once(task.key, StagedInput, stage)


def _stage(backend: Backend, item: Input, reading: Reading) -> StagedInput:
    """Read one input in batches. Usable rows go to spills, and the rest to set-aside parts."""

    def write_set_aside(frames: list[pl.DataFrame]) -> Part:
        return backend.parts.write_frame("set_aside", pl.concat(frames).sort("file", "line"))

    usable = _BufferedWriter(partial(write_spill, backend.parts), ROWS_PER_SPILL)
    set_aside = _BufferedWriter(write_set_aside, ROWS_PER_SPILL // 8)
    tally = SourceTally()
    for batch in item.reader.read(item.piece, reading):
        tally.add(batch)
        usable.add([batch.rows])
        set_aside.add(batch.set_aside)
    spills = usable.finish()
    set_aside_parts = set_aside.finish()
    if item.piece.files and files.stamp(item.piece.read) != item.content.stamp:
        raise DataError(
            f"{item.piece.url} changed while it was read. Run again once it is complete."
        )
    source = tally.source_file(item, set_aside_parts)
    return StagedInput(source=source, spills=spills, text_ids=tally.has_text_ids)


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


@dataclass(frozen=True)
class _RegroupTask:
    key: str
    regrouping: Regrouping


class _Regrouped(Record):
    spills: list[Spill]  # One, or none if the buckets have no rows.


def _regrouping_key(regrouping: Regrouping) -> str:
    # This key goes by the spills' paths and not their content, since each run deletes its own.
    paths = [spill.part.path for spill in regrouping.spills]
    return reuse_key(_regroup_once, paths, regrouping.buckets.start, regrouping.buckets.stop)


def _regroup_once(
    backend: Backend, columns: dict[str, pl.DataType], task: _RegroupTask
) -> _Regrouped:
    def regroup() -> _Regrouped:
        plan = task.regrouping
        frames = read_spills(backend.parts, plan.spills, plan.buckets, columns)
        frames = [frame for frame in frames if len(frame)]
        return _Regrouped(spills=[write_spill(backend.parts, frames)] if frames else [])

    return backend.receipts.once(task.key, _Regrouped, regroup)
