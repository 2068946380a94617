"""A heat map of weights by code and time."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from ehrscale.features.panels import Panel
from ehrscale.kernels.jit import Array
from ehrscale.report.figures import wrapped

_CODES_SHOWN = 20
_MOST_TICKS = 15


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

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        figure.colorbar(axes.pcolormesh(weights[shown], vmin=0), label="Weight")
        axes.set_yticks(np.arange(len(shown)) + 0.5, labels)
        axes.set_xticks(np.arange(len(edges))[::tick_step] + 0.5, edges[::tick_step])
        axes.set(xlabel="Before the prediction, up to", xlim=(len(edges), 0), ylim=(len(shown), 0))

    return Panel("Weights by code and time", text, draw=draw, height=1.2 + row_height * len(shown))
