"""Reading tables into spills, with every row accounted for."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.sources.base import Piece, Reader, SourceTable
from ehrscale.sources.parsing.votes import sum_votes
from ehrscale.sources.readers import files
from ehrscale.stages.context import RunContext
from ehrscale.stages.shuffle import ROWS_PER_SPILL, Spill, read_spills, regroupings, write_spill
from ehrscale.store.backend import Backend
from ehrscale.store.keys import reuse_key
from ehrscale.store.manifest import Part, Reading, Record, SourceFile, Votes


class Checksum(Record):
    size: int
    checksum: str


@dataclass(frozen=True)
class Input:
    """A piece of a table, known by its content."""

    table: str
    piece: Piece
    reader: Reader
    reader_key: str  # Of its settings, and of the code that reads and stores its rows.
    stamp: str
    content: Checksum

    @property
    def identity(self) -> tuple[str, ...]:
        return self.table, self.piece.url, self.reader_key, self.content.checksum


def identity_of(source: SourceFile) -> tuple[str, ...]:
    return source.table, source.url, source.reader, source.checksum


class Taken(Record):
    source: SourceFile
    spills: list[Spill]
    text_ids: bool


class _Regrouped(Record):
    spills: list[Spill]


class Intake:
    """Spilled inputs."""

    def __init__(
        self, context: RunContext, taken: dict[str, Taken], readings: dict[str, Reading]
    ) -> None:
        self.taken, self.readings = list(taken.values()), readings
        self._context = context
        self._spilled = {key: each.spills for key, each in taken.items()}

    def spills(self, partitions: int, columns: dict[str, pl.DataType]) -> list[Spill]:
        """Spills that so many partitions can read cheaply. An origin is a position in `taken`."""
        spills = [
            spill.model_copy(update={"origin": origin})
            for origin, taken in enumerate(self.taken)
            for spill in taken.spills
        ]
        while True:
            spills, groups = regroupings(spills, partitions)
            if not groups:
                return spills
            jobs = [(_regrouping_key(group, span), group, span) for group, span in groups]
            regroup = partial(_regroup_once, self._context.backend, columns)
            for job, made in zip(
                jobs, self._context.cluster.map("regrouping", regroup, jobs), strict=True
            ):
                self._spilled[job[0]] = made.spills
                spills += made.spills

    def discard(self) -> None:
        # A run that starts after this look finds the recorded result, and needs no spills.
        if self._context.name not in self._context.lease.others("run"):
            backend = self._context.backend
            for key, spills in self._spilled.items():
                backend.receipts.retire(key)
                backend.files.delete([spill.part.path for spill in spills])


def identify(context: RunContext, tables: Sequence[SourceTable], stage: object) -> list[Input]:
    """Checksum the tables' files. One whose metadata has not changed is not read again."""
    pieces = list({piece: None for table in tables for piece in table.pieces if piece.files})
    found = context.cluster.map("", partial(_checksum, context.backend), pieces)
    known = dict(zip(pieces, found, strict=True))
    generated = "", Checksum(size=0, checksum="")
    inputs = []
    for table in tables:
        reader_key = reuse_key(stage, table.reader)
        for piece in table.pieces:
            stamp, content = known.get(piece, generated)
            inputs.append(Input(table.name, piece, table.reader, reader_key, stamp, content))
    return inputs


def checksums(context: RunContext, urls: Sequence[str]) -> list[str]:
    pieces = [Piece.file(url) for url in urls]
    found = context.cluster.map("", partial(_checksum, context.backend), pieces)
    return [content.checksum for _, content in found]


def survey(
    context: RunContext, inputs: Sequence[Input], known: Mapping[str, Reading]
) -> dict[str, Reading]:
    """How each table is to be read, from its inputs and what is `known` of its stored files."""
    by_table: dict[str, list[Input]] = defaultdict(list)
    for item in inputs:
        by_table[item.table].append(item)
    surveys = [
        (items[0].reader, [item.piece for item in items], known.get(table, Reading()))
        for table, items in by_table.items()
    ]
    found = context.cluster.map("", _survey, surveys)
    return {**known, **dict(zip(by_table, found, strict=True))}


@contextmanager
def take_in(
    context: RunContext, label: str, key: str, inputs: Sequence[Input], readings: dict[str, Reading]
) -> Iterator[Intake]:
    """Spill the inputs. The spills go once the block, which must record its result, is done."""
    jobs = [
        (reuse_key(_take, context.name, key, item.identity, reading), item, reading)
        for item in inputs
        for reading in [readings[item.table]]
    ]
    taken = context.cluster.map(label, partial(_take_once, context.backend), jobs)
    by_key = {job[0]: each for job, each in zip(jobs, taken, strict=True)}
    intake = Intake(context, by_key, readings)
    yield intake
    intake.discard()


