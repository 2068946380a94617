"""Counting how many training rows see each code, and fill each column, as cells are written."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrscale.core.cells import Cells
from ehrscale.features.base import Family
from ehrscale.kernels.cells import count_codes, count_surplus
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
            Their sum, in which each code and window stands once.
        """
        return Usage(
            pl.concat(usage.codes for usage in usages).group_by("code").sum(),
            pl.concat(usage.cells for usage in usages).group_by("code", "window").sum(),
        )


@dataclass(frozen=True)
class _CodeCounts:
    """The counts of batches that number their codes and windows alike, as nearly all do."""

    codes: pl.Series
    windows: pl.Series
    rows_by_code: Array
    # By measure, code and window: how many more rows fill it than fill the measure before. Most
    # measures are filled together, so this takes far fewer writes than a count of each.
    surplus: Array


class UsageCounter:
    """Counts the usage of one partition's cells as they pass by.

    Args:
        family: The family that gives the cells.
        is_training: For each row of the partition, whether it counts.
    """

    def __init__(self, family: Family, is_training: Array) -> None:
        self._measures = [measure.name for measure in family.measures]
        self._is_training = is_training
        # An empty tally gives `usage` its columns where no cell comes.
        self._tallies = [self._new_tally(pl.Series(dtype=pl.String), pl.Series(dtype=pl.String))]

    def counting(self, batches: Iterable[Cells]) -> Iterator[Cells]:
        """Count batches on their way to somewhere else.

        Args:
            batches: The partition's cells.

        Yields:
            The same batches.
        """
        previous = None
        for cells in batches:
            if not previous or previous.codes != cells.codes or previous.windows != cells.windows:
                self._tallies.append(
                    self._new_tally(pl.Series(cells.codes), pl.Series(cells.windows))
                )
            self._add(cells, self._tallies[-1])
            previous = cells
            yield cells

    def count(self, batches: Iterable[Cells]) -> None:
        """Count batches that go nowhere else.

        Args:
            batches: The partition's cells.
        """
        for _ in self.counting(batches):
            pass

    def usage(self) -> Usage:
        """Sum up what has passed.

        Returns:
            The counts that are not 0.
        """
        by_code, by_cell = [], []
        for tally in self._tallies:
            seen = pl.DataFrame({"code": tally.codes, "rows": tally.rows_by_code})
            by_code.append(seen.filter(tally.rows_by_code > 0))
            code, window = np.nonzero(tally.surplus.any(axis=0))
            filled = tally.surplus[:, code, window].cumsum(axis=0, dtype=np.uint32)
            counts = dict(zip(self._measures, filled, strict=True))
            keys = {"code": tally.codes.gather(code), "window": tally.windows.gather(window)}
            by_cell.append(pl.DataFrame(keys | counts))
        return Usage(pl.concat(by_code), pl.concat(by_cell))

    def _add(self, cells: Cells, tally: _CodeCounts) -> None:
        count_codes(cells.row, cells.code, self._is_training, tally.rows_by_code)
        entries = cells.row, cells.code, cells.window
        measure_before = cells.values[0, :0]  # The first has none.
        for values, surplus in zip(cells.values, tally.surplus, strict=True):
            count_surplus(*entries, values, measure_before, self._is_training, surplus)
            measure_before = values

    def _new_tally(self, codes: pl.Series, windows: pl.Series) -> _CodeCounts:
        surplus = np.zeros((len(self._measures), len(codes), len(windows)), np.int32)
        return _CodeCounts(codes, windows, np.zeros(len(codes), np.int64), surplus)
