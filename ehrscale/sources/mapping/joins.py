"""Columns that the rows of a main table take from a joined table.

A joined table is loaded once in each process, with one row for each key, sorted. Each batch of
the main table then finds its matches by binary search.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.schema import TIME
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.endings import TABLES
from ehrscale.sources.mapping.rules import Join, RowOptions
from ehrscale.sources.mapping.templates import key_of
from ehrscale.sources.parsing.dates import (
    count_orders,
    infer_day_first,
    parse_times,
    with_year_first,
)
from ehrscale.sources.parsing.numbers import read_by_either_decimal_mark
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import (
    MIDNIGHT,
    SODIUM,
    Locator,
    Markers,
    concat_cells,
    id_texts,
    mixed,
    texts_of,
)
from ehrscale.sources.parsing.votes import may_be_typos
from ehrscale.sources.readers.any_file import read_header, read_table
from ehrscale.sources.readers.files import stamp
from ehrscale.sources.readers.headers import Column, find_columns, plain_name
from ehrscale.sources.readers.listing import find_files, partition_cells

_KEY = "key"


@dataclass(frozen=True)
class _CellOrder:
    """How the main table reads dates and numbers, which decides what `several: smallest` takes."""

    day_first: bool | None
    time_format: tuple[str, ...]
    decimal: Literal[".", ","] | None

    def sort_keys(self, cells: pl.Series) -> list[pl.Series]:
        """The cells as times, as numbers and as text. As text alone, 10 would come before 9."""
        if cells.dtype.is_numeric() or cells.dtype.is_temporal():
            return [cells]
        day_first = self.day_first
        if day_first is None:
            day_first = infer_day_first(count_orders(cells))
        numbers = read_by_either_decimal_mark(cells, Spelling(decimal=self.decimal), lambda _: "")
        return [parse_times(cells, day_first, self.time_format)["wall"], numbers, texts_of(cells)]


@dataclass(frozen=True)
class JoinedTable:
    """The table that a `Join` names. Its rows are read only when a batch needs them.

    Attributes:
        join: The pipeline's options for it.
        urls: Its files.
        header: The column names of its first file, and of that file's Hive partitions.
        order: How to find the smallest of several rows with one key.
    """

    join: Join
    urls: tuple[str, ...]
    header: tuple[str, ...]
    order: _CellOrder

    @classmethod
    def of(cls, join: Join, main_rules: RowOptions) -> JoinedTable:
        """Find a joined table's files, and check that it has its key columns.

        Args:
            join: The pipeline's options for it.
            main_rules: Those of the main table.

        Returns:
            The table, of which only a header has been read.
        """
        urls = tuple(find_files(join.path, TABLES, "join.path"))
        join.refuse_idle(urls)
        keys = _key_columns(join)
        header = read_header(urls[0], [replace(key, required=False) for key in keys], join)
        header += [name for name in partition_cells(urls[0]) if name not in header]
        find_columns(urls[0], keys, header)
        order = _CellOrder(main_rules.day_first, main_rules.time_format or (), main_rules.decimal)
        return cls(join, urls, tuple(header), order)

    def column_for(self, name: str) -> Column | None:
        """Look for a column that the main table's options name.

        Args:
            name: Such as `time`, or `stay.time` if the join has the name `stay`.

        Returns:
            How to read it from this table, or None if this table lacks it.
        """
        prefix = f"{plain_name(self.join.name)}." if self.join.name else ""
        wanted = plain_name(name).removeprefix(prefix)
        for spelling in self.header:
            if plain_name(spelling) == wanted:
                return Column(key_of(name), spelling, option="join")
        return None

    @property
    def match_column(self) -> str:
        """The name of the column that says whether each row of a batch had a match."""
        return f"matched in {self.join.path}"

    def add_to(
        self,
        batch: RowBatch,
        columns: Sequence[Column],
        is_wanted: pl.Series,
    ) -> None:
        """Add columns of this table to a batch of the main table.

        The batch also gains a column that says whether each row had a match, which is null for a
        row that was not to be joined. `batch.joined` gives its name.

        Args:
            batch: Rows with the join's key columns. It is changed in place.
            columns: From `column_for`. A row with no match gets empty cells in them.
            is_wanted: Which rows are to be joined at all.
        """
        join = self.join
        match_column = self.match_column
        batch.joined |= {column.role: match_column for column in columns}
        if not is_wanted.any():  # Then a large table need not be read at all.
            empty = {column.role: pl.lit(None, pl.String) for column in columns}
            empty[match_column] = pl.lit(None, pl.Boolean)
            batch.rows = batch.rows.with_columns(**empty)
            return
        for name in join.on:
            if key_of(name) not in batch.rows:
                raise DataError(f"{batch.rows['file'][0]} has no column '{name}' to join on.")
        table = _load(
            self.urls,
            stamp(self.urls),
            _key_columns(join),
            tuple(columns),
            join.as_base(Spelling),
            self.order if join.several == "smallest" else None,
        )
        key_parts = [_key_texts(batch.rows, key_of(name)) for name in join.on]
        key = pl.select(_combined_key(key_parts)).to_series()
        # A hash join would index the whole table again for each batch.
        position = table[_KEY].search_sorted(key.fill_null(""))
        nearest = table.select(pl.all().gather(position.set(position == len(table), None)))
        has_match = nearest[_KEY].eq(key).fill_null(False)
        cells = nearest.drop(_KEY).select(pl.when(has_match & is_wanted).then(pl.all()))
        status = pl.when(is_wanted).then(has_match).alias(match_column)
        batch.rows = batch.rows.with_columns(*cells, status)


def _key_columns(join: Join) -> tuple[Column, ...]:
    return tuple(Column(f"key {i}", name, option="on") for i, name in enumerate(join.on.values()))


def _key_texts(rows: pl.DataFrame, name: str) -> pl.Series:
    return id_texts(rows[name], "key for a join", Locator(rows))


def _combined_key(columns: Iterable[pl.Series]) -> pl.Expr:
    """One text for all of a key's columns, which is null if any of them is."""
    return pl.concat_str(map(pl.lit, columns), separator="\x1f").alias(_KEY)


