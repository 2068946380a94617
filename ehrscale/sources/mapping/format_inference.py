"""A proposal for a table's order of day and month and its decimal mark, from its first rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl

from ehrscale.sources.base import Piece
from ehrscale.sources.parsing.dates import count_orders
from ehrscale.sources.parsing.numbers import count_marks
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import MIXED
from ehrscale.sources.parsing.votes import leader
from ehrscale.store.manifest import Reading, Votes

# A cell further down that goes against the proposal stops the run, which asks for the key.
_ROWS_SEARCHED = 200_000
_VOTES_ENOUGH = 1000


@dataclass
class CellSample:
    """Some rows' cells that are read as times, and as numbers."""

    times: list[pl.Series] = field(default_factory=list)
    numbers: list[pl.Series] = field(default_factory=list)


def infer_format(
    pieces: Sequence[Piece],
    samples: Callable[[Piece], Iterator[CellSample]],
    spelling: Spelling,
    known: Reading,
) -> Reading:
    """How the table is written. `known` is what its files that are stored already have shown."""
    marks, orders, rows = Votes(), Votes(), 0
    for sample in (sample for piece in pieces for sample in samples(piece)):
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
    day_first = {"day": True, "month": False, None: None}[leader(orders)]
    return Reading(
        day_first=day_first if spelling.day_first is None else spelling.day_first,
        decimal=spelling.decimal or leader(marks) or ("." if marks.either else None),
        marks=marks,
        orders=orders,
    )


def _wants_more(votes: Votes, rows: int) -> bool:
    return rows < _ROWS_SEARCHED and sum(votes.only.values()) < _VOTES_ENOUGH
