"""Which events matter and when, by an autoencoder, and the relative risks that check it."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ehrscale.features.panels import wrapped
from ehrscale.query.model import Model
from ehrscale.report import figures
from ehrscale.report.content import Bar, Item, ReportTable
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.support import Support

_CODES, _FACTORS, _TICKS = 20, 15, 6
_TITLE = "Which events matter, and when"
_PLAIN = pl.coalesce("description", "code")
# Two blocks or codes may share their words.
_WORDS = (
    pl.when(pl.struct("block", "code").n_unique().over(_PLAIN) > 1)
    .then(pl.format("{}/{}", "block", "code"))
    .otherwise(_PLAIN)
)


def pathways(model: Model, support: Support) -> Iterator[Item]:
    common = support.common(support.common(model.columns, label=True), label=False)
    is_shown = pl.col("name").is_in(common["name"].implode())
    means = pl.selectors.float() - pl.selectors.by_name("prevalence")
    cells = model.explanation().with_columns(pl.when(is_shown).then(means), words=_WORDS)
    if cells["stands_out"].has_nulls():
        text = "The report of the version that was fitted has this, since it has the training rows."
        yield Item(_TITLE, text)
    else:
        yield from _maps(cells.with_columns(pl.col("contrast") * pl.col("stands_out")), means)
    risks = model.relative_risks().with_columns(words=_WORDS)
    if not cells["stands_out"].has_nulls():
        risks = risks.filter("stands_out")
    last = cells["window"][0].partition("-")[2]
    periods = {"recurrent": f"before the last {last}", "last window": f"in the last {last}"}
    for period, when in periods.items():
        if len(own := risks.filter(period=period)):
            yield from risk_items(f"Relative risks: {when}", own, Disclosure(support.least))


def _maps(cells: pl.DataFrame, means: pl.Expr) -> Iterator[Item]:
    by_code = cells.group_by("block", "code", maintain_order=True).agg(
        means, "window", words=pl.first("words"), peak=pl.col("contrast").abs().max()
    )
    top = by_code.filter(pl.col("peak") > 0).sort("peak", descending=True, maintain_order=True)
    if (top := top.head(_CODES)).is_empty():
        yield Item(_TITLE, "No code, at any time, differs between the outcomes beyond chance.")
        return
    labels, height = wrapped(top["words"])
    top = top.with_columns(words=pl.Series(labels))
    text = (
        "In training, red was recorded more before the outcome than otherwise, and blue less. "
        "Cells that do not stand out from chance are blank, and those that few subjects fill grey."
    )
    drawn = figures.svg(partial(_contrast, top), 9, 1.2 + height * len(top))
    yield Item(_TITLE, text, figures=(drawn,))
    text = "For the same codes, in training. Each code's counts are scaled to lie from 0 to 1."
    drawn = figures.svg(partial(_means, top), 9, 2 + 2 * height * len(top))
    yield Item("Mean input and reconstruction", text, figures=(drawn,))


def risk_items(title: str, risks: pl.DataFrame, rules: Disclosure) -> Iterator[Item]:
    """A forest plot, of factors that have their `words`."""
    small = [rules.is_small(subjects) for subjects in risks["fewest_subjects"]]
    withheld = f"Leading factors left out for their small counts: {sum(small[:_FACTORS])}."
    shown = (
        risks.filter(~pl.Series(small, dtype=pl.Boolean))
        .drop_nulls("relative_risk")
        .head(_FACTORS)
        .to_dicts()
    )
    if not shown:
        yield Item(title, withheld)
        return
    ends = [(risk["words"], (risk["relative_risk"], risk["low"], risk["high"])) for risk in shown]
    rows: list[list[str | Bar]] = [
        [
            words,
            f"{risk['above']:.3g}",
            f"{risk['exposed']:,}",
            "{:.2f} ({:.2f} to {:.2f})".format(*own),
        ]
        for risk, (words, own) in zip(shown, ends, strict=True)
    ]
    text = (
        "These were chosen in training, and are checked here in all held-out predictions: the "
        "outcome's rate where a factor is above its mean, over the rate where it is at or below "
        "it. Predictions with no value are left out, and nothing is adjusted for. The 95% "
        "intervals allow for subjects with several predictions. "
    ) + withheld * any(small[:_FACTORS])
    header = ["Factor", "Above", "Predictions above", "Relative risk"]
    by_line = {f"{number}. {words}": own for number, (words, own) in enumerate(ends, 1)}
    drawn = figures.intervals(by_line, "Relative risk", are_ratios=True)
    yield Item(title, text, ReportTable(header, rows), (drawn,))


def _contrast(top: pl.DataFrame, figure: Figure) -> None:
    reach = float(np.nanmax(np.abs(_grid(top["contrast"])))) or 1
    _heat(figure.subplots(), top, "contrast", "RdBu_r", (-reach, reach))


def _means(top: pl.DataFrame, figure: Figure) -> None:
    rows = figure.subplots(2, 2, sharex=True, sharey=True)
    for row, (label, who) in zip(
        rows, {"positive": "with", "negative": "without"}.items(), strict=True
    ):
        for axes, what in zip(row, ("input", "reconstruction"), strict=True):
            both = _grid(pl.concat([top[f"{what}_positive"], top[f"{what}_negative"]]))
            _heat(axes, top, f"{what}_{label}", "Blues", (np.nanmin(both), np.nanmax(both)))
            axes.set_title(f"{what.capitalize()}, {who} it")
            axes.label_outer()


def _heat(axes: Axes, top: pl.DataFrame, column: str, colours: str, ends: Sequence[float]) -> None:
    edges = [window.partition("-")[2] for window in top["window"][0]]
    every = -(-len(edges) // _TICKS)
    mesh = axes.pcolormesh(_grid(top[column]), cmap=colours, vmin=ends[0], vmax=ends[1])
    axes.figure.colorbar(mesh, ax=axes)
    axes.set_yticks(np.arange(len(top)) + 0.5, top["words"].to_list(), fontsize=8.5)
    axes.set_xticks(np.arange(1, len(edges) + 1)[::-every], edges[::-every], fontsize=8.5)
    axes.set(xlabel="Before the prediction", xlim=(len(edges), 0), ylim=(len(top), 0))
    axes.set_facecolor("#d9dde1")


def _grid(lists: pl.Series) -> np.ndarray:
    return np.array(lists.to_list(), np.float64)
