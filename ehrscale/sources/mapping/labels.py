"""Tables of labels, splits and attributes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from ehrscale.core import durations
from ehrscale.core.schema import LABEL_COLUMNS, LABEL_DTYPES, TIME, LabelType, Split, conform
from ehrscale.sources.base import Piece, Reader, RowBatch
from ehrscale.sources.mapping.format_inference import CellSample, infer_format
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.time_columns import Timing, sample_of_times
from ehrscale.sources.parsing.clock import Clock
from ehrscale.sources.parsing.numbers import Notation, read_each
from ehrscale.sources.parsing.values import (
    Locate,
    exact_ids,
    locator,
    subject_ids,
    texts_of,
    whole_numbers,
)
from ehrscale.sources.readers.any_file import estimate_rows
from ehrscale.store.manifest import Reading

ATTRIBUTE = "attribute "  # Starts the role of each.
LEFT_OUT = "left_out"  # The split of the subjects that `split_names` leaves out.
MEDS_LABEL_TYPES: dict[str, LabelType] = {
    "boolean_value": "boolean",
    "integer_value": "number",
    "float_value": "number",
    "categorical_value": "class",
}
# After `subject_id`. A batch fills at most one of the label columns.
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
_TIMES = {
    "time": "prediction_time",
    "stay_start": "stay_start",
    "stay_end": "stay_end",
    "onset": "onset",
}
_LABEL_ROLES = ("label", *MEDS_LABEL_TYPES)
_BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "1,0", "1.00", "1,00"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "0,0", "0.00", "0,00"], False),
}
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


@dataclass(frozen=True)
class LabelReader(Reader):
    """Reads whichever of a subject, times, a label, a split and attributes its layout names."""

    layout: Layout
    timezone: str | None = None
    label_type: LabelType | None = None
    values: Mapping[str, str | None] | None = None  # Any other label is unknown.
    at: str | None = None  # A prediction time that counts from the origin.
    # A value of an attribute holds from the end of its date, where a prediction is at its start.
    leaning: Literal["earliest", "latest"] = "earliest"
    split_names: Mapping[str, Split | None] = field(default_factory=dict)

    def survey(self, pieces: Sequence[Piece], known: Reading) -> Reading:
        return infer_format(pieces, self._samples, self.layout.rules, known)

    def estimate_rows(self, piece: Piece) -> int:
        return estimate_rows(piece.url) * len(piece.files)

    def read(self, piece: Piece, reading: Reading) -> Iterator[RowBatch]:
        for batch in self.layout.read(piece):
            yield self.tidy(batch, reading)

    def tidy(self, batch: RowBatch, reading: Reading) -> RowBatch:
        """Turn what the layout has read into prediction rows."""
        batch.rows = self.layout.with_roles(batch.rows, list(self.layout.roles))
        # A marker that the pipeline gives a meaning has that one.
        for role, meanings in (("label", self.values), ("split", self.split_names)):
            if meanings:
                batch.rows = self.layout.with_roles(batch.rows, [role], spared=meanings)
        faults = self.layout.subject_faults(batch.rows)
        read = self._times(batch, reading, faults)
        if "split" in batch.rows:
            read["split"] = self._splits(batch.rows["split"])
            faults[_UNKNOWN_SPLIT] = pl.col("read_split").is_null()
        read |= self._labels(batch, Notation.of(self.layout.rules, reading), faults)
        texts = [c.name for c in batch.rows if c.name == "stay" or c.name.startswith(ATTRIBUTE)]
        read |= {role: self._attribute(batch, role) for role in texts}

        batch.rows = batch.rows.with_columns(**{f"read_{name}": v for name, v in read.items()})
        batch.put_aside(faults)
        kept = batch.rows.select("file", "line", **{name: f"read_{name}" for name in read})
        kept = kept.with_columns(subject_id=subject_ids(batch.rows))
        batch.rows = conform(kept, LABEL_ROW | dict.fromkeys(texts, pl.String()))
        return batch

    def _samples(self, piece: Piece) -> Iterator[CellSample]:
        roles = [role for role in _LABEL_ROLES if self._type_of(role) == "number"]
        for batch in self.layout.read(piece):
            rows = self.layout.with_roles(batch.rows, [*_TIMES, *roles])
            sample = sample_of_times(self.layout, rows, list(_TIMES))
            sample.numbers += [rows[role] for role in roles if role in rows]
            yield sample

    def _type_of(self, role: str) -> LabelType:
        return self.label_type or MEDS_LABEL_TYPES.get(role, "boolean")

    def _splits(self, cells: pl.Series) -> pl.Series:
        own = {name.lower(): split or LEFT_OUT for name, split in self.split_names.items()}
        return (
            _words(cells)
            .fill_null("")
            .replace_strict(_SPLITS | own, default=None, return_dtype=pl.String)
        )

    def _attribute(self, batch: RowBatch, role: str) -> pl.Series:
        """Its text, in which a number such as the score `4,5` is written as 4.5."""
        cells, locate = batch.rows[role], locator(batch.rows)
        texts = texts_of(cells)
        # It may be an id, by which rows are grouped.
        exact_ids(texts.set(~texts.str.contains(r"E\+?1\d$").fill_null(False), None), role, locate)
        if role == "stay":
            return texts
        numbers, votes = read_each(cells, self.layout.rules, locate)
        batch.add_votes(role, votes)
        is_as_read = (texts.cast(pl.Float64, strict=False) == numbers) | numbers.is_null()
        return texts.zip_with(is_as_read.fill_null(False), texts_of(numbers))

    def _times(
        self, batch: RowBatch, reading: Reading, faults: dict[str, pl.Expr]
    ) -> dict[str, pl.Series | pl.Expr]:
        timing = Timing(self.layout, Clock(self.timezone, self.leaning), reading, "mixed")
        read = dict[str, pl.Series | pl.Expr]()
        for role, column in ((r, c) for r, c in _TIMES.items() if r in batch.rows):
            read[column], is_empty = timing.read(batch, role), pl.col(role).is_null()
            if role not in ("stay_end", "onset"):
                faults[f"its {column} is empty"] = is_empty
            is_unread = ~is_empty & pl.col(f"read_{column}").is_null()
            faults[f"its {column} {timing.complaint}"] = is_unread
        if self.at:
            since = pl.duration(microseconds=durations.signed(self.at))
            read["prediction_time"] = pl.lit(timing.origins(batch)) + since
            faults["its origin is no date"] = pl.col("read_prediction_time").is_null()
        if "stay_start" in batch.rows:
            begins_later = pl.col("read_stay_start") > pl.col("read_prediction_time")
            faults["its stay_start lies after its prediction_time"] = begins_later
        return read

    def _labels(
        self, batch: RowBatch, notation: Notation, faults: dict[str, pl.Expr]
    ) -> dict[str, pl.Series | pl.Expr]:
        roles = [role for role in _LABEL_ROLES if role in batch.rows and batch.rows[role].count()]
        read: dict[str, pl.Series | pl.Expr] = {}
        for role in roles:
            cells, label_type = batch.rows[role], self._type_of(role)
            if self.values is not None:
                meanings = {given.lower(): meant for given, meant in self.values.items()}
                cells = _words(cells).replace_strict(meanings, default=None, return_dtype=pl.String)
                cells = self.layout.rules.markers.for_ids.without_markers(cells)
                batch.rows = batch.rows.with_columns(cells.alias(role))
                notation = Notation(is_given=True)  # A pipeline writes its numbers with a point.
            label = pl.lit(_label(cells, label_type, notation, locator(batch.rows)))
            if label_type == "number":
                batch.add_votes(role, notation.votes(cells, locator(batch.rows)))
                is_marker = label.is_in(self.layout.rules.markers.numbers).fill_null(False)
                batch.rows = batch.rows.with_columns(pl.when(~is_marker).then(role).alias(role))
                label = pl.when(~is_marker).then(label)
            column = LABEL_COLUMNS[label_type]
            read[column] = pl.coalesce(read[column], label) if column in read else label
            is_unread = pl.col(role).is_not_null() & pl.col(f"read_{column}").is_null()
            faults[f"its label is not {_EXPECTED[label_type]}"] = is_unread
        if len(roles) > 1:
            filled = pl.sum_horizontal(pl.col(roles).is_not_null())
            faults["it has labels in several columns (choose one with `label`)"] = filled > 1
        return read


def are_booleans(words: Iterable[str | None]) -> bool:
    return all(word is None or word.lower() in _BOOLEANS for word in words)


def _words(cells: pl.Series) -> pl.Series:
    return whole_numbers(texts_of(cells).str.strip_chars()).str.to_lowercase()


def _label(
    cells: pl.Series, label_type: LabelType, notation: Notation, locate: Locate
) -> pl.Series:
    if label_type == "number":
        return notation.read(cells, pl.Float64, locate)
    if label_type == "class":
        return cells.cast(pl.String) if cells.dtype.is_float() else texts_of(cells)
    if cells.dtype == pl.Boolean:
        return cells
    return _words(cells).replace_strict(_BOOLEANS, default=None, return_dtype=pl.Boolean)
