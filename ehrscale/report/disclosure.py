"""Hiding small counts, and the counts and metrics from which they could be worked out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from ehrscale.evaluation.titles import THRESHOLD_METRICS
from ehrscale.kernels.jit import Array
from ehrscale.pipeline.summary import Summary, with_interval

HIDDEN = "hidden"
RARE_VALUES = "all rarer values"
NOT_RECORDED = "not recorded"


@dataclass(frozen=True)
class Disclosure:
    """The rules for what a page may show.

    Attributes:
        min_count: The fewest subjects that a count may stand for. Zero is always shown.
    """

    min_count: int

    def is_small(self, *counts: int) -> bool:
        """Test counts against the minimum.

        Args:
            *counts: Any number of them.

        Returns:
            Whether any is above zero and under the minimum.
        """
        return any(0 < count < self.min_count for count in counts)

    def differ_by_few(self, totals: Iterable[int]) -> bool:
        """Test totals that stand on one page.

        Args:
            totals: In any order.

        Returns:
            Whether subtracting one from another would reveal a small count.
        """
        return self.is_small(*(larger - smaller for smaller, larger in pairwise(sorted(totals))))

    def has_enough(self, rows: pl.DataFrame) -> bool:
        """Test whether metrics of some rows may be shown.

        Args:
            rows: `subject_id` and `label`.

        Returns:
            Whether they have enough subjects. With labels that are true or false, there must
            be enough with each.
        """
        if rows["label"].dtype != pl.Boolean:
            return rows["subject_id"].n_unique() >= self.min_count
        return all(
            count_subjects(rows, rows["label"] == outcome) >= self.min_count
            for outcome in (True, False)
        )

    def has_small_cell(
        self, rows: pl.DataFrame, scores: Array, threshold: float | Array, classes: Sequence[str]
    ) -> bool:
        """Test the confusion matrix, whose counts the metrics at a threshold would reveal.

        Args:
            rows: `subject_id` and `label`.
            scores: The model's, for those rows.
            threshold: The risk from which a row is flagged, for all rows or for each.
            classes: Those that the scores stand for. Empty unless the labels are classes.

        Returns:
            Whether few subjects are in some cell. For classes the cells are right and wrong,
            and numbers have none.
        """
        if rows["label"].dtype == pl.Boolean:
            cell_of_row = 2 * rows["label"].to_numpy() + (scores >= threshold)
            return self.is_small(*(count_subjects(rows, cell_of_row == cell) for cell in range(4)))
        if not classes:
            return False
        predicted = pl.Series(classes).gather(scores.reshape(len(rows), -1).argmax(axis=1))
        is_right = predicted == rows["label"]
        return self.is_small(count_subjects(rows, is_right), count_subjects(rows, ~is_right))

    def rows_to_hide(self, *columns: Sequence[int], stated: int | None = None) -> list[bool]:
        """Choose the rows to hide, in a table whose columns add up to known totals.

        A lone hidden count is the total less the others. So the next smallest rows are hidden
        with it, until the hidden rows together are no longer small.

        Args:
            *columns: Counts of subjects, all of one length.
            stated: A row whose counts stand elsewhere on the page, so that hiding it is no help.

        Returns:
            Whether to hide each row.
        """
        rows = list(zip(*columns, strict=True))
        is_hidden = [self.is_small(*row) for row in rows]
        candidates = [index for index in range(len(rows)) if index != stated]
        for index in sorted(candidates, key=lambda index: sum(rows[index])):
            hidden_totals = [
                sum(column[other] for other in candidates if is_hidden[other]) for column in columns
            ]
            if self.is_small(*hidden_totals):
                is_hidden[index] = True
        return is_hidden

    def count(self, count: int) -> str:
        """Word a count.

        Args:
            count: Zero or more.

        Returns:
            The exact count, or a bound such as "<11" if it is small.
        """
        return f"<{self.min_count}" if self.is_small(count) else f"{count:,}"

    def rounded(self, count: int) -> str:
        """Word a count that must not be exact.

        Args:
            count: Zero or more.

        Returns:
            The nearest multiple of `rounding_step`, as in "about 120", or a bound if it is small.
        """
        if count < self.min_count:
            return self.count(count)
        steps = max(round(count / self.rounding_step), 1)
        return f"about {steps * self.rounding_step:,}"

    def count_beside(self, count: int, others: Iterable[int]) -> str:
        """Word a total that a reader could subtract from others.

        Args:
            count: The total.
            others: The other totals on the page.

        Returns:
            The count, which is rounded if it differs by few from any of them.
        """
        is_close = self.is_small(*(abs(count - other) for other in others))
        return self.rounded(count) if is_close else self.count(count)

    @property
    def rounding_step(self) -> int:
        """The minimum, raised to a multiple of ten."""
        return 10 * math.ceil(self.min_count / 10)

    def pool_rare_values(self, rows: pl.DataFrame, column: str) -> pl.Series:
        """Keep from the page the values that few subjects have, such as a person's id.

        Args:
            rows: `subject_id` and the column.
            column: The name of a column of text.

        Returns:
            The column, with `RARE_VALUES` for those values and `NOT_RECORDED` for nulls.
        """
        value = pl.col(column).fill_null(NOT_RECORDED)
        is_common = pl.col("subject_id").n_unique().over(value) >= self.min_count
        pooled = pl.when(is_common).then(value).otherwise(pl.lit(RARE_VALUES))
        return rows.select(pooled).to_series()


def count_subjects(rows: pl.DataFrame, mask: pl.Series | Array) -> int:
    """Count what the minimum is held against, since one subject may have many rows.

    Args:
        rows: With `subject_id`.
        mask: Whether each row counts.

    Returns:
        How many subjects have such a row.
    """
    return rows["subject_id"].filter(mask).n_unique()


def without_threshold_metrics(evaluation: Summary) -> Summary:
    """Drop the metrics that are ratios of the confusion matrix's counts, and so reveal them.

    Args:
        evaluation: An `Evaluation` as plain data.

    Returns:
        A copy without sensitivity, precision and their like.
    """
    metrics = {
        name: value
        for name, value in evaluation["metrics"].items()
        if name not in THRESHOLD_METRICS
    }
    return evaluation | {"metrics": metrics}


def metric_or_hidden(evaluation: Summary, metric: str) -> str:
    """Word a metric that `without_threshold_metrics` may have dropped.

    Args:
        evaluation: An `Evaluation` as plain data.
        metric: One that it had before.

    Returns:
        The value with its interval, or `HIDDEN`.
    """
    return with_interval(evaluation, metric) if metric in evaluation["metrics"] else HIDDEN


def share_in_words(count: int, total: int, least: int) -> str:
    """Write a share as a percentage, without giving away a small count.

    Args:
        count: The numerator.
        total: The denominator.
        least: The smallest count, other than 0, that a reader may be able to work out.

    Returns:
        "12%"; a bound such as "under 3%" or "over 97%"; or "hidden" if a bound would tell too.
    """
    is_mixed = 0 < count < total
    # Under twice the minimum, a bound can leave too few possible counts.
    if total < least or (is_mixed and total < 2 * least):
        return HIDDEN
    bound = math.ceil(100 * least / total)
    if 0 < count < least:
        return f"under {bound}%"
    if 0 < total - count < least:
        return f"over {100 - bound}%"
    return f"{count / total:.0%}"
