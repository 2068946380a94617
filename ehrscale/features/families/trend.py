"""Structural trends (Morid et al. 2020): the shape that fits each window, and their means."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import polars as pl
from pydantic import Field

from ehrscale.core import durations
from ehrscale.core.cells import ENTRIES_PER_BATCH, Cells
from ehrscale.core.spec import Duration, OneOrMore
from ehrscale.features.base import Measure, State
from ehrscale.features.families.series import OfSeries
from ehrscale.features.families.steps import Stepped
from ehrscale.features.history import History
from ehrscale.features.panels import Panel, ReportedBlock
from ehrscale.kernels.trends import SHAPES, find_trends

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Shape = Literal["constant", "linear", "exponential", "sinusoidal", "triangular", "trapezoidal"]
_CODES_SHOWN = 20


class Trend(Stepped, OfSeries):
    """The shape that best fits each code's values, and its parameters."""

    kind: Literal["trend"] = "trend"
    lookback: Duration = "48h"
    step: Duration = "2h"
    trends: Annotated[OneOrMore[Literal["local", "global"]], Field(min_length=1)] = (
        "local",
        "global",
    )
    """A `local` trend fits one step's values, and the `global` one the steps' means."""
    shapes: OneOrMore[Shape] = ("constant", "linear", "exponential", "sinusoidal", "triangular")
    """These, and `trapezoidal`. The constant is always tried."""
    criterion: Literal["error", "bic"] = "error"
    """The least squared `error`, with ties to the simpler shape; or `bic`."""

    @property
    def window_names(self) -> Sequence[str]:
        return [
            *list(self.bins) * ("local" in self.trends),
            *["global"] * ("global" in self.trends),
        ]

    @property
    def measures(self) -> Sequence[Measure]:
        return [*(Measure(name, None, "values") for name in "abc"), Measure("shape", 0, "values")]

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        settings = (
            *(durations.microseconds(self.step), len(self.bins)),
            *("local" in self.trends, "global" in self.trends),
            *(np.isin(SHAPES, self.shapes), self.criterion == "bic"),
        )
        for found in self.series(history, most=ENTRIES_PER_BATCH):
            number, window, values = find_trends(found, *settings)
            row, code = found.row[number], found.code[number]
            yield Cells.of(row, code, values, history.codes, self.window_names, window)

    def in_words(self, column: Mapping[str, Any]) -> str:
        name, window = column["aggregation"], column["window"]
        what = "kind of shape" if name == "shape" else f"parameter {name} of its shape"
        when = f"over the last {self.lookback}" if window == "global" else f"{window} before"
        return f"{column['description'] or column['code']}: {what} {when}"

    def panels(self, block: ReportedBlock) -> Iterator[Panel]:
        window = self.window_names[-1 if "global" in self.trends else 0]
        shown = block.columns.filter(window=window, aggregation="shape")
        shown = shown.sort("prevalence", "code", descending=[True, False]).head(_CODES_SHOWN)
        if shown.is_empty():
            return
        names = shown["name"].to_list()
        indices = block.held_out(names).select(pl.selectors.by_name(names)).to_numpy().astype(int)
        counts = np.array([np.bincount(own, minlength=7)[1:] for own in indices.T])
        shares = (
            np.where(counts >= block.min_count, counts, 0) / counts.sum(axis=1).clip(1)[:, None]
        )

        def draw(figure: "Figure") -> None:
            axes, places = figure.subplots(), np.arange(len(shown))
            for number, (name, own) in enumerate(zip(SHAPES, shares.T, strict=True)):
                if own.any():
                    axes.barh(
                        places, 100 * own, left=100 * shares[:, :number].sum(axis=1), label=name
                    )
            axes.set_yticks(places, [block.in_words(code)[:45] for code in shown["code"]])
            axes.set(xlabel="Percent of series", xlim=(0, 100), ylim=(len(shown) - 0.5, -0.5))
            figure.legend(loc="outside upper center", ncols=6)

        if shares.any():
            text = f"In held-out rows, for the window '{window}'. Rare shapes are left blank."
            yield Panel("The shapes that fit", text, draw=draw, height=1.1 + 0.22 * len(shown))
