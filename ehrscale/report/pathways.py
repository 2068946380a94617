"""Which events matter and when, by an autoencoder, and the relative risks that check it."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ehrscale.query.model import Model
from ehrscale.report import figures
from ehrscale.report.content import Bar, Item, Table
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.support import Support

_CODES, _FACTORS, _TICKS = 20, 15, 6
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
    cells = model.explanation().with_columns(pl.col("contrast") - pl.median("contrast"))
    cells = cells.with_columns(pl.when(is_shown).then(means), words=_WORDS)
    by_code = cells.group_by("block", "code", maintain_order=True).agg(
        means, "window", words=pl.first("words"), peak=pl.max("contrast")
    )
    top = by_code.drop_nulls("peak").sort("peak", descending=True, maintain_order=True).head(_CODES)
    if len(top):
        text = (
            "Red marks what the autoencoder expects more in those with the outcome than in the "
            "others, beyond the median cell. Blue may also be a common code that it has not "
            "learned. Cells that few subjects of either class fill are grey."
        )
        drawn = figures.svg(partial(_contrast, top), 9, 1.2 + 0.22 * len(top))
        yield Item("Which events matter, and when", text, figures=(drawn,))
        text = "For the same codes, in training. Each code's counts are scaled to lie from 0 to 1."
        drawn = figures.svg(partial(_means, top), 9, 2 + 0.36 * len(top))
        yield Item("Mean input and reconstruction", text, figures=(drawn,))
    risks = model.relative_risks().with_columns(words=_WORDS)
    last = cells["window"][0].partition("-")[2]
    periods = {"recurrent": f"before the last {last}", "last window": f"in the last {last}"}
    for period, when in periods.items():
        yield from risk_items(
            f"Relative risks: {when}", risks.filter(period=period), Disclosure(support.least)
        )


def risk_items(title: str, risks: pl.DataFrame, rules: Disclosure) -> Iterator[Item]:
    """A forest plot, of factors that have their `words`."""
    small = [
        rules.is_small(a, exposed - a, c, others - c, exposed, others)
        for a, exposed, c, others in risks[
            "exposed_cases", "exposed", "other_cases", "others"
        ].rows()
    ]
    withheld = (
        f"Of the leading factors, {sum(small[:_FACTORS])} rest on small counts and are left out."
    )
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
        "The outcome's rate among held-out subjects who are above the mean, over that among the "
        "rest, by the lower end of its 95% interval. Of many tried, some exclude 1 by chance. "
    ) + withheld * any(small[:_FACTORS])
    header = ["Factor", "Above", "Subjects", "Relative risk"]
    by_line = {f"{number}. {words}": own for number, (words, own) in enumerate(ends, 1)}
    drawn = figures.intervals(by_line, "Relative risk", neutral=1)
    yield Item(title, text, Table(header, rows), (drawn,))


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
    axes.set_yticks(np.arange(len(top)) + 0.5, top["words"].str.head(45).to_list(), fontsize=8.5)
    axes.set_xticks(np.arange(1, len(edges) + 1)[::-every], edges[::-every], fontsize=8.5)
    axes.set(xlabel="Before the prediction", xlim=(len(edges), 0), ylim=(len(top), 0))
    axes.set_facecolor("#d9dde1")


def _grid(lists: pl.Series) -> np.ndarray:
    return np.array(lists.to_list(), np.float64)
