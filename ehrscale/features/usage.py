"""Counting how many training rows see each code, and fill each column, as cells are written."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core.cells import PackedCells
from ehrscale.features.base import Family
from ehrscale.kernels.cells import EMPTY, ONE, count_usage
from ehrscale.kernels.jit import Array


@dataclass(frozen=True)
class Usage:
    """Counts of training rows. Those of different partitions add up in any order.

    Attributes:
        codes: Each `code`, with the number of `rows` that see it.
        cells: Each `code` and `window`, with a column for each measure: the rows that fill it.
    """

    codes: pl.DataFrame
    cells: pl.DataFrame

    @staticmethod
    def merge(usages: Sequence[Usage]) -> Usage:
        """Add up counts.

        Args:
            usages: Those of different rows.

        Returns:
            Their sum, in which each code and window stands once, unless its counts are 0.
        """
        codes = pl.concat(usage.codes for usage in usages).group_by("code").sum()
        cells = pl.concat(usage.cells for usage in usages).group_by("code", "window").sum()
        is_filled = pl.any_horizontal(pl.exclude("code", "window") != 0)
        return Usage(codes.filter(pl.col("rows") != 0), cells.filter(is_filled))

    def tables(self) -> dict[str, pl.DataFrame]:
        """Give the counts as they are stored. `Usage(**tables)` gives them back.

        Returns:
            Both tables by name, sorted.
        """
        return {"codes": self.codes.sort("code"), "cells": self.cells.sort("code", "window")}


class UsageCounter:
    """Counts the usage of some cells, batch by batch.

    Args:
        family: The family that gives the cells.
    """

    def __init__(self, family: Family) -> None:
        self._measures = [measure.name for measure in family.measures]
        no_names = pl.Series(dtype=pl.String).to_arrow()
        # An empty tally gives `usage` its columns where no cell comes.
        self._tally = _CodeCounts.of(no_names, no_names, np.zeros(len(self._measures), np.int8))
        self._finished: list[Usage] = []

    def add(self, cells: PackedCells, weights: Array) -> None:
        """Count a batch.

        Args:
            cells: The batch.
            weights: What each of its rows counts as. -1 takes back a row that was counted before.
        """
        if not (
            self._tally.codes.equals(cells.codes) and self._tally.windows.equals(cells.windows)
        ):
            self._finished.append(self._tally.usage(self._measures))
            self._tally = _CodeCounts.of(cells.codes, cells.windows, cells.of_single)
        weights = np.require(weights, np.int32, ["C", "W"])
        count_usage(
            cells.full, cells.single, weights, self._tally.rows_by_code, self._tally.changes
        )

    def counting(self, batches: Iterable[PackedCells], weights: Array) -> Iterator[PackedCells]:
        """Count batches on their way to somewhere else.

        Args:
            batches: Those of consecutive rows.
            weights: What each of all those rows counts as.

        Yields:
            The same batches.
        """
        for cells in batches:
            self.add(cells, weights[: len(cells)])
            weights = weights[len(cells) :]
            yield cells

    def usage(self) -> Usage:
        """Sum up what has been counted.

        Returns:
            The counts, in which a code may stand more than once.
        """
        usages = [*self._finished, self._tally.usage(self._measures)]
        return Usage(
            pl.concat(each.codes for each in usages), pl.concat(each.cells for each in usages)
        )


@dataclass(frozen=True)
class _CodeCounts:
    """The counts of batches that number their codes and windows alike, as nearly all do."""

    codes: pa.Array
    windows: pa.Array
    of_single: Array
    rows_by_code: Array
    changes: Array  # As `count_usage` describes them.

    @classmethod
    def of(cls, codes: pa.Array, windows: pa.Array, of_single: Array) -> _CodeCounts:
        changes = np.zeros((len(codes), len(windows) + 1, len(of_single) + 2), np.int32)
        return cls(codes, windows, of_single, np.zeros(len(codes), np.int64), changes)

    def usage(self, measures: Sequence[str]) -> Usage:
        codes, windows = pl.Series(self.codes), pl.Series(self.windows)
        seen = np.flatnonzero(self.changes.any(axis=(1, 2)))
        counts = self.changes[seen, :-1].cumsum(axis=1, dtype=np.int64)
        code, window = np.nonzero(counts.any(axis=2))
        with_value, without_value, *by_measure = counts[code, window].T
        cells = {"code": codes.gather(seen[code]), "window": windows.gather(window)}
        for name, rule, filled in zip(measures, self.of_single, by_measure, strict=True):
            singles = with_value * (rule != EMPTY) + without_value * (rule == ONE)
            cells[name] = pl.Series(filled + singles)
        by_code = pl.DataFrame({"code": codes, "rows": self.rows_by_code})
        return Usage(by_code.filter(self.rows_by_code != 0), pl.DataFrame(cells))
