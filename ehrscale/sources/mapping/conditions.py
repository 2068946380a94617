"""The conditions of `where`, which say which rows of a table are kept."""

import math
from collections.abc import Sequence
from datetime import date

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.globs import matches_expression
from ehrscale.core.spec import OneOrMore, Spec, Text
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.parsing.dates import parse_times
from ehrscale.sources.parsing.numbers import (
    read_by_either_decimal_mark,
    split_bound,
    votes_by_either_decimal_mark,
)
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import Locator, texts_of, whole_numbers
from ehrscale.sources.parsing.votes import unclear_order


class Condition(Spec):
    """What a cell must be. Texts are globs, in any letter case."""

    one_of: OneOrMore[Text] = ()
    """Keep a row only if the cell matches one of these globs, in any letter case."""
    none_of: OneOrMore[Text] = ()
    """Keep a row only if the cell matches none of these globs. An empty cell passes."""
    min: float | None = None
    """Keep a row only if the cell is a number that is at least this."""
    max: float | None = None
    """Keep a row only if the cell is a number that is at most this."""
    since: date | None = None
    """Keep a row only if the cell is a date on or after this one."""
    before: date | None = None
    """Keep a row only if the cell is a date before this one."""
    empty: bool | None = None
    """Keep only the rows in which the cell is empty (`true`) or filled (`false`)."""

    def holds(
        self, cells: pl.Series, spelling: Spelling, time_formats: Sequence[str], batch: RowBatch
    ) -> pl.Series:
        """Test a column.

        Args:
            cells: The column, in which markers of an empty cell, such as NA, are still text.
            spelling: How its table writes numbers and dates.
            time_formats: Its table's `time_format`.
            batch: Its rows, for messages. It notes which decimal mark the cells suggest.

        Returns:
            Which cells meet every part of the condition, with no nulls.
        """
        meets = pl.repeat(True, len(cells), eager=True)
        if self.one_of or self.none_of:
            meets &= self._fits_globs(texts_of(cells))
        filled = spelling.markers.without_markers(cells)
        if self.min is not None or self.max is not None:
            meets &= self._fits_limits(filled, spelling, batch)
        if self.since or self.before:
            meets &= self._fits_dates(filled, spelling.day_first, time_formats, batch)
        if self.empty is not None:
            meets &= filled.is_null() == self.empty
        return meets.fill_null(False)

    def _fits_limits(self, cells: pl.Series, spelling: Spelling, batch: RowBatch) -> pl.Series:
        numbers = read_by_either_decimal_mark(cells, spelling, Locator(batch.rows))
        votes = votes_by_either_decimal_mark(cells, spelling, Locator(batch.rows))
        batch.add_votes(f"where {cells.name}", votes)
        if numbers.null_count() > cells.null_count():
            # A bound is tested by its number, so that the age `> 89` passes `min: 18`.
            written = split_bound(texts_of(cells))["number"]
            bounds = read_by_either_decimal_mark(written, spelling, Locator(batch.rows))
            numbers = numbers.fill_null(bounds)
        low = -math.inf if self.min is None else self.min
        high = math.inf if self.max is None else self.max
        return numbers.is_between(low, high)

    def _fits_dates(
        self, cells: pl.Series, day_first: bool | None, formats: Sequence[str], batch: RowBatch
    ) -> pl.Series:
        locate = Locator(batch.rows)
        # "wall" is the time as it is written, before any zone is applied.
        times = parse_times(cells, day_first, formats)["wall"]
        if times.null_count() > cells.null_count():
            raise DataError(
                f"{locate(times.is_null() & cells.is_not_null())}: its '{cells.name}' is no "
                "date. Correct it, or set `time_format`."
            )
        fits = self._is_in_span(times)
        if day_first is None:
            # The order of day and month matters only where the other one changes the answer.
            month_first = parse_times(cells, day_first=False, formats=formats)["wall"]
            differs = fits != self._is_in_span(month_first)
            if differs.any():
                raise unclear_order(locate(differs))
        return fits

    def _is_in_span(self, times: pl.Series) -> pl.Series:
        first = self.since or date.min
        end = self.before or date.max
        return times.dt.date().is_between(first, end, closed="left")

    def _fits_globs(self, texts: pl.Series) -> pl.Series:
        # Statuses and types have few values, and matching globs is slow.
        distinct = texts.unique()
        lowered = pl.lit(whole_numbers(distinct).str.to_lowercase())

        def matches_any(globs: Sequence[str]) -> pl.Expr:
            return matches_expression(lowered, [glob.lower() for glob in globs]).fill_null(False)

        fits = pl.lit(True)
        if self.none_of:
            fits &= ~matches_any(self.none_of)
        if self.one_of:
            fits &= matches_any(self.one_of)
        fitting = distinct.to_frame().filter(fits).to_series()
        return texts.is_in(fitting.implode(), nulls_equal=True)
