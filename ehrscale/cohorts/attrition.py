"""Candidate rows, and the count of what each rule leaves of them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import polars as pl

from ehrscale.kernels.jit import Array
from ehrscale.store.manifest import AttritionStep


class Candidates:
    """`subject` is the column by which subjects are counted."""

    def __init__(self, first: str, rows: pl.DataFrame, subject: str = "subject_id") -> None:
        self.rows, self.subject = rows, subject
        self.steps: list[AttritionStep] = []
        self.note(first)

    def __getitem__(self, column: str) -> Array:
        return self.rows[column].to_numpy(writable=True)

    def add(self, **columns: Array) -> None:
        self.rows = self.rows.with_columns(pl.Series(name, c) for name, c in columns.items())

    def drop(self, rule: str, condition: Array | pl.Expr) -> None:
        leaving = condition if isinstance(condition, pl.Expr) else pl.lit(pl.Series(condition))
        self.rows = self.rows.filter(~leaving.fill_null(False))
        self.note(rule)

    def note(self, rule: str) -> None:
        subjects = self.rows[self.subject].n_unique()
        self.steps.append(AttritionStep(rule=rule, rows=len(self.rows), subjects=subjects))


def rows_lost(steps: Sequence[AttritionStep], rule: str) -> int:
    return sum(before.rows - step.rows for before, step in pairwise(steps) if step.rule == rule)


def attrition_lines(steps: Sequence[Mapping[str, Any]]) -> list[str]:
    """What each step leaves, and its change. One that changes nothing is passed over."""
    width, lines, before = len(f"{max(step['rows'] for step in steps):,}"), [], None
    for step in steps:
        if step["rows"] != before:
            change = "" if before is None else f"{step['rows'] - before:+,}"
            lines.append(f"{step['rows']:>{width},}  {change:>{width + 1}}  {step['rule']}")
        before = step["rows"]
    return lines
