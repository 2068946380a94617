"""Hiding small counts, and the counts from which they could be worked out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from ehrscale.kernels.jit import Array

HIDDEN = "hidden"
OTHERS = "all rarer values"


def count_and_share(count: int, total: int) -> str:
    return f"{count:,} ({count / max(total, 1):.1%})"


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

    def hidden(self, *columns: Sequence[int], stated: int | None = None) -> list[bool]:
        """Which rows to hide, of a table whose columns add up to known totals.

        A small count would be the remainder of the others, so the next smallest rows are hidden
        with it. The row that is `stated` elsewhere on the page gives no such cover.
        """
        rows = list(zip(*columns, strict=True))
        is_hidden = [self.is_small(*row) for row in rows]
        by_size = sorted(set(range(len(rows))) - {stated}, key=lambda place: sum(rows[place]))
        for place in by_size:
            covering = [rows[other] for other in by_size if is_hidden[other]]
            if self.is_small(*map(sum, zip(*covering, strict=True))):
                is_hidden[place] = True
        return is_hidden

    def differ_by_few(self, counts: Iterable[int]) -> bool:
        """Whether some of these totals, side by side, would reveal a small group."""
        return self.is_small(*(b - a for a, b in pairwise(sorted(counts))))

    def beside(self, count: int, others: Iterable[int]) -> str:
        """A total, which is rounded if it differs by few from another on the page."""
        is_close = self.is_small(*(abs(count - other) for other in others))
        return self.rounded(count) if is_close else self.count(count)

    def rounded(self, count: int) -> str:
        return self.count(count) if count < self.least else f"about {self._round(count):,}"

    @property
    def step(self) -> int:
        return 10 * -(-self.least // 10)

    def _round(self, count: int) -> int:
        return max(round(count / self.step), 1) * self.step if count else 0

    def pooled(self, rows: pl.DataFrame, column: str) -> pl.Series:
        """A value that few subjects have, such as a person's id, is not named."""
        value = pl.col(column).fill_null("not recorded")
        is_common = pl.col("subject_id").n_unique().over(value) >= self.least
        return rows.select(pl.when(is_common).then(value).otherwise(pl.lit(OTHERS))).to_series()

    def has_small_cell(self, rows: pl.DataFrame, flagged: Array) -> bool:
        """Whether few subjects are in a cell of flags by outcomes, which metrics would reveal."""
        cells = 2 * rows["label"].to_numpy() + flagged
        return self.is_small(*(subjects_in(rows, cells == cell) for cell in range(4)))

    def has_enough(self, rows: pl.DataFrame) -> bool:
        """Whether enough subjects have the outcome, and enough do not, to judge by."""
        if rows["label"].dtype != pl.Boolean:
            return rows["subject_id"].n_unique() >= self.least
        return all(
            rows.filter(label=v)["subject_id"].n_unique() >= self.least for v in (True, False)
        )
