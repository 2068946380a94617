"""Looking for a table's columns: in a file, in its path, and in the tables joined to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ehrscale.core.errors import DataError
from ehrscale.sources.batches import WIDE
from ehrscale.sources.mapping.column_sources import ColumnSources, path_cells, require_columns
from ehrscale.sources.mapping.joins import JoinedTable
from ehrscale.sources.mapping.rules import RowOptions
from ehrscale.sources.mapping.wide import choose_wide_columns
from ehrscale.sources.readers.headers import Column, plain_name


@dataclass(frozen=True)
class ColumnFinder:
    """Finds the columns of one table in each of its files. `Layout` describes the attributes."""

    columns: Sequence[Column]
    rules: RowOptions
    wide: tuple[str, ...]
    not_wide: tuple[str, ...]
    spellings: tuple[str, ...]

    @cached_property
    def joined_tables(self) -> list[JoinedTable]:
        """The tables that `join` names."""
        return [JoinedTable.of(join, self.rules) for join in self.rules.join]

    def find(self, url: str, header: Sequence[str]) -> ColumnSources:
        """Look for each column in the file, then in its path, and then in the joined tables.

        Args:
            url: The file.
            header: Its column names.

        Returns:
            Where each column is.

        Raises:
            DataError: If a required column is nowhere.
        """
        names = set(map(plain_name, header))
        in_path = path_cells(url, self.rules.from_path)
        in_file = []
        from_path = {}
        elsewhere = []
        for column in self.columns:
            if plain_name(column.name) in names:
                in_file.append(column)
            elif column.role in in_path:
                from_path[column.role] = in_path[column.role]
            else:
                elsewhere.append(column)
        joined = self._joined_columns(url, header, elsewhere)
        if self.wide:
            in_file += self._wide_columns(url, header)
        require_columns(url, header, in_file, self.columns)
        return ColumnSources(in_file, from_path, joined)

    def _joined_columns(
        self, url: str, header: Sequence[str], columns: Sequence[Column]
    ) -> list[tuple[JoinedTable, list[Column]]]:
        """Take each column that the file lacks from the first joined table that has it."""
        drops_rows = any(join.only_matched for join in self.rules.join)
        if not (columns or drops_rows):
            return []  # No joined table is even opened.
        joined = [(table, list[Column]()) for table in self.joined_tables]
        for column in columns:
            for table, supplied in joined:
                if counterpart := table.column_for(column.name):
                    supplied.append(counterpart)
                    break
            else:
                require_columns(url, header, [column], self.columns)
        return joined if drops_rows or any(supplied for _, supplied in joined) else []

    def _wide_columns(self, url: str, header: Sequence[str]) -> list[Column]:
        """The file's columns that become codes. A glob takes none that fills a role or a key."""
        header = tuple(header)
        if header not in self._wide_by_header:
            in_use = [
                column.name for column in self.columns if column.option not in ("where", "recode")
            ]
            names = choose_wide_columns(
                header, self.wide, [*in_use, *self.not_wide], self.spellings
            )
            if not names:
                raise DataError(f"{url} has no column left for `columns`. Check the globs.")
            self._wide_by_header[header] = [
                Column(f"{WIDE}{name}", name, option="columns") for name in names
            ]
        return self._wide_by_header[header]

    @cached_property
    def _wide_by_header(self) -> dict[tuple[str, ...], list[Column]]:
        """A cache. With a file for each patient, one header comes many times."""
        return {}
