"""Whether a table's other cells settle what `1,234` and `01/02/2024` mean.

Each can be read in two ways: with either decimal mark, or with the day or the month first. A cell
that fits only one way, such as `4,5` or `13/01/2024`, is a vote for that way.

Format inference proposes a way from the first rows, and each file's votes are counted as it is
read. The totals are judged afterwards, so the verdict does not depend on which rows come first.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ehrscale.core.errors import DataError
from ehrscale.store.records import Votes

_MARKS = (".", ",")
_CELLS_PER_TYPO = 50
# More than this share of a column's cells must vote for a way.
_MIN_SHARE = 0.05
# A file with so many numbers that fit either mark, and no vote, may come from another system.
MANY_AMBIGUOUS = 10


def leader(votes: Votes) -> str | None:
    """Find the way that has the most votes.

    Args:
        votes: On the decimal mark, or on the order of day and month.

    Returns:
        A mark, `day` or `month`. It is None if no cell has voted.
    """
    ways = [way for way, count in votes.only.items() if count]
    return max(ways, key=lambda way: (votes.only[way], way), default=None)


def may_be_typos(exceptions: int, cells: int) -> bool:
    """Judge whether the cells that break a pattern are few enough to be slips.

    Args:
        exceptions: How many break it.
        cells: How many they are compared with.

    Returns:
        Whether they are at most one in fifty.
    """
    return exceptions * _CELLS_PER_TYPO <= cells


def is_settled(votes: Votes, way: str | None) -> bool:
    """Judge whether a column's ambiguous cells may be read in one way.

    Args:
        votes: The column's counts.
        way: A decimal mark, `day` or `month`. None stands for no proposal.

    Returns:
        True if no cell is ambiguous, or if enough others vote for that way.
    """
    if not votes.either or (way == "." and not votes.commas):
        return True
    support = votes.only.get(way or "", 0)
    if support <= _MIN_SHARE * votes.cells:
        return False
    if way in _MARKS:
        # A wrong mark is out by a factor of a thousand, so no cell may vote against it.
        return support > max(votes.either, 1) and support == sum(votes.only.values())
    # Three in five of a year's dates show their order, and fewer in an extract of three weeks. So
    # one date speaks for one other, two for four, and four or more for four times as many.
    return votes.either <= support * min(support, 4)


def sum_votes(counts: Iterable[Mapping[str, Votes]]) -> dict[str, Votes]:
    """Add up the votes of several batches or files.

    Args:
        counts: The votes of each, by column and separator.

    Returns:
        The totals, under the same keys.
    """
    totals: dict[str, Votes] = defaultdict(Votes)
    for by_column in counts:
        for key, votes in by_column.items():
            totals[key] += votes
    return dict(totals)


def for_the_manifest(votes: Mapping[str, Votes]) -> dict[str, Votes]:
    """Sum up the votes of an input, which may be a group of files.

    Args:
        votes: By column, those of all its batches.

    Returns:
        The totals. A file that does not show its own mark is also listed by itself, so that it is
        refused as it would be if it were read alone.
    """
    stored = {}
    for column, total in votes.items():
        stored[column] = total.model_copy(update={"by_file": {}})
        lacking = [file for file, own in total.by_file.items() if _lacks_its_own_mark(own)]
        if lacking and not _lacks_its_own_mark(total):
            stored[f"{column} {min(lacking)}"] = total.by_file[min(lacking)]
    return stored


def _lacks_its_own_mark(votes: Votes) -> bool:
    is_unsupported = votes.either >= MANY_AMBIGUOUS and not any(votes.only.values())
    return votes.way in _MARKS and is_unsupported and not is_settled(votes, votes.way)


def refuse_unsettled(files: Sequence[Mapping[str, Votes]]) -> None:
    """Refuse a table whose ambiguous cells were read in a way that too few others support.

    Args:
        files: The votes of each of its files, by column and separator.

    Raises:
        DataError: Naming an ambiguous cell, and the option to set.
    """
    for file in files:
        for votes in file.values():
            if _lacks_its_own_mark(votes):
                raise unclear_mark(str(votes.example))
    for votes in sum_votes(files).values():
        if not is_settled(votes, votes.way):
            unclear = unclear_mark if votes.way in _MARKS else unclear_order
            raise unclear(str(votes.example))


def unclear_mark(place: str) -> DataError:
    """Word the error for a number that fits either decimal mark.

    Args:
        place: Its file and line.

    Returns:
        An error that asks for the option `decimal`.
    """
    return DataError(
        f"{place}: the table's numbers do not show one decimal mark, so 1,234 could be about one "
        "or over a thousand. If this file or cell differs from the rest, correct it, or give the "
        """file a table of its own. Otherwise set `decimal: ","` or `decimal: "."`. Cells that """
        "do not fit it are then text."
    )


def unclear_order(place: str) -> DataError:
    """Word the error for a date that fits either order of day and month.

    Args:
        place: Its file and line.

    Returns:
        An error that asks for the option `day_first`.
    """
    return DataError(
        f"{place}: dates are written like 01/02/2024, and the table does not show for certain "
        "whether the day or the month comes first. Set `day_first: true` or `day_first: false`, "
        "or write them as 2024-02-01. Files that differ in this need a table each."
    )
