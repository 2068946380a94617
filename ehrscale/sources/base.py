"""What a source is: tables, each made of pieces that workers read independently.

A `Source` lists its `SourceTable`s. Each has `Piece`s, and a `Reader` that turns one piece into
`RowBatch`es. A new source subclasses `Source`, and gives `format` a name of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import Field, SerializeAsAny, TypeAdapter

from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.spec import Spec, one_of
from ehrscale.sources.batches import RowBatch
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.records import Omissions, Reading, SourceFile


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
    _copy_of_splits: str | None = None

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

    def split_file(self) -> str | None:
        """Name the file that `split_tables` reads, if it is Parquet with `subject_id` and `split`.

        Returns:
            Its URL. The store keeps a copy, for pipelines that start from the stored events.
        """
        return None

    def with_split_file(self, url: str) -> Self:
        """Have the source read a copy of its `split_file`.

        Args:
            url: The copy.

        Returns:
            A source that differs only in that.
        """
        source = self.model_copy()
        source._copy_of_splits = url
        return source

    def refuse_stored_labels(
        self, withheld: Withheld, files: Sequence[SourceFile], codes: pl.Series
    ) -> None:
        """Refuse stored events that were made from the columns that a later cohort reads.

        Args:
            withheld: Those columns.
            files: The files that the events were read from.
            codes: All the codes of the events.
        """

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
