"""Candidate rows, and the count of what each rule leaves of them."""

from collections.abc import Sequence
from itertools import pairwise

import polars as pl

from ehrscale.kernels.jit import Array
from ehrscale.store.records import AttritionStep


class Candidates:
    """One partition's rows on their way into a cohort.

    Every partition must note the same rules in the same order, since their counts are added up.

    Attributes:
        rows: The rows that are still in.
        subject_column: The column by which subjects are counted.
        steps: What was left after each rule so far.

    Example:
        candidates = Candidates("admissions", rows)
        candidates.drop("under 18", pl.col("age") < 18)
    """

    def __init__(self, origin: str, rows: pl.DataFrame, subject_column: str = "subject_id") -> None:
        """Start from `rows`. `origin` says what they are, as the first line of the counts."""
        self.rows = rows
        self.subject_column = subject_column
        self.steps: list[AttritionStep] = []
        self.note(origin)

    def __getitem__(self, column: str) -> Array:
        """Copy a column into an array that kernels can take."""
        return self.rows[column].to_numpy(writable=True)

    def add(self, **columns: Array | pl.Series) -> None:
        """Add or replace columns.

        Args:
            columns: By name, a value for each row that is still in.
        """
        series = [pl.Series(name, values) for name, values in columns.items()]
        self.rows = self.rows.with_columns(series)

    def drop(self, rule: str, condition: Array | pl.Series | pl.Expr) -> None:
        """Leave rows out, and count what remains.

        Args:
            rule: Why they go, in words for the summary.
            condition: True for the rows that go. A null keeps its row.
        """
        leaving = condition if isinstance(condition, pl.Expr) else pl.lit(pl.Series(condition))
        self.rows = self.rows.filter(~leaving.fill_null(False))
        self.note(rule)

    def note(self, rule: str) -> None:
        """Count the rows and subjects as they now stand.

        Args:
            rule: What has changed them, in words for the summary.
        """
        subjects = self.rows[self.subject_column].n_unique()
        self.steps.append(AttritionStep(rule=rule, rows=len(self.rows), subjects=subjects))


def rows_lost(steps: Sequence[AttritionStep], rule: str) -> int:
    """Count the rows that one rule left out.

    Args:
        steps: A cohort's counts, in order.
        rule: The words that were given to `Candidates.drop`.

    Returns:
        The count, which is 0 if the rule was never applied.
    """
    return sum(before.rows - step.rows for before, step in pairwise(steps) if step.rule == rule)
