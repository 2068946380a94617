"""From a table's own columns to the roles that a reader needs."""

import posixpath
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.globs import matches
from ehrscale.sources.base import Piece, RowBatch
from ehrscale.sources.endings import TABLES, stem
from ehrscale.sources.mapping import templates
from ehrscale.sources.mapping.joins import Lookup
from ehrscale.sources.mapping.rules import Condition, Rules, Where
from ehrscale.sources.mapping.templates import key_of
from ehrscale.sources.parsing.values import (
    NO_MARKERS,
    Markers,
    id_texts,
    locator,
    recoded,
    trimmed,
)
from ehrscale.sources.readers.any_file import read_header, read_table
from ehrscale.sources.readers.headers import Column, locate, plain, require_readable
from ehrscale.sources.readers.listing import find_files, partition_cells

# What `{column}` and `{cell}` stand for in a wide table.
COLUMN, CELL = key_of("column"), key_of("cell")
WIDE = "wide:"  # Starts the name of each column that is to become a code.

_FILES_PER_PIECE = 500
_ROWS_WORTH_A_BATCH = 50_000


@dataclass(frozen=True)
class _Places:
    """Where one file's rows get their columns."""

    own: list[Column]
    from_path: dict[str, str | None]
    joined: list[tuple[Lookup, list[Column]]]


