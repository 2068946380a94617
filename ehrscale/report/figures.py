"""Plots, as inline SVG whose words stay text."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import polars as pl
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, FuncFormatter, LogLocator, NullLocator

from ehrscale.features.panels import wrapped
from ehrscale.kernels.jit import Array
from ehrscale.studies.results import Tests

BLUE, GREY = "#1f5fa8", "#98a2ad"
_LINES = [BLUE, "#d1762b", "#2e8b6b", "#8a5bb0", "#b8433f", "#555555"]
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
    "axes.prop_cycle": f"cycler(color={_LINES})",
    "xtick.color": "#55606b",
    "ytick.color": "#55606b",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "image.cmap": "Blues",
}
_POINTS = 100


class Curve(NamedTuple):
    positive: Array
    scores: Array
    subjects: Array  # A number for each row's subject.
    are_risks: bool

    @classmethod
    def of(cls, rows: pl.DataFrame, scores: Array, are_risks: bool) -> "Curve":
        subjects = rows["subject_id"].rank("dense").to_numpy()
        return cls(rows["label"].to_numpy(), scores, subjects, are_risks)


def svg(draw: Callable[[Figure], None], width: float = 9, height: float = 3.5) -> Markup:
    with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # Of missing glyphs.
        figure, file = Figure((width, height), layout="constrained"), io.StringIO()
        draw(figure)
        figure.savefig(
            file, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    text = file.getvalue()
    return Markup(re.sub(r' xmlns(:xlink)?="[^"]*"', "", text[text.index("<svg") :], count=2))


def performance(curves: Mapping[str, Curve], least: int) -> tuple[Markup, ...]:
    """ROC, precision-recall and calibration. A step of a curve is about `least` rows or more."""

    def roc(figure: Figure) -> None:
        axes = _square(
            figure, "ROC curve", "Others flagged (1 - specificity)", "Cases caught (sensitivity)"
        )
        axes.plot([0, 1], [0, 1], ":", color=GREY)
        for name, (positive, scores, *_) in curves.items():
            hits, flagged = _steps(positive, scores, least)
            others = (flagged - hits) / (~positive).sum()
            axes.plot(
                [0, *others], [0, *hits / positive.sum()], label=f" {wrapped([name], 26)[0][0]}"
            )
        if len(curves) > 1:
            axes.legend(loc="lower right")

    def precision(figure: Figure) -> None:
        axes = _square(
            figure, "Precision-recall curve", "Cases caught (sensitivity)", "Flags that are right"
        )
        axes.axhline(next(iter(curves.values())).positive.mean(), linestyle=":", color=GREY)
        for positive, scores, *_ in curves.values():
            hits, flagged = _steps(positive, scores, least)
            axes.plot(hits / positive.sum(), hits / flagged)

    def calibration(figure: Figure) -> None:
        axes, top = _square(figure, "Calibration", "Predicted risk", "Observed rate"), 0.05
        axes.plot([0, 1], [0, 1], ":", color=GREY)
        for curve in curves.values():
            groups = list(_risk_groups(curve, least)) if curve.are_risks else []
            predicted, observed, errors = np.reshape(groups, (-1, 3)).T
            axes.errorbar(predicted, observed, errors, marker="o", markersize=3.5, elinewidth=0.8)
            top = max([top, *predicted, *(observed + errors)])
        axes.set(xlim=(0, min(1.08 * top, 1)), ylim=(0, min(1.08 * top, 1)))

    return tuple(svg(draw, 3.2, 3.25) for draw in (roc, precision, calibration))


def intervals(
    rows: Mapping[str, tuple[float, float, float]], label: str, are_ratios: bool = False
) -> Markup:
    """A value and its interval on each line."""
    labels, height = wrapped(rows, 60)

    def draw(figure: Figure) -> None:
        axes, (value, low, high) = figure.subplots(), np.array(list(rows.values())).T
        if are_ratios:  # So that a half lies as far from 1 as a double.
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(2 if high.max() < 200 * low.min() else 10))
            axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
            axes.xaxis.set_minor_locator(NullLocator())
            axes.axvline(1, linestyle=":", color=GREY)
        axes.hlines(range(len(rows)), low, high, color=BLUE)
        axes.plot(value, range(len(rows)), "o", color=BLUE)
        axes.set_yticks(range(len(rows)), labels)
        axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
        axes.grid(axis="x", color="#e6eaee")

    return svg(draw, 9, 0.8 + (height + 0.04) * len(rows))


def rank_diagram(tests: Tests) -> Markup:
    """Demšar's diagram: mean ranks, with a bar over each run that cannot be told apart."""
    names, ranks = list(tests.ranks), list(tests.ranks.values())
    reach = [
        max(
            j
            for j in range(i, len(names))
            if not any(tests.differ(a, b) for a in names[i : j + 1] for b in names[i : j + 1])
        )
        for i in range(len(names))
    ]
    runs = [(i, j) for i, j in enumerate(reach) if j > max([i, *reach[:i]])]
    labels, height = wrapped((f"{name} ({rank:.2f})" for name, rank in tests.ranks.items()), 40)
    half, top = (len(names) + 1) // 2, 0.5 * len(runs) + 1

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.spines[["left", "bottom"]].set_visible(False)
        axes.spines["top"].set_visible(True)
        axes.xaxis.tick_top()
        axes.set(
            yticks=[],
            xticks=range(1, len(names) + 1),
            xlim=(0.9, len(names) + 0.1),
            ylim=(top + half - 0.5, 0),
        )
        for place, rank in enumerate(ranks):
            is_left = place < half
            depth, end = (
                top + (place if is_left else len(names) - 1 - place),
                0.9 if is_left else len(names) + 0.1,
            )
            axes.plot([rank, rank, end], [0, depth, depth], color=GREY, linewidth=1)
            axes.text(
                end,
                depth,
                f" {labels[place]} ",
                ha="right" if is_left else "left",
                va="center",
            )
        for place, (first, last) in enumerate(runs):
            ends = [ranks[first] - 0.03, ranks[last] + 0.03]
            axes.plot(ends, [0.5 * place + 0.5] * 2, color=BLUE, linewidth=3.5)

    return svg(draw, 9, 0.5 + (height + 0.04) * (top + half))


