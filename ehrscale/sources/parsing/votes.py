"""Whether a table's other cells settle what `1,234` and `01/02/2024` mean.

A survey proposes a way to read them, and each file's cells are counted as it is read. The totals
are judged afterwards, so the verdict does not depend on which rows come first.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ehrscale.core.errors import DataError
from ehrscale.store.manifest import Votes

_MARKS = (".", ",")
_CELLS_PER_TYPO = 50
_LEAST_SHARE = 0.05  # Of a column's cells, that must show a way before it counts.
# A file with so many numbers that fit either mark, and none that shows one, may be foreign.
_MANY_UNPROVEN = 10


def leader(votes: Votes) -> str | None:
    """The way that the most cells prove."""
    proven = [(count, way) for way, count in votes.only.items() if count]
    return max(proven)[1] if proven else None


def may_be_typos(some: int, cells: int) -> bool:
    return some * _CELLS_PER_TYPO <= cells


def is_settled(votes: Votes, way: str | None) -> bool:
    """Whether the cells that fit either way may be read in this one."""
    if not votes.either or (way == "." and not votes.commas):
        return True
    proofs = votes.only.get(way or "", 0)
    if proofs <= _LEAST_SHARE * votes.cells:
        return False
    if way in _MARKS:  # A wrong guess is out by a thousand.
        return proofs > max(votes.either, 1) and proofs == sum(votes.only.values())
    # Three in five of a year's dates show their order, and fewer in an extract of three weeks. So
    # one date speaks for one other, two for four, and four or more for four times as many.
    return votes.either <= proofs * min(proofs, 4)


def sum_votes(counts: Iterable[Mapping[str, Votes]]) -> dict[str, Votes]:
    totals: dict[str, Votes] = defaultdict(Votes)
    for key, votes in (item for count in counts for item in count.items()):
        totals[key] += votes
    return dict(totals)


def refuse_unsettled(files: Sequence[Mapping[str, Votes]]) -> None:
    """Judge the votes of all of a table's files, each by column and separator."""
    for votes in (votes for file in files for votes in file.values()):
        is_unproven = votes.either >= _MANY_UNPROVEN and not any(votes.only.values())
        if votes.way in _MARKS and is_unproven and not is_settled(votes, votes.way):
            raise unclear_mark(str(votes.example))
    for votes in sum_votes(files).values():
        if not is_settled(votes, votes.way):
            unclear = unclear_mark if votes.way in _MARKS else unclear_order
            raise unclear(str(votes.example))


def unclear_mark(place: str) -> DataError:
    return DataError(
        f"{place}: the table's numbers do not show one decimal mark, so 1,234 could be about one "
        """or over a thousand. Set `decimal: ","` or `decimal: "."`. Cells that do not fit it """
        "are then text."
    )


def unclear_order(place: str) -> DataError:
    return DataError(
        f"{place}: dates are written like 01/02/2024, and the table does not show for certain "
        "whether the day or the month comes first. Set `day_first: true` or `day_first: false`, "
        "or write them as 2024-02-01. Files that differ in this need a table each."
    )
