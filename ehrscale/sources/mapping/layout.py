"""From a table's own columns to the roles that a reader needs.

A role is what a column is used as, such as `subject`, `time` or `code`. Rows get there in two
steps. `Layout.read` gives each column that the pipeline names, under its key (`$item_id`), with
the table's rules applied. `Layout.with_roles` then fills in each role's templates from those.
"""

import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.sources.base import Piece
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.endings import TABLES
from ehrscale.sources.mapping import templates
from ehrscale.sources.mapping.column_finder import ColumnFinder
from ehrscale.sources.mapping.column_sources import (
    ColumnSources,
    named_columns,
    path_columns,
)
from ehrscale.sources.mapping.lookalikes import resembles
from ehrscale.sources.mapping.row_rules import apply_rules
from ehrscale.sources.mapping.rules import RowOptions, Where
from ehrscale.sources.mapping.templates import Placeholder, key_of
from ehrscale.sources.mapping.wide import CELL, COLUMN, preferred_spellings
from ehrscale.sources.parsing.values import NO_MARKERS, Markers, trimmed
from ehrscale.sources.readers.alike import AlikeFiles, alike_files
from ehrscale.sources.readers.any_file import read_header, read_table
from ehrscale.sources.readers.headers import Column, find_columns, plain_name, require_readable
from ehrscale.sources.readers.listing import find_files, in_groups, partition_cells

# Each step has a fixed cost, so the rows of small files are gathered until there are so many.
_MIN_BATCH_ROWS = 50_000


class Lookalike(NamedTuple):
    """A column that would go unread, and looks like one that the file lacks.

    Attributes:
        role: The role that the file does not fill.
        expected: The name under which its column was sought.
        similar: The unread column, as the file spells it.
    """

    role: str
    expected: str
    similar: str


