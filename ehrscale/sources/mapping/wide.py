"""Rows that hold several events: wide tables, and cells that list several codes.

In a wide table, each chosen column is a code and each of its filled cells is an event.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import polars as pl

from ehrscale.core.globs import matches
from ehrscale.sources.batches import WIDE
from ehrscale.sources.mapping.templates import key_of
from ehrscale.sources.parsing.values import Markers, as_text
from ehrscale.sources.readers.headers import plain_name

# These columns hold what `{column}` and `{cell}` stand for, once a wide table is unpivoted.
COLUMN = key_of("column")
CELL = key_of("cell")


def preferred_spellings(headers: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Choose one spelling for each column that the files spell in several ways.

    Args:
        headers: The column names of each file.

    Returns:
        For each such column, the spelling that sorts first: `HR`, given `HR` and `hr`.
    """
    names = sorted({name.strip() for header in headers for name in header})
    counts = Counter(map(plain_name, names))
    first = {plain_name(name): name for name in reversed(names) if counts[plain_name(name)] > 1}
    return tuple(first.values())


def choose_wide_columns(
    header: Sequence[str], patterns: Sequence[str], skipped: Sequence[str], spellings: Sequence[str]
) -> list[str]:
    """Choose the columns of a file that become codes.

    Args:
        header: The file's column names.
        patterns: Names and globs, from the option `columns`.
        skipped: Names and globs of the columns that no glob may take.
        spellings: From `preferred_spellings`.

    Returns:
        The columns, each spelt as its code is to be. One that is named outright is always
        there, in the pipeline's spelling.
    """
    names = pl.Series([plain_name(name) for name in header], dtype=pl.String)
    is_chosen = matches(names, [plain_name(glob) for glob in patterns if "*" in glob])
    is_chosen &= ~matches(names, [*map(plain_name, skipped), "", "unnamed:*"])
    chosen = {
        plain_name(name): name.strip() for name, on in zip(header, is_chosen, strict=True) if on
    }
    chosen |= {plain_name(name): name for name in spellings if plain_name(name) in chosen}
    chosen |= {plain_name(name): name for name in patterns if "*" not in name}
    return list(chosen.values())


def unpivot(rows: pl.DataFrame, markers: Markers) -> list[pl.DataFrame]:
    """Give each filled cell of the wide columns a row.

    Args:
        rows: Rows that are numbered from 0 in the column `row`.
        markers: The texts that count as an empty cell.

    Returns:
        Frames with `COLUMN` and `CELL` in place of the wide columns. There is one for each type
        of cell, so that typed numbers never pass through text. A long table comes back as it is.
    """
    wide = [column for column in rows if column.name.startswith(WIDE)]
    if not wide:
        return [rows]
    kept = [
        name for name in rows.columns if not name.startswith(WIDE) and name not in (COLUMN, CELL)
    ]
    frames = []
    for dtype in dict.fromkeys(column.dtype for column in wide):
        names = [column.name for column in wide if column.dtype == dtype]
        cells = pl.concat([rows[name].alias(CELL) for name in names], rechunk=True)
        filled = markers.without_markers(cells).is_not_null().arg_true()
        codes = pl.Series(COLUMN, [name.removeprefix(WIDE) for name in names], pl.Categorical)
        column, row = filled // len(rows), filled % len(rows)
        frames.append(rows.select(kept)[row].hstack([codes.gather(column), cells.gather(filled)]))
    return frames


def split_cells(rows: pl.DataFrame, name: str, separator: str) -> pl.DataFrame:
    """Give each item of a cell such as `I10; E11` a row.

    Args:
        rows: Rows that have the column.
        name: The column, as the pipeline names it.
        separator: What stands between two items.

    Returns:
        The rows, repeated for each item that is not empty.
    """
    key = key_of(name)
    return (
        rows.with_columns(as_text(key, rows[key].dtype).str.split(separator).alias(key))
        .explode(key)
        .with_columns(pl.col(key).str.strip_chars())
        .filter(pl.col(key) != "")
    )
