"""A table's order of day and month, and its decimal mark, from no more rows than that takes.

Both are put to a vote of the cells, since one stray cell must not decide for the others.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl

from ehrscale.errors import DataError
from ehrscale.sources.base import Piece
from ehrscale.sources.dates import count_orders
from ehrscale.sources.numbers import count_marks
from ehrscale.sources.spelling import Spelling
from ehrscale.store.manifest import Reading, Votes

# A number further down that casts doubt on the mark stops the run, which asks for `decimal`.
_ROWS_SEARCHED = 200_000
_VOTES_ENOUGH = 1000


@dataclass
class Sample:
    """Some rows' cells that are read as times, and as numbers."""

    times: list[pl.Series] = field(default_factory=list)
    numbers: list[pl.Series] = field(default_factory=list)


def survey_table(
    pieces: Sequence[Piece],
    samples: Callable[[Piece], Iterator[Sample]],
    spelling: Spelling,
    known: Reading,
) -> Reading:
    """How the table is written. `known` is what its files that are stored already have shown."""
    marks = orders = Votes()
    earlier_orders = known.orders or Votes()
    rows = 0
    for sample in (sample for piece in pieces for sample in samples(piece)):
        if spelling.day_first is None:
            orders = sum(map(count_orders, sample.times), orders)
        if spelling.decimal is None:
            marks = sum(map(count_marks, sample.numbers), marks)
        rows += max(map(len, sample.times + sample.numbers), default=0)
        is_undecided = orders.either and day_first_by(orders + earlier_orders) is None
        could_be_outvoted = any(
            votes.cells and votes.proofs < _VOTES_ENOUGH for votes in (marks, orders)
        )
        has_cells = rows or not (sample.times or sample.numbers)
        if has_cells and not is_undecided and (rows >= _ROWS_SEARCHED or not could_be_outvoted):
            break
    orders += earlier_orders
    day_first = day_first_by(orders) if spelling.day_first is None else spelling.day_first
    is_changed = known.day_first not in (None, day_first)
    if orders.either and (day_first is None or is_changed):
        raise unclear_order(pieces[0].url)
    marks += known.marks or Votes()
    # A file that is added later must not read the points of 1.234 another way.
    mark = known.decimal or marks.leader or ("." if marks.either else None)
    return Reading(
        day_first=day_first,
        decimal=spelling.decimal or mark,
        marks=marks,
        orders=orders,
    )


def unclear_order(place: str) -> DataError:
    return DataError(
        f"{place}: dates are written like 01/02/2024, and the table does not show for certain "
        "whether the day or the month comes first. Set `day_first: true` or `day_first: false`, "
        "or write them as 2024-02-01."
    )


def day_first_by(orders: Votes) -> bool | None:
    """Whether the day comes first, or None if the dates do not show that for certain."""
    proofs = orders.beyond_typos(orders.leader or "")
    # Three in five of a year's dates show their order, and fewer if an extract ends on a 14th. So
    # one date speaks for one other, two for four, and ten or more for ten times as many.
    if proofs and orders.either <= proofs * min(proofs, 10):
        return orders.leader == "day"
    return None
