"""Inferring a table's order of day and month, and its decimal mark, from its first rows.

The result is only a proposal. Every cell is checked against it as it is read, and one that goes
against it stops the run, with a message that asks for the option. See `parsing/votes.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import polars as pl

from ehrscale.sources.base import Piece
from ehrscale.sources.parsing.dates import count_orders, infer_day_first
from ehrscale.sources.parsing.numbers import count_marks
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import MIXED
from ehrscale.sources.parsing.votes import leader
from ehrscale.store.records import Reading, Votes

# The search ends after so many rows, or once so many cells fit only one way.
_MAX_ROWS = 200_000
_ENOUGH_VOTES = 1000


@dataclass
class CellSample:
    """The cells of one batch that can show how their table is written.

    Attributes:
        times: The columns that are read as dates.
        numbers: The columns that are read as numbers.
    """

    times: list[pl.Series] = field(default_factory=list)
    numbers: list[pl.Series] = field(default_factory=list)


def infer_format(
    pieces: Sequence[Piece],
    samples: Callable[[Piece], Iterator[CellSample]],
    spelling: Spelling,
    known: Reading,
) -> Reading:
    """Infer how a table writes its dates and numbers.

    Args:
        pieces: Its new pieces. Only as many rows are read as are needed.
        samples: Gives the samples of one piece, batch by batch.
        spelling: What the pipeline says, which is never overruled.
        known: What the table's stored files have already shown.

    Returns:
        The order and the mark, with the votes of both the stored and the new files.
    """
    marks = Votes()
    orders = Votes()
    rows = 0
    for sample in chain.from_iterable(map(samples, pieces)):
        if spelling.day_first is None:
            orders = sum(map(count_orders, sample.times), orders)
        if spelling.decimal is None:
            marks = sum(map(count_marks, sample.numbers), marks)
        rows += max(map(len, sample.times + sample.numbers), default=0)
        has_text = any(cells.dtype in (pl.String, MIXED) for cells in sample.numbers)
        wants_marks = has_text and spelling.decimal is None and _wants_more(marks, rows)
        wants_orders = orders.cells > 0 and _wants_more(orders, rows)
        has_no_order = orders.either > 0 and not leader(orders)
        is_empty = not rows and bool(sample.times or sample.numbers)
        if not (wants_marks or wants_orders or has_no_order or is_empty):
            break
    marks += known.marks or Votes()
    orders += known.orders or Votes()
    day_first = infer_day_first(orders) if spelling.day_first is None else spelling.day_first
    decimal = spelling.decimal or leader(marks)
    if decimal is None and marks.either:
        decimal = "."
    return Reading(day_first=day_first, decimal=decimal, marks=marks, orders=orders)


def _wants_more(votes: Votes, rows: int) -> bool:
    return rows < _MAX_ROWS and sum(votes.only.values()) < _ENOUGH_VOTES
