"""What a source is: tables, each made of pieces that workers read independently."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import Field, SerializeAsAny, TypeAdapter

from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.spec import Spec, one_of
from ehrscale.sources.parsing.values import as_text, concat_cells
from ehrscale.sources.parsing.votes import sum_votes
from ehrscale.store.manifest import Omissions, Reading, Votes

SET_ASIDE = pl.Schema(
    {
        "file": pl.String,
        "line": pl.Int64,
        "reason": pl.String,
        "subject": pl.String,
        "row": pl.String,
        "code": pl.String,
    }
)


@dataclass(frozen=True)
class Piece:
    """What one task reads: a file, a folder of small files, or nothing if it is generated."""

    url: str
    files: tuple[str, ...]
    joined: tuple[str, ...] = ()

    @property
    def read(self) -> tuple[str, ...]:
        return self.files + self.joined

    @classmethod
    def file(cls, url: str) -> "Piece":
        return cls(url, (url,))


@dataclass(frozen=True)
class Withheld:
    """The columns that a cohort reads from these files, which are not for features."""

    files: frozenset[str] = frozenset()
    labels: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()


@dataclass
class RowBatch:
    """Some rows of a piece. Each source row is kept, set aside, or left out by a rule."""

    rows: pl.DataFrame
    set_aside: list[pl.DataFrame] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    zoned: set[bool] = field(default_factory=set)
    precisions: set[tuple[str, str]] = field(default_factory=set)  # A role, and `date` or `time`.
    partial_codes: set[str] = field(default_factory=set)  # With a month or a year for a time.
    separator: str = ""  # Files that differ in it come from different systems.
    votes: dict[str, Votes] = field(default_factory=dict)
    units: set[tuple[str, str]] = field(default_factory=set)
    static_codes: set[str] = field(default_factory=set)  # Of those that have units.
    extra: int = 0  # Events beyond the first, of rows that hold several.
    encodings: set[str] = field(default_factory=set)  # Those that were found, and are not UTF.
    # For each column that came from a joined table, the column that says if a row had a match.
    joined: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def concat(batches: Sequence["RowBatch"]) -> "RowBatch":
        """Batches as they came from files."""
        if len(batches) == 1:
            return batches[0]
        return RowBatch(
            concat_cells([batch.rows for batch in batches]),
            [frame for batch in batches for frame in batch.set_aside],
            sum((batch.left_out for batch in batches), Counter()),
            separator=batches[0].separator,
            votes=sum_votes(batch.votes for batch in batches),
            encodings={name for batch in batches for name in batch.encodings},
            joined={key: name for batch in batches for key, name in batch.joined.items()},
        )

    def leave_out(self, rule: str, condition: pl.Expr | pl.Series) -> None:
        leaving = self.rows.select(condition).to_series().fill_null(False)
        if count := int(leaving.sum()):
            self.left_out[rule] += count
            self.rows = self.rows.filter(~leaving)

    def add_votes(self, column: str, votes: Votes | None) -> None:
        if votes and votes.cells:
            self.votes = sum_votes([self.votes, {f"{column} {self.separator}": votes}])

    def refuse_faults(self, fix: str) -> None:
        """Stop at the first row that was set aside, for a table in which none may be."""
        if self.set_aside:
            file, line, reason, *_ = self.set_aside[0].row(0)
            raise DataError(f"{file}, line {line}: {reason}. {fix}")

    def put_aside(
        self,
        faults: Mapping[str, pl.Expr],
        codes: Callable[[pl.DataFrame], pl.Series] | None = None,
    ) -> None:
        """Set aside the rows with a fault, each under its first. They need `file` and `line`."""
        faulty = self.rows.select(pl.any_horizontal(faults.values()).fill_null(False)).to_series()
        if faulty.any():
            reason = pl.coalesce(pl.when(fault).then(pl.lit(why)) for why, fault in faults.items())
            types = self.rows.schema
            columns = [name for name in types if name.startswith(("$", "wide:"))]
            texts = [as_text(name, types[name]).fill_null("") for name in columns]
            row = pl.concat_str(texts, separator=" | ")
            subject = as_text("subject", types["subject"]) if "subject" in types else None
            rows = self.rows.filter(faulty)
            code = codes(rows) if codes else None
            aside = rows.select("file", "line", reason=reason, subject=subject, row=row, code=code)
            self.set_aside.append(aside.cast(SET_ASIDE))
            self.rows = self.rows.filter(~faulty)


class Reader(ABC):
    """How a table is read. Subclasses are frozen dataclasses, and travel to the workers."""

    def survey(self, pieces: Sequence[Piece], known: Reading) -> Reading:
        """Settle what must hold for the whole table, before any piece is read."""
        return known

    def estimate_rows(self, piece: Piece) -> int:
        """Roughly, from metadata. It need only be known where it could exceed the events."""
        return 0

    @abstractmethod
    def read(self, piece: Piece, reading: Reading) -> Iterator[RowBatch]: ...


@dataclass(frozen=True)
class SourceTable:
    name: str
    pieces: Sequence[Piece]
    reader: Reader
    max_bad_rows: float | None = None  # None where no bad row can be allowed.


class Source(Spec):
    """Where events come from. `format` names the kind of source."""

    format: str
    max_bad_rows: Annotated[float, Field(ge=0)] = 0.01
    """How many rows may be set aside: below 1 a share of each table, and otherwise a count."""
    repeated_rows: Literal["keep", "drop"] | None = None
    """Whether to `keep` or `drop` a row that another file has too. Unset, it stops the run."""

    @abstractmethod
    def event_tables(self, withheld: Withheld) -> list[SourceTable]: ...

    def event_readers(self) -> Mapping[str, Any]:
        """By table, the `EventReader`s that can also read rows held in memory."""
        return {}

    def label_tables(self) -> list[SourceTable]:
        raise SpecError(
            f"cohort.path is missing, and a '{self.format}' source has no labels of its own. "
            "Give the path of a label file."
        )

    def split_tables(self) -> list[SourceTable]:
        return []

    def omissions(self) -> Omissions:
        """The tables that it looked for in vain, and the files that it has no use for."""
        return Omissions()

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Add its advice to an error in reading its files."""
        try:
            yield
        except DataError as error:
            if advice := self.advice_on(error.args[0]):
                raise DataError(f"{error.args[0]} {advice}") from None
            raise

    def advice_on(self, message: str) -> str:
        """Where to set the keys that an error names, if that is not where a reader would look."""
        return ""

    def has_concept_ids(self) -> bool:
        """Whether a code that ends in a plain number is a concept of OMOP."""
        return False

    def vocabulary_files(self) -> list[str]:
        """The files that `look_up` reads."""
        return []

    def every_file(self) -> list[str]:
        """The files that it would read now, joined tables and dictionaries included."""
        tables = [*self.event_tables(Withheld()), *self.split_tables()]
        read = [url for table in tables for piece in table.pieces for url in piece.read]
        return [*read, *self.vocabulary_files()]

    def dictionary_settings(self) -> object:
        """Whatever else decides what `look_up` finds."""
        return None

    def look_up(self, codes: pl.Series, role: str) -> pl.DataFrame:
        """Rows of a `code` and its `description`, or one of its `parent`s."""
        return pl.DataFrame(schema={"code": pl.String, role: pl.String})

    def describe(self, codes: pl.Series) -> pl.DataFrame:
        """Each code and its description. `LAB//1//mg/dL` may take that of `LAB//1`."""
        stems = codes.alias("code").to_frame().with_columns(stem="code")
        levels = [stems]
        while len(stems := stems.filter(pl.col("stem").str.contains("//", literal=True))):
            stems = stems.with_columns(pl.col("stem").str.replace(r"(?s)^(.*)//.*?$", "$1"))
            levels.append(stems)
        asked = pl.concat(levels)
        known = self.look_up(asked["stem"].unique(), "description").rename({"code": "stem"})
        nearest = pl.col("stem").str.len_bytes(), "description"
        found = asked.join(known, on="stem").sort(nearest, descending=[True, False])
        found = found.unique("code", keep="first").drop("stem")
        return levels[0].drop("stem").join(found, on="code", how="left", maintain_order="left")

    def local_timezone(self) -> str | None:
        """The zone of times that are written without one."""
        return None

    def check_codes(self, codes: pl.Series) -> None:
        """Refuse settings that name no stored code."""

    def plausible_ranges(self) -> Sequence[Mapping[str, tuple[float | None, float | None]]]:
        """For each table, the least and the greatest value that it keeps, by code or glob."""
        return []

    def has_levels(self) -> bool:
        """Whether its text values are answers such as NEG, and not free text."""
        return True

    def is_mapped(self) -> bool:
        """Whether a pipeline says how rows become events, and so can mend what is ambiguous.

        If not, a code with several units or static values is refused only where it is used.
        """
        return False

    def outcome_name(self) -> str:
        """What its own labels say."""
        return ""


AnySource = Annotated[SerializeAsAny[Source], one_of(Source, "format")]
_SOURCES: TypeAdapter[Source] = TypeAdapter(AnySource)


def source_of(spec: dict[str, Any]) -> Source:
    """The source of a stored version."""
    return _SOURCES.validate_python(spec)
