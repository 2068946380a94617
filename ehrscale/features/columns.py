"""Choosing a block's columns from what its training rows see."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrscale.core.cells import Cells
from ehrscale.core.errors import SpecError
from ehrscale.features.base import Family, State
from ehrscale.kernels.cells import count_codes, count_surplus
from ehrscale.kernels.jit import Array

MAX_COLUMNS = 20_000_000
_MOST_LEVELS, _FEWEST_ROWS_OF_A_COMMON_LEVEL = 100, 10


@dataclass(frozen=True)
class Usage:
    """Counts of training rows. Those of different partitions add up in any order."""

    codes: pl.DataFrame  # code, rows
    cells: pl.DataFrame  # code, window, and a count per measure

    @staticmethod
    def merge(usages: Sequence["Usage"]) -> "Usage":
        return Usage(
            pl.concat(usage.codes for usage in usages).group_by("code").sum(),
            pl.concat(usage.cells for usage in usages).group_by("code", "window").sum(),
        )


class UsageCounter:
    """Counts the usage of one partition's cells as they pass by."""

    def __init__(self, family: Family, is_training: Array) -> None:
        self._measures = [measure.name for measure in family.measures]
        self._is_training = is_training
        # Batches that share their dictionaries, as they usually all do, share a tally.
        self._tallies: list[tuple[pl.Series, pl.Series, Array, Array]] = []
        self._start(pl.Series(dtype=pl.String), pl.Series(dtype=pl.String))

    def counting(self, batches: Iterable[Cells]) -> Iterator[Cells]:
        previous = None
        for cells in batches:
            if not (
                previous and previous.codes == cells.codes and previous.windows == cells.windows
            ):
                self._start(pl.Series(cells.codes), pl.Series(cells.windows))
            _, _, rows_with, surpluses = self._tallies[-1]
            count_codes(cells.row, cells.code, self._is_training, rows_with)
            entries, before = (cells.row, cells.code, cells.window), cells.values[0, :0]
            for own, surplus in zip(cells.values, surpluses, strict=True):
                count_surplus(*entries, own, before, self._is_training, surplus)
                before = own
            previous = cells
            yield cells

    def count(self, batches: Iterable[Cells]) -> None:
        for _ in self.counting(batches):
            pass

    def usage(self) -> Usage:
        by_code, by_cell = [], []
        for codes, windows, rows_with, surpluses in self._tallies:
            by_code.append(pl.DataFrame({"code": codes, "rows": rows_with}).filter(rows_with > 0))
            code, window = np.nonzero(surpluses.any(axis=0))
            filled = surpluses[:, code, window].cumsum(axis=0, dtype=np.uint32)
            counts = dict(zip(self._measures, filled, strict=True))
            keys = {"code": codes.gather(code), "window": windows.gather(window)}
            by_cell.append(pl.DataFrame(keys | counts))
        return Usage(pl.concat(by_code), pl.concat(by_cell))

    def _start(self, codes: pl.Series, windows: pl.Series) -> None:
        surpluses = np.zeros((len(self._measures), len(codes), len(windows)), np.int32)
        self._tallies.append((codes, windows, np.zeros(len(codes), np.int64), surpluses))


def choose_columns(
    block: str, family: Family, usage: Usage, training_rows: int, stored: pl.DataFrame, state: State
) -> pl.DataFrame:
    """The block's table of columns, ordered by code, window and aggregation."""
    usage, descriptions = Usage.merge([usage]), family.known_codes(stored, state)
    codes = _described(usage.codes, descriptions)
    codes = family.common(codes, training_rows) if family.columns_are_codes else codes
    measures = pl.DataFrame(
        [(measure.name, measure.empty, measure.group) for measure in family.measures],
        {"aggregation": pl.String, "empty": pl.Float32, "group": pl.String},
        orient="row",
    ).with_row_index("measure")
    filled = _filled(usage)
    groups = filled.select("code", "aggregation").unique().join(measures, on="aggregation")
    series = groups.select("code", "group").unique().join(codes, on="code", how="semi")
    series = series.join(measures, on="group")
    windows = pl.DataFrame({"window": family.window_names}).with_row_index("position")
    if len(series) * len(windows) > MAX_COLUMNS:
        raise SpecError(
            f"features.{block} would have {len(series) * len(windows):,} columns, and the limit "
            f"is {MAX_COLUMNS:,}. Set `min_prevalence` or `max_codes`, or use fewer windows."
        )
    columns = (
        series.join(windows, how="cross")
        .join(filled, on=["code", "window", "aggregation"], how="left")
        .join(codes.select("code", "description"), on="code")
        .sort("code", "position", "measure")
        .select(
            pl.concat_str(pl.lit(f"{block}/"), family.feature_name()).alias("name"),
            pl.lit(block).alias("block"),
            "code",
            "description",
            "window",
            "aggregation",
            "empty",
            (pl.col("rows").fill_null(0) / training_rows).alias("prevalence"),
        )
    )
    return family.finished(columns, state)


def _described(codes: pl.DataFrame, known: pl.DataFrame) -> pl.DataFrame:
    """The codes with their descriptions. Those that are not `known` are levels of a text.

    A text with very many levels is a name or a note, and keeps only those that are common.
    """
    is_known = pl.col("code").is_in(known["code"].implode())
    parts = pl.col("code").str.extract_groups(r"(?s)^(?<of>.*)//(?<level>.*)$").struct.unnest()
    levels = codes.filter(~is_known).with_columns(parts).sort("code")
    is_common = pl.col("rows").rank("ordinal", descending=True).over("of") <= _MOST_LEVELS
    is_common &= pl.col("rows") >= _FEWEST_ROWS_OF_A_COMMON_LEVEL
    levels = levels.filter(
        pl.col("of").is_null() | (pl.len().over("of") <= _MOST_LEVELS) | is_common
    )
    levels = levels.join(known, left_on="of", right_on="code", how="left")
    meaning = pl.col("description") + ": " + pl.col("level")
    return pl.concat([codes.join(known, on="code"), levels.select("code", "rows", meaning)])


def count_unfilled(columns: pl.DataFrame, usage: Usage) -> int:
    """How many columns that were filled in training are empty in this usage."""
    fitted = columns.filter(pl.col("prevalence") > 0)
    return len(fitted.join(_filled(usage), on=["code", "window", "aggregation"], how="anti"))


def _filled(usage: Usage) -> pl.DataFrame:
    cells = usage.cells.unpivot(
        index=["code", "window"], variable_name="aggregation", value_name="rows"
    )
    return cells.filter(pl.col("rows") > 0)
