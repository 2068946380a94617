"""What a source is: tables, each made of pieces that workers read independently.

A `Source` lists its `SourceTable`s. Each has `Piece`s, and a `Reader` that turns one piece into
`RowBatch`es. A new source subclasses `Source`, and gives `format` a name of its own.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import Field, SerializeAsAny, TypeAdapter

from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.spec import Spec, one_of
from ehrscale.sources.parsing.values import as_text, concat_cells
from ehrscale.sources.parsing.votes import sum_votes
from ehrscale.store.manifest import Omissions, PipelineManifest, Reading, Votes

# In a batch, these prefixes tell a file's own columns from the roles that are made of them.
NAMED = "$"  # An option of the pipeline names this column.
WIDE = "wide:"  # This column of a wide table is to become a code.

# This is what is kept of each row that has a fault.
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
    """What one task reads.

    Attributes:
        url: Its name in manifests and messages: a file, a folder, or the first of its files.
        files: The files that hold its rows. Generated data has none.
        joined: The files of its joined tables. A change to one of them changes the piece.
    """

    url: str
    files: tuple[str, ...]
    joined: tuple[str, ...] = ()

    @property
    def read(self) -> tuple[str, ...]:
        """Every file that its rows depend on."""
        return self.files + self.joined

    @classmethod
    def file(cls, url: str) -> Piece:
        """Make the piece for one file.

        Args:
            url: The file.

        Returns:
            A piece with no joined tables.
        """
        return cls(url, (url,))


@dataclass(frozen=True)
class Withheld:
    """The columns that a cohort reads, which must not become features.

    Attributes:
        files: The files from which it reads them.
        labels: The names of the columns that supply its label.
        attributes: The names of the columns that supply its attributes.
    """

    files: frozenset[str] = frozenset()
    labels: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()


@dataclass
class RowBatch:
    """Some rows of a piece, and what reading them has shown.

    Each row of a file is accounted for: it is kept, set aside for a fault, or left out by a rule.

    Attributes:
        rows: The rows that are kept. Each step of reading replaces them.
        set_aside: The rows with a fault, in frames with the columns of `SET_ASIDE`.
        left_out: How many rows each rule has left out.
        zoned: Holds True if some times had a known zone, and False if some had none.
        precisions: Each role of times, paired with `date` or `time` for what it has held.
        partial_codes: The codes for which some time is only a month or a year.
        separator: That of a text file. Files that differ in it likely come from different
            systems, so their votes are counted apart.
        votes: What the cells show of the decimal mark and the order of dates, by column and
            separator.
        units: Each code, paired with each unit in which it has a number.
        static_codes: Those of the codes in `units` that have static events.
        extra: The number of events beyond the first, in rows that hold several.
        encodings: The encodings that were detected, other than UTF.
        joined: For each column from a joined table, the column that says which rows had a match.
    """

    rows: pl.DataFrame
    set_aside: list[pl.DataFrame] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    zoned: set[bool] = field(default_factory=set)
    precisions: set[tuple[str, str]] = field(default_factory=set)
    partial_codes: set[str] = field(default_factory=set)
    separator: str = ""
    votes: dict[str, Votes] = field(default_factory=dict)
    units: set[tuple[str, str]] = field(default_factory=set)
    static_codes: set[str] = field(default_factory=set)
    extra: int = 0
    encodings: set[str] = field(default_factory=set)
    joined: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def concat(batches: Sequence[RowBatch]) -> RowBatch:
        """Stack batches whose cells are not yet parsed.

        Args:
            batches: At least one. What only parsing fills in, such as `units`, is not kept.

        Returns:
            One batch, with the separator of the first.
        """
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
        """Drop some rows that are not wanted, and count them.

        Args:
            rule: The name under which the summary counts them.
            condition: True for the rows to drop. A null keeps its row.
        """
        leaving = self.rows.select(condition).to_series().fill_null(False)
        if count := int(leaving.sum()):
            self.left_out[rule] += count
            self.rows = self.rows.filter(~leaving)

    def add_votes(self, column: str, votes: Votes | None) -> None:
        """Note what a column has shown of its decimal mark or its order of dates.

        Args:
            column: The name under which its votes are added up.
            votes: None, or votes of no cells, change nothing.
        """
        if votes and votes.cells:
            self.votes = sum_votes([self.votes, {f"{column} {self.separator}": votes}])

    def refuse_faults(self, fix: str) -> None:
        """Stop at the first row that was set aside, for a table in which none may be.

        Args:
            fix: A sentence that tells the user what to do.
        """
        if self.set_aside:
            file, line, reason, *_ = self.set_aside[0].row(0)
            raise DataError(f"{file}, line {line}: {reason}. {fix}")

    def put_aside(
        self,
        faults: Mapping[str, pl.Expr],
        codes: Callable[[pl.DataFrame], pl.Series] | None = None,
    ) -> None:
        """Move the rows that have a fault to `set_aside`. They need `file` and `line`.

        Args:
            faults: For each reason, which rows have it. A row is listed under its first.
            codes: Gives the codes that the faulty rows would have had.
        """
        is_faulty = self.rows.select(
            pl.any_horizontal(faults.values()).fill_null(False)
        ).to_series()
        if not is_faulty.any():
            return
        faulty = self.rows.filter(is_faulty)
        types = faulty.schema
        written = [name for name in types if name.startswith((NAMED, WIDE))]
        texts = [as_text(name, types[name]).fill_null("") for name in written]
        aside = faulty.select(
            "file",
            "line",
            reason=pl.coalesce(pl.when(fault).then(pl.lit(why)) for why, fault in faults.items()),
            subject=as_text("subject", types["subject"]) if "subject" in types else None,
            row=pl.concat_str(texts, separator=" | "),
            code=codes(faulty) if codes else None,
        )
        self.set_aside.append(aside.cast(SET_ASIDE))
        self.rows = self.rows.filter(~is_faulty)


class Reader(ABC):
    """How a table is read. Subclasses are frozen dataclasses, and travel to the workers."""

    def infer_reading(self, pieces: Sequence[Piece], known: Reading) -> Reading:
        """Infer how the table writes dates and numbers, before any piece is read.

        Args:
            pieces: Its new pieces.
            known: What its stored pieces have already shown.

        Returns:
            What to pass to `read` for every piece, so that all are read alike.
        """
        return known

    def estimate_rows(self, piece: Piece) -> int:
        """Estimate a piece's rows from metadata, to help choose the number of partitions.

        Args:
            piece: One of the table's pieces.

        Returns:
            A rough count. 0 will do for a table that cannot have more rows than the events.
        """
        return 0

    @abstractmethod
    def read(self, piece: Piece, reading: Reading) -> Iterator[RowBatch]:
        """Read one piece.

        Args:
            piece: One of the table's pieces.
            reading: The format that was inferred for the whole table.

        Yields:
            Batches of events or of prediction rows, in any order.
        """


@dataclass(frozen=True)
class SourceTable:
    """One table of a source, ready to be read.

    Attributes:
        name: What manifests and messages call it.
        pieces: Its files, shared out among tasks.
        reader: How each piece is read.
        max_bad_rows: How many rows may be set aside, as for `Source`. With None, no row may
            be, and no option can allow it.
    """

    name: str
    pieces: Sequence[Piece]
    reader: Reader
    max_bad_rows: float | None = None


class Source(Spec):
    """Where events come from. `format` names the kind of source."""

    format: str
    max_bad_rows: Annotated[float, Field(ge=0)] = 0.01
    """How many unreadable rows a table may have before the run stops. A number below 1 is a share
    of the table's rows, and any other is a count. Such rows are set aside and listed."""
    repeated_rows: Literal["keep", "drop"] | None = None
    """What to do with a row that another file has too: `drop` it if the files are overlapping
    exports, or `keep` it if both are real events. Unset, such rows stop the run."""

    @abstractmethod
    def event_tables(self, withheld: Withheld) -> list[SourceTable]:
        """Find the files of events, and check their headers.

        Args:
            withheld: The columns that must give no events.

        Returns:
            Tables whose readers give `subject_id` and the columns of stored events.
        """

    def event_readers(self) -> Mapping[str, Any]:
        """Give the readers that can also read a caller's rows from memory.

        Returns:
            An `EventReader` for each table, by name. With none, such rows must be in MEDS form.
        """
        return {}

    def label_tables(self) -> list[SourceTable]:
        """Find the source's own labels, for a cohort that names no file.

        Returns:
            Tables whose readers give prediction rows.

        Raises:
            SpecError: If this kind of source has no labels.
        """
        raise SpecError(
            f"cohort.path is missing, and a '{self.format}' source has no labels of its own. "
            "Give the path of a label file."
        )

    def split_tables(self) -> list[SourceTable]:
        """Find the source's own division of its subjects into splits.

        Returns:
            Tables whose readers give `subject_id` and `split`. There may be none.
        """
        return []

    def omissions(self) -> Omissions:
        """Compare the files with the schema that the source expects.

        Returns:
            The tables that are absent, and the files that it has no use for.
        """
        return Omissions()

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Append `advice_on` to any `DataError` that is raised inside the `with` block."""
        try:
            yield
        except DataError as error:
            if advice := self.advice_on(error.args[0]):
                raise DataError(f"{error.args[0]} {advice}") from None
            raise

    def advice_on(self, message: str) -> str:
        """Say where to set the options that an error names, if this source has them elsewhere.

        Args:
            message: The error's text.

        Returns:
            A sentence to append, or "" for none.
        """
        return ""

    def as_fitted(self, manifest: PipelineManifest) -> Self:
        """Adjust the source, so that its codes are named as a fitted version knows them.

        Args:
            manifest: The version that is applied to this source's events.

        Returns:
            A copy with other options, or most often the source itself.
        """
        return self

    def has_concept_ids(self) -> bool:
        """Say whether codes can be looked up in OMOP's vocabularies.

        Returns:
            Whether a plain number at the end of a code is a concept's id.
        """
        return False

    def vocabulary_files(self) -> list[str]:
        """List the files that `look_up` reads.

        Returns:
            Their URLs. A change to one renews the stored descriptions.
        """
        return []

    def every_file(self) -> list[str]:
        """List all the files that a run would read now.

        Returns:
            The URLs of events, splits, joined tables and dictionaries.
        """
        tables = [*self.event_tables(Withheld()), *self.split_tables()]
        read = [url for table in tables for piece in table.pieces for url in piece.read]
        return [*read, *self.vocabulary_files()]

    def dictionary_settings(self) -> object:
        """Give whatever decides the answers of `look_up`, other than the content of its files.

        Returns:
            Specs or plain data, for a reuse key.
        """
        return None

    def look_up(self, codes: pl.Series, role: str) -> pl.DataFrame:
        """Read what the source's dictionaries say of some codes.

        Args:
            codes: The codes, as text.
            role: `description` or `parent`.

        Returns:
            Rows of `code` and the role. A code may have several rows, or none.
        """
        return pl.DataFrame(schema={"code": pl.String, role: pl.String})

    def describe(self, codes: pl.Series) -> pl.DataFrame:
        """Find one description for each code.

        Args:
            codes: The codes, as text. One with no description takes that of its longest stem,
                as `LAB//1//mg/dL` takes that of `LAB//1`.

        Returns:
            `code` and `description`, in the order given, with null where there is none.
        """
        asked = codes.alias("code").to_frame()
        levels = []
        stems = asked.with_columns(stem="code")
        while True:
            levels.append(stems)
            stems = stems.filter(pl.col("stem").str.contains("//", literal=True))
            if stems.is_empty():
                break
            stems = stems.with_columns(pl.col("stem").str.replace(r"(?s)^(.*)//.*?$", "$1"))
        candidates = pl.concat(levels)
        known = self.look_up(candidates["stem"].unique(), "description").rename({"code": "stem"})
        best = (
            candidates.join(known, on="stem")
            .sort(pl.col("stem").str.len_bytes(), "description", descending=[True, False])
            .unique("code", keep="first")
            .drop("stem")
        )
        return asked.join(best, on="code", how="left", maintain_order="left")

    def local_timezone(self) -> str | None:
        """Give the zone of times that are written without an offset.

        Returns:
            A name such as `Europe/Paris`, or None if such times are stored as written.
        """
        return None

    def check_codes(self, codes: pl.Series) -> None:
        """Refuse settings that match no stored code, which are likely misspelt.

        Args:
            codes: All the codes of the stored events.
        """

    def plausible_ranges(self) -> Sequence[Mapping[str, tuple[float | None, float | None]]]:
        """Give the limits outside which the source leaves values out.

        Returns:
            For each table, the least and the greatest value by glob of codes. None is no limit.
        """
        return []

    def has_levels(self) -> bool:
        """Say what the source's text values are.

        Returns:
            True if they are answers such as NEG, and False if they are free text.
        """
        return True

    def is_mapped(self) -> bool:
        """Say whether the pipeline itself maps rows to events, and so can mend ambiguous ones.

        Returns:
            If True, a code with several units or static values is refused at once. If False, it
            is refused only where it is used.
        """
        return False

    def outcome_name(self) -> str:
        """Name what the source's own labels say.

        Returns:
            Words for a report's headline, or "" if it has no labels.
        """
        return ""


AnySource = Annotated[SerializeAsAny[Source], one_of(Source, "format")]
_SOURCES: TypeAdapter[Source] = TypeAdapter(AnySource)


def source_of(spec: dict[str, Any]) -> Source:
    """Rebuild the source of a stored version.

    Args:
        spec: The `events` section of the version's pipeline.

    Returns:
        An instance of the subclass that its `format` names.
    """
    return _SOURCES.validate_python(spec)
