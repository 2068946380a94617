"""Trends in a report."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl
lazy from matplotlib.figure import Figure

from ehrscale.features.families.trend import Trend
from ehrscale.features.panels import Panel, ReportedBlock
from ehrscale.kernels.jit import Array
from ehrscale.kernels.trends import SHAPES

_CODES_SHOWN = 20
_LONGEST_LABEL = 45


def trend_panels(family: Trend, block: ReportedBlock) -> Iterator[Panel]:
    """Draw how often each shape fits each common code, in the global or else the nearest window.

    Args:
        family: The block's settings.
        block: What the report may show of the block.

    Yields:
        One bar chart, or nothing if every shape is too rare to be shown.
    """
    window = "global" if "global" in family.trends else family.window_names[0]
    shown = block.columns.filter(window=window, aggregation="shape")
    shown = shown.sort("prevalence", "code", descending=[True, False]).head(_CODES_SHOWN)
    if shown.is_empty():
        return
    shares = _shape_shares(block, shown["name"].to_list())
    if shares.any():
        labels = [block.in_words(code)[:_LONGEST_LABEL] for code in shown["code"]]
        yield Panel(
            "The shapes that fit",
            f"In held-out rows, for the window '{window}'. Rare shapes are left blank.",
            draw=partial(_draw_shares, labels, shares),
            height=1.1 + 0.22 * len(shown),
        )


def _shape_shares(block: ReportedBlock, names: list[str]) -> Array:
    """Columns by shapes: the share of held-out series with that shape, or 0 for a small count."""
    shapes = block.held_out(names).select(pl.selectors.by_name(names)).to_numpy().astype(int)
    # Shapes are numbered from 1, and 0 is a row with no series.
    counts = np.array([np.bincount(column, minlength=len(SHAPES) + 1)[1:] for column in shapes.T])
    totals = counts.sum(axis=1).clip(1)
    return np.asarray(np.where(counts >= block.min_count, counts, 0) / totals[:, None])


def _draw_shares(labels: list[str], shares: Array, figure: Figure) -> None:
    axes = figure.subplots()
    positions = np.arange(len(labels))
    for shape, name in enumerate(SHAPES):
        if shares[:, shape].any():
            left = 100 * shares[:, :shape].sum(axis=1)
            axes.barh(positions, 100 * shares[:, shape], left=left, label=name)
    axes.set_yticks(positions, labels)
    axes.set(xlabel="Percent of series", xlim=(0, 100), ylim=(len(labels) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=len(SHAPES))
