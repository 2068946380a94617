"""A feature family of your own: the largest rise and fall between successive values."""

from collections.abc import Iterator
from typing import Literal

import numba
import numpy as np

from ehrscale.features import Cells, History, Measure, OfSeries, State, Window


class Jumps(OfSeries):
    kind: Literal["jumps"] = "jumps"
    lookback: Window = "365d"

    @property
    def measures(self) -> list[Measure]:
        return [Measure("rise"), Measure("fall")]

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        for series in self.series(history):
            values = largest_steps(series.edges, series.value)
            yield Cells.of(series.row, series.code, values, history.codes, self.window_names)


@numba.njit(nogil=True)
def largest_steps(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    found = np.full((2, len(edges) - 1), np.nan)  # NaN is an empty cell.
    for number in range(len(edges) - 1):
        steps = np.diff(values[edges[number] : edges[number + 1]])
        if len(steps):
            found[0, number], found[1, number] = max(steps.max(), 0), max(-steps.min(), 0)
    return found
