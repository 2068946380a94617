"""Finding the columns that a pipeline names among those that a file has."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ehrscale.errors import DataError, did_you_mean


@dataclass(frozen=True)
class Column:
    role: str  # The option that names it, and its name once read.
    name: str
    required: bool = True


def plain(name: str) -> str:
    """A header without the letter case and spacing in which people differ."""
    return re.sub(r"[\s_-]+", "_", name.strip('\ufeff" \t\xa0').lower())


def locate(url: str, columns: Sequence[Column], header: Sequence[str]) -> dict[str, int]:
    """The position of each column that the file has, by role."""
    positions = {}
    for column in columns:
        found = [i for i, name in enumerate(header) if name == column.name] or [
            i for i, name in enumerate(header) if plain(name) == plain(column.name)
        ]
        if len(found) > 1:
            raise DataError(f"{url} has {len(found)} columns named '{column.name}'. Rename one.")
        if found:
            positions[column.role] = found[0]
        elif column.required:
            # Without a header, the first line is patient data, which no message may quote.
            is_header = not any(re.match(r"\W*\d", name) for name in header)
            names = [name for name in header if name.strip() and is_header]
            has = f"Its columns are: {', '.join(names[:40])}." if names else "It has no header."
            raise DataError(
                f"{url} has no column '{column.name}'.{did_you_mean(column.name, names)} {has} "
                f"Name the right one with the option `{column.role}`."
            )
    return positions


def find_lookalikes(
    url: str,
    columns: Sequence[Column],
    header: Sequence[str],
    patterns: Mapping[str, re.Pattern[str]],
) -> list[tuple[Column, str]]:
    """Each absent column for which the header has an unread name that its role's pattern fits."""
    found = locate(url, columns, header)
    return [
        (column, name)
        for column in columns
        if column.role in patterns and column.role not in found
        for position, name in enumerate(header)
        if position not in found.values() and patterns[column.role].fullmatch(plain(name))
    ]
