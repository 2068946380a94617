"""What a source is: tables, each made of pieces that workers read independently."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import Field, SerializeAsAny, TypeAdapter

from ehrscale.errors import SpecError
from ehrscale.spec import Spec, fingerprint, one_of
from ehrscale.store.manifest import Reading

# Raise this when the same file would give other rows. Stored events are then read again.
READING_REVISION = 1
SET_ASIDE = pl.Schema(
    {
        "file": pl.String,
        "line": pl.Int64,
        "reason": pl.String,
        "subject": pl.String,
        "row": pl.String,
    }
)
DESCRIPTIONS = {"code": pl.String, "description": pl.String}


@dataclass(frozen=True)
class Piece:
    """What one task reads: a file, a folder of small files, or nothing if it is generated."""

    url: str
    files: tuple[str, ...]

    @classmethod
    def file(cls, url: str) -> "Piece":
        return cls(url, (url,))


@dataclass
class Batch:
    """Some rows of a piece. Each source row is kept, set aside, or left out by a rule."""

    rows: pl.DataFrame
    set_aside: list[pl.DataFrame] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    zoned: set[bool] = field(default_factory=set)
    units: set[tuple[str, str]] = field(default_factory=set)

    @property
    def cell_types(self) -> dict[str, pl.DataType]:
        """By role, for rows that are still as the file has them."""
        return {c.name: c.dtype for c in self.rows if c.name not in ("file", "line")}

    def leave_out(self, rule: str, condition: pl.Expr | pl.Series) -> None:
        leaving = self.rows.select(condition).to_series().fill_null(False)
        if count := int(leaving.sum()):
            self.left_out[rule] += count
            self.rows = self.rows.filter(~leaving)

    def put_aside(self, faults: Mapping[str, pl.Expr], cells: Sequence[str]) -> None:
        """Set aside the rows with a fault, each under its first. They need `file` and `line`."""
        faulty = self.rows.select(pl.any_horizontal(faults.values()).fill_null(False)).to_series()
        if faulty.any():
            reason = pl.coalesce(pl.when(fault).then(pl.lit(why)) for why, fault in faults.items())
            # Durations have no cast to text.
            types = self.rows.schema
            texts = [
                (pl.col(c).dt.to_string() if types[c] == pl.Duration else pl.col(c))
                .cast(pl.String)
                .fill_null("")
                for c in cells
            ]
            row = pl.concat_str(texts, separator=" | ")
            subject = pl.col("subject") if "subject" in types else None
            aside = self.rows.filter(faulty).select(
                "file", "line", reason=reason, subject=subject, row=row
            )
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
    def read(self, piece: Piece, reading: Reading) -> Iterator[Batch]: ...

    @cached_property
    def identity(self) -> str:
        return fingerprint(READING_REVISION, type(self).__name__, self)


@dataclass(frozen=True)
class Table:
    name: str
    pieces: Sequence[Piece]
    reader: Reader
    max_bad_rows: float | None = None  # None where no bad row can be allowed.


class Source(Spec):
    """Where events come from. Its methods list files and check headers, and read no rows."""

    format: str
    max_bad_rows: Annotated[float, Field(ge=0)] = 0.01
    repeated_rows: Literal["keep", "drop"] | None = None

    @abstractmethod
    def event_tables(self) -> list[Table]: ...

    def event_readers(self) -> Mapping[str, Any]:
        """By table, the `EventReader`s that can also read rows held in memory."""
        return {}

    def label_tables(self) -> list[Table]:
        raise SpecError(
            f"cohort.path is missing, and a '{self.format}' source has no labels of its own. "
            "Give the path of a label file."
        )

    def split_tables(self) -> list[Table]:
        return []

    def descriptions(self) -> pl.DataFrame:
        return pl.DataFrame(schema=DESCRIPTIONS)

    def local_timezone(self) -> str | None:
        """The zone of times that are written without one."""
        return None

    def refuses_mixed_units(self) -> bool:
        return True


AnySource = Annotated[SerializeAsAny[Source], one_of(Source, "format")]
_SOURCES: TypeAdapter[Source] = TypeAdapter(AnySource)


def source_of(spec: dict[str, Any]) -> Source:
    """The source of a stored version."""
    return _SOURCES.validate_python(spec)
