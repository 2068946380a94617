"""Finding the columns that a pipeline names among those that a file has."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

import polars as pl

from ehrscale.core.errors import DataError, did_you_mean
from ehrscale.sources.endings import is_parquet

LINES_BEFORE_HEADER = 50  # A header is sought among so many first lines.

# Such names are common in headers, and unlikely as cells of a patient's row.
_HEADER_WORD = re.compile(
    r"(.*_|patient.*|subject|person|item|stay|record|visit|p)?id|mrn|subject|patient|person"
    r"|(.*_)?(name|label|value|code|date|time|datetime|timestamp)|.*offset|(chart|store)(date|time)"
    r"|result|unit|test|split|parent|description|datum|zeit|wert"
)


@dataclass(frozen=True)
class Column:
    """A column to read from a file.

    Attributes:
        role: Its name once it is read.
        name: Its name in the file. Letter case and spacing need not match.
        required: Whether a file that lacks it is refused.
        option: The pipeline's option that names it, for messages.
    """

    role: str
    name: str
    required: bool = True
    option: str = ""


class _HeaderScore(NamedTuple):
    """How much a line looks like the header. Scores compare field by field."""

    wanted_names: int
    has_several_cells: bool
    name_like_cells: int


@lru_cache(maxsize=1 << 16)
def plain_name(name: str) -> str:
    """Put a column's name in the form in which names are compared.

    Args:
        name: As a file or a pipeline spells it.

    Returns:
        The name in lower case, with `_` between its words: `item_id` for `Item ID`.
    """
    return re.sub(r"[\s_-]+", "_", name.strip('\ufeff" \t\xa0').lower())


def _looks_like_names(cells: Sequence[str]) -> bool:
    return not any(re.search(r"^\W*\d|\b\d{4}|\w: \w", cell) for cell in cells)


def best_header[LineT](
    url: str, candidates: Iterable[tuple[list[str], LineT]], columns: Sequence[Column]
) -> LineT:
    """Pick the header among a file's first lines. It may lie below a title.

    Args:
        url: The file, for messages.
        candidates: For each line in order, its cells and what to return if it is the header.
        columns: Those that are wanted.

    Returns:
        What came with the first line that has the most of the wanted names.

    Raises:
        DataError: If there is no line, or a row of data seems to lie above the header.
    """
    wanted = {plain_name(column.name) for column in columns}
    best = None
    best_score = _HeaderScore(-1, False, 0)
    header: list[str] = []
    above_header: list[list[str]] = []
    seen: list[list[str]] = []
    for cells, line in candidates:
        score = _header_score(cells, wanted)
        if score > best_score:
            best = line
            best_score = score
            header = cells
            above_header = seen.copy()
        elif best_score.wanted_names and _looks_like_a_row(cells, header):
            break
        seen.append(cells)
    if best is None:
        raise DataError(f"{url} is empty. It needs a header line, at least.")
    if best_score.wanted_names and any(_looks_like_a_row(cells, header) for cells in above_header):
        raise DataError(
            f"{url} has what looks like a row above its header, where it would go unread. Move "
            "the header to the top, or remove the lines above it."
        )
    return best


def _header_score(cells: Sequence[str], wanted: set[str]) -> _HeaderScore:
    hits = len(wanted & set(map(plain_name, cells)))
    filled = sum(map(bool, cells))
    return _HeaderScore(hits, filled > 1, filled if hits or _looks_like_names(cells) else 0)


def _looks_like_a_row(cells: Sequence[str], header: Sequence[str]) -> bool:
    """Tell data from a title, which fills few cells, and from group headings, with no numbers."""
    is_full = sum(map(bool, cells)) >= max(3, sum(map(bool, header)) / 2)
    return len(cells) == len(header) and is_full and any(cell[:1].isdigit() for cell in cells)


def columns_in_words(url: str, header: Sequence[str], wanted: Sequence[str] = ()) -> str:
    """List a file's columns for a message, unless its first line may be a patient's row.

    Args:
        url: The file.
        header: The cells of the line that was taken for its header.
        wanted: The names that the pipeline gives, which help to recognise a header.

    Returns:
        A sentence with up to 40 names, or one that says why they are not shown.
    """
    if names := _quotable(url, header, wanted):
        return f"Its columns are: {', '.join(names[:40])}."
    return "Its first line is not shown: if it has no header, that is a patient's row."


def _quotable(url: str, header: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """The names that a message may show, which is none unless they are surely a header.

    A patient's row of text alone can pass for names, so some must be wanted or usual ones.
    """
    names = [name for name in header if name.strip()]
    is_in_memory = not os.path.dirname(url)
    if is_parquet(url) or is_in_memory or all(len(name) == 1 for name in names):
        return names
    known = set(map(plain_name, wanted))
    familiar = {
        name for name in map(plain_name, names) if name in known or _HEADER_WORD.fullmatch(name)
    }
    if len(familiar & known) >= 2:
        return names
    return names if _looks_like_names(names) and len(familiar) >= min(2, len(names)) else []


def find_columns(url: str, columns: Sequence[Column], header: Sequence[str]) -> dict[str, int]:
    """Find some columns in a header. An exact spelling wins over one that is only alike.

    Args:
        url: The file, for messages.
        columns: Those that are wanted.
        header: The file's column names.

    Returns:
        The position of each column that the file has, by role.

    Raises:
        DataError: If a required column is absent, or a wanted one is there twice.
    """
    by_plain_name = defaultdict(list)
    for position, name in enumerate(header):
        by_plain_name[plain_name(name)].append(position)
    positions = {}
    for column in columns:
        alike = by_plain_name[plain_name(column.name)]
        matches = [i for i in alike if header[i] == column.name] or alike
        if len(matches) > 1:
            raise DataError(f"{url} has {len(matches)} columns named '{column.name}'. Rename one.")
        if matches:
            positions[column.role] = matches[0]
        elif column.required:
            raise _no_such_column(url, column, header, [wanted.name for wanted in columns])
    return positions


def _no_such_column(
    url: str, column: Column, header: Sequence[str], wanted: Sequence[str]
) -> DataError:
    quotable = _quotable(url, header, wanted)
    # A cell that is nearly the name that was asked for is safe to show, even if the rest is not.
    near = get_close_matches(column.name, header, n=1, cutoff=0.8)
    suggestion = did_you_mean(column.name, quotable or near)
    sentences = [f"{url} has no column '{column.name}'.{suggestion}"]
    if quotable or not near:
        sentences.append(columns_in_words(url, header, wanted))
    sentences.append(f"Name the right one with the option `{column.option}`.")
    return DataError(" ".join(sentences))


def require_readable(url: str, columns: Sequence[Column], cells: pl.DataFrame) -> None:
    """Refuse lists, structs and bytes, and durations anywhere but in a column of times.

    Args:
        url: The file, for messages.
        columns: Those that were asked for.
        cells: Those that were read, under their roles.
    """
    for column in columns:
        if column.role not in cells:
            continue
        dtype = cells[column.role].dtype
        is_time = column.option in ("time", "known_time", "stay_start", "stay_end", "onset")
        if dtype.is_nested() or dtype == pl.Binary or (dtype == pl.Duration and not is_time):
            raise DataError(f"{url}: column '{column.name}' holds {dtype}. Save it as text.")
