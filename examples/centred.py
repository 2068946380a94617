"""A family that learns: each code's last value, less the mean of that code in training."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import polars as pl

from ehrscale.features import Cells, History, Measure, OfSeries, Sample, State, Training, Window


class Centred(OfSeries):
    kind: Literal["centred"] = "centred"
    lookback: Window = "all"

    @property
    def measures(self) -> list[Measure]:
        return [Measure("last")]

    def fit(self, training: Training) -> State:
        totals = training.reduce(self.totals, lambda each: pl.concat(each).group_by("code").sum())
        return {"means": totals.select("code", mean=pl.col("sum") / pl.col("count")).sort("code")}

    def totals(self, sample: Sample) -> pl.DataFrame:
        codes = sample.history.codes
        sums, counts = np.zeros((2, len(codes)))
        for series in self.series(sample.history):
            code = np.repeat(series.code, np.diff(series.edges))
            sums += np.bincount(code, series.value, len(codes))
            counts += np.bincount(code, minlength=len(codes))
        return pl.DataFrame({"code": codes, "sum": sums, "count": counts})

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        means = history.codes.replace_strict(*state["means"], default=None).to_numpy()
        for series in self.series(history):
            last = series.value[series.edges[1:] - 1] - means[series.code]
            yield Cells.of(series.row, series.code, last, history.codes, self.window_names)