def _square(figure: Figure, title: str, across: str, up: str) -> Any:
    axes = figure.subplots()
    axes.set(title=title, xlabel=across, ylabel=up, xlim=(0, 1), ylim=(0, 1.01))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}%"))
    return axes


def _steps(positive: Array, scores: Array, least: int) -> tuple[Array, Array]:
    """The cases and the rows that are flagged, as the threshold falls."""
    order = np.argsort(-scores, kind="stable")
    ends = np.flatnonzero(np.diff(scores[order], append=np.inf)) + 1
    wanted = np.linspace(0, len(scores), max(min(_POINTS, len(scores) // least), 1) + 1)[1:]
    flagged = np.unique(ends[np.searchsorted(ends, np.floor(wanted))])
    return positive[order].cumsum()[flagged - 1], flagged


def _risk_groups(curve: Curve, least: int) -> Iterator[tuple[float, float, float]]:
    """Tenths by risk, joined until each has enough subjects with each outcome."""
    positive, risks, subjects, _ = curve
    groups, waiting = list[Array](), np.empty(0, np.intp)
    for tenth in np.array_split(np.argsort(risks, kind="stable"), 10):
        waiting = np.append(waiting, tenth)
        sides = waiting[positive[waiting]], waiting[~positive[waiting]]
        if all(len(np.unique(subjects[side])) >= least for side in sides):
            groups, waiting = [*groups, waiting], waiting[:0]
    for group in [*groups[:-1], *(np.append(last, waiting) for last in groups[-1:])]:
        rate = positive[group].mean()
        # A subject's rows are alike, so their errors are added before they are squared.
        errors = np.bincount(subjects[group], positive[group] - rate)
        yield risks[group].mean(), rate, 1.96 * np.sqrt(errors @ errors) / len(group)
