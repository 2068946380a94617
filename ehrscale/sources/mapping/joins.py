"""Columns that rows take from another table."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.schema import TIME
from ehrscale.sources.base import RowBatch
from ehrscale.sources.endings import TABLES
from ehrscale.sources.mapping.rules import Join, Rules
from ehrscale.sources.mapping.templates import key_of
from ehrscale.sources.parsing.dates import as_iso, count_orders, parse_times
from ehrscale.sources.parsing.numbers import read_each
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import (
    MIDNIGHT,
    SODIUM,
    Markers,
    concat_cells,
    id_texts,
    locator,
    mixed,
    texts_of,
)
from ehrscale.sources.parsing.votes import leader, may_be_typos
from ehrscale.sources.readers.any_file import read_header, read_table
from ehrscale.sources.readers.files import stamp
from ehrscale.sources.readers.headers import Column, locate, plain
from ehrscale.sources.readers.listing import find_files, partition_cells

_KEY = "key"


@dataclass(frozen=True)
class _Order:
    """How the borrowing table reads dates and numbers, and so which of several is the smallest."""

    day_first: bool | None
    time_format: tuple[str, ...]
    decimal: Literal[".", ","] | None

    def ranks(self, cells: pl.Series) -> list[pl.Series]:
        """What to sort the cells by. As text, 10 would come before 9."""
        if cells.dtype.is_numeric() or cells.dtype.is_temporal():
            return [cells]
        day_first = self.day_first
        if day_first is None and (way := leader(count_orders(cells))):
            day_first = way == "day"
        numbers, _ = read_each(cells, Spelling(decimal=self.decimal), lambda _: "")
        return [parse_times(cells, day_first, self.time_format)["wall"], numbers, texts_of(cells)]


@dataclass(frozen=True)
class Lookup:
    join: Join
    urls: tuple[str, ...]
    header: tuple[str, ...]
    order: "_Order"

    @classmethod
    def of(cls, join: Join, borrower: Rules) -> "Lookup":
        urls = tuple(find_files(join.path, TABLES, "join.path"))
        join.refuse_idle(urls)
        sought = [replace(key, required=False) for key in _keys(join)]
        header = read_header(urls[0], sought, join)
        header += [name for name in partition_cells(urls[0]) if name not in header]
        locate(urls[0], _keys(join), header)
        return cls(
            join,
            urls,
            tuple(header),
            _Order(borrower.day_first, borrower.time_format or (), borrower.decimal),
        )

    def column_for(self, name: str) -> Column | None:
        own = plain(name).removeprefix(f"{plain(self.join.name)}." if self.join.name else "")
        found = [header for header in self.header if plain(header) == own]
        return Column(key_of(name), found[0], option="join") if found else None

    def add_to(self, batch: RowBatch, columns: Sequence[Column], is_wanted: pl.Series) -> None:
        """Give the wanted rows these columns of their match. The others get empty cells."""
        name = posixpath.basename(self.join.path)
        is_matched = f"matched in {self.join.path}"
        batch.joined |= {column.role: is_matched for column in columns}
        if not is_wanted.any():  # Then a large table need not be read at all.
            empty = {column.role: pl.lit(None, pl.String) for column in columns}
            batch.rows = batch.rows.with_columns(**empty, **{is_matched: pl.lit(None, pl.Boolean)})
            return
        join = self.join
        for column in join.on:
            if key_of(column) not in batch.rows:
                raise DataError(f"{batch.rows['file'][0]} has no column '{column}' to join on.")
        table = _load(
            self.urls,
            stamp(self.urls),
            _keys(join),
            (*columns,),
            join.part(Spelling),
            self.order if join.several == "smallest" else None,
        )
        key = _key(batch.rows, map(key_of, join.on))
        # A hash join would index the whole table again for each batch.
        place = table[_KEY].search_sorted(key.fill_null(""))
        found = table.select(pl.all().gather(place.set(place == len(table), None)))
        has_match = found[_KEY].eq(key).fill_null(False)
        lent = found.drop(_KEY).select(pl.when(has_match & is_wanted).then(pl.all()))
        status = pl.when(is_wanted).then(has_match).alias(is_matched)
        batch.rows = batch.rows.with_columns(*lent, status)
        if join.only_matched:
            batch.leave_out(f"no match in {name}", ~pl.col(is_matched))


def _keys(join: Join) -> tuple[Column, ...]:
    return tuple(Column(f"key {i}", name, option="on") for i, name in enumerate(join.on.values()))


def _key(rows: pl.DataFrame, columns: Iterable[str]) -> pl.Series:
    """One text for all of a key's columns."""
    texts = (pl.lit(_key_texts(rows, name)) for name in columns)
    return pl.select(pl.concat_str(texts, separator="\x1f").alias(_KEY)).to_series()


