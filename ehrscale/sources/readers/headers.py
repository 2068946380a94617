"""Finding the columns that a pipeline names among those that a file has."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from typing import TypeVar

import polars as pl

from ehrscale.core.errors import DataError, did_you_mean
from ehrscale.sources.endings import is_parquet

LINES_BEFORE_HEADER = 50
Found = TypeVar("Found")

_HEADER_WORD = re.compile(
    r"(.*_|patient.*|subject|person|item|stay|record|visit|p)?id|mrn|subject|patient|person"
    r"|(.*_)?(name|label|value|code|date|time|datetime|timestamp)|.*offset|(chart|store)(date|time)"
    r"|result|unit|test|split|parent|description|datum|zeit|wert"
)


@dataclass(frozen=True)
class Column:
    role: str  # Its name once read.
    name: str
    required: bool = True
    option: str = ""  # The one that names it.


@lru_cache(maxsize=1 << 16)
def plain(name: str) -> str:
    """A header without the letter case and spacing in which people differ."""
    return re.sub(r"[\s_-]+", "_", name.strip('\ufeff" \t\xa0').lower())


def _looks_like_names(cells: Sequence[str]) -> bool:
    return not any(re.search(r"^\W*\d|\b\d{4}|\w: \w", cell) for cell in cells)


def best_header(
    url: str, candidates: Iterable[tuple[list[str], Found]], columns: Sequence[Column]
) -> Found:
    """Of a file's first lines, the one with most of the wanted names. It may lie below a title.

    Each candidate is a line's cells, and what is to be returned for it.
    """
    wanted = {plain(column.name) for column in columns}
    above: list[list[str]] = []
    seen: list[list[str]] = []
    best, best_score, header = None, (-1, False, 0), list[str]()
    for names, found in candidates:
        hits = len(wanted & set(map(plain, names)))
        filled = sum(map(bool, names))
        score = hits, filled > 1, filled if hits or _looks_like_names(names) else 0
        if score > best_score:
            best, best_score, header, above = found, score, names, seen.copy()
        elif best_score[0] and _looks_like_a_row(names, header):
            break
        seen.append(names)
    if best is None:
        raise DataError(f"{url} is empty. It needs a header line, at least.")
    if best_score[0] and any(_looks_like_a_row(cells, header) for cells in above):
        raise DataError(
            f"{url} has what looks like a row above its header, where it would go unread. Move "
            "the header to the top, or remove the lines above it."
        )
    return best


def _looks_like_a_row(cells: Sequence[str], header: Sequence[str]) -> bool:
    """A title fills few cells, and one that groups the columns has no numbers."""
    is_full = sum(map(bool, cells)) >= max(3, sum(map(bool, header)) / 2)
    return len(cells) == len(header) and is_full and any(cell[:1].isdigit() for cell in cells)


def columns_in_words(url: str, header: Sequence[str], wanted: Sequence[str] = ()) -> str:
    """A sentence that lists a file's columns, unless its first line may be a patient's row."""
    if names := _quotable(url, header, wanted):
        return f"Its columns are: {', '.join(names[:40])}."
    return "Its first line is not shown: if it has no header, that is a patient's row."


def _quotable(url: str, header: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """A row of text alone can pass for names, so a header must show itself by its words."""
    names = [name for name in header if name.strip()]
    is_typed = is_parquet(url) or not os.path.dirname(url)  # Or is in memory.
    if is_typed or all(len(name) == 1 for name in names):
        return names
    known = set(map(plain, wanted))
    telling = {n for n in map(plain, names) if n in known or _HEADER_WORD.fullmatch(n)}
    if len(telling & known) >= 2:
        return names
    return names if _looks_like_names(names) and len(telling) >= min(2, len(names)) else []


def locate(url: str, columns: Sequence[Column], header: Sequence[str]) -> dict[str, int]:
    """The position of each column that the file has, by role."""
    positions, alike = {}, defaultdict(list)
    for position, name in enumerate(header):
        alike[plain(name)].append(position)
    for column in columns:
        found = alike[plain(column.name)]
        found = [i for i in found if header[i] == column.name] or found
        if len(found) > 1:
            raise DataError(f"{url} has {len(found)} columns named '{column.name}'. Rename one.")
        if found:
            positions[column.role] = found[0]
        elif column.required:
            raise _no_such_column(url, column, header, [each.name for each in columns])
    return positions


def _no_such_column(
    url: str, column: Column, header: Sequence[str], wanted: Sequence[str]
) -> DataError:
    # A cell that is nearly the name that was asked for gives nothing away.
    near = get_close_matches(column.name, header, n=1, cutoff=0.8)
    suggestion = did_you_mean(column.name, _quotable(url, header, wanted) or near)
    listing = (
        "" if near and not _quotable(url, header, wanted) else columns_in_words(url, header, wanted)
    )
    sentences = [
        f"{url} has no column '{column.name}'.{suggestion}",
        listing,
        f"Name the right one with the option `{column.option}`.",
    ]
    return DataError(" ".join(filter(None, sentences)))


def require_readable(url: str, columns: Sequence[Column], cells: pl.DataFrame) -> None:
    for column in (column for column in columns if column.role in cells):
        dtype = cells[column.role].dtype
        is_time = column.option in ("time", "known_time", "stay_start", "stay_end", "onset")
        if dtype.is_nested() or dtype == pl.Binary or (dtype == pl.Duration and not is_time):
            raise DataError(f"{url}: column '{column.name}' holds {dtype}. Save it as text.")
