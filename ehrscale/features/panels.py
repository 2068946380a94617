"""What a family's part of a report is made of. A plugin's `panels(block)` uses these types."""

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ehrscale.kernels.jit import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CODES_SHOWN = 20
_MOST_TICKS = 15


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
        >>> def panels(self, block):
        ...     yield Panel("Columns", "The commonest.", block.columns.select("name").head(5))
    """

    title: str
    text: str
    table: pl.DataFrame | None = None
    draw: Callable[["Figure"], None] | None = None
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


def share_in_words(count: int, total: int, least: int) -> str:
    """Write a share as a percentage, without giving away a small count.

    Args:
        count: The numerator.
        total: The denominator.
        least: The smallest count, other than 0, that a reader may be able to work out.

    Returns:
        "12%"; a bound such as "under 3%" or "over 97%"; or "hidden" if a bound would tell too.
    """
    is_mixed = 0 < count < total
    if total < least or (is_mixed and total < 2 * least):
        return "hidden"
    bound = math.ceil(100 * least / total)
    if 0 < count < least:
        return f"under {bound}%"
    if 0 < total - count < least:
        return f"over {100 - bound}%"
    return f"{count / total:.0%}"


def wrapped(labels: Iterable[str], width: int = 48) -> tuple[list[str], float]:
    """Break the labels of a plot's rows into lines.

    Args:
        labels: One for each row.
        width: The most characters in a line.

    Returns:
        The labels, and the height in inches that a row needs for the tallest.
    """
    lines_of_labels = [textwrap.wrap(label, width) or [""] for label in labels]
    most_lines = max(map(len, lines_of_labels), default=1)
    return ["\n".join(lines) for lines in lines_of_labels], 0.08 + 0.15 * most_lines


def weights_panel(names: Sequence[str], edges: Sequence[str], weights: Array, text: str) -> Panel:
    """Draw a heat map of weights by code and time, for the codes with the most weight.

    Args:
        names: A label for each row of `weights`.
        edges: The far edge of each column's bin, nearest first.
        weights: Codes by bins. NaN is left blank.
        text: Says where the weights come from.

    Returns:
        The panel.
    """
    shown = np.argsort(-np.nansum(weights, axis=1), kind="stable")[:_CODES_SHOWN]
    labels, row_height = wrapped(names[row] for row in shown)
    tick_step = max(len(edges) // _MOST_TICKS, 1)

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        figure.colorbar(axes.pcolormesh(weights[shown], vmin=0), label="Weight")
        axes.set_yticks(np.arange(len(shown)) + 0.5, labels)
        axes.set_xticks(np.arange(len(edges))[::tick_step] + 0.5, edges[::tick_step])
        axes.set(xlabel="Before the prediction, up to", xlim=(len(edges), 0), ylim=(len(shown), 0))

    return Panel("Weights by code and time", text, draw=draw, height=1.2 + row_height * len(shown))
