"""Tables of labels, splits and attributes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from ehrscale import durations
from ehrscale.schema import LABEL_COLUMNS, LABEL_DTYPES, TIME, LabelType, conform
from ehrscale.sources.base import Batch, Piece, Reader
from ehrscale.sources.layout import Layout
from ehrscale.sources.numbers import Notation
from ehrscale.sources.survey import survey_table
from ehrscale.sources.tabular import estimate_rows, is_blank
from ehrscale.sources.templates import as_text
from ehrscale.sources.times import Clock
from ehrscale.sources.timing import Timing, for_survey
from ehrscale.store.manifest import Reading
from ehrscale.subjects import typed_ids

ATTRIBUTE = "attribute "  # Starts the role of each.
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
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "1,0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "0,0"], False),
}
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["tuning", "tune", "validation", "valid", "val", "dev"], "tuning"),
    **dict.fromkeys(["held_out", "held out", "held-out", "heldout", "holdout", "test"], "held_out"),
}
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

    def survey(self, pieces: Sequence[Piece], known: Reading) -> Reading:
        # A prediction at a date is at its midnight anyway, so there is nothing to find out.
        known = known.model_copy(update={"holds_dates": {"time": False}})
        return survey_table(pieces, self._samples, self.layout.rules, known)

    def estimate_rows(self, piece: Piece) -> int:
        return estimate_rows(piece.url) * len(piece.files)

    def read(self, piece: Piece, reading: Reading) -> Iterator[Batch]:
        for batch in self.layout.read(piece):
            yield self.tidy(batch, piece.url, reading)

    def tidy(self, batch: Batch, url: str, reading: Reading) -> Batch:
        """Turn what the layout has read into prediction rows."""
        batch.rows = self._with_roles(batch.rows)
        notation = Notation(self.layout.rules.decimal, reading.decimal)
        cells = batch.cell_types
        faults = {"its subject is empty": is_blank("subject", cells["subject"])}
        read = self._times(batch, url, reading, notation, faults)
        if "split" in cells:
            read["split"] = _word("split").replace_strict(_SPLITS, default=None)
            unknown = "its split is not train, tuning or held_out (`cohort.splits` draws new ones)"
            faults[unknown] = pl.col("read_split").is_null()
        read |= self._labels(batch, url, notation, faults)
        texts = [role for role in cells if role == "stay" or role.startswith(ATTRIBUTE)]
        read |= {r: pl.when(~is_blank(r, cells[r])).then(as_text(r, cells[r])) for r in texts}

        batch.rows = batch.rows.with_columns(**{f"read_{name}": v for name, v in read.items()})
        batch.put_aside(faults)
        kept = batch.rows.select("file", "line", **{name: f"read_{name}" for name in read})
        kept = kept.with_columns(subject_id=typed_ids(batch.rows["subject"]))
        batch.rows = conform(kept, LABEL_ROW | dict.fromkeys(texts, pl.String()))
        return batch

    def _with_roles(self, rows: pl.DataFrame) -> pl.DataFrame:
        """A `missing` marker is an empty cell in every role but the subject's."""
        others = [role for role in self.layout.roles if role != "subject"]
        rows = self.layout.with_roles(rows, ["subject"])
        return self.layout.with_roles(self.layout.without_markers(rows), others)

    def _samples(self, piece: Piece) -> Iterator[dict[str, pl.Series]]:
        for batch in self.layout.read(piece):
            rows = self._with_roles(batch.rows)
            numbers = {f"number {role}": rows[role] for role in _LABEL_ROLES if role in rows}
            yield for_survey(self.layout, rows, list(_TIMES)) | numbers

    def _times(
        self,
        batch: Batch,
        url: str,
        reading: Reading,
        notation: Notation,
        faults: dict[str, pl.Expr],
    ) -> dict[str, pl.Series | pl.Expr]:
        timing = Timing(self.layout, Clock(reading.day_first, self.timezone, "earliest"), notation)
        cells, read = batch.cell_types, dict[str, pl.Series | pl.Expr]()
        for role, column in ((r, c) for r, c in _TIMES.items() if r in cells):
            read[column], blank = timing.read(batch, role, url), is_blank(role, cells[role])
            if role not in ("stay_end", "onset"):
                faults[f"its {column} is empty"] = blank
            faults[f"its {column} {timing.complaint}"] = ~blank & pl.col(f"read_{column}").is_null()
        if self.at:
            since = pl.duration(microseconds=durations.signed(self.at))
            read["prediction_time"] = pl.lit(timing.origins(batch, url)) + since
            faults["its origin is no date"] = pl.col("read_prediction_time").is_null()
        if "stay_start" in cells:
            begins_later = pl.col("read_stay_start") > pl.col("read_prediction_time")
            faults["its stay_start lies after its prediction_time"] = begins_later
        return read

    def _labels(
        self, batch: Batch, url: str, notation: Notation, faults: dict[str, pl.Expr]
    ) -> dict[str, pl.Series | pl.Expr]:
        roles = [role for role in _LABEL_ROLES if role in batch.rows and batch.rows[role].count()]
        read: dict[str, pl.Series | pl.Expr] = {}
        for role in roles:
            dtype = batch.rows[role].dtype
            cell = pl.col(role)
            if self.values is not None:
                word = as_text(role, dtype).str.to_lowercase().str.replace(r"^(\d+)\.0+$", "$1")
                meanings = {given.lower(): meant for given, meant in self.values.items()}
                cell = word.replace_strict(meanings, default=None, return_dtype=pl.String)
            batch.rows = batch.rows.with_columns(cell.alias(role))
            label_type = self.label_type or MEDS_LABEL_TYPES.get(role, "boolean")
            column = LABEL_COLUMNS[label_type]
            label = _label(batch.rows[role], label_type, notation, url)
            read[column] = pl.coalesce(read[column], label) if column in read else label
            given = ~is_blank(role, batch.rows[role].dtype)
            faults[f"its label is not {_EXPECTED[label_type]}"] = given & label.is_null()
        if len(roles) > 1:
            filled = pl.sum_horizontal(pl.col(roles).is_not_null())
            faults["it has labels in several columns (choose one with `label`)"] = filled > 1
        return read


def are_booleans(words: Iterable[str | None]) -> bool:
    return all(word is None or word.lower() in _BOOLEANS for word in words)


def _word(column: str) -> pl.Expr:
    return pl.col(column).cast(pl.String).str.strip_chars().str.to_lowercase()


def _label(cells: pl.Series, label_type: LabelType, notation: Notation, url: str) -> pl.Expr:
    if label_type == "number":
        return pl.lit(notation.read(cells, pl.Float64, url))
    if label_type == "class":
        return pl.when(~is_blank(cells.name, cells.dtype)).then(pl.col(cells.name).cast(pl.String))
    if cells.dtype == pl.Boolean:
        return pl.col(cells.name)
    return _word(cells.name).replace_strict(_BOOLEANS, default=None)
