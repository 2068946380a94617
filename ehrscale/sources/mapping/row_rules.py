"""Applying a table's `integers`, `recode`, `join` and `where` to a batch of its rows."""

import posixpath
from collections.abc import Sequence

import polars as pl

from ehrscale.core.globs import matches
from ehrscale.sources.batches import NAMED, WIDE, RowBatch
from ehrscale.sources.mapping import templates
from ehrscale.sources.mapping.column_sources import ColumnSources
from ehrscale.sources.mapping.conditions import Condition
from ehrscale.sources.mapping.rules import RowOptions, Where
from ehrscale.sources.parsing.values import Locator, id_texts, recoded
from ehrscale.sources.readers.headers import plain_name


def apply_rules(
    batch: RowBatch, rules: RowOptions, sources: ColumnSources, spared: Where
) -> RowBatch:
    """Recode a batch's cells, add the joined columns, and filter its rows, in that order.

    Args:
        batch: Rows as they came from their files. It is changed in place.
        rules: The table's options.
        sources: Which joined table supplies which columns.
        spared: The conditions of rows that the filter must let through. With none, no row is.

    Returns:
        The same batch.
    """

    def is_spared(batch: RowBatch) -> pl.Series:
        return meets_all(batch, rules, spared) if spared else pl.Series([False])

    _recode(batch, rules, batch.rows.columns)
    for table, columns in sources.joined:
        is_wanted = pl.repeat(not table.join.for_rows, len(batch.rows), eager=True)
        for where in table.join.for_rows:
            is_wanted |= meets_all(batch, rules, where)
        table.add_to(batch, columns, is_wanted)
        if table.join.only_matched and is_wanted.any():
            is_unmatched = ~pl.col(table.match_column) & ~is_spared(batch)
            batch.leave_out(f"no match in {posixpath.basename(table.join.path)}", is_unmatched)
        _recode(batch, rules, [column.role for column in columns])
    for name, condition in rules.where.items():
        meets = _meets(batch, rules, name, condition)
        if meets is not None:
            batch.leave_out(f"filter on {name.strip('{?}')}", ~(meets | is_spared(batch)))
    return batch


def _recode(batch: RowBatch, rules: RowOptions, keys: Sequence[str]) -> None:
    """Apply `integers` and then `recode` to these columns."""
    if not (rules.integers or rules.recode):
        return
    replacements = {plain_name(name): values for name, values in rules.recode.items()}
    keys = [key for key in keys if key.startswith((NAMED, WIDE))]
    names = pl.Series(
        [plain_name(key.removeprefix(WIDE).removeprefix(NAMED)) for key in keys], dtype=pl.String
    )
    are_integers = matches(names, [plain_name(glob) for glob in rules.integers])
    for key, name, is_integer in zip(keys, names, are_integers, strict=True):
        cells = batch.rows[key]
        if is_integer and not cells.dtype.is_integer():
            ids = rules.markers.for_ids.without_markers(cells)
            cells = id_texts(ids, name, Locator(batch.rows))
        if name in replacements:
            cells = recoded(cells, replacements[name])
        batch.rows = batch.rows.with_columns(cells)


def _meets(batch: RowBatch, rules: RowOptions, name: str, condition: Condition) -> pl.Series | None:
    """Which rows meet a condition on one column, or None if they lack that column."""
    markers = rules.markers.sparing(*condition.one_of, *condition.none_of)
    cell = templates.evaluate((name,), batch.rows.schema, markers)
    if cell is None:
        return None
    cells = batch.rows.with_columns(cell=cell)["cell"].alias(name)
    return condition.holds(cells, rules, rules.time_format or (), batch)


def meets_all(batch: RowBatch, rules: RowOptions, where: Where) -> pl.Series:
    """Test a batch's rows against a filter.

    Args:
        batch: Rows with their named columns.
        rules: The table's options.
        where: The conditions, by column.

    Returns:
        Which rows meet every condition. None does if they lack one of the columns.
    """
    is_met = pl.repeat(True, len(batch.rows), eager=True)
    for name, condition in where.items():
        meets = _meets(batch, rules, name, condition)
        is_met &= False if meets is None else meets
    return is_met
