"""Tables of labels, splits and attributes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from ehrscale.core import durations
from ehrscale.core.schema import LABEL_COLUMNS, LABEL_DTYPES, TIME, conform
from ehrscale.core.terms import LabelType, Split
from ehrscale.sources.base import Piece, Reader, SourceTable
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.mapping.format_inference import CellSample, infer_format
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.time_columns import TimeReader, sample_of_times
from ehrscale.sources.parsing.clock import Clock
from ehrscale.sources.parsing.numbers import (
    Notation,
    read_by_either_decimal_mark,
    votes_by_either_decimal_mark,
)
from ehrscale.sources.parsing.values import (
    BOOLEANS,
    Locator,
    exact_ids,
    subject_ids,
    texts_of,
    whole_numbers,
)
from ehrscale.sources.readers.any_file import estimate_rows
from ehrscale.store.records import Reading

ATTRIBUTE = "attribute "  # This starts the role of each attribute.
LEFT_OUT = "left_out"  # This is the split of the subjects that `split_names` leaves out.
MEDS_LABEL_TYPES: dict[str, LabelType] = {
    "boolean_value": "boolean",
    "integer_value": "number",
    "float_value": "number",
    "categorical_value": "class",
}
# A prediction row has these columns after `subject_id`. It fills at most one label column.
LABEL_ROW: dict[str, pl.DataType] = {
    "prediction_time": TIME,
    **{column: LABEL_DTYPES[label_type] for label_type, column in LABEL_COLUMNS.items()},
    "split": pl.String(),
    "stay_start": TIME,
    "stay_end": TIME,
    "onset": TIME,
    "stay": pl.String(),
    "file": pl.Categorical(),
    "line": pl.Int64(),
}
# By role, the column that its times go to.
_TIME_COLUMNS = {
    "time": "prediction_time",
    "stay_start": "stay_start",
    "stay_end": "stay_end",
    "onset": "onset",
}
_LABEL_ROLES = ("label", *MEDS_LABEL_TYPES)
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["tuning", "tune", "validation", "valid", "val", "dev"], "tuning"),
    **dict.fromkeys(["held_out", "held out", "held-out", "heldout", "holdout", "test"], "held_out"),
}
_UNKNOWN_SPLIT = (
    "its split is not train, tuning or held_out (map it or leave it out with `cohort.split_names`, "
    "or draw new splits with `cohort.splits`)"
)
_EXPECTED: dict[LabelType, str] = {
    "boolean": "true or false (map it with `values`, or set `label_type: class` or `number`)",
    "number": "a number",
    "class": "a class",
}


@dataclass
class _ParsedColumns:
    """What has been parsed of one batch so far.

    Attributes:
        columns: The values, by the name that they are to have in a prediction row.
        faults: For `RowBatch.put_aside`. They find each of the columns as `read_<name>`.
    """

    columns: dict[str, pl.Series | pl.Expr]
    faults: dict[str, pl.Expr]


@dataclass(frozen=True)
class LabelReader(Reader):
    """Reads whichever of a subject, times, a label, a split and attributes its layout names.

    Attributes:
        layout: How the table's columns fill the roles.
        timezone: The zone of times that have no offset.
        label_type: With None, it goes by the name of a MEDS column, and is otherwise boolean.
        values: What each label of the file means. If this is given, any other label is unknown.
        at: A duration from each row's origin to its prediction time, in place of a time column.
        leaning: Which end of a date is meant. A prediction is made at its start, and the value
            of an attribute holds from its end.
        split_names: The split for each of the file's own names. None leaves its subjects out.
    """

    layout: Layout
    timezone: str | None = None
    label_type: LabelType | None = None
    values: Mapping[str, str | None] | None = None
    at: str | None = None
    leaning: Literal["earliest", "latest"] = "earliest"
    split_names: Mapping[str, Split | None] = field(default_factory=dict)

    def infer_reading(self, pieces: Sequence[Piece], known: Reading) -> Reading:
        return infer_format(pieces, self._samples, self.layout.rules, known)

    def estimate_rows(self, piece: Piece) -> int:
        return estimate_rows(piece.url) * len(piece.files)

    def read(self, piece: Piece, reading: Reading) -> Iterator[RowBatch]:
        for batch in self.layout.read(piece):
            yield self.to_rows(batch, reading)

    def to_rows(self, batch: RowBatch, reading: Reading) -> RowBatch:
        """Turn what the layout has read into prediction rows.

        Args:
            batch: From `Layout.read` or `Layout.read_frame`. It is changed in place.
            reading: How the table writes dates and numbers.

        Returns:
            The same batch, whose rows are now `subject_id`, `LABEL_ROW` and any attributes.
        """
        batch.rows = self.layout.with_roles(batch.rows, list(self.layout.roles))
        # A marker such as NA is not empty if the pipeline gives it a meaning.
        if self.values:
            batch.rows = self.layout.with_roles(batch.rows, ["label"], spared=self.values)
        if self.split_names:
            batch.rows = self.layout.with_roles(batch.rows, ["split"], spared=self.split_names)

        parsed = _ParsedColumns(columns={}, faults=self.layout.subject_faults(batch.rows))
        self._parse_times(batch, reading, parsed)
        if "split" in batch.rows:
            parsed.columns["split"] = self._splits(batch.rows["split"])
            parsed.faults[_UNKNOWN_SPLIT] = pl.col("read_split").is_null()
        self._parse_labels(batch, Notation.of(self.layout.rules, reading), parsed)
        text_roles = [
            role for role in batch.rows.columns if role == "stay" or role.startswith(ATTRIBUTE)
        ]
        for role in text_roles:
            parsed.columns[role] = self._attribute(batch, role)

        batch.rows = batch.rows.with_columns(
            **{f"read_{name}": values for name, values in parsed.columns.items()}
        )
        batch.put_aside(parsed.faults)
        kept = batch.rows.select(
            "file", "line", **{name: f"read_{name}" for name in parsed.columns}
        )
        kept = kept.with_columns(subject_id=subject_ids(batch.rows))
        batch.rows = conform(kept, LABEL_ROW | dict.fromkeys(text_roles, pl.String()))
        return batch

    def _samples(self, piece: Piece) -> Iterator[CellSample]:
        roles = [role for role in _LABEL_ROLES if self._type_of(role) == "number"]
        for batch in self.layout.read(piece):
            rows = self.layout.with_roles(batch.rows, [*_TIME_COLUMNS, *roles])
            sample = sample_of_times(self.layout, rows, list(_TIME_COLUMNS))
            sample.numbers += [rows[role] for role in roles if role in rows]
            yield sample

    def _type_of(self, role: str) -> LabelType:
        return self.label_type or MEDS_LABEL_TYPES.get(role, "boolean")

    def _splits(self, cells: pl.Series) -> pl.Series:
        """Each cell's split, or null if its name is unknown."""
        declared = {name.lower(): split or LEFT_OUT for name, split in self.split_names.items()}
        words = _words(cells).fill_null("")
        return words.replace_strict(_SPLITS | declared, default=None, return_dtype=pl.String)

    def _attribute(self, batch: RowBatch, role: str) -> pl.Series:
        """A column as text, in which a number such as the score `4,5` is written as 4.5."""
        cells = batch.rows[role]
        locate = Locator(batch.rows)
        texts = texts_of(cells)
        # It may be an id by which rows are grouped, so a long number must not have been rounded.
        is_long_number = texts.str.contains(r"E\+?1\d$").fill_null(False)
        exact_ids(texts.set(~is_long_number, None), role, locate)
        if role == "stay":
            return texts
        numbers = read_by_either_decimal_mark(cells, self.layout.rules, locate)
        votes = votes_by_either_decimal_mark(cells, self.layout.rules, locate)
        batch.add_votes(role, votes)
        keeps_text = (texts.cast(pl.Float64, strict=False) == numbers) | numbers.is_null()
        return texts.zip_with(keeps_text.fill_null(False), texts_of(numbers))

    def _parse_times(self, batch: RowBatch, reading: Reading, parsed: _ParsedColumns) -> None:
        reader = TimeReader(self.layout, Clock(self.timezone, self.leaning), reading, "mixed")
        for role, column in _TIME_COLUMNS.items():
            if role not in batch.rows:
                continue
            parsed.columns[column] = reader.read(batch, role)
            is_empty = pl.col(role).is_null()
            if role not in ("stay_end", "onset"):
                parsed.faults[f"its {column} is empty"] = is_empty
            is_unread = ~is_empty & pl.col(f"read_{column}").is_null()
            parsed.faults[f"its {column} {reader.unreadable_reason}"] = is_unread
        if self.at:
            since_origin = pl.duration(microseconds=durations.signed_microseconds(self.at))
            parsed.columns["prediction_time"] = pl.lit(reader.origins(batch)) + since_origin
            parsed.faults["its origin is no date"] = pl.col("read_prediction_time").is_null()
        if "stay_start" in batch.rows:
            begins_later = pl.col("read_stay_start") > pl.col("read_prediction_time")
            parsed.faults["its stay_start lies after its prediction_time"] = begins_later

    def _parse_labels(self, batch: RowBatch, notation: Notation, parsed: _ParsedColumns) -> None:
        roles = [role for role in _LABEL_ROLES if role in batch.rows and batch.rows[role].count()]
        for role in roles:
            label_type = self._type_of(role)
            column = LABEL_COLUMNS[label_type]
            label = self._label(batch, role, notation)
            if column in parsed.columns:  # MEDS has two columns for numbers.
                label = pl.coalesce(parsed.columns[column], label)
            parsed.columns[column] = label
            is_unread = pl.col(role).is_not_null() & pl.col(f"read_{column}").is_null()
            parsed.faults[f"its label is not {_EXPECTED[label_type]}"] = is_unread
        if len(roles) > 1:
            filled = pl.sum_horizontal(pl.col(roles).is_not_null())
            parsed.faults["it has labels in several columns (choose one with `label`)"] = filled > 1

    def _label(self, batch: RowBatch, role: str, notation: Notation) -> pl.Expr:
        """One role's labels. Unknown ones are emptied in the batch too, so they are no faults."""
        markers = self.layout.rules.markers
        cells = batch.rows[role]
        if self.values is not None:
            meanings = {written.lower(): meant for written, meant in self.values.items()}
            cells = _words(cells).replace_strict(meanings, default=None, return_dtype=pl.String)
            cells = markers.for_ids.without_markers(cells)
            batch.rows = batch.rows.with_columns(cells.alias(role))
            notation = Notation(is_given=True)  # A pipeline writes its numbers with a point.
        label_type = self._type_of(role)
        if label_type == "boolean":
            return pl.lit(_booleans(cells))
        if label_type == "class":
            return pl.lit(cells.cast(pl.String) if cells.dtype.is_float() else texts_of(cells))
        locate = Locator(batch.rows)
        number = pl.lit(notation.read(cells, pl.Float64, locate))
        batch.add_votes(role, notation.votes(cells, locate))
        is_marker = number.is_in(markers.numbers).fill_null(False)
        batch.rows = batch.rows.with_columns(pl.when(~is_marker).then(role).alias(role))
        return pl.when(~is_marker).then(number)


def are_booleans(words: Iterable[str | None]) -> bool:
    """Tell whether some labels can all be read as true or false.

    Args:
        words: Such as `yes`, `F` or `1.0`, in any letter case. None is passed over.

    Returns:
        True also if there are none.
    """
    return all(word is None or word.lower() in BOOLEANS for word in words)


def _words(cells: pl.Series) -> pl.Series:
    """Cells in the form in which they are looked up: lower case, and with 1.0 as `1`."""
    return whole_numbers(texts_of(cells).str.strip_chars()).str.to_lowercase()


def _booleans(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.Boolean:
        return cells
    return _words(cells).replace_strict(BOOLEANS, default=None, return_dtype=pl.Boolean)


def split_table(name: str, urls: Sequence[str]) -> SourceTable:
    """Make a table of files that have the columns `subject_id` and `split`.

    Args:
        name: What manifests and messages call it.
        urls: The files.

    Returns:
        The table, for a cohort to read.
    """
    reader = LabelReader(Layout.of(subject="subject_id", split="split"))
    return SourceTable(name, [Piece.file(url) for url in urls], reader)
