"""Finding a known schema's tables among the files of an extract, however they were cut up."""

import fnmatch
import glob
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
# A name such as `visit_detail` is no misspelling, but a table that no mapping reads.
_OTHER_TABLE = re.compile(r".*_(detail|cost|era|cause)\b")


@dataclass(frozen=True)
class _Place:
    """Where a table lies: a folder, a single file, or the folder of a run of shards."""

    table: str
    url: str
    is_sharded: bool = False


@dataclass(frozen=True)
class ExtractFiles:
    """The files of an extract, by the table that they belong to.

    Attributes:
        folder: The extract's folder or .zip.
        paths: By table, a file, a folder or a glob that takes in just its files.
        files: By table, the URLs of those files.
        other_files: The URLs that belong to no table that was sought.
        copies: The places of each table that lies in several, relative to the folder.
    """

    folder: str
    paths: dict[str, str]
    files: dict[str, list[str]]
    other_files: list[str]
    copies: dict[str, list[str]]

    @classmethod
    def of(cls, folder: str, tables: Collection[str]) -> ExtractFiles:
        """List a folder, and find tables in it at any depth and in any letter case.

        Args:
            folder: A folder or a .zip.
            tables: The names to look for, in lower case.

        Returns:
            The tables that are there. Of one that lies in several places, the first counts.
        """
        names = "|".join(sorted(tables, key=len, reverse=True))
        pattern = re.compile(
            rf"{_SCHEMA}(?P<table>{names})(?P<shard>{_SHARD}){_CODEC}", re.IGNORECASE
        )
        urls = list_files(folder, "events.path")
        by_table: dict[str, dict[_Place, list[str]]] = defaultdict(lambda: defaultdict(list))
        other_files = []
        for url in urls:
            if place := _place_of(url, folder, pattern):
                by_table[place.table][place].append(url)
            else:
                other_files.append(url)

        extract = cls(folder, paths={}, files={}, other_files=other_files, copies={})
        for by_place in by_table.values():
            extract._add_table(by_place, urls)
        return extract

    def refuse_copies(self, table: str) -> None:
        """Refuse a table that lies in several places, since either could be the one meant.

        Args:
            table: One that is about to be read.
        """
        if places := self.copies.get(table):
            raise DataError(
                f"events.path holds the table '{table}' twice, as {places[0]} and {places[1]}. "
                f"Move one away, or if both are parts of it, put them into a folder named {table}."
            )

    def refuse_near_miss(self, table: str) -> None:
        """Refuse an unread file that bears a table's name, since it may be that table.

        Args:
            table: One that is wanted and was not found.
        """
        for url in self.other_files:
            name = url.removeprefix(self.folder).lower()
            if re.search(rf"[^a-z]{table}s?([^a-z]|$)", name) and not _OTHER_TABLE.match(name):
                raise DataError(
                    f"events.path: there is no table '{table}', but there is {url}, which would "
                    f"go unread. If it is that table, save it as {table}.csv or {table}.parquet, "
                    f"or put it into a folder named {table}. If not, set `skip_tables: {table}`."
                )

    def _add_table(self, by_place: dict[_Place, list[str]], every_file: Sequence[str]) -> None:
        first, files = next(iter(by_place.items()))
        path = _glob_for(files, every_file) if first.is_sharded else first.url
        places = [urls[0] if place.is_sharded else place.url for place, urls in by_place.items()]
        if first.is_sharded:
            # Any other file that the glob takes in would be read as a shard, so it is a copy.
            for url in sorted(set(fnmatch.filter(every_file, path)) - set(files)):
                if posixpath.dirname(url) == first.url and url not in places:
                    places.append(url)
        self.paths[first.table] = path
        self.files[first.table] = files
        if len(places) > 1:
            self.copies[first.table] = [url.removeprefix(f"{self.folder}/") for url in places]


def _place_of(url: str, root: str, pattern: re.Pattern[str]) -> _Place | None:
    """A file belongs to the table that a folder above it names, unless its own name differs."""
    file_name = pattern.fullmatch(stem(url)) if url.lower().endswith(TABLES) else None
    folder = posixpath.dirname(url)
    while len(folder) > len(root):
        folder_name = pattern.fullmatch(re.sub(r"(?i)\.zip$", "", posixpath.basename(folder)))
        if folder_name and not folder_name["shard"]:
            table = folder_name["table"].lower()
            if not file_name or file_name["table"].lower() == table:
                return _Place(table, folder)
        folder = posixpath.dirname(folder)
    if not file_name:
        return None
    if file_name["shard"]:
        return _Place(file_name["table"].lower(), posixpath.dirname(url), is_sharded=True)
    return _Place(file_name["table"].lower(), url)


def _glob_for(shards: Sequence[str], every_file: Sequence[str]) -> str:
    """A glob for just these shards. `observation_*` would take `observation_period` too."""
    if len(shards) == 1:
        return shards[0]
    # What the first and the last in order have in common, all have.
    start = min(shards)
    last = max(shards)
    while not last.startswith(start):
        start = start[:-1]
    if sum(url.startswith(start) for url in every_file) == len(shards):
        return f"{glob.escape(start)}*"
    next_characters = {url[len(start) :][:1] for url in shards}
    # A hyphen comes last, where it cannot mean a range.
    choices = "".join(sorted(next_characters, key=lambda character: (character == "-", character)))
    return f"{glob.escape(start)}[{choices}]*"