def _checksum(backend: Backend, piece: Piece) -> tuple[str, Checksum]:
    def read() -> Checksum:
        size, checksum = files.checksum(piece.read)
        return Checksum(size=size, checksum=checksum)

    stamp = files.stamp(piece.read)
    return stamp, backend.receipts.once(reuse_key(files.checksum, stamp), Checksum, read)


def _survey(job: tuple[Reader, list[Piece], Reading]) -> Reading:
    reader, pieces, known = job
    return reader.survey(pieces, known)


def _regrouping_key(group: Sequence[Spill], buckets: range) -> str:
    """By path, since each run deletes its own spills."""
    paths = [spill.part.path for spill in group]
    return reuse_key(_regroup_once, paths, buckets.start, buckets.stop)


def _regroup_once(
    backend: Backend, columns: dict[str, pl.DataType], job: tuple[str, list[Spill], range]
) -> _Regrouped:
    key, group, buckets = job

    def regroup() -> _Regrouped:
        frames = [f for f in read_spills(backend.parts, group, buckets, columns) if len(f)]
        return _Regrouped(spills=[write_spill(backend.parts, frames)] if frames else [])

    return backend.receipts.once(key, _Regrouped, regroup)


def _take_once(backend: Backend, job: tuple[str, Input, Reading]) -> Taken:
    key, item, reading = job
    return backend.receipts.once(key, Taken, partial(_take, backend, item, reading))


def _take(backend: Backend, item: Input, reading: Reading) -> Taken:
    rows, aside = _Buffer(ROWS_PER_SPILL), _Buffer(ROWS_PER_SPILL // 8)
    spills: list[Spill] = []
    aside_parts: list[Part] = []
    left_out: Counter[str] = Counter()
    filled: Counter[str] = Counter()
    zoned: set[bool] = set()
    units: dict[str, set[str]] = defaultdict(set)
    precisions: set[tuple[str, str]] = set()
    partial_codes: set[str] = set()
    votes: dict[str, Votes] = {}
    static_codes: set[str] = set()
    encodings: set[str] = set()
    text_ids, extra = False, 0

    def flush(*, everything: bool) -> None:
        if frames := rows.take(everything=everything):
            spills.append(write_spill(backend.parts, frames))
        if frames := aside.take(everything=everything):
            aside_parts.append(
                backend.parts.write_frame("set_aside", pl.concat(frames).sort("file", "line"))
            )

    for batch in item.reader.read(item.piece, reading):
        rows.add([batch.rows])
        aside.add(batch.set_aside)
        left_out += batch.left_out
        filled += Counter({column.name: column.count() for column in batch.rows})
        zoned |= batch.zoned
        precisions |= batch.precisions
        partial_codes |= batch.partial_codes
        votes = sum_votes([votes, batch.votes])
        static_codes |= batch.static_codes
        encodings |= batch.encodings
        extra += batch.extra
        text_ids |= len(batch.rows) > 0 and batch.rows["subject_id"].dtype == pl.String
        for code, unit in batch.units:
            units[code].add(unit)
        flush(everything=False)
    flush(everything=True)
    if item.piece.files and files.stamp(item.piece.read) != item.stamp:
        raise DataError(
            f"{item.piece.url} changed while it was read. Run again once it is complete."
        )
    source = SourceFile(
        url=item.piece.url,
        table=item.table,
        reader=item.reader_key,
        size=item.content.size,
        checksum=item.content.checksum,
        rows=rows.total + aside.total + left_out.total() - extra,
        extra=extra,
        encodings=sorted(encodings),
        set_aside=aside.total,
        left_out=left_out,
        zoned=sorted(zoned),
        precisions={
            role: sorted(precision for own, precision in precisions if own == role)
            for role, _ in sorted(precisions)
        },
        partial_codes=sorted(partial_codes),
        votes=votes,
        filled=filled,
        units={code: sorted(names) for code, names in units.items()},
        static_codes=sorted(static_codes),
        set_aside_parts=aside_parts,
    )
    return Taken(source=source, spills=spills, text_ids=text_ids)


class _Buffer:
    """Frames that wait until there are enough rows to be worth a file."""

    def __init__(self, enough: int) -> None:
        self.total = 0
        self._enough = enough
        self._frames: list[pl.DataFrame] = []

    def add(self, frames: list[pl.DataFrame]) -> None:
        self._frames += [frame for frame in frames if len(frame)]
        self.total += sum(map(len, frames))

    def take(self, *, everything: bool) -> list[pl.DataFrame]:
        if not everything and sum(map(len, self._frames)) < self._enough:
            return []
        frames, self._frames = self._frames, []
        return frames
