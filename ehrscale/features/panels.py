"""What a family shows of itself in a report."""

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


@dataclass(frozen=True)
class Panel:
    title: str
    text: str
    table: pl.DataFrame | None = None
    draw: Callable[["Figure"], None] | None = None
    height: float = 3.5  # Of the figure, in inches.


@dataclass(frozen=True)
class ReportedBlock:
    """`columns` holds only those that enough subjects fill to be shown."""

    name: str
    columns: pl.DataFrame
    state: Mapping[str, pl.DataFrame]
    min_count: int  # Of subjects.
    min_rows: int  # So many rows are sure to come from that many subjects.
    # The labels and the dense values of some columns, for one row drawn from each held-out subject.
    held_out: Callable[[list[str]], pl.DataFrame]

    def in_words(self, code: str) -> str:
        return str(self.columns.filter(code=code)["description"].first() or code)


def share_in_words(count: int, total: int, least: int) -> str:
    """A bound, where the share itself would give away a small count."""
    if total < 2 * least and (total < least or 0 < count < total):
        return "hidden"
    bound = -(-100 * least // total)
    if 0 < count < least:
        return f"under {bound}%"
    return f"over {100 - bound}%" if 0 < total - count < least else f"{count / total:.0%}"


def wrapped(labels: Iterable[str], width: int = 48) -> tuple[list[str], float]:
    """Labels on as many lines as they need, and the inches that a row of a plot then takes."""
    lines = [textwrap.wrap(label, width) or [""] for label in labels]
    return ["\n".join(own) for own in lines], 0.08 + 0.15 * max(map(len, lines), default=1)


def weights_panel(names: Sequence[str], edges: Sequence[str], weights: Array, text: str) -> Panel:
    """A heat map of the weightiest rows. Edges are those of the columns, nearest first."""
    shown = np.argsort(-np.nansum(weights, axis=1), kind="stable")[:_CODES_SHOWN]
    labels, height = wrapped(names[row] for row in shown)

    def draw(figure: "Figure") -> None:
        axes, every = figure.subplots(), max(len(edges) // 15, 1)
        figure.colorbar(axes.pcolormesh(weights[shown], vmin=0), label="Weight")
        axes.set_yticks(np.arange(len(shown)) + 0.5, labels)
        axes.set_xticks(np.arange(len(edges))[::every] + 0.5, edges[::every])
        axes.set(xlabel="Before the prediction, up to", xlim=(len(edges), 0), ylim=(len(shown), 0))

    return Panel("Weights by code and time", text, draw=draw, height=1.2 + height * len(shown))
