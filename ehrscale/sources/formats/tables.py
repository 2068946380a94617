"""Users' own tables, long or wide, mapped to events."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import polars as pl
from pydantic import AfterValidator, Field, model_validator

from ehrscale.core.errors import SpecError
from ehrscale.core.fingerprints import fingerprint
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.schema import BIRTH_CODE
from ehrscale.core.spec import Duration, Location, Name, OneOrMore
from ehrscale.sources.base import Piece, Source, SourceTable, Withheld
from ehrscale.sources.endings import TABLES
from ehrscale.sources.mapping.dictionaries import Dictionary, look_up
from ehrscale.sources.mapping.events import ONE_PER, EventReader
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.lookalikes import LOOKALIKES
from ehrscale.sources.mapping.revisions import DELETED, KEY, Revisions, with_any_spelling_of_flags
from ehrscale.sources.mapping.rules import RowOptions, Where
from ehrscale.sources.mapping.templates import Templates, braced, fixed, is_arithmetic, placeholders
from ehrscale.sources.parsing.clock import Precision, Timezone
from ehrscale.sources.readers.headers import plain_name
from ehrscale.sources.readers.listing import find_files
from ehrscale.store.records import SourceFile

_PlausibleRange = tuple[float | None, float | None]
_FEATURE_ROLES = ("code", "value", "value_otherwise", "text")


def _ascending(ends: _PlausibleRange) -> _PlausibleRange:
    low, high = ends
    if low is not None and high is not None and low > high:
        raise ValueError("give the lower end first, as in [6.5, 8].")
    return ends


Ranges = dict[str, Annotated[_PlausibleRange, AfterValidator(_ascending)]]


class TableMap(RowOptions):
    """A file, folder or glob, and how its rows become events. `null` switches a column off."""

    path: Location
    """The table to read: a file, a folder or a glob, also inside a .zip."""
    name: Name | None = None
    """What summaries and messages call this table. By default, its place in the list."""
    subject: Templates = ("subject_id",)
    """The column that holds the subject's id."""
    time: Templates = ("time",)
    """The column that says when the event happened. A number, such as `0`, is one elapsed time for
    all rows."""
    code: Templates = ("code",)
    """The column that says what happened, or a template such as `LAB//{itemid}`. A list is joined
    with `//`."""
    code_otherwise: Templates | None = None
    """The column or template that gives the code where `code` is empty."""
    event: Annotated[str, Field(pattern=r"^[^{}]+$")] | None = None
    """In place of `code`: one code for every row, such as `MEDS_BIRTH`."""
    value: Templates | None = ("numeric_value",)
    """The column that holds the event's number. A value that is no finite number (`NEG`, `>6`) is
    kept as text. The default column is used if present."""
    value_otherwise: Templates | None = None
    """A column of free text that stands in where `value` is empty. Only a plain number in it counts
    as a number, and it has no say in the decimal mark."""
    text: Templates | None = ("text_value",)
    """The column that holds the event's text value. The default column is used if present."""
    known_time: Templates | None = ("known_time",)
    """The column that says when the event was recorded. No earlier prediction sees it. The default
    column is used if present."""
    known_after: Duration | None = None
    """No prediction sees a row until so long after its time, as for results with no time of their
    own. With `known_time`, the later holds."""
    key: Templates | None = None
    """The column, or the columns, that identify an event within its subject. Rows with the same key
    are revisions, in order of `known_time`, path and line. A prediction sees the latest that was
    known by then."""
    deleted: Where = Field(default={})
    """The rows that delete the event with their `key`, written as `where` is: `{status: void}`.
    Their time, code and value may be empty."""
    bound: Templates | None = None
    """A column of signs or remarks, such as `<` or `<0.5`, that mark the value as a limit and not
    a measurement."""
    one_per: Templates | None = None
    """Rows that agree in subject, time, code and these columns are one event, known with the first
    of them. The table is then held in memory."""
    unit: Templates | None = ("unit",)
    """The column that holds the unit. If you set this, the unit joins the code: `TEMP//°C`.
    Otherwise a column named `unit` must show one unit for each code."""
    columns: OneOrMore[str] = ()
    """For a wide table: names or globs of the columns that are each a code, with their cells as
    values."""
    skip_columns: OneOrMore[str] = ()
    """The columns of a wide table to pass over, although a glob of `columns` matches them."""
    split: dict[str, Annotated[str, Field(min_length=1)]] = Field(default={})
    """`{column: separator}`, for cells that hold several codes or values. Each part gives an
    event."""
    static: bool = False
    """Rows may lack a time, and are then static facts, which every prediction sees."""
    precision: Precision | None = None
    """What the times are: each a `date`, which counts from the end of its day; each an exact
    `time`; or `mixed`, where every midnight is a date. By default this is detected."""
    skip_empty: bool = False
    """Leave out rows with no time or no code, as for a date of death that most subjects lack.
    Otherwise such rows are faults."""
    bounded: bool = False
    """Store a value such as `> 89` as the number 89, as well as text. Otherwise it is only text."""
    ranges: Ranges = Field(default={})
    """Plausible values, as `{code glob: [low, high]}`. An event with a value outside is left out.
    `null` is no limit."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.event and ("code" in self.model_fields_set or self.columns):
            raise ValueError("`event` gives every row one code. Remove `code` and `columns`.")
        if self.origin and not self.elapsed:
            raise ValueError("`origin` needs `elapsed`, the unit of the times that count from it.")
        if self.event == BIRTH_CODE and "%y" in "".join(self.time_format or ()):
            raise ValueError("a year of birth needs its century: 45 would be read as 2045.")
        if self.one_per and (self.columns or self.split):
            raise ValueError("`one_per` needs one event in a row. Remove `columns` and `split`.")
        if self.deleted and not self.key:
            raise ValueError(
                "`deleted` needs `key`, which says what a row deletes. To filter, use `where`."
            )
        if any(len(placeholders((template,))) > 1 for template in self.key or ()):
            raise ValueError("give the columns of `key` as a list, as in [order_id, item].")
        if self.key and self.one_per:
            raise ValueError("give `key` or `one_per`: both say which rows are one event.")
        in_subject_or_time = _plain_names(
            self.subject + self.time + (self.known_time or ()) + (self.key or ())
        )
        if self.columns and {"cell", "column"} & in_subject_or_time:
            raise ValueError(
                "{cell} and {column} give codes and values, and no subject, time or key."
            )
        in_code_or_value = _plain_names(self.code + (self.value or ()))
        for name in self.split:
            if plain_name(name) not in in_code_or_value:
                raise ValueError(f"`split` names '{name}', which neither `code` nor `value` uses.")
        return self

    def reader(self, timezone: str | None, place: str = "") -> EventReader:
        """Make the reader of this table. No file is opened.

        Args:
            timezone: The zone of times that have no offset.
            place: What the source calls this table, which keeps its keys apart from another's.

        Returns:
            A reader for its files, or for rows in memory that have its columns.
        """
        layout = Layout(
            self._templates_by_role(),
            self.as_base(RowOptions),
            self.columns,
            self.skip_columns,
            codes_may_be_empty=self.skip_empty or bool(self.split),
            deleted=with_any_spelling_of_flags(self.deleted),
        )
        return EventReader(
            layout,
            timezone,
            self.precision or ("time" if self.fixed_time(self.time) else None),
            untimed_are_static=self.static,
            unit_in_code="unit" in self.model_fields_set,
            skip_empty=self.skip_empty,
            bounded=self.bounded,
            known_after=self.known_after,
            split=self.split,
            ranges=self.ranges,
            revisions=Revisions(place) if self.key else None,
        )

    def _templates_by_role(self) -> dict[str, tuple[str, ...]]:
        given = self.model_fields_set
        required = ["subject"] if self.static else ["subject", "time"]
        others = ["time", "value", "value_otherwise", "text", "known_time", "unit", "bound"]
        if self.columns or self.event:  # Only a long table has default columns for its values.
            others = [role for role in others if role in {"time", "known_time", *given}]
        roles = self.roles(required, [role for role in others if role not in required])

        if self.event:
            code = fixed(self.event)
        elif self.columns and "code" not in given:
            code = "{column}"
        elif len(self.code) == 1:
            code = self.code[0]
        else:
            code = "//".join(map(braced, self.code))
        if self.columns and "value" not in given and "{cell}" not in code:
            roles["value"] = ("{cell}",)
        roles["code"] = (code, *(self.code_otherwise or ()))
        roles |= {f"{KEY}{name}": (name,) for name in self.key or ()}
        roles |= {f"{DELETED}{name}": (name,) for name in self.deleted}
        return roles | {f"{ONE_PER}{name}": (name,) for name in self.one_per or ()}


@dataclass(frozen=True)
class SourceMaps:
    """How a source's files are read.

    Attributes:
        tables: The tables that give events.
        dictionaries: The tables that give the descriptions and parents of codes.
    """

    tables: Sequence[TableMap]
    dictionaries: Sequence[Dictionary]


class Mapped(Source):
    """A source that is read by table maps: the user's own, or those of a known schema."""

    timezone: Timezone | None = None
    """The zone of times that have no offset, such as `Europe/Paris`. Stored times are then UTC."""

    @abstractmethod
    def maps(self) -> SourceMaps:
        """Say how the source's files are read, as they are now.

        Returns:
            The maps of its tables and its dictionaries.
        """

    def event_tables(self, withheld: Withheld) -> list[SourceTable]:
        tables = [
            self._event_table(place, table, withheld)
            for place, table in _by_place(self.maps().tables).items()
        ]
        _refuse_overlap(tables)
        return tables

    def vocabulary_files(self) -> list[str]:
        return [url for dictionary in self.maps().dictionaries for url in dictionary.files()]

    def look_up(self, codes: pl.Series, role: str) -> pl.DataFrame:
        return look_up(self.maps().dictionaries, codes, role)

    def check_codes(self, codes: pl.Series) -> None:
        for ranges in self.plausible_ranges():
            for glob in ranges:
                if not matches(codes, [f"{glob}//*"]).any():  # The code may have gained a unit.
                    require_matches(codes, [glob], "events: ranges", "codes")

    def is_mapped(self) -> bool:
        return True

    def local_timezone(self) -> str | None:
        return self.timezone

    def _event_table(self, place: str, table: TableMap, withheld: Withheld) -> SourceTable:
        """List one table's files, and check their headers."""
        _refuse_arithmetic(place, table)
        reader = table.reader(self.timezone, place)
        pieces = reader.layout.pieces(table.path, f"{place}.path", together=bool(table.one_per))
        layout = _without_labels(place, reader.layout, pieces, withheld)
        headers = layout.headers(pieces)
        required = ["subject", "code"] if table.static else ["subject", "code", "time"]
        # For a role that the user has not settled, a column that looks like it stops the run.
        lookalikes = {
            role: pattern
            for role, pattern in LOOKALIKES.items()
            if role not in table.model_fields_set
        }
        if table.event == BIRTH_CODE:  # A birth was known before any record was made.
            lookalikes.pop("known_time", None)
        for url, header in headers.items():
            layout.require(url, header, required)
            layout.refuse_lookalikes(url, header, lookalikes)
        layout.refuse_uneven(headers, "known_time")
        # A cohort changes how a table is read only if the table has one of its columns.
        present = {plain_name(name) for header in headers.values() for name in header}
        not_wide = [
            name
            for name in layout.not_wide
            if name in table.skip_columns or plain_name(name) in present
        ]
        layout = replace(layout, not_wide=tuple(not_wide))
        reader = replace(reader, layout=layout.spelt_alike(headers.values()))
        return SourceTable(place, pieces, reader, self.max_bad_rows)


