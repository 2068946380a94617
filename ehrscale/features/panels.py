"""What a family shows of itself in a report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import polars as pl

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Panel:
    title: str
    text: str
    table: pl.DataFrame | None = None
    draw: Callable[["Figure"], None] | None = None
    height: float = 3.5  # Of the figure, in inches.


@dataclass(frozen=True)
class FittedBlock:
    """`columns` holds only those that enough subjects fill to be shown."""

    name: str
    columns: pl.DataFrame
    state: Mapping[str, pl.DataFrame]
    min_count: int
    # The labels and the dense values of some columns, for held-out rows.
    held_out: Callable[[list[str]], pl.DataFrame]

    def in_words(self, code: str) -> str:
        return str(self.columns.filter(code=code)["description"].first() or code)
