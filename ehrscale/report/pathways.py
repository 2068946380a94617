"""Which events matter and when, by an autoencoder, and the relative risks that check it."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ehrscale.kernels.jit import Array
from ehrscale.query.model import Model
from ehrscale.report.content import Item
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.figures import svg, wrapped
from ehrscale.report.relative_risks import relative_risk_item
from ehrscale.report.support import Support

_MAX_CODES = 20
_MAX_TICKS = 6
_TITLE = "Which events matter, and when"
_DESCRIPTION = pl.coalesce("description", "code")
# Codes that share a description are told apart by their block and code.
_WORDS = (
    pl.when(pl.struct("block", "code").n_unique().over(_DESCRIPTION) > 1)
    .then(pl.format("{}/{}", "block", "code"))
    .otherwise(_DESCRIPTION)
)
# The columns of an explanation that are means over training subjects, or come from such means.
_MEANS = pl.selectors.float() - pl.selectors.by_name("prevalence")


def pathway_items(model: Model, support: Support) -> Iterator[Item]:
    """Show an autoencoder's explanation.

    Args:
        model: An autoencoder that was trained and evaluated in this version.
        support: A cell is shown only if enough subjects with each outcome fill it.

    Yields:
        Heat maps by code and time, and then the relative risks of the earlier and last windows.
    """
    common = support.common_columns(support.common_columns(model.columns, label=True), label=False)
    is_common = pl.col("name").is_in(common["name"].implode())
    cells = model.explanation().with_columns(pl.when(is_common).then(_MEANS), words=_WORDS)
    yield from _heat_map_items(cells)

    risks = model.relative_risks().filter("stands_out").with_columns(words=_WORDS)
    last_window = _far_edge(cells["window"][0])
    periods = {
        "recurrent": f"before the last {last_window}",
        "last window": f"in the last {last_window}",
    }
    for period, when in periods.items():
        factors = risks.filter(period=period)
        if not factors.is_empty():
            yield relative_risk_item(
                f"Relative risks: {when}", factors, Disclosure(support.min_count)
            )


def _heat_map_items(cells: pl.DataFrame) -> Iterator[Item]:
    codes = _leading_codes(cells)
    if codes.is_empty():
        yield Item(_TITLE, "No code, at any time, differs between the outcomes beyond chance.")
        return
    labels, line_height = wrapped(codes["words"])
    codes = codes.with_columns(words=pl.Series(labels))
    text = (
        "In training, red was recorded more before the outcome than otherwise, and blue less. "
        "Cells that do not stand out from chance are blank, and those that few subjects fill grey."
    )
    plot = svg(partial(_draw_contrast, codes), height=1.2 + line_height * len(codes))
    yield Item(_TITLE, text, figures=(plot,))
    text = "For the same codes, in training. Each code's counts are scaled to lie from 0 to 1."
    plot = svg(partial(_draw_means, codes), height=2 + 2 * line_height * len(codes))
    yield Item("Mean input and reconstruction", text, figures=(plot,))


def _leading_codes(cells: pl.DataFrame) -> pl.DataFrame:
    """Give a row for each code whose contrast stands out most, with its windows' cells as lists."""
    # A product keeps the nulls of hidden cells, and turns a contrast within chance into zero.
    contrast = pl.col("contrast") * pl.col("stands_out")
    return (
        cells.with_columns(contrast)
        .group_by("block", "code", maintain_order=True)
        .agg(_MEANS, "window", words=pl.first("words"), peak=pl.col("contrast").abs().max())
        .filter(pl.col("peak") > 0)
        .sort("peak", descending=True, maintain_order=True)
        .head(_MAX_CODES)
    )


def _draw_contrast(codes: pl.DataFrame, figure: Figure) -> None:
    limit = float(np.nanmax(np.abs(_as_grid(codes["contrast"])))) or 1
    _draw_heat_map(figure.subplots(), codes, "contrast", "RdBu_r", -limit, limit)


def _draw_means(codes: pl.DataFrame, figure: Figure) -> None:
    grid_of_axes = figure.subplots(2, 2, sharex=True, sharey=True)
    for row, (outcome, with_or_without) in enumerate(
        [("positive", "with"), ("negative", "without")]
    ):
        for column, quantity in enumerate(["input", "reconstruction"]):
            # Both outcomes share one scale of colours, so that they can be compared.
            both = _as_grid(
                pl.concat([codes[f"{quantity}_positive"], codes[f"{quantity}_negative"]])
            )
            axes = grid_of_axes[row, column]
            low, high = np.nanmin(both), np.nanmax(both)
            _draw_heat_map(axes, codes, f"{quantity}_{outcome}", "Blues", low, high)
            axes.set_title(f"{quantity.capitalize()}, {with_or_without} it")
            axes.label_outer()


def _draw_heat_map(
    axes: Axes, codes: pl.DataFrame, column: str, colours: str, low: float, high: float
) -> None:
    edges = [_far_edge(window) for window in codes["window"][0]]
    tick_step = math.ceil(len(edges) / _MAX_TICKS)
    mesh = axes.pcolormesh(_as_grid(codes[column]), cmap=colours, vmin=low, vmax=high)
    axes.figure.colorbar(mesh, ax=axes)
    axes.set_yticks(np.arange(len(codes)) + 0.5, codes["words"].to_list(), fontsize=8.5)
    axes.set_xticks(np.arange(1, len(edges) + 1)[::-tick_step], edges[::-tick_step], fontsize=8.5)
    axes.set(xlabel="Before the prediction", xlim=(len(edges), 0), ylim=(len(codes), 0))
    axes.set_facecolor("#d9dde1")  # This grey shows through the hidden cells.


def _far_edge(window: str) -> str:
    """Take `60d` from `30d-60d`."""
    return window.partition("-")[2]


def _as_grid(lists: pl.Series) -> Array:
    return np.array(lists.to_list(), np.float64)