class Tables(Mapped):
    """Your own CSV files, Parquet files and workbooks."""

    format: Literal["table"] = "table"
    tables: Annotated[OneOrMore[TableMap], Field(min_length=1)]
    """The tables to read, each with its path and the columns that give its events."""
    dictionaries: OneOrMore[Dictionary] = ()
    """Tables that give the descriptions of codes, for reports, and their parents, for
    hierarchies."""

    def maps(self) -> SourceMaps:
        return SourceMaps(self.tables, self.dictionaries)

    def plausible_ranges(self) -> list[Ranges]:
        return [table.ranges for table in self.tables]

    def refuse_stored_labels(
        self, withheld: Withheld, files: Sequence[SourceFile], codes: pl.Series
    ) -> None:
        for place, table in _by_place(self.tables).items():
            pieces = [Piece.file(file.url) for file in files if file.table == place]
            layout = _without_labels(place, table.reader(self.timezone).layout, pieces, withheld)
            hidden = set(map(plain_name, layout.not_wide)) - set(
                map(plain_name, table.skip_columns)
            )
            for code in codes if hidden else ():
                if names := [name for name in code.split("//") if plain_name(name) in hidden]:
                    raise SpecError(
                        f"The stored code '{code}' was made from the column '{names[0]}', which "
                        "this cohort reads, so a model would be shown its answer. Store the events "
                        f"again with that column under `skip_columns` of {place}."
                    )

    def dictionary_settings(self) -> object:
        return self.dictionaries

    def has_concept_ids(self) -> bool:
        names = [name for table in self.tables for name in _plain_names(table.code)]
        return any(name.endswith("_concept_id") for name in names)

    def event_readers(self) -> dict[str, EventReader]:
        tables = _by_place(self.tables)
        return {place: table.reader(self.timezone, place) for place, table in tables.items()}