@dataclass(frozen=True)
class Layout:
    """How a table's columns fill the roles.

    Attributes:
        roles: Each role's templates. For each row, the first that is not empty is used.
        rules: The table's spelling, joins and filters.
        wide: Names and globs of the columns that are each a code. A long table has none.
        not_wide: Names and globs of the columns that those globs pass over.
        spellings: The one spelling to use for each wide column that the files spell differently.
        verbatim: Whether typed text keeps its spaces and its markers, as MEDS requires.
        codes_may_be_empty: Whether a marker such as NULL is an empty code, and not a code.
        deleted: The conditions of a row that deletes an event. `where` never drops such a row.
    """

    roles: Mapping[str, tuple[str, ...]]
    rules: RowOptions = field(default_factory=RowOptions)
    wide: tuple[str, ...] = ()
    not_wide: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()
    verbatim: bool = False
    codes_may_be_empty: bool = False
    deleted: Where = field(default_factory=dict)

    @classmethod
    def of(cls, **names: str) -> Layout:
        """Make a layout with no rules.

        Args:
            names: One column or template for each role.

        Returns:
            The layout of a long table.

        Example:
            `Layout.of(subject="subject_id", split="split")`
        """
        return cls({role: (name,) for role, name in names.items()})

    @cached_property
    def columns(self) -> list[Column]:
        """Each column that an option names, other than the wide ones."""
        return named_columns(self.roles, self.rules, is_wide=bool(self.wide))

    # Before a run: finding the files, and checking their headers.

    def pieces(self, path: str, place: str, *, together: bool = False) -> list[Piece]:
        """Find the table's files, and share them out among tasks.

        Args:
            path: A file, folder or glob.
            place: The option that gave the path, for messages.
            together: Whether one task must see all the files.

        Returns:
            A piece for each file. Very many files, as with one for each patient, are grouped.
        """
        urls = find_files(path, TABLES, place)
        self.rules.refuse_idle(urls)
        joined = tuple(url for table in self._finder.joined_tables for url in table.urls)
        groups = [tuple(urls)] if together else in_groups(urls)
        return [Piece(group[0], group, joined) for group in groups]

    def header(self, url: str) -> list[str]:
        """Read a file's header, and check that every required column can be found.

        Args:
            url: The file.

        Returns:
            Its own column names, as it spells them.

        Raises:
            DataError: If a required column is not in the file, its path or a joined table.
        """
        header = read_header(url, self._header_names, self.rules)
        self._finder.find(url, header)
        return header

    def headers(self, pieces: Sequence[Piece]) -> dict[str, list[str]]:
        """Read and check the headers of a table, as `header` does that of one file.

        Args:
            pieces: The table's files.

        Returns:
            The column names by file. One file stands for those that follow it and are alike.
        """
        headers = {}
        for piece in pieces:
            for files in alike_files(piece.files, self._header_names, self.rules):
                first = files.urls[0]
                headers[first] = self._names_in(files)
                self._finder.find(first, headers[first])
        return headers

    def spelt_alike(self, headers: Iterable[Sequence[str]]) -> Layout:
        """Make the wide column `HR` of one file and `hr` of another give one code.

        Args:
            headers: The column names of every file of the table.

        Returns:
            A copy with `spellings` set.
        """
        return replace(self, spellings=preferred_spellings(headers) if self.wide else ())

    def filled_roles(self, url: str, header: Sequence[str]) -> set[str]:
        """Find the roles that a file fills.

        Args:
            url: The file.
            header: Its column names.

        Returns:
            The roles for which it has the columns of at least one template.
        """
        keys = [*self._finder.find(url, header).keys, COLUMN, CELL]
        types = dict.fromkeys(keys, pl.String())
        return {role for role in self.roles if self._cells(role, types, NO_MARKERS) is not None}

    def require(self, url: str, header: Sequence[str], roles: Sequence[str]) -> None:
        """Refuse a file that leaves a role unfilled, as it can if all its columns are optional.

        Args:
            url: The file.
            header: Its column names.
            roles: The roles that it must fill, if the layout has them.
        """
        present = self.filled_roles(url, header)
        unfilled = [role for role in roles if role in self.roles and role not in present]
        if unfilled:
            raise DataError(
                f"{url} has none of the columns that `{unfilled[0]}` names. Name one that it has."
            )

    def lookalikes(
        self, url: str, header: Sequence[str], patterns: Mapping[str, re.Pattern[str]]
    ) -> Iterator[Lookalike]:
        """Find unread columns that look meant for a role that the file does not fill.

        Args:
            url: The file.
            header: Its column names.
            patterns: By role, the names that suggest it, such as `LOOKALIKES`.

        Yields:
            The first such column for each role.
        """
        sources = self._finder.find(url, header)
        read = {plain_name(column.name) for column in sources.in_file}
        named = {
            plain_name(column.name) for column in sources.in_file if column.option != "columns"
        }
        in_path = [name for name in partition_cells(url) if key_of(name) not in sources.from_path]
        for role, pattern in patterns.items():
            # A recording time that a wide table's glob takes as one more code is still unread.
            in_use = named if role == "known_time" else read
            unread = [name for name in [*header, *in_path] if plain_name(name) not in in_use]
            similar = [name for name in unread if resembles(name, pattern)]
            expected = self.placeholders(role)
            if expected and similar and role not in self.filled_roles(url, header):
                yield Lookalike(role, expected[0].name, similar[0])

    def refuse_lookalikes(
        self, url: str, header: Sequence[str], patterns: Mapping[str, re.Pattern[str]]
    ) -> None:
        """Refuse a file in which `lookalikes` finds a column.

        Args:
            url: The file.
            header: Its column names.
            patterns: As for `lookalikes`.
        """
        lookalike = next(self.lookalikes(url, header, patterns), None)
        if lookalike:
            role, expected, similar = lookalike
            raise DataError(
                f"{url} has no column '{expected}', but it has '{similar}'. "
                f"Set `{role}: {similar}` to use it, or `{role}: null` to go without."
            )

    def refuse_uneven(self, headers: Mapping[str, Sequence[str]], role: str) -> None:
        """Refuse a table in which only some files fill a role, since nothing would show it.

        Args:
            headers: The column names of each file, by URL.
            role: An optional role, such as `known_time`.
        """
        fills = {url: role in self.filled_roles(url, header) for url, header in headers.items()}
        having = [url for url in headers if fills[url]]
        lacking = [url for url in headers if not fills[url]]
        if having and lacking:
            raise DataError(
                f"{lacking[-1]} has no column for `{role}`, and {having[-1]} has one. "
                "Add it, or give such files a table of their own."
            )

    # Reading the named columns.

    def read(self, piece: Piece) -> Generator[RowBatch]:
        """Read a piece's files, and apply the table's rules.

        Args:
            piece: One of `pieces`.

        Yields:
            Batches with `file`, `line` and the named columns: joined, recoded and filtered.
        """
        waiting: list[RowBatch] = []
        sources = None
        for batch, batch_sources in self._read_files(piece):
            if sources and waiting and not _can_concat(batch, waiting[0]):
                yield apply_rules(RowBatch.concat(waiting), self.rules, sources, self.deleted)
                waiting = []
            waiting.append(batch)
            sources = batch_sources
            if sum(len(gathered.rows) for gathered in waiting) >= _MIN_BATCH_ROWS:
                yield apply_rules(RowBatch.concat(waiting), self.rules, sources, self.deleted)
                waiting = []
        if sources and waiting:
            yield apply_rules(RowBatch.concat(waiting), self.rules, sources, self.deleted)

    def read_frame(self, frame: pl.DataFrame, place: str) -> RowBatch:
        """Read a table that is held in memory, as `read` does one in a file.

        Args:
            frame: The table, under its own column names.
            place: What messages call it. It stands in for the file's name.

        Returns:
            One batch, whose lines count from 1.
        """
        sources = self._finder.find(place, frame.columns)
        positions = find_columns(place, sources.in_file, frame.columns)
        cells = pl.DataFrame({key: frame.to_series(i) for key, i in positions.items()})
        require_readable(place, sources.in_file, cells)
        if not self.verbatim:
            cells = trimmed(cells)
        rows = cells.with_columns(file=pl.lit(place), line=pl.int_range(1, len(cells) + 1))
        return apply_rules(RowBatch(rows), self.rules, sources, self.deleted)

    # Filling the roles.

    def with_roles(
        self, rows: pl.DataFrame, roles: Sequence[str], spared: Iterable[str] = ()
    ) -> pl.DataFrame:
        """Fill in the templates of some roles.

        Args:
            rows: From `read` or `take`.
            roles: The roles to add. Those that the rows cannot fill are passed over.
            spared: Markers for an empty cell that are to stay as text. The others become null.

        Returns:
            The rows, with a column named after each role.
        """
        types = {column.name: column.dtype for column in rows}
        cells = {
            role: self._cells(role, types, self._markers_for(role).sparing(*spared))
            for role in roles
        }
        return rows.with_columns(**{role: cell for role, cell in cells.items() if cell is not None})

    def placeholders(self, role: str) -> list[Placeholder]:
        """List the columns that a role's templates name.

        Args:
            role: Any role. The layout need not have it.

        Returns:
            The placeholders, in the order in which they are written.
        """
        return templates.placeholders(self.roles.get(role, ()))

    def template_used(self, rows: pl.DataFrame, role: str) -> pl.Expr:
        """Find which of a role's templates fills each row.

        Args:
            rows: From `read` or `take`.
            role: One of the layout's roles.

        Returns:
            The text of the first template that is not empty, or else that of the last.
        """
        *earlier, last = self.roles[role]
        markers = self._markers_for(role)
        choices = []
        for template in earlier:
            cell = templates.evaluate((template,), rows.schema, markers)
            if cell is not None:
                choices.append(pl.when(cell.is_not_null()).then(pl.lit(template)))
        return pl.coalesce(*choices, pl.lit(last))

    def has_declared_marker(self, rows: pl.DataFrame, role: str) -> pl.Expr:
        """Find the rows in which a role is empty because of a marker listed under `missing`.

        Args:
            rows: From `with_roles`.
            role: One of the roles that they have.

        Returns:
            A mask with no nulls.
        """
        keys = [column.key for column in self.placeholders(role) if column.key in rows]
        markers = self.rules.markers
        if role in ("time", "known_time"):
            # NULL is how an export writes an empty time, even if `missing` lists it too.
            markers = markers.sparing(*markers.usual)
        marked = [markers.is_declared(pl.col(key), rows.schema[key]) for key in keys]
        return pl.col(role).is_null() & pl.any_horizontal(False, *marked)

    def subject_faults(self, rows: pl.DataFrame) -> dict[str, pl.Expr]:
        """Give the reasons for which a row may have no subject.

        Args:
            rows: From `with_roles`.

        Returns:
            Faults for `RowBatch.put_aside`, with the more specific first.
        """
        is_empty = pl.col("subject").is_null()
        written = self._cells("subject", rows.schema, NO_MARKERS)
        if written is None or not rows["subject"].has_nulls():
            return {"its subject is empty": is_empty}
        marker = "its subject is a marker for an empty cell (if NA is an id, set `not_missing: NA`)"
        return {marker: is_empty & written.is_not_null(), "its subject is empty": is_empty}

    def _cells(
        self, role: str, types: Mapping[str, pl.DataType], markers: Markers
    ) -> pl.Expr | None:
        return templates.evaluate(self.roles.get(role, ()), types, markers)

    def _markers_for(self, role: str) -> Markers:
        """The texts that count as an empty cell in this role."""
        markers = self.rules.markers
        if role == "subject":
            return markers.for_ids
        if role == "code":
            has_default = any(column.default is not None for column in self.placeholders(role))
            has_fallback = len(self.roles.get(role, ())) > 1
            may_be_empty = self.codes_may_be_empty or has_default or has_fallback
            return markers.for_codes(may_be_empty=may_be_empty)
        if role == "parent":
            return markers.for_codes(may_be_empty=True)
        if role == "text" and self.verbatim:
            return NO_MARKERS
        return markers

    @cached_property
    def _finder(self) -> ColumnFinder:
        return ColumnFinder(self.columns, self.rules, self.wide, self.not_wide, self.spellings)

    @cached_property
    def _header_names(self) -> list[Column]:
        """The named columns, to help find a header's line. Any of them may be absent."""
        named = [Column(column.role, column.name, required=False) for column in self.columns]
        return named + [Column(name, name, required=False) for name in self.wide]

    def _names_in(self, files: AlikeFiles) -> list[str]:
        if files.header:
            return files.header.names
        return read_header(files.urls[0], self._header_names, self.rules)

    def _read_files(self, piece: Piece) -> Iterator[tuple[RowBatch, ColumnSources]]:
        for files in alike_files(piece.files, self._header_names, self.rules):
            first = files.urls[0]
            sources = self._finder.find(first, self._names_in(files))
            if files.header:
                batches: Iterator[RowBatch] = files.read(sources.in_file, self.rules)
            else:
                batches = read_table(first, sources.in_file, self.rules, verbatim=self.verbatim)
            from_paths = path_columns(files.urls, self.rules.from_path, list(sources.from_path))
            for batch in batches:
                if from_paths:
                    batch.rows = batch.rows.with_columns(**from_paths)
                yield batch, sources


def _can_concat(one: RowBatch, other: RowBatch) -> bool:
    return one.rows.schema == other.rows.schema and one.separator == other.separator
