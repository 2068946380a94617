"""The style of all plots, their conversion to inline SVG, and the plot of intervals."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullLocator

BLUE = "#1f5fa8"
GREY = "#98a2ad"
PAGE_WIDTH = 9  # In inches.
_LINE_COLOURS = [BLUE, "#d1762b", "#2e8b6b", "#8a5bb0", "#b8433f", "#555555"]
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ehrscale",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.prop_cycle": f"cycler(color={_LINE_COLOURS})",
    "xtick.color": "#55606b",
    "ytick.color": "#55606b",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "image.cmap": "Blues",
}


def svg(draw: Callable[[Figure], None], width: float = PAGE_WIDTH, height: float = 3.5) -> Markup:
    """Draw a plot in the report's style.

    Args:
        draw: Fills an empty figure.
        width: In inches.
        height: In inches.

    Returns:
        An `<svg>` element whose words stay text. The same plot always gives the same bytes.
    """
    file = io.StringIO()
    # Matplotlib warns of glyphs that its fonts lack, but it is the browser that draws the text.
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure((width, height), layout="constrained")
        draw(figure)
        no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(file, format="svg", metadata=no_metadata)
    document = file.getvalue()
    element = document[document.index("<svg") :]
    # HTML needs no namespaces, and without them the page holds no URL.
    return Markup(re.sub(r' xmlns(:xlink)?="[^"]*"', "", element, count=2))


def forest_plot(
    estimates: Mapping[str, tuple[float, float, float]], label: str, *, are_ratios: bool = False
) -> Markup:
    """Plot a value and its interval on each line.

    Args:
        estimates: The value, low end and high end, by each line's name, from the top down.
        label: The title of the axis.
        are_ratios: Use a log scale, on which a half lies as far from 1 as a double.

    Returns:
        An `<svg>` element.
    """
    names, line_height = wrapped(estimates, 60)
    values, lows, highs = np.array(list(estimates.values())).T
    lines = range(len(estimates))

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        if are_ratios:
            tick_base = 2 if highs.max() < 200 * lows.min() else 10
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(tick_base))
            axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
            axes.xaxis.set_minor_locator(NullLocator())
            axes.axvline(1, linestyle=":", color=GREY)
        axes.hlines(lines, lows, highs, color=BLUE)
        axes.plot(values, lines, "o", color=BLUE)
        axes.set_yticks(lines, names)
        axes.set(xlabel=label, ylim=(len(lines) - 0.5, -0.5))
        axes.grid(axis="x", color="#e6eaee")

    return svg(draw, height=0.8 + (line_height + 0.04) * len(lines))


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
