"""Reading tables into spills, with every row accounted for."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import polars as pl

from ehrscale.engine.context import Context
from ehrscale.engine.shuffle import ROWS_PER_SPILL, Spill, write_spill
from ehrscale.errors import DataError
from ehrscale.sources import files
from ehrscale.sources.base import Piece, Reader, Table
from ehrscale.spec import fingerprint
from ehrscale.store.manifest import Part, Reading, Record, SourceFile
from ehrscale.store.storage import Storage

_BAD_ROWS_SHOWN = 5


class Checksum(Record):
    size: int
    checksum: str


@dataclass(frozen=True)
class Input:
    """A piece of a table, known by its content."""

    table: str
    piece: Piece
    reader: Reader
    stamp: str
    content: Checksum

    @property
    def identity(self) -> tuple[str, ...]:
        return self.table, self.piece.url, self.reader.identity, self.content.checksum


def identity_of(source: SourceFile) -> tuple[str, ...]:
    return source.table, source.url, source.reader, source.checksum


class Taken(Record):
    source: SourceFile
    spills: list[Spill]
    text_ids: bool


@dataclass(frozen=True)
class Intake:
    taken: list[Taken]
    readings: dict[str, Reading]


def identify(context: Context, tables: Sequence[Table]) -> list[Input]:
    """Checksum the tables' files. One whose metadata has not changed is not read again."""
    pieces = list({piece: None for table in tables for piece in table.pieces if piece.files})
    found = context.cluster.map("", partial(_checksum, context.storage), pieces)
    known = dict(zip(pieces, found, strict=True))
    generated = "", Checksum(size=0, checksum="")
    return [
        Input(table.name, piece, table.reader, *known.get(piece, generated))
        for table in tables
        for piece in table.pieces
    ]


@contextmanager
def take_in(
    context: Context, label: str, key: str, inputs: Sequence[Input], known: Mapping[str, Reading]
) -> Iterator[Intake]:
    """Spill the inputs. The spills go once the block, which must record its result, is done."""
    by_table: dict[str, list[Input]] = defaultdict(list)
    for item in inputs:
        by_table[item.table].append(item)
    surveys = [
        (items[0].reader, [item.piece for item in items], known.get(table, Reading()))
        for table, items in by_table.items()
    ]
    found = context.cluster.map("", _survey, surveys)
    readings = dict(zip(by_table, found, strict=True))
    jobs = [
        (fingerprint("spill", context.name, key, item.identity, reading), item, reading)
        for item in inputs
        for reading in [readings[item.table]]
    ]
    taken = context.cluster.map(label, partial(_take_once, context.storage), jobs)
    yield Intake(taken, {**known, **readings})
    # A run that starts after this look finds the recorded result, and needs no spills.
    if context.name not in context.lease.others("run"):
        for job in jobs:
            context.storage.receipts.retire(job[0])
        context.storage.files.delete([spill.part.path for t in taken for spill in t.spills])


def refuse_bad_rows(
    storage: Storage, tables: Sequence[Table], sources: Sequence[SourceFile]
) -> None:
    for table in tables:
        own = [source for source in sources if source.table == table.name]
        rows, bad = sum(s.rows for s in own), sum(s.set_aside for s in own)
        limit = table.max_bad_rows or 0
        if bad <= (limit * rows if limit < 1 else limit):
            continue
        parts = [part for source in own for part in source.set_aside_parts][:_BAD_ROWS_SHOWN]
        first = pl.concat(storage.parts.read_frame(p, ["file", "line", "reason"]) for p in parts)
        lines = [f"  {f}, line {n}: {why}" for f, n, why in first.head(_BAD_ROWS_SHOWN).rows()]
        fix = (
            "Every row of a label or split file must be readable. Correct these."
            if table.max_bad_rows is None
            else f"Correct these, or raise events.max_bad_rows (now {limit:g}) to set them aside."
        )
        raise DataError("\n".join([f"{bad:,} of {rows:,} rows cannot be used:", *lines, fix]))


def refuse_mixed_zones(sources: Sequence[SourceFile]) -> None:
    example = {zoned: source.url for source in sources for zoned in source.zoned}
    if len(example) > 1:
        raise DataError(
            f"{example[True]} has times with a UTC offset, and {example[False]} has times "
            "without one, so they cannot be compared. Set events.timezone to the zone of the "
            "times without an offset, such as UTC or Europe/Paris."
        )


def _checksum(storage: Storage, piece: Piece) -> tuple[str, Checksum]:
    def read() -> Checksum:
        size, checksum = files.checksum(piece.files)
        return Checksum(size=size, checksum=checksum)

    stamp = files.stamp(piece.files)
    return stamp, storage.receipts.once(fingerprint("checksum", stamp), Checksum, read)


def _survey(job: tuple[Reader, list[Piece], Reading]) -> Reading:
    reader, pieces, known = job
    return reader.survey(pieces, known)


def _take_once(storage: Storage, job: tuple[str, Input, Reading]) -> Taken:
    key, item, reading = job
    return storage.receipts.once(key, Taken, partial(_take, storage, item, reading))


def _take(storage: Storage, item: Input, reading: Reading) -> Taken:
    rows, aside = _Buffer(ROWS_PER_SPILL), _Buffer(ROWS_PER_SPILL // 8)
    spills: list[Spill] = []
    aside_parts: list[Part] = []
    left_out: Counter[str] = Counter()
    filled: Counter[str] = Counter()
    zoned: set[bool] = set()
    units: dict[str, set[str]] = defaultdict(set)
    text_ids = False

    def flush(*, everything: bool) -> None:
        if frames := rows.take(everything=everything):
            spills.append(write_spill(storage.parts, frames))
        if frames := aside.take(everything=everything):
            aside_parts.append(
                storage.parts.write_frame("set_aside", pl.concat(frames).sort("file", "line"))
            )

    for batch in item.reader.read(item.piece, reading):
        rows.add([batch.rows])
        aside.add(batch.set_aside)
        left_out += batch.left_out
        filled += Counter({column.name: column.count() for column in batch.rows})
        zoned |= batch.zoned
        text_ids |= len(batch.rows) > 0 and batch.rows["subject_id"].dtype == pl.String
        for code, unit in batch.units:
            units[code].add(unit)
        flush(everything=False)
    flush(everything=True)
    if item.piece.files and files.stamp(item.piece.files) != item.stamp:
        raise DataError(
            f"{item.piece.url} changed while it was read. Run again once it is complete."
        )
    source = SourceFile(
        url=item.piece.url,
        table=item.table,
        reader=item.reader.identity,
        size=item.content.size,
        checksum=item.content.checksum,
        rows=rows.total + aside.total + left_out.total(),
        set_aside=aside.total,
        left_out=left_out,
        zoned=sorted(zoned),
        filled=filled,
        units={code: sorted(names) for code, names in units.items()},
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
