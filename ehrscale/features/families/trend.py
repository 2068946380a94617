"""Structural trends (Morid et al. 2020): the shape that fits each step, and the steps' means."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ehrscale.core import durations
from ehrscale.core.cells import ENTRIES_PER_BATCH, Cells
from ehrscale.core.spec import Duration, OneOrMore
from ehrscale.features.base import Measure, State
from ehrscale.features.families.series import OfSeries
from ehrscale.features.families.steps import Stepped
from ehrscale.features.history import History
from ehrscale.kernels.trends import SHAPES, find_trends

Shape = Literal["constant", "linear", "exponential", "sinusoidal", "triangular", "trapezoidal"]


class Trend(Stepped, OfSeries):
    """The shape that best fits each code's values, and its parameters."""

    kind: Literal["trend"] = "trend"
    lookback: Duration = "48h"
    step: Duration = "2h"
    trends: Annotated[OneOrMore[Literal["local", "global"]], Field(min_length=1)] = (
        "local",
        "global",
    )
    """Which trends are fitted. `local` fits a shape to the values within each step, and suits
    codes that are measured often. `global` fits one shape to the means of all the steps."""
    shapes: OneOrMore[Shape] = ("constant", "linear", "exponential", "sinusoidal", "triangular")
    """The shapes that are tried, of `constant`, `linear`, `exponential`, `sinusoidal`,
    `triangular` and `trapezoidal`. The constant is tried even if it is not listed."""
    criterion: Literal["error", "bic"] = "error"
    """How the best shape is chosen. `error` takes the least squared error, as in Morid et al.
    2020, so a noisy series is almost never linear. `bic` charges for parameters, and lets simple
    shapes win."""

    @property
    def window_names(self) -> Sequence[str]:
        names = list(self.bins) if "local" in self.trends else []
        if "global" in self.trends:
            names.append("global")
        return names

    @property
    def measures(self) -> Sequence[Measure]:
        parameters = [Measure(name, None, "values") for name in ("a", "b", "c")]
        return [*parameters, Measure("shape", 0, "values")]

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        step = durations.microseconds(self.step)
        allowed = np.isin(SHAPES, self.shapes)
        for series in self.series(history, most=ENTRIES_PER_BATCH):
            of_series, window, values = find_trends(
                series,
                step,
                steps=len(self.bins),
                local="local" in self.trends,
                whole="global" in self.trends,
                allowed=allowed,
                bic=self.criterion == "bic",
            )
            row, code = series.row[of_series], series.code[of_series]
            yield Cells.of(row, code, values, history.codes, self.window_names, window)