def _key_texts(rows: pl.DataFrame, name: str) -> pl.Series:
    return id_texts(rows[name], "key for a join", locator(rows))


@lru_cache(maxsize=4)
def _load(
    urls: tuple[str, ...],
    version: str,
    keys: tuple[Column, ...],
    columns: tuple[Column, ...],
    spelling: Spelling,
    order: _Order | None,
) -> pl.DataFrame:
    """One row for each key, sorted. Of several, it is the smallest in an `order`, or refused."""
    values = [column.role for column in columns]
    frames = [pl.DataFrame(schema=dict.fromkeys([key.role for key in keys] + values, pl.Null))]
    for url in urls:
        if batches := [
            _tidied(rows, keys, values, spelling) for rows in _read(url, keys + columns, spelling)
        ]:
            rows = concat_cells(batches)
            frames.append(
                rows.with_columns(map(_without_midnights, rows[values])) if len(urls) > 1 else rows
            )
    table = concat_cells(frames)
    ids = [pl.lit(_unless_empty(table[key.role], spelling.markers)) for key in keys]
    table = table.select(pl.concat_str(ids, separator="\x1f").alias(_KEY), *values).drop_nulls(_KEY)
    table = table.sort(_KEY)
    # Sorted rows need no hashing, which would take several times the table's memory.
    if not table[_KEY].eq(table[_KEY].shift()).any():
        return table.rechunk()
    # A marker is as empty as an empty cell, but is passed on: it may be read as a code.
    filled = [spelling.markers.without_markers(table[name]) for name in values]
    ranks = [rank for cells in filled for rank in order.ranks(cells)] if order else filled
    by = {f"rank {number}": rank for number, rank in enumerate(ranks)}
    table = table.with_columns(**by).sort(_KEY, *by, *values, nulls_last=True)
    distinct = pl.col(_KEY) if order else pl.struct(_KEY, *by)
    table = table.filter(distinct.ne_missing(distinct.shift())).drop(*by)
    is_torn = table[_KEY].eq_missing(table[_KEY].shift())
    if torn := int((is_torn | is_torn.shift(-1, fill_value=False)).sum()):
        raise DataError(
            f"{urls[0]}: {torn:,} rows share their {', '.join(key.name for key in keys)} with "
            "another and differ from it, so a join is ambiguous. Join on more columns, or set "
            "`several: smallest`."
        )
    return table.rechunk()


def _read(url: str, columns: Sequence[Column], spelling: Spelling) -> Iterator[pl.DataFrame]:
    in_path = {plain(name): cell for name, cell in partition_cells(url).items()}
    sought = [replace(column, required=plain(column.name) not in in_path) for column in columns]
    for batch in read_table(url, sought, spelling):
        batch.refuse_faults("Correct it, since a joined table must be whole.")
        absent = [column for column in columns if column.role not in batch.rows]
        yield batch.rows.with_columns(
            pl.lit(in_path[plain(column.name)], pl.String).alias(column.role) for column in absent
        )


def _tidied(
    rows: pl.DataFrame, keys: Sequence[Column], values: Sequence[str], spelling: Spelling
) -> pl.DataFrame:
    lent = [_as_declared(rows, name, spelling) for name in values]
    return pl.DataFrame([*(_key_texts(rows, key.role) for key in keys), *lent])


def _without_midnights(cells: pl.Series) -> pl.Series:
    """One file's dates are still dates once its rows stand among the times of another."""
    if cells.dtype not in (pl.String, TIME):
        return cells
    texts = texts_of(cells)
    others = texts.count() - int(texts.str.contains(MIDNIGHT).sum())
    return texts.str.replace(MIDNIGHT, "") if may_be_typos(others, texts.count()) else cells


def _unless_empty(keys: pl.Series, markers: Markers) -> pl.Series:
    """An empty key matches nothing. Among names, and not among ids, NA is sodium."""
    keys = keys.cast(pl.String)
    others = keys.filter(keys != SODIUM)
    are_ids = others.str.contains(r"\d").sum() * 2 > len(others)
    return (markers if are_ids else markers.sparing(SODIUM)).without_markers(keys)


def _as_declared(rows: pl.DataFrame, name: str, spelling: Spelling) -> pl.Series:
    """A column, with what its own table's keys settle made plain to the table that borrows it."""
    cells = replace(spelling.markers, usual=()).without_markers(rows[name])
    if cells.dtype == pl.String and spelling.day_first is not None:
        cells = as_iso(cells, spelling.day_first)
    if cells.dtype == pl.String and (spelling.decimal or spelling.accounting):
        numbers, _ = read_each(cells, spelling, locator(rows))
        if numbers.count():
            return pl.select(mixed(pl.lit(cells), pl.lit(numbers)).alias(name)).to_series()
    return cells
