"""The report's section on features: each block's panels, as items of a page."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from ehrscale.core.terms import has_risk_labels
from ehrscale.features.base import family_of
from ehrscale.features.panels import Panel, ReportedBlock
from ehrscale.query.associations import significant_columns
from ehrscale.query.features import FeatureSet
from ehrscale.report import figures
from ehrscale.report.content import Item, ReportTable
from ehrscale.report.families import family_panels
from ehrscale.report.support import Support
from ehrscale.store.cells import read_state
from ehrscale.store.matrix import StoredMatrix, labelled_rows, one_row_each

_FIGURE_WIDTH = 9  # Inches.
# A cell that is aligned as a number: a number, what stands for a hidden one, or nothing.
_NUMBER_CELL = r"^(\W*\d|hidden|under|over|$)"


def block_panels(features: FeatureSet, name: str, support: Support) -> Iterator[Item]:
    """Show one block, as far as enough subjects stand behind its columns.

    Args:
        features: All the features of a version.
        name: The block's name.
        support: Says which columns are common enough to be shown.

    Yields:
        Its family's panels, or a note if what it learned from the labels is only noise.
    """
    record = features.manifest.features[name]
    family = family_of(record.spec)
    columns = support.common_columns(features.columns.filter(block=name))
    if columns.is_empty():
        return
    if family.learns and family.needs_labels and _shows_only_noise(columns, support):
        text = "What it learned is not shown: none of it stands out from chance in held-out rows."
        yield Item(text=text)
        return
    block = ReportedBlock(
        name=name,
        columns=columns,
        state=read_state(support.parts, record.state),
        min_count=support.min_count,
        min_rows=support.min_rows,
        held_out=partial(_held_out, features),
    )
    yield from map(as_item, family_panels(family, block))


def as_item(panel: Panel) -> Item:
    """Render a panel.

    Args:
        panel: A panel of a built-in family or of a plugin.

    Returns:
        An item with the table as text, and the figure as SVG.
    """
    table = None if panel.table is None else _as_report_table(panel.table)
    drawn = (figures.svg(panel.draw, _FIGURE_WIDTH, panel.height),) if panel.draw else ()
    return Item(panel.title, panel.text, table, drawn)


def _as_report_table(table: pl.DataFrame) -> ReportTable:
    cells = table.cast(pl.String).fill_null("")
    text_columns = tuple(
        position
        for position, column in enumerate(cells)
        if not column.str.contains(_NUMBER_CELL).all()
    )
    return ReportTable(cells.columns, [list(row) for row in cells.rows()], text_columns)


def _shows_only_noise(columns: pl.DataFrame, support: Support) -> bool:
    """Shapes, patterns and weights are found in any labels, so held-out rows must bear them out."""
    cohort = support.cohort
    if not has_risk_labels(cohort.label_type) or not cohort.splits["held_out"].labelled:
        return False
    matrix = StoredMatrix(support.parts, support.blocks, columns)
    return not significant_columns(matrix, labelled_rows(support.parts, cohort, "held_out")).any()


def _held_out(features: FeatureSet, names: list[str]) -> pl.DataFrame:
    named = features.with_columns(features.columns.filter(pl.col("name").is_in(names)))
    return one_row_each(named.select(split="held_out").to_polars())
