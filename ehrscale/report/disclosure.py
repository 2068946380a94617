"""Hiding small counts, and the counts from which they could be worked out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from ehrscale.kernels.jit import Array

HIDDEN = "hidden"
OTHERS = "all rarer values"


def subjects_in(rows: pl.DataFrame, chosen: pl.Series | Array) -> int:
    """What a minimum is held against, since one subject may have many rows."""
    return rows["subject_id"].filter(chosen).n_unique()


@dataclass(frozen=True)
class Disclosure:
    least: int

    def is_small(self, *counts: int) -> bool:
        return any(0 < count < self.least for count in counts)

    def count(self, count: int) -> str:
        return f"<{self.least}" if self.is_small(count) else f"{count:,}"

    def parts(self, *columns: Sequence[int]) -> list[Callable[[int, int], tuple[str, str]]]:
        """For rows that add up to known totals, how each may show a count and its share.

        A small count would be the remainder of the others, so then these are rounded.
        """
        rows = list(zip(*columns, strict=True))

        def exact(count: int, total: int) -> tuple[str, str]:
            return f"{count:,}", f"{count / max(total, 1):.1%}"

        def vague(count: int, total: int) -> tuple[str, str]:
            return self.rounded(count), f"{self._round(count) / max(total, 1):.0%}"

        small = [self.is_small(*row) for row in rows]
        shown = vague if any(small) else exact
        return [(lambda *_: (HIDDEN, HIDDEN)) if is_small else shown for is_small in small]

    def rounded(self, count: int) -> str:
        return self.count(count) if count < self.least else f"about {self._round(count):,}"

    def _round(self, count: int) -> int:
        step = 10 * -(-self.least // 10)
        return max(round(count / step), 1) * step if count else 0

    def pooled(self, rows: pl.DataFrame, column: str) -> pl.Series:
        """A value that few subjects have, such as a person's id, is not named."""
        value = pl.col(column).fill_null("not recorded")
        is_common = pl.col("subject_id").n_unique().over(value) >= self.least
        return rows.select(pl.when(is_common).then(value).otherwise(pl.lit(OTHERS))).to_series()

    def has_enough(self, rows: pl.DataFrame) -> bool:
        """Whether enough subjects have the outcome, and enough do not, to judge by."""
        if rows["label"].dtype != pl.Boolean:
            return rows["subject_id"].n_unique() >= self.least
        return all(
            rows.filter(label=v)["subject_id"].n_unique() >= self.least for v in (True, False)
        )
