"""Printing results: as text for people, or as JSON or CSV for programs."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

lazy import polars as pl

from ehrscale.core.errors import CONTROL_CHARACTERS, printable
lazy from ehrscale.query import wide_text
lazy from ehrscale.query.export import write_csv, write_json, write_tables
lazy from ehrscale.query.features import FeatureSet

_PREVIEW_ROWS = 40
_PREVIEW_COLUMNS = 11


def print_json(value: Any) -> None:
    """Print plain data as indented JSON. What JSON has no type for, such as a time, is text."""
    print(json.dumps(value, indent=2, default=str))


def print_result(value: Any, text: str, as_json: bool) -> None:
    """Print a command's result: `value` with `--json`, and otherwise `text`."""
    if as_json:
        print_json(value)
    else:
        print(printable(text))


def under_heading(
    heading: str, texts: Sequence[str], limit: int | None = None
) -> list[tuple[str, str]]:
    """Make summary lines, of which only the first has the heading.

    Args:
        heading: Under ten characters.
        texts: One for each line.
        limit: The most to show, or None for all. A last line counts the rest.

    Returns:
        Lines for `as_text`.
    """
    if limit:
        texts = shortened(texts, limit)
    return [(heading if index == 0 else "", text) for index, text in enumerate(texts)]


def shortened(texts: Sequence[str], limit: int) -> list[str]:
    """Keep the first `limit` lines, and add one that counts the rest."""
    if len(texts) <= limit:
        return list(texts)
    return [*texts[:limit], f"and {len(texts) - limit:,} more, which --json lists"]


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    """Print rows of equal length, with each column as wide as its widest cell."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(cells).rstrip())


def output_tables(tables: Iterator[pl.DataFrame], output: str | None, as_json: bool) -> None:
    """Write a stream of tables to a file, or print it. A terminal gets a preview, and a pipe CSV.

    Args:
        tables: At least one, all with the same columns.
        output: A file, whose ending picks the format. None prints them.
        as_json: Print JSON, even to a terminal.
    """
    if output:
        print(f"Wrote {write_tables(tables, output):,} rows to {output}", file=sys.stderr)
        return
    if as_json:
        # JSON has escapes of its own, and a program that reads it must get the stored text.
        row_count = write_json(tables, sys.stdout.buffer)
    elif sys.stdout.isatty():
        _preview(_printable_table(next(tables)))
        return
    else:
        row_count = write_csv(map(_printable_table, tables), sys.stdout.buffer)
    _say_if_empty(row_count)


def print_features(features: FeatureSet, long: bool, as_json: bool) -> None:
    """Print features as `output_tables` does. Very wide rows reach a pipe with no table between."""
    is_preview = sys.stdout.isatty() and not as_json
    if long or is_preview or not wide_text.is_very_wide(features.columns):
        output_tables(features.tables(long=long), None, as_json)
        return
    names = features.columns["name"]
    rows = wide_text.wide_rows(features.at_least_one_batch(), features.columns)
    if as_json:
        row_count = wide_text.write_wide_json(names, rows, sys.stdout.buffer)
    else:
        names = _printable_table(names.to_frame()).to_series()
        rows = ((_printable_table(own), values) for own, values in rows)
        row_count = wide_text.write_wide_csv(names, rows, sys.stdout.buffer)
    _say_if_empty(row_count)


def _say_if_empty(row_count: int) -> None:
    if not row_count:
        print("Nothing matches.", file=sys.stderr)


def _printable_table(table: pl.DataFrame) -> pl.DataFrame:
    """Spell out control characters, since even a pipe often ends at a terminal."""
    for column in table.select(pl.col(pl.String)):
        unsafe = column.filter(column.str.contains(CONTROL_CHARACTERS)).unique()
        if not unsafe.is_empty():
            table = table.with_columns(column.replace(unsafe, [printable(text) for text in unsafe]))
    return table.rename({name: printable(name) for name in table.columns})


def _preview(table: pl.DataFrame) -> None:
    with pl.Config(
        tbl_rows=-1,
        tbl_cols=_PREVIEW_COLUMNS,
        tbl_hide_dataframe_shape=True,
        tbl_hide_column_data_types=True,
        fmt_str_lengths=200,
    ):
        print(table.head(_PREVIEW_ROWS))
    if table.height > _PREVIEW_ROWS or table.width > _PREVIEW_COLUMNS:
        print(
            f"This is the start of {table.height:,} or more rows of {table.width:,} columns. "
            "Use --output FILE, or a pipe, for all of it.",
            file=sys.stderr,
        )
