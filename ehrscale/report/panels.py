"""What each family shows of itself."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from ehrscale.features.base import family_of
from ehrscale.features.matrix import StoredMatrix, labelled_rows, one_row_each
from ehrscale.features.panels import Panel, ReportedBlock
from ehrscale.query.associations import standing_out
from ehrscale.query.features import FeatureSet
from ehrscale.report import figures
from ehrscale.report.content import Item, ReportTable
from ehrscale.report.support import Support
from ehrscale.store.layout import read_state


def block_panels(features: FeatureSet, name: str, support: Support) -> Iterator[Item]:
    record = features.manifest.features[name]
    columns = support.common(features.columns.filter(block=name))
    state, held_out = read_state(support.parts, record.state), partial(_held_out, features)
    block = ReportedBlock(name, columns, state, support.least, support.least_rows, held_out)
    family = family_of(record.spec)
    if columns.is_empty():
        return
    if family.learns and family.needs_labels and _shows_only_noise(columns, support):
        text = "What it learned is not shown: none of it stands out from chance in held-out rows."
        yield Item(text=text)
        return
    yield from map(as_item, family.panels(block))


def _shows_only_noise(columns: pl.DataFrame, support: Support) -> bool:
    """Shapes, patterns and weights are found in any labels, so held-out rows must bear them out."""
    cohort = support.cohort
    if cohort.label_type != "boolean" or not cohort.splits["held_out"].labelled:
        return False
    matrix = StoredMatrix(support.parts, support.blocks, columns)
    return not standing_out(matrix, labelled_rows(support.parts, cohort, "held_out")).any()


def as_item(panel: Panel) -> Item:
    table = None
    if panel.table is not None:
        cells = panel.table.cast(pl.String).fill_null("")
        is_number = r"^(\W*\d|hidden|under|over|$)"
        texts = [i for i, c in enumerate(cells) if not c.str.contains(is_number).all()]
        table = ReportTable(cells.columns, [list(row) for row in cells.rows()], tuple(texts))
    drawn = (figures.svg(panel.draw, 9, panel.height),) if panel.draw else ()
    return Item(panel.title, panel.text, table, drawn)


def _held_out(features: FeatureSet, names: list[str]) -> pl.DataFrame:
    own = features.with_columns(features.columns.filter(pl.col("name").is_in(names)))
    return one_row_each(own.select(split="held_out").to_polars())