def _plain_names(templates: Templates) -> set[str]:
    """The columns that some templates use, without regard to letter case and spacing."""
    return {plain_name(placeholder.name) for placeholder in placeholders(templates)}


def _by_place(tables: Sequence[TableMap]) -> dict[str, TableMap]:
    """The tables, by what messages call them: their name, or else their key in the pipeline."""
    by_place = {table.name or f"events.tables.{i}": table for i, table in enumerate(tables)}
    if len(by_place) < len(tables):
        raise SpecError("events.tables: two tables have one name. Rename one.")
    return by_place


def _refuse_arithmetic(place: str, table: TableMap) -> None:
    if formulas := [template for template in table.value or () if is_arithmetic(template)]:
        raise SpecError(
            f"{place}.value: '{formulas[0]}' would join texts, as in 120/80, and compute nothing. "
            "Read each number as a code with `columns`, or give it as `text` if texts are meant."
        )


def _without_labels(
    place: str, layout: Layout, pieces: Sequence[Piece], withheld: Withheld
) -> Layout:
    """A column that supplies the label never supplies a feature.

    Naming such a column is refused, and a wide table's globs pass it over.
    """
    files = {url for piece in pieces for url in piece.files}
    files |= {url for join in layout.rules.join for url in find_files(join.path, TABLES, place)}
    hidden = (*layout.not_wide, *withheld.labels)
    if not withheld.files.isdisjoint(files):
        templates = [template for role in _FEATURE_ROLES for template in layout.roles.get(role, ())]
        named = _plain_names((*templates, *layout.rules.where)) | set(map(plain_name, layout.wide))
        for name in withheld.labels:
            if plain_name(name) in named:
                raise SpecError(
                    f"{place} makes events of the column '{name}', which supplies the label, so a "
                    "model would be shown its answer. Take it out of that table."
                )
        hidden += withheld.attributes
    return replace(layout, not_wide=hidden) if layout.wide else layout


def _refuse_overlap(tables: Sequence[SourceTable]) -> None:
    """Two tables may share a file only if they read it differently."""
    first_table: dict[tuple[str, str], str] = {}
    for table in tables:
        assert isinstance(table.reader, EventReader)
        reader = fingerprint(replace(table.reader, revisions=None))
        urls = [url for piece in table.pieces for url in piece.files]
        for url in urls:
            first = first_table.setdefault((url, reader), table.name)
            if first != table.name:
                raise SpecError(
                    f"{first} and {table.name} both read {url}, which would double its rows. "
                    "Leave it out of one."
                )
