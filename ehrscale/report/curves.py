"""ROC, precision-recall and calibration plots, too coarse for a patient to be read off them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from ehrscale.kernels.jit import Array
from ehrscale.report.figures import GREY, svg, wrapped

_MAX_POINTS = 100
_SENSITIVITY = "Cases caught (sensitivity)"


@dataclass(frozen=True)
class ScoreCurve:
    """The predictions behind one line of each plot.

    Attributes:
        is_case: Whether each row has the outcome.
        scores: Higher for rows that are thought more likely to have it.
        subjects: A small number for each row's subject.
        are_risks: Whether the scores are probabilities. Only those have a calibration.
    """

    is_case: Array
    scores: Array
    subjects: Array
    are_risks: bool

    @classmethod
    def of(cls, rows: pl.DataFrame, scores: Array, *, are_risks: bool) -> ScoreCurve:
        """Pair rows with their scores.

        Args:
            rows: `subject_id` and `label`, with both outcomes among them.
            scores: One for each row.
            are_risks: Whether the scores are probabilities.

        Returns:
            Their curve.
        """
        subjects = rows["subject_id"].rank("dense").to_numpy()
        return cls(rows["label"].to_numpy(), scores, subjects, are_risks)


def performance_plots(curves: Mapping[str, ScoreCurve], min_count: int) -> tuple[Markup, ...]:
    """Plot how well some scores rank rows, and how well they are calibrated.

    Args:
        curves: By name. The outcome's rate in the first is drawn as chance.
        min_count: About the fewest rows in a step of a curve, and the fewest subjects with
            each outcome in a point of the calibration plot.

    Returns:
        The ROC, precision-recall and calibration plots, as `<svg>` elements.
    """
    plots = (_draw_roc, _draw_precision_recall, _draw_calibration)
    return tuple(svg(partial(draw, curves, min_count), 3.2, 3.25) for draw in plots)


def _draw_roc(curves: Mapping[str, ScoreCurve], min_count: int, figure: Figure) -> None:
    axes = _unit_square(figure, "ROC curve", "Others flagged (1 - specificity)", _SENSITIVITY)
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    for name, curve in curves.items():
        caught, flagged = _counts_by_threshold(curve, min_count)
        false_positive_rate = (flagged - caught) / (~curve.is_case).sum()
        sensitivity = caught / curve.is_case.sum()
        (label,), _ = wrapped([name], 26)
        # Without the space, the legend would skip a name that starts with an underscore.
        axes.plot([0, *false_positive_rate], [0, *sensitivity], label=f" {label}")
    if len(curves) > 1:
        axes.legend(loc="lower right")


def _draw_precision_recall(
    curves: Mapping[str, ScoreCurve], min_count: int, figure: Figure
) -> None:
    axes = _unit_square(figure, "Precision-recall curve", _SENSITIVITY, "Flags that are right")
    first_curve = next(iter(curves.values()))
    axes.axhline(first_curve.is_case.mean(), linestyle=":", color=GREY)
    for curve in curves.values():
        caught, flagged = _counts_by_threshold(curve, min_count)
        axes.plot(caught / curve.is_case.sum(), caught / flagged)


def _draw_calibration(curves: Mapping[str, ScoreCurve], min_count: int, figure: Figure) -> None:
    axes = _unit_square(figure, "Calibration", "Predicted risk", "Observed rate")
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    highest = 0.05
    for curve in curves.values():
        # Scores that are no risks get an empty line, which keeps the colours alike in all plots.
        groups = _risk_groups(curve, min_count) if curve.are_risks else []
        points = [_calibration_point(curve, group) for group in groups]
        predicted, observed, margins = np.reshape(points, (-1, 3)).T
        axes.errorbar(predicted, observed, margins, marker="o", markersize=3.5, elinewidth=0.8)
        highest = max([highest, *predicted, *(observed + margins)])
    limits = (0, min(1.08 * highest, 1))
    axes.set(xlim=limits, ylim=limits)


def _unit_square(figure: Figure, title: str, x_label: str, y_label: str) -> Axes:
    axes = figure.subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label, xlim=(0, 1), ylim=(0, 1.01))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}%"))
    return axes


def _counts_by_threshold(curve: ScoreCurve, min_count: int) -> tuple[Array, Array]:
    """Count the cases caught and the rows flagged, as the threshold falls in even steps of rows."""
    row_count = len(curve.scores)
    order = np.argsort(-curve.scores, kind="stable")
    # A threshold cannot part rows with equal scores, so each step moves on to the end of its tie.
    tie_ends = np.flatnonzero(np.diff(curve.scores[order], append=np.inf)) + 1
    point_count = max(min(_MAX_POINTS, row_count // min_count), 1)
    even_steps = np.floor(np.linspace(0, row_count, point_count + 1)[1:])
    flagged = np.unique(tie_ends[np.searchsorted(tie_ends, even_steps)])
    return curve.is_case[order].cumsum()[flagged - 1], flagged


def _risk_groups(curve: ScoreCurve, min_count: int) -> list[Array]:
    """Group the rows into tenths by risk, joined until each has enough subjects of each outcome."""
    groups: list[Array] = []
    pending = np.empty(0, np.intp)
    for tenth in np.array_split(np.argsort(curve.scores, kind="stable"), 10):
        pending = np.append(pending, tenth)
        is_case = curve.is_case[pending]
        by_outcome = (pending[is_case], pending[~is_case])
        if all(len(np.unique(curve.subjects[rows])) >= min_count for rows in by_outcome):
            groups.append(pending)
            pending = np.empty(0, np.intp)
    if groups:
        groups[-1] = np.append(groups[-1], pending)
    return groups


def _calibration_point(curve: ScoreCurve, rows: Array) -> tuple[float, float, float]:
    """Give some rows' mean risk, their observed rate, and half the width of its 95% interval."""
    rate = curve.is_case[rows].mean()
    # A subject's rows are alike, so their errors are added before they are squared.
    errors = np.bincount(curve.subjects[rows], curve.is_case[rows] - rate)
    half_width = 1.96 * float(np.linalg.norm(errors)) / len(rows)
    return curve.scores[rows].mean(), rate, half_width
