"""Results on standard output."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars as pl


_SHOWN_ROWS, _SHOWN_COLUMNS = 40, 11


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def report(value: Any, text: str, as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        print(text)


def headed(heading: str, texts: list[str], most: int | None = None) -> list[tuple[str, str]]:
    """Summary lines under one heading."""
    if most and len(texts) > most:
        texts = [*texts[:most], f"and {len(texts) - most:,} more, which --json lists"]
    return [("" if number else heading, text) for number, text in enumerate(texts)]


def print_columns(rows: Sequence[Sequence[str]]) -> None:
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
        _preview(tables)
    elif not (write_json if as_json else write_csv)(tables, sys.stdout.buffer):
        print("Nothing matches.", file=sys.stderr)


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
