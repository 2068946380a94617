"""Users' own tables, long or wide, mapped to events."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

import polars as pl
from pydantic import AfterValidator, Field, model_validator

from ehrscale.core.errors import SpecError
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.schema import BIRTH_CODE
from ehrscale.core.spec import Duration, Location, Name, OneOrMore, fingerprint
from ehrscale.sources.base import Piece, Source, SourceTable, Withheld
from ehrscale.sources.endings import TABLES
from ehrscale.sources.mapping.dictionaries import Dictionary, look_up
from ehrscale.sources.mapping.events import ONE_PER, EventReader
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.lookalikes import LOOKALIKES
from ehrscale.sources.mapping.rules import Rules
from ehrscale.sources.mapping.templates import Templates, braced, fixed, is_arithmetic, placeholders
from ehrscale.sources.parsing.clock import Precision, Timezone
from ehrscale.sources.readers.headers import plain
from ehrscale.sources.readers.listing import find_files


def _ascending(ends: tuple[float | None, float | None]) -> tuple[float | None, float | None]:
    if ends[0] is not None and ends[1] is not None and ends[0] > ends[1]:
        raise ValueError("give the lower end first, as in [6.5, 8].")
    return ends


Ranges = dict[str, Annotated[tuple[float | None, float | None], AfterValidator(_ascending)]]


class TableMap(Rules):
    """A file, folder or glob, and how its rows become events. `null` switches a column off."""

    path: Location
    """A file, folder or glob, also inside a .zip."""
    name: Name | None = None
    """For summaries."""
    subject: Templates = ("subject_id",)
    """The subject's id."""
    time: Templates = ("time",)
    """When it happened. A number, such as `0`, is one elapsed time for all rows."""
    code: Templates = ("code",)
    """What happened. A list is joined with `//`."""
    code_otherwise: Templates | None = None
    """The code where `code` is empty."""
    event: Annotated[str, Field(pattern=r"^[^{}]+$")] | None = None
    """One code for every row, such as `MEDS_BIRTH`."""
    value: Templates | None = ("numeric_value",)
    """Used if present. A value that is no finite number (`NEG`, `>6`) is kept as text."""
    value_otherwise: Templates | None = None
    """Free text for where `value` is empty. Only a plain number in it is one, and it has no say in
    the decimal mark."""
    text: Templates | None = ("text_value",)
    """Used if present."""
    known_time: Templates | None = ("known_time",)
    """When it was recorded. No earlier prediction sees it. Used if present."""
    known_after: Duration | None = None
    """No prediction sees a row until so long after its time, as for results with no time of their
    own. With `known_time`, the later holds."""
    bound: Templates | None = None
    """A column that may say that the value is only a bound: `<`, or a remark that starts `<0.5`."""
    one_per: Templates | None = None
    """Rows that agree in subject, time, code and these columns are one event, known with the first
    of them. The table is then held in memory."""
    unit: Templates | None = ("unit",)
    """If you set this, its value joins the code: `TEMP//°C`. Otherwise a column named `unit` must
    show one unit for each code."""
    columns: OneOrMore[str] = ()
    """For a wide table: names or globs of the columns that are each a code."""
    skip_columns: OneOrMore[str] = ()
    """What those globs are to pass over."""
    split: dict[str, Annotated[str, Field(min_length=1)]] = Field(default={})
    """`{column: separator}`, for several codes in one cell."""
    static: bool = False
    """Rows may lack a time, and are then static facts, which every prediction sees."""
    precision: Precision | None = None
    """`date`, `time`, or `mixed`, where every midnight is a date. By default it is detected."""
    skip_empty: bool = False
    """A row with no time or no code is no event, and not a fault."""
    bounded: bool = False
    """`> 89` and `<0.5` also give their number."""
    ranges: Ranges = Field(default={})
    """`{code glob: [low, high]}`. An event with a value outside is left out. `null` is no limit."""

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
        of_rows = placeholders(self.subject + self.time + (self.known_time or ()))
        if self.columns and {"cell", "column"} & {plain(each.name) for each in of_rows}:
            raise ValueError("{cell} and {column} give codes and values, and no subject or time.")
        used = {plain(each.name) for each in placeholders(self.code + (self.value or ()))}
        for name in (name for name in self.split if plain(name) not in used):
            raise ValueError(f"`split` names '{name}', which neither `code` nor `value` uses.")
        return self

    def reader(self, timezone: str | None) -> EventReader:
        timed = [] if self.static else ["time"]
        others = ["time", "value", "value_otherwise", "text", "known_time", "unit", "bound"]
        if self.columns or self.event:  # Only a long table has columns by default.
            named = {"time", "known_time", *self.model_fields_set}
            others = [role for role in others if role in named]
        roles = self.roles(["subject", *timed], [role for role in others if role not in timed])
        code = self.code[0] if len(self.code) == 1 else "//".join(map(braced, self.code))
        if self.columns and "code" not in self.model_fields_set:
            code = "{column}"
        if self.columns and "value" not in self.model_fields_set and "{cell}" not in code:
            roles["value"] = ("{cell}",)
        roles["code"] = (fixed(self.event) if self.event else code, *(self.code_otherwise or ()))
        roles |= {f"{ONE_PER}{name}": (name,) for name in self.one_per or ()}
        may_be_empty = self.skip_empty or bool(self.split)
        return EventReader(
            Layout(
                roles,
                self.part(Rules),
                self.columns,
                self.skip_columns,
                codes_may_be_empty=may_be_empty,
            ),
            timezone,
            self.precision or ("time" if self.fixed_time(self.time) else None),
            untimed_are_static=self.static,
            unit_in_code="unit" in self.model_fields_set,
            skip_empty=self.skip_empty,
            bounded=self.bounded,
            known_after=self.known_after,
            split=self.split,
            ranges=self.ranges,
        )


