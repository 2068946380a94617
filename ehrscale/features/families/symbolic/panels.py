"""Shapelets in a report."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

import polars as pl

from ehrscale.features.families.symbolic.search import symbols_of
from ehrscale.features.panels import Panel, ReportedBlock

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ACROSS, _SHOWN = 4, 8


def shapelet_panels(block: ReportedBlock) -> Iterator[Panel]:
    best = block.state["shapelets"].filter(rank=0).join(block.columns, on="code", how="semi")
    leading = best.sort("gain", "code", descending=[True, False]).head(_SHOWN).to_dicts()
    if not leading:
        return
    height = -(-len(leading) // _ACROSS)

    def draw_shapes(figure: "Figure") -> None:
        for place, own in enumerate(leading, 1):
            axes, levels = (
                figure.add_subplot(height, _ACROSS, place),
                symbols_of([own["shapelet"]])[1],
            )
            axes.plot(levels, marker="o", markersize=3)
            side = "near" if own["fill"] < own["threshold"] else "far"
            axes.set_title(textwrap.fill(block.in_words(own["code"]), 24), size=9.5)
            axes.set_xlabel(f"gain {own['gain']:.3f} bits\nno series counts as {side}")
            axes.set_yticks([0, own["alphabet"] - 1], ["low", "high"])
            axes.set(xticks=[], ylim=(-0.3, own["alphabet"] - 0.7))

    def draw_gains(figure: "Figure") -> None:
        axes = figure.subplots()
        axes.vlines(best["sparsity"], best["gain_plain"], best["gain_lr"], color="#c5ccd3")
        axes.plot(
            best["sparsity"], best["gain_lr"], "o", markersize=4, label="lr: absence may tell"
        )
        axes.plot(
            best["sparsity"], best["gain_plain"], "x", markersize=4, label="plain: absence is far"
        )
        axes.set(xlabel="Share of training rows with no series", ylabel="Best gain (bits)")
        axes.legend()

    text = "Each is a run of successive measurements. A feature is a series' distance from it."
    yield Panel("The most telling shapes", text, draw=draw_shapes, height=2.1 * height)
    if best.filter(pl.col("sparsity") > 0).height:
        yield Panel(
            "What absence adds", "One pair of points for each code.", draw=draw_gains, height=2.8
        )
