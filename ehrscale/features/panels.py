"""What a family's part of a report is made of. A plugin's `panels(block)` uses these types."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import polars as pl
lazy from matplotlib.figure import Figure


@dataclass(frozen=True)
class Panel:
    """One titled piece of a report, with a table, a figure, both or neither.

    Attributes:
        title: Its heading.
        text: A sentence or two below the heading.
        table: Shown whole, with its cells as text.
        draw: Draws on an empty Matplotlib figure.
        height: The figure's height in inches.

    Example:
        def panels(self, block):
            yield Panel("Columns", "The commonest.", block.columns.select("name").head(5))
    """

    title: str
    text: str
    table: pl.DataFrame | None = None
    draw: Callable[[Figure], None] | None = None
    height: float = 3.5


@dataclass(frozen=True)
class ReportedBlock:
    """What a report knows of a block. A panel must show no count under `min_count`.

    Attributes:
        name: The block's name in the pipeline.
        columns: Its table of columns, cut down to those that enough subjects fill to be shown.
        state: The tables that its `fit` returned.
        min_count: The fewest subjects that a number in the report may stand for.
        min_rows: The fewest rows that are sure to come from `min_count` subjects.
        held_out: Takes names of columns. Gives their dense values, with the labels, for one row
            drawn from each held-out subject.
    """

    name: str
    columns: pl.DataFrame
    state: Mapping[str, pl.DataFrame]
    min_count: int
    min_rows: int
    held_out: Callable[[list[str]], pl.DataFrame]

    def in_words(self, code: str) -> str:
        """Describe a code.

        Args:
            code: One of the codes of `columns`.

        Returns:
            Its description, or the code itself if it has none.
        """
        return str(self.columns.filter(code=code)["description"].first() or code)