class Mapped(Source):
    """A source that is read by table maps: the user's own, or those of a known schema."""

    timezone: Timezone | None = None
    """The zone of times that have no offset, such as `Europe/Paris`. Stored times are then UTC."""

    @abstractmethod
    def maps(self) -> tuple[Sequence[TableMap], Sequence[Dictionary]]: ...

    def event_tables(self, withheld: Withheld) -> list[SourceTable]:
        tables = []
        for place, spec in self._named(self.maps()[0]).items():
            _refuse_arithmetic(place, spec)
            reader = spec.reader(self.timezone)
            pieces = reader.layout.pieces(spec.path, f"{place}.path", together=bool(spec.one_per))
            reader = _without_labels(place, reader, pieces, withheld)
            guessed = {r: p for r, p in LOOKALIKES.items() if r not in spec.model_fields_set}
            if spec.event == BIRTH_CODE:  # It was known before any record was made.
                guessed.pop("known_time", None)
            headers = {url: reader.layout.header(url) for piece in pieces for url in piece.files}
            for url, header in headers.items():
                reader.layout.require(
                    url, header, ["subject", "code", *["time"] * (not spec.static)]
                )
                reader.layout.refuse_lookalikes(url, header, guessed)
            reader.layout.refuse_uneven(headers, "known_time")
            reader = replace(reader, layout=reader.layout.spelt_alike(headers.values()))
            tables.append(SourceTable(place, pieces, reader, self.max_bad_rows))
        _refuse_overlap(tables)
        return tables

    def vocabulary_files(self) -> list[str]:
        return [url for each in self.maps()[1] for url in each.files()]

    def look_up(self, codes: pl.Series, role: str) -> pl.DataFrame:
        return look_up(self.maps()[1], codes, role)

    def check_codes(self, codes: pl.Series) -> None:
        for glob in (glob for ranges in self.plausible_ranges() for glob in ranges):
            if not matches(codes, [f"{glob}//*"]).any():
                require_matches(codes, [glob], "events: ranges", "codes")

    def is_mapped(self) -> bool:
        return True

    def local_timezone(self) -> str | None:
        return self.timezone

    def _named(self, maps: Sequence[TableMap]) -> dict[str, TableMap]:
        named = {each.name or f"events.tables.{i}": each for i, each in enumerate(maps)}
        if len(named) < len(maps):
            raise SpecError("events.tables: two tables have one name. Rename one.")
        return named


class Tables(Mapped):
    """Your own CSV files, Parquet files and workbooks."""

    format: Literal["table"] = "table"
    tables: Annotated[OneOrMore[TableMap], Field(min_length=1)]
    """How each table's rows become events."""
    dictionaries: OneOrMore[Dictionary] = ()
    """Tables of descriptions and parents of codes."""

    def maps(self) -> tuple[Sequence[TableMap], Sequence[Dictionary]]:
        return self.tables, self.dictionaries

    def plausible_ranges(self) -> list[Ranges]:
        return [table.ranges for table in self.tables]

    def dictionary_settings(self) -> object:
        return self.dictionaries

    def has_concept_ids(self) -> bool:
        named = (each.name for table in self.tables for each in placeholders(table.code))
        return any(plain(name).endswith("_concept_id") for name in named)

    def event_readers(self) -> dict[str, EventReader]:
        return {place: t.reader(self.timezone) for place, t in self._named(self.tables).items()}


def _refuse_arithmetic(place: str, spec: TableMap) -> None:
    if formulas := [template for template in spec.value or () if is_arithmetic(template)]:
        raise SpecError(
            f"{place}.value: '{formulas[0]}' would join texts, as in 120/80, and compute nothing. "
            "Read each number as a code with `columns`, or give it as `text` if texts are meant."
        )


def _without_labels(
    place: str, reader: EventReader, pieces: Sequence[Piece], withheld: Withheld
) -> EventReader:
    """A column that supplies the label never supplies a feature."""
    layout = reader.layout
    own = {url for piece in pieces for url in piece.files}
    joined = {url for join in layout.rules.join for url in find_files(join.path, TABLES, place)}
    shares_file = not withheld.files.isdisjoint(own | joined)
    features = [
        t
        for role in ("code", "value", "value_otherwise", "text")
        for t in layout.roles.get(role, ())
    ]
    used = placeholders((*features, *layout.rules.where))
    named = {plain(each.name) for each in used} | {*map(plain, layout.wide)}
    for name in (name for name in withheld.labels if shares_file and plain(name) in named):
        raise SpecError(
            f"{place} makes events of the column '{name}', which supplies the label, so a model "
            "would be shown its answer. Take it out of that table."
        )
    hidden = (*layout.not_wide, *withheld.labels, *withheld.attributes * shares_file)
    return replace(reader, layout=replace(layout, not_wide=hidden)) if layout.wide else reader


def _refuse_overlap(tables: Sequence[SourceTable]) -> None:
    first_in: dict[tuple[str, str], str] = {}
    for table in tables:
        reader = fingerprint(table.reader)
        for url in (url for piece in table.pieces for url in piece.files):
            first = first_in.setdefault((url, reader), table.name)
            if first != table.name:
                raise SpecError(
                    f"{first} and {table.name} both read {url}, which would double its rows. "
                    "Leave it out of one."
                )
