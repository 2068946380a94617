"""Finding a known schema's tables among the files of an extract, however they were cut up."""

import fnmatch
import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ehrscale.core.errors import DataError
from ehrscale.sources.endings import TABLES, stem
from ehrscale.sources.readers.listing import list_files

# What exporters put after a table's name: `_0_0_0.snappy`, `0000_part_00`, `-00000-of-00002`.
_SHARD = r"(?>[-_. ]*(?:\d++|parts?|shard|chunk|of|c\d++|[0-9a-f]{8}[0-9a-f-]*+)(?=[-_. \d]|$))*"
_CODEC = r"(?:\.(?:snappy|gz|gzip|zstd?|lz4|brotli|csv|parquet))*"
# And before it: a database's schema, as in `cdm.person`.
_SCHEMA = r"(?:[\w-]+\.)*"
# These are tables of their own, which no mapping reads.
_OTHER_TABLE = re.compile(r".*_(detail|cost|era|cause)\b")


@dataclass(frozen=True)
class ExtractFiles:
    """By table, its `paths` (a file, a folder or a glob) and its `files`; and all other files."""

    folder: str
    paths: dict[str, str]
    files: dict[str, list[str]]
    other_files: list[str]
    copies: dict[str, list[str]]  # The places of each table that is in several.

    @classmethod
    def of(cls, folder: str, tables: Collection[str]) -> "ExtractFiles":
        names = "|".join(sorted(tables, key=len, reverse=True))
        pattern = re.compile(rf"{_SCHEMA}({names})({_SHARD}){_CODEC}", re.IGNORECASE)
        urls = list_files(folder, "events.path")
        # By table, the files in each place: a folder, one file, or a run of shards.
        places: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        others = []
        for url in urls:
            if found := _table_of(url, folder, pattern):
                places[found[0]][found[1]].append(url)
            else:
                others.append(url)
        paths, files, copies = {}, {}, {}
        for table, by_place in places.items():
            place, files[table] = next(iter(by_place.items()))
            paths[table] = _glob_for(files[table], urls) if place.endswith("*") else place
            if place.endswith("*"):  # A file that the glob takes in too would be read as a shard.
                strays = set(fnmatch.filter(urls, paths[table])) - set(files[table])
                by_place |= {
                    url: [url] for url in sorted(strays) if url.count("/") == place.count("/")
                }
            if len(by_place) > 1:
                shown = [own[0] if at.endswith("*") else at for at, own in by_place.items()]
                copies[table] = [at.removeprefix(f"{folder}/") for at in shown]
        return cls(folder, paths, files, others, copies)

    def refuse_copies(self, table: str) -> None:
        if places := self.copies.get(table):
            raise DataError(
                f"events.path holds the table '{table}' twice, as {places[0]} and {places[1]}. "
                f"Move one away, or if both are parts of it, put them into a folder named {table}."
            )

    def refuse_near_miss(self, table: str) -> None:
        """For a table that was not found: a file that bears its name may be that table."""
        for url in self.other_files:
            name = url.removeprefix(self.folder).lower()
            if re.search(rf"[^a-z]{table}s?([^a-z]|$)", name) and not _OTHER_TABLE.match(name):
                raise DataError(
                    f"events.path: there is no table '{table}', but there is {url}, which would "
                    f"go unread. If it is that table, save it as {table}.csv or {table}.parquet, "
                    f"or put it into a folder named {table}. If not, set `skip_tables: {table}`."
                )


def _table_of(url: str, root: str, pattern: re.Pattern[str]) -> tuple[str, str] | None:
    """The table that a file belongs to, and its place. That of a run of shards ends in `*`."""
    parent = posixpath.dirname(url)
    own = pattern.fullmatch(stem(url)) if url.lower().endswith(TABLES) else None
    folder = parent
    while len(folder) > len(root):
        named = pattern.fullmatch(re.sub(r"(?i)\.zip$", "", posixpath.basename(folder)))
        if named and not named[2] and (not own or own[1].lower() == named[1].lower()):
            return named[1].lower(), folder
        folder = posixpath.dirname(folder)
    if not own:
        return None
    return own[1].lower(), f"{parent}/*" if own[2] else url


def _glob_for(shards: Sequence[str], every_file: Sequence[str]) -> str:
    """One that takes in just these. `observation_*` would take `observation_period` too."""
    if len(shards) == 1:
        return shards[0]
    start = os.path.commonprefix(list(shards))  # noqa: RUF071
    if sum(url.startswith(start) for url in every_file) == len(shards):
        return f"{glob.escape(start)}*"
    following = "".join(
        sorted({url[len(start) :][:1] for url in shards}, key=lambda c: (c == "-", c))
    )
    return f"{glob.escape(start)}[{following}]*"
