"""Columns that rows take from another table."""

import posixpath
from collections.abc import Sequence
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

UNMATCHED = "unmatched"  # The name of the joined file in which a row found no match.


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

    def add_to(self, batch: Batch, columns: Sequence[Column]) -> None:
        join, keys = self.join, _keys(self.join)
        table = _load(
            self.urls, stamp(self.urls), keys, (*columns,), join.part(Spelling), join.several
        )
        types = batch.rows.schema
        own = {k.role: _key(key_of(name), types) for k, name in zip(keys, join.on, strict=True)}
        rows = batch.rows.with_columns(**own).join(
            table, on=list(own), how="left", maintain_order="left"
        )
        name, is_unmatched = posixpath.basename(join.path), pl.col("matched").is_null()
        missed = pl.when(is_unmatched).then(pl.lit(name))
        earlier = [pl.col(UNMATCHED)] if UNMATCHED in rows else []
        batch.rows = rows.with_columns(pl.coalesce(*earlier, missed).alias(UNMATCHED))
        if join.only_matched:
            batch.leave_out(f"no match in {name}", is_unmatched)
        batch.rows = batch.rows.drop("matched", *own)


def _keys(join: Join) -> tuple[Column, ...]:
    return tuple(Column(f"key {i}", name, option="on") for i, name in enumerate(join.on.values()))


def _key(column: str, types: pl.Schema) -> pl.Expr:
    """pandas writes the ids of a column with gaps as 17.0."""
    return as_text(column, types[column]).str.replace(r"^(\d+)\.0$", "$1")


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
    frames = [pl.DataFrame(schema=dict.fromkeys(names + values, pl.Null))]
    for url in urls:
        for batch in read_table(url, keys + columns, spelling):
            if batch.set_aside:
                _, line, reason, *_ = batch.set_aside[0].row(0)
                raise DataError(f"{url}, line {line}: {reason}. A joined table must be whole.")
            frames.append(batch.rows.select(*(_key(n, batch.rows.schema) for n in names), *values))
    table = pl.concat(frames, how="vertical_relaxed").cast(dict.fromkeys(names, pl.String))
    table = table.drop_nulls(names).unique()
    if several == "smallest" and values:
        table = table.sort(values, nulls_last=True).unique(names, keep="first")
    if torn := int(table.select(names).is_duplicated().sum()):
        raise DataError(
            f"{urls[0]}: {torn:,} rows share their {', '.join(key.name for key in keys)} with "
            "another and differ from it, so a join is ambiguous. Join on more columns, or set "
            "`several: smallest`."
        )
    return table.with_columns(matched=True)
