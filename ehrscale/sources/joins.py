"""Columns that rows take from another table."""

import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import polars as pl

from ehrscale.errors import DataError
from ehrscale.sources.base import Batch
from ehrscale.sources.columns import Column, plain
from ehrscale.sources.files import TABLES, find_files, stamp
from ehrscale.sources.rules import Join
from ehrscale.sources.tabular import Spelling, read_header, read_table
from ehrscale.sources.templates import as_text, key_of

_KEY = "key"


@dataclass(frozen=True)
class Lookup:
    join: Join
    urls: tuple[str, ...]
    header: tuple[str, ...]

    @classmethod
    def of(cls, join: Join) -> "Lookup":
        urls = tuple(find_files(join.path, TABLES, "join.path"))
        return cls(join, urls, tuple(read_header(urls[0], _keys(join), join.part(Spelling))))

    def column_for(self, name: str) -> Column | None:
        own = plain(name).removeprefix(f"{plain(self.join.name)}." if self.join.name else "")
        found = [header for header in self.header if plain(header) == own]
        return Column(key_of(name), found[0], option="join") if found else None

    def add_to(self, batch: Batch, columns: Sequence[Column], is_wanted: pl.Series) -> None:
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
            self.urls, stamp(self.urls), _keys(join), (*columns,), join.part(Spelling), join.several
        )
        key = batch.rows.select(_key(map(key_of, join.on), batch.rows.schema)).to_series()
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


def _key(columns: Iterable[str], types: pl.Schema) -> pl.Expr:
    """One text for all of a key's columns. pandas writes the ids of a column with gaps as 17.0."""
    texts = [as_text(name, types[name]).str.replace(r"^(\d+)\.0$", "$1") for name in columns]
    return pl.concat_str(texts, separator="\x1f").alias(_KEY)


@lru_cache(maxsize=4)
def _load(
    urls: tuple[str, ...],
    version: str,
    keys: tuple[Column, ...],
    columns: tuple[Column, ...],
    spelling: Spelling,
    several: str,
) -> pl.DataFrame:
    names, values = [key.role for key in keys], [column.role for column in columns]
    frames = [pl.DataFrame(schema={_KEY: pl.String} | dict.fromkeys(values, pl.Null))]
    for url in urls:
        for batch in read_table(url, keys + columns, spelling):
            if batch.set_aside:
                _, line, reason, *_ = batch.set_aside[0].row(0)
                raise DataError(f"{url}, line {line}: {reason}. A joined table must be whole.")
            frames.append(batch.rows.select(_key(names, batch.rows.schema), *values))
    table = pl.concat(frames, how="vertical_relaxed").drop_nulls(_KEY)
    table = table.sort(_KEY, *values, nulls_last=True)
    # Sorted rows need no hashing, which would take several times the table's memory.
    distinct = pl.col(_KEY) if several == "smallest" else pl.struct(pl.all())
    table = table.filter(distinct.ne_missing(distinct.shift()))
    is_torn = table[_KEY].eq_missing(table[_KEY].shift())
    if torn := int((is_torn | is_torn.shift(-1, fill_value=False)).sum()):
        raise DataError(
            f"{urls[0]}: {torn:,} rows share their {', '.join(key.name for key in keys)} with "
            "another and differ from it, so a join is ambiguous. Join on more columns, or set "
            "`several: smallest`."
        )
    return table.rechunk()