@dataclass(frozen=True)
class Layout:
    roles: Mapping[str, tuple[str, ...]]
    rules: Rules = field(default_factory=Rules)
    wide: tuple[str, ...] = ()
    not_wide: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()  # Of the headers that the files spell in several ways.
    verbatim: bool = False  # Whether typed text keeps its spaces and its markers.
    codes_may_be_empty: bool = False

    @classmethod
    def of(cls, **names: str) -> "Layout":
        return cls({role: (name,) for role, name in names.items()})

    @cached_property
    def columns(self) -> list[Column]:
        """Each column that is named anywhere, with the option that names it."""
        rules, found = self.rules, dict[str, Column]()
        named = {**self.roles, "origin": rules.origin or ()}
        wanted = [
            Column(each.key, each.name, not each.optional, role)
            for role, given in named.items()
            for each in templates.placeholders(given)
            if not (self.wide and each.key in (COLUMN, CELL))
        ]
        # A file in which no row is to be joined needs no key.
        keys = [
            templates.optional(name) if join.for_rows else name
            for join in rules.join
            for name in join.on
        ]
        tested = [name for join in rules.join for where in join.for_rows for name in where]
        for option, names in (("on", keys), ("where", [*rules.where, *tested])):
            parsed = templates.placeholders(tuple(names))
            wanted += [Column(each.key, each.name, not each.optional, option) for each in parsed]
        others = {column.role for column in wanted}  # An optional column stays so when recoded.
        wanted += [
            Column(key_of(name), name, key_of(name) not in others, "recode")
            for name in rules.recode
        ]
        for column in sorted(wanted, key=lambda column: not column.required):
            found.setdefault(column.role, column)
        return list(found.values())

    def pieces(self, path: str, place: str, *, together: bool = False) -> list[Piece]:
        """A piece changes with its joined tables. A file per patient is too small for a task."""
        urls = find_files(path, TABLES, place)
        self.rules.refuse_idle(urls)
        joined = tuple(url for lookup in self._lookups for url in lookup.urls)
        size = _FILES_PER_PIECE if len(urls) > _FILES_PER_PIECE else 1
        size = len(urls) if together else size
        groups = [tuple(urls[start : start + size]) for start in range(0, len(urls), size)]
        return [Piece(group[0], group, joined) for group in groups]

    def spelt_alike(self, headers: Iterable[Sequence[str]]) -> "Layout":
        """`HR` in one file and `hr` in another are one code."""
        names = sorted({name.strip() for header in headers for name in header} if self.wide else ())
        counts = Counter(map(plain, names))
        first = {plain(name): name for name in reversed(names) if counts[plain(name)] > 1}
        return replace(self, spellings=tuple(first.values()))

    def header(self, url: str) -> list[str]:
        """The file's column names, once every required column is found somewhere."""
        header = self._header(url)
        self._places(url, header)
        return header

    def present(self, url: str, header: Sequence[str]) -> set[str]:
        """The roles that this file fills."""
        places = self._places(url, header)
        keys = [c.role for c in places.own] + [c.role for _, cs in places.joined for c in cs]
        types = dict.fromkeys([*keys, *places.from_path, COLUMN, CELL], pl.String())
        return {role for role in self.roles if self._cells(role, types, NO_MARKERS) is not None}

    def require(self, url: str, header: Sequence[str], roles: Sequence[str]) -> None:
        """With all its columns optional and absent, a role would go unread without a word."""
        present = self.present(url, header)
        for role in (role for role in roles if role in self.roles and role not in present):
            raise DataError(
                f"{url} has none of the columns that `{role}` names. Name one that it has."
            )

    def lookalikes(
        self, url: str, header: Sequence[str], patterns: Mapping[str, re.Pattern[str]]
    ) -> Iterator[tuple[str, str, str]]:
        """Each role that a file lacks, its column's name, and an unread column that is like it."""
        places = self._places(url, header)
        named = {plain(column.name) for column in places.own if column.option != "columns"}
        in_path = [name for name in partition_cells(url) if key_of(name) not in places.from_path]
        for role, pattern in patterns.items():
            names = [each.name for each in templates.placeholders(self.roles.get(role, ()))]
            # A wide table's glob would take a recording time for one more code.
            read = named if role == "known_time" else {plain(each.name) for each in places.own}
            similar = [h for h in [*header, *in_path] if plain(h) not in read and _fits(pattern, h)]
            if names and similar and role not in self.present(url, header):
                yield role, names[0], similar[0]

    def refuse_lookalikes(
        self, url: str, header: Sequence[str], patterns: Mapping[str, re.Pattern[str]]
    ) -> None:
        for role, name, similar in self.lookalikes(url, header, patterns):
            raise DataError(
                f"{url} has no column '{name}', but it has '{similar}'. "
                f"Set `{role}: {similar}` to use it, or `{role}: null` to go without."
            )

    def refuse_uneven(self, headers: Mapping[str, Sequence[str]], role: str) -> None:
        """A file without a column that the others have would be treated differently, unseen."""
        has_role = {url: role in self.present(url, header) for url, header in headers.items()}
        if len(example := {has: url for url, has in has_role.items()}) > 1:
            raise DataError(
                f"{example[False]} has no column for `{role}`, and {example[True]} has one. "
                "Add it, or give such files a table of their own."
            )

    def read(self, piece: Piece) -> Generator[RowBatch, None, None]:
        """Batches with `file`, `line` and the named columns, joined, recoded and filtered."""
        waiting: list[RowBatch] = []
        places = None
        for batch, new_places in self._read_files(piece):
            if places and waiting and not _are_alike(batch, waiting[0]):
                yield self._ruled(RowBatch.concat(waiting), places)
                waiting = []
            waiting.append(batch)
            places = new_places
            if sum(len(each.rows) for each in waiting) >= _ROWS_WORTH_A_BATCH:
                yield self._ruled(RowBatch.concat(waiting), places)
                waiting = []
        if places and waiting:
            yield self._ruled(RowBatch.concat(waiting), places)

    def take(self, frame: pl.DataFrame, place: str) -> RowBatch:
        """A table in memory, as `read` gives one in a file."""
        places = self._places(place, frame.columns)
        positions = locate(place, places.own, frame.columns)
        cells = pl.DataFrame({role: frame.to_series(i) for role, i in positions.items()})
        require_readable(place, places.own, cells)
        rows = (cells if self.verbatim else trimmed(cells)).with_columns(
            file=pl.lit(place), line=pl.int_range(1, len(cells) + 1)
        )
        return self._ruled(RowBatch(rows), places)

    def with_roles(
        self, rows: pl.DataFrame, roles: Sequence[str], spared: Iterable[str] = ()
    ) -> pl.DataFrame:
        """The rows with a column for each of these roles that they fill.

        A marker for an empty cell becomes null, unless it is among those `spared`.
        """
        types = {column.name: column.dtype for column in rows}
        cells = {
            role: self._cells(role, types, self._markers_for(role).sparing(*spared))
            for role in roles
        }
        return rows.with_columns(**{role: cell for role, cell in cells.items() if cell is not None})

    def template_used(self, rows: pl.DataFrame, role: str) -> pl.Expr:
        """For each row, the first of a role's templates that is not empty."""
        given, markers = self.roles[role], self._markers_for(role)
        cells = {each: templates.evaluate((each,), rows.schema, markers) for each in given[:-1]}
        filled = [
            pl.when(c.is_not_null()).then(pl.lit(t)) for t, c in cells.items() if c is not None
        ]
        return pl.coalesce(*filled, pl.lit(given[-1]))

    def has_declared_marker(self, rows: pl.DataFrame, role: str) -> pl.Expr:
        """Whether a role is empty because one of its columns holds a marker of `missing`."""
        keys = [each.key for each in templates.placeholders(self.roles[role]) if each.key in rows]
        markers = self.rules.markers
        if role in ("time", "known_time"):  # There, NULL is how an export writes an empty cell.
            markers = markers.sparing(*markers.usual)
        marked = [markers.is_declared(pl.col(key), rows.schema[key]) for key in keys]
        return pl.col(role).is_null() & pl.any_horizontal(False, *marked)

    def subject_faults(self, rows: pl.DataFrame) -> dict[str, pl.Expr]:
        """Why a row may have no subject, the more telling reason first."""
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
        markers = self.rules.markers
        if role == "subject":
            return markers.for_ids
        if role == "code":
            given = self.roles.get(role, ())
            has_default = any(each.default is not None for each in templates.placeholders(given))
            may_be_empty = self.codes_may_be_empty or has_default or len(given) > 1
            return markers.for_codes(may_be_empty=may_be_empty)
        if role == "parent":
            return markers.for_codes(may_be_empty=True)
        return NO_MARKERS if role == "text" and self.verbatim else markers

    @cached_property
    def _lookups(self) -> list[Lookup]:
        return [Lookup.of(join, self.rules) for join in self.rules.join]

    def _header(self, url: str) -> list[str]:
        named = [Column(name, name, required=False) for name in self.wide]
        sought = [Column(c.role, c.name, required=False) for c in self.columns]
        return read_header(url, sought + named, self.rules)

    def _read_files(self, piece: Piece) -> Iterator[tuple[RowBatch, _Places]]:
        for url in piece.files:
            places = self._places(url, self._header(url))
            for batch in read_table(url, places.own, self.rules, verbatim=self.verbatim):
                if constants := {k: pl.lit(v, pl.String) for k, v in places.from_path.items()}:
                    batch.rows = batch.rows.with_columns(**constants)
                yield batch, places

    def _places(self, url: str, header: Sequence[str]) -> _Places:
        """A name is looked for in the file, then in its path, then in the joined tables."""
        in_file, in_path = set(map(plain, header)), self._path_cells(url)
        places = _Places([], {}, [])
        lent: dict[int, list[Column]] = {}
        for column in self.columns:
            if plain(column.name) in in_file:
                places.own.append(column)
            elif column.role in in_path:
                places.from_path[column.role] = in_path[column.role]
            else:
                offers = [(i, each.column_for(column.name)) for i, each in enumerate(self._lookups)]
                if offer := next(((i, found) for i, found in offers if found), None):
                    lent.setdefault(offer[0], []).append(offer[1])
                else:
                    locate(url, [column, *map(_as_optional, self.columns)], header)
        if lent or any(join.only_matched for join in self.rules.join):
            places.joined.extend((each, lent.get(i, [])) for i, each in enumerate(self._lookups))
        places.own.extend(self._wide_columns(url, header))
        locate(url, [*places.own, *map(_as_optional, self.columns)], header)
        return places

    def _path_cells(self, url: str) -> dict[str, str | None]:
        cells: dict[str, str | None] = {
            "file": stem(url),
            "folder": posixpath.basename(posixpath.dirname(url)),
            **partition_cells(url),
        }
        if pattern := self.rules.from_path:
            if not (found := re.search(pattern, url)):
                raise DataError(f"{url} does not fit `from_path`. Correct it, or narrow `path`.")
            cells |= found.groupdict()
        return {key_of(name): cell for name, cell in cells.items()}

    def _wide_columns(self, url: str, header: Sequence[str]) -> list[Column]:
        if not self.wide:
            return []
        if (key := tuple(header)) not in self._wide_by_header:
            self._wide_by_header[key] = self._find_wide_columns(url, header)
        return self._wide_by_header[key]

    @cached_property
    def _wide_by_header(self) -> dict[tuple[str, ...], list[Column]]:
        """With a file for each patient, one header comes many times."""
        return {}

    def _find_wide_columns(self, url: str, header: Sequence[str]) -> list[Column]:
        """A glob takes no column that has another use. A name's spelling becomes the code."""
        named = {plain(name): name for name in self.wide if "*" not in name}
        names = pl.Series([plain(name) for name in header], dtype=pl.String)
        used = [plain(c.name) for c in self.columns if c.option not in ("where", "recode")]
        globbed = matches(names, [plain(glob) for glob in self.wide if "*" in glob])
        globbed &= ~matches(names, [*used, *map(plain, self.not_wide), "", "unnamed:*"])
        found = {plain(h): h.strip() for h, fits in zip(header, globbed, strict=True) if fits}
        found |= {plain(name): name for name in self.spellings if plain(name) in found}
        if not (chosen := found | named):
            raise DataError(f"{url} has no column left for `columns`. Check the globs.")
        return [Column(f"{WIDE}{name}", name, option="columns") for name in chosen.values()]

    def _ruled(self, batch: RowBatch, places: _Places) -> RowBatch:
        rules = self.rules
        self._recode(batch, list(batch.rows.columns))
        for lookup, columns in places.joined:
            is_wanted = pl.repeat(not lookup.join.for_rows, len(batch.rows), eager=True)
            for where in lookup.join.for_rows:
                is_wanted |= self._meets(batch, where)
            lookup.add_to(batch, columns, is_wanted)
            self._recode(batch, [column.role for column in columns])
        for name, condition in rules.where.items():
            if (holds := self._holds(batch, name, condition)) is not None:
                batch.leave_out(f"filter on {name.strip('{?}')}", ~holds)
        return batch

    def _recode(self, batch: RowBatch, keys: Sequence[str]) -> None:
        if not (self.rules.integers or self.rules.recode):
            return
        maps = {plain(name): values for name, values in self.rules.recode.items()}
        keys = [key for key in keys if key.startswith(("$", WIDE))]
        names = pl.Series(
            [plain(k.removeprefix(WIDE).removeprefix("$")) for k in keys], dtype=pl.String
        )
        are_integers = matches(names, [plain(glob) for glob in self.rules.integers])
        for key, name, is_integer in zip(keys, names, are_integers, strict=True):
            cells = batch.rows[key]
            if is_integer and not cells.dtype.is_integer():
                ids = self.rules.markers.for_ids.without_markers(cells)
                cells = id_texts(ids, name, locator(batch.rows))
            if name in maps:
                cells = recoded(cells, maps[name])
            batch.rows = batch.rows.with_columns(cells)

    def _holds(self, batch: RowBatch, name: str, condition: Condition) -> pl.Series | None:
        """None if the rows lack the column."""
        markers = self.rules.markers.sparing(*condition.one_of, *condition.none_of)
        if (cell := templates.evaluate((name,), batch.rows.schema, markers)) is None:
            return None
        return condition.holds(
            batch.rows.with_columns(cell=cell)["cell"].alias(name), self.rules, batch
        )

    def _meets(self, batch: RowBatch, where: Where) -> pl.Series:
        meets = pl.repeat(True, len(batch.rows), eager=True)
        for name, condition in where.items():
            holds = self._holds(batch, name, condition)
            meets &= False if holds is None else holds
        return meets


def _are_alike(one: RowBatch, other: RowBatch) -> bool:
    return one.rows.schema == other.rows.schema and one.separator == other.separator


def _fits(pattern: re.Pattern[str], name: str) -> bool:
    """`ResultDt` is tried as `resultdt`, and as `result_dt`."""
    in_words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return any(pattern.fullmatch(plain(spelling)) for spelling in (name, in_words))


def _as_optional(column: Column) -> Column:
    return replace(column, required=False)