@lru_cache(maxsize=4)
def _load(
    urls: tuple[str, ...],
    version: str,
    keys: tuple[Column, ...],
    columns: tuple[Column, ...],
    spelling: Spelling,
    order: _CellOrder | None,
) -> pl.DataFrame:
    """Read a joined table, with one row for each key, sorted by key.

    `version` is only there to make the cache miss when a file changes. With no `order`, rows that
    share a key and differ are refused.
    """
    table = _read_files(urls, keys, columns, spelling)
    key_parts = [_without_empty_keys(table[key.role], spelling.markers) for key in keys]
    table = table.select(_combined_key(key_parts), *(column.role for column in columns))
    table = table.drop_nulls(_KEY).sort(_KEY)
    # Sorted rows need no hashing, which would take several times the table's memory.
    if not table[_KEY].eq(table[_KEY].shift()).any():
        return table.rechunk()
    table = _without_repeats(table, spelling.markers, order)
    repeats_key = table[_KEY].eq_missing(table[_KEY].shift())
    conflicts = int((repeats_key | repeats_key.shift(-1, fill_value=False)).sum())
    if conflicts:
        raise DataError(
            f"{urls[0]}: {conflicts:,} rows share their {', '.join(key.name for key in keys)} with "
            "another and differ from it, so a join is ambiguous. Join on more columns, or set "
            "`several: smallest`."
        )
    return table.rechunk()


def _without_repeats(
    table: pl.DataFrame, markers: Markers, order: _CellOrder | None
) -> pl.DataFrame:
    """Keep each key's smallest row in an order. With no order, keep all its rows that differ."""
    names = [name for name in table.columns if name != _KEY]
    # A marker compares as an empty cell, but stays in the table, since it may be read as a code.
    sort_keys = [markers.without_markers(table[name]) for name in names]
    if order:
        sort_keys = [key for cells in sort_keys for key in order.sort_keys(cells)]
    ranks = {f"rank {i}": cells for i, cells in enumerate(sort_keys)}
    table = table.with_columns(**ranks).sort(_KEY, *ranks, *names, nulls_last=True)
    identity = pl.col(_KEY) if order else pl.struct(_KEY, *ranks)
    return table.filter(identity.ne_missing(identity.shift())).drop(*ranks)


def _read_files(
    urls: Sequence[str], keys: tuple[Column, ...], columns: tuple[Column, ...], spelling: Spelling
) -> pl.DataFrame:
    """All the rows of a joined table, with its keys as text."""
    names = [column.role for column in columns]
    frames = [pl.DataFrame(schema=dict.fromkeys([key.role for key in keys] + names, pl.Null))]
    for url in urls:
        batches = []
        for rows in _read_file(url, keys + columns, spelling):
            cells = [_in_standard_spelling(rows, name, spelling) for name in names]
            batches.append(pl.DataFrame([*(_key_texts(rows, key.role) for key in keys), *cells]))
        if not batches:
            continue
        rows = concat_cells(batches)
        if len(urls) > 1:
            rows = rows.with_columns(map(_without_midnights, rows[names]))
        frames.append(rows)
    return concat_cells(frames)


def _read_file(url: str, columns: Sequence[Column], spelling: Spelling) -> Iterator[pl.DataFrame]:
    """A file's batches. A column that it lacks may be one of its Hive partitions."""
    in_path = {plain_name(name): cell for name, cell in partition_cells(url).items()}
    sought = [
        replace(column, required=plain_name(column.name) not in in_path) for column in columns
    ]
    for batch in read_table(url, sought, spelling):
        batch.refuse_faults("Correct it, since a joined table must be whole.")
        absent = [column for column in columns if column.role not in batch.rows]
        yield batch.rows.with_columns(
            pl.lit(in_path[plain_name(column.name)], pl.String).alias(column.role)
            for column in absent
        )


def _without_midnights(cells: pl.Series) -> pl.Series:
    """Write a file's midnights as dates, so that they stay dates among another file's times."""
    if cells.dtype not in (pl.String, TIME):
        return cells
    texts = texts_of(cells)
    others = texts.count() - int(texts.str.contains(MIDNIGHT).sum())
    return texts.str.replace(MIDNIGHT, "") if may_be_typos(others, texts.count()) else cells


def _without_empty_keys(keys: pl.Series, markers: Markers) -> pl.Series:
    """Make markers null, so that they match nothing. Among names, NA is sodium and stays."""
    keys = keys.cast(pl.String)
    others = keys.filter(keys != SODIUM)
    are_ids = others.str.contains(r"\d").sum() * 2 > len(others)
    return (markers if are_ids else markers.sparing(SODIUM)).without_markers(keys)


def _in_standard_spelling(rows: pl.DataFrame, name: str, spelling: Spelling) -> pl.Series:
    """Apply the join's own options to a column, so that the main table cannot misread it."""
    cells = replace(spelling.markers, usual=()).without_markers(rows[name])
    if cells.dtype != pl.String:
        return cells
    if spelling.day_first is not None:
        cells = with_year_first(cells, spelling.day_first)
    if spelling.decimal or spelling.accounting:
        numbers = read_by_either_decimal_mark(cells, spelling, Locator(rows))
        if numbers.count():
            return pl.select(mixed(pl.lit(cells), pl.lit(numbers)).alias(name)).to_series()
    return cells
