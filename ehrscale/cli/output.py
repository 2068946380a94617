"""Results on standard output."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ehrscale.core.errors import CONTROL_CHARACTERS, printable

if TYPE_CHECKING:
    import polars as pl


_SHOWN_ROWS, _SHOWN_COLUMNS = 40, 11


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def report(value: Any, text: str, as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        print(printable(text))


def headed(heading: str, texts: list[str], most: int | None = None) -> list[tuple[str, str]]:
    """Summary lines under one heading."""
    if most and len(texts) > most:
        texts = [*texts[:most], f"and {len(texts) - most:,} more, which --json lists"]
    return [("" if number else heading, text) for number, text in enumerate(texts)]


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def emit(tables: Iterator["pl.DataFrame"], output: str | None, as_json: bool) -> None:
    """To a file; or as JSON or CSV; or, on a terminal, as a preview."""
    from ehrscale.query.export import write_csv, write_json, write_tables

    if output:
        print(f"Wrote {write_tables(tables, output):,} rows to {output}", file=sys.stderr)
    elif sys.stdout.isatty() and not as_json:
        _preview(map(_printable, tables))
    else:
        # JSON has escapes of its own, and a program that reads it must get the stored text.
        shown = tables if as_json else map(_printable, tables)
        if not (write_json if as_json else write_csv)(shown, sys.stdout.buffer):
            print("Nothing matches.", file=sys.stderr)


def _printable(table: "pl.DataFrame") -> "pl.DataFrame":
    """With control characters spelt out, since even a pipe often ends at a terminal."""
    import polars as pl

    for column in table.select(pl.col(pl.String)):
        if len(odd := column.filter(column.str.contains(CONTROL_CHARACTERS)).unique()):
            table = table.with_columns(column.replace(odd, [printable(text) for text in odd]))
    return table.rename({name: printable(name) for name in table.columns})


def _preview(tables: Iterator["pl.DataFrame"]) -> None:
    import polars as pl

    table = next(tables)
    options: dict[str, Any] = {"fmt_str_lengths": 200, "tbl_hide_column_data_types": True}
    with pl.Config(tbl_rows=-1, tbl_cols=_SHOWN_COLUMNS, tbl_hide_dataframe_shape=True, **options):
        print(table.head(_SHOWN_ROWS))
    if table.height > _SHOWN_ROWS or table.width > _SHOWN_COLUMNS:
        print(
            f"This is the start of {table.height:,} or more rows of {table.width:,} columns. "
            "Use --output FILE, or a pipe, for all of it.",
            file=sys.stderr,
        )
