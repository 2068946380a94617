"""Finding the columns that a pipeline names among those that a file has."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import polars as pl

from ehrscale.errors import DataError, did_you_mean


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


def looks_like_names(cells: Sequence[str]) -> bool:
    return not any(re.search(r"^\W*\d|\b\d{4}|\w: \w", cell) for cell in cells)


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
            # Without a header, the first line is patient data, which no message may quote.
            is_header = looks_like_names(header)
            names = [name for name in header if name.strip() and is_header]
            has = f"Its columns are: {', '.join(names[:40])}." if names else "It has no header."
            raise DataError(
                f"{url} has no column '{column.name}'.{did_you_mean(column.name, names)} {has} "
                f"Name the right one with the option `{column.option}`."
            )
    return positions


def require_readable(url: str, columns: Sequence[Column], cells: pl.DataFrame) -> None:
    for column in (column for column in columns if column.role in cells):
        dtype = cells[column.role].dtype
        is_time = column.option in ("time", "known_time", "stay_start", "stay_end")
        if dtype.is_nested() or dtype == pl.Binary or (dtype == pl.Duration and not is_time):
            raise DataError(f"{url}: column '{column.name}' holds {dtype}. Save it as text.")
