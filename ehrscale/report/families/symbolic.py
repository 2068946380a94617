"""Shapelets in a report."""

import math
import textwrap
from collections.abc import Iterator
from functools import partial

import polars as pl
lazy from matplotlib.figure import Figure

from ehrscale.features.families.symbolic import Symbolic
from ehrscale.features.families.symbolic.search import symbols_of
from ehrscale.features.panels import Panel, ReportedBlock

_SHAPELETS_SHOWN = 8
_PLOTS_ACROSS = 4


def shapelet_panels(family: Symbolic, block: ReportedBlock) -> Iterator[Panel]:
    """Draw the shapelets with the most information gain, and what a missing series adds to it.

    Args:
        family: The block's settings.
        block: What the report may show of the block.

    Yields:
        Up to two figures. A block that learns no shapelets has none.
    """
    if not family.needs_labels:
        return
    best = block.state["shapelets"].filter(rank=0).join(block.columns, on="code", how="semi")
    leading = best.sort("gain", "code", descending=[True, False]).head(_SHAPELETS_SHOWN)
    plots_down = math.ceil(len(leading) / _PLOTS_ACROSS)
    yield Panel(
        "The most telling shapes",
        "Each is a run of successive measurements. A feature is a series' distance from it.",
        draw=partial(_draw_shapelets, block, leading, plots_down),
        height=2.1 * plots_down,
    )
    if (best["sparsity"] > 0).any():
        text = "One pair of points for each code."
        yield Panel("What absence adds", text, draw=partial(_draw_gains, best), height=2.8)


def _draw_shapelets(
    block: ReportedBlock, shapelets: pl.DataFrame, plots_down: int, figure: Figure
) -> None:
    for number, row in enumerate(shapelets.to_dicts(), 1):
        _, levels = symbols_of([row["shapelet"]])
        side = "near" if row["fill"] < row["threshold"] else "far"
        axes = figure.add_subplot(plots_down, _PLOTS_ACROSS, number)
        axes.plot(levels, marker="o", markersize=3)
        axes.set_title(textwrap.fill(block.in_words(row["code"]), 24), size=9.5)
        axes.set_xlabel(f"gain {row['gain']:.3f} bits\nno series counts as {side}")
        axes.set_yticks([0, row["alphabet"] - 1], ["low", "high"])
        axes.set(xticks=[], ylim=(-0.3, row["alphabet"] - 0.7))


def _draw_gains(shapelets: pl.DataFrame, figure: Figure) -> None:
    sparsity, gain_plain, gain_lr = shapelets.select("sparsity", "gain_plain", "gain_lr")
    axes = figure.subplots()
    axes.vlines(sparsity, gain_plain, gain_lr, color="#c5ccd3")
    axes.plot(sparsity, gain_lr, "o", markersize=4, label="lr: absence may tell")
    axes.plot(sparsity, gain_plain, "x", markersize=4, label="plain: absence is far")
    axes.set(xlabel="Share of training rows with no series", ylabel="Best gain (bits)")
    axes.legend()
