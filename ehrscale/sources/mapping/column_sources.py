"""The columns that a pipeline names, and where one file's rows get each of them."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.sources.endings import stem
from ehrscale.sources.mapping import templates
from ehrscale.sources.mapping.joins import JoinedTable
from ehrscale.sources.mapping.rules import RowOptions
from ehrscale.sources.mapping.templates import key_of
from ehrscale.sources.mapping.wide import CELL, COLUMN
from ehrscale.sources.readers.headers import Column, find_columns
from ehrscale.sources.readers.listing import partition_cells


@dataclass(frozen=True)
class ColumnSources:
    """Where one file's rows get their columns.

    Attributes:
        in_file: The columns to read from the file itself.
        from_path: By key, the cells that the file's path gives to all its rows.
        joined: Each joined table, with the columns that it supplies. It is empty if no join
            could change the rows.
    """

    in_file: list[Column]
    from_path: dict[str, str | None]
    joined: list[tuple[JoinedTable, list[Column]]]

    @property
    def keys(self) -> list[str]:
        """The names of all these columns once they are read."""
        joined = [column for _, columns in self.joined for column in columns]
        return [*(column.role for column in self.in_file + joined), *self.from_path]


def named_columns(
    roles: Mapping[str, tuple[str, ...]], rules: RowOptions, *, is_wide: bool
) -> list[Column]:
    """List the columns that a table's options name.

    Args:
        roles: The templates of each role.
        rules: The table's other options.
        is_wide: Whether `{column}` and `{cell}` come from unpivoting, and so name no column.

    Returns:
        Each column once, with the required ones first. A column is required if any of its uses
        requires it.
    """
    uses = []
    for role, role_templates in {**roles, "origin": rules.origin or ()}.items():
        uses += _columns_in(role_templates, option=role.split()[0])  # As in "key result_id".
    if is_wide:
        uses = [column for column in uses if column.role not in (COLUMN, CELL)]

    for join in rules.join:
        # With `for_rows`, a file may have no row to join, and then it needs no key.
        keys = [templates.optional(name) if join.for_rows else name for name in join.on]
        uses += _columns_in(keys, option="on")
    tested = [name for join in rules.join for where in join.for_rows for name in where]
    uses += _columns_in([*rules.where, *tested], option="where")

    # Recoding an optional column does not make it required.
    used = {column.role for column in uses}
    for name in rules.recode:
        uses.append(Column(key_of(name), name, required=key_of(name) not in used, option="recode"))

    by_key: dict[str, Column] = {}
    for column in sorted(uses, key=lambda column: not column.required):
        by_key.setdefault(column.role, column)
    return list(by_key.values())


def path_cells(url: str, pattern: str | None) -> dict[str, str | None]:
    """Read the columns that a file's path holds.

    Args:
        url: The file.
        pattern: The option `from_path`, if it is set.

    Returns:
        By key: `file`, `folder`, any Hive partitions, and the pattern's named groups.
    """
    cells: dict[str, str | None] = {
        "file": stem(url),
        "folder": posixpath.basename(posixpath.dirname(url)),
        **partition_cells(url),
    }
    if pattern:
        match = re.search(pattern, url)
        if not match:
            raise DataError(f"{url} does not fit `from_path`. Correct it, or narrow `path`.")
        cells |= match.groupdict()
    return {key_of(name): cell for name, cell in cells.items()}


def path_columns(
    urls: Sequence[str], pattern: str | None, keys: Sequence[str]
) -> dict[str, pl.Expr]:
    """Give each row the cells that its file's path holds.

    Args:
        urls: The files that the rows name in their column `file`.
        pattern: As for `path_cells`.
        keys: The wanted columns, which each of the paths has.

    Returns:
        Each column's cells, as text.
    """
    cells = [path_cells(url, pattern) for url in urls]
    if len(urls) == 1:
        return {key: pl.lit(cells[0][key], pl.String) for key in keys}
    number = pl.col("file").cast(pl.String).cast(pl.Enum(urls)).to_physical()
    return {
        key: pl.lit(pl.Series([of_file[key] for of_file in cells], dtype=pl.String)).gather(number)
        for key in keys
    }


def require_columns(
    url: str, header: Sequence[str], columns: Sequence[Column], named: Sequence[Column]
) -> None:
    """Refuse a file that lacks a required column, or has one twice.

    Args:
        url: The file.
        header: Its column names.
        columns: The columns to look for.
        named: All that the pipeline names. By these, the message tells a header, which it may
            quote, from a patient's row.
    """
    find_columns(url, [*columns, *(replace(column, required=False) for column in named)], header)


def _columns_in(texts: Sequence[str], option: str) -> list[Column]:
    return [
        Column(placeholder.key, placeholder.name, required=not placeholder.optional, option=option)
        for placeholder in templates.placeholders(tuple(texts))
    ]
