"""Label files and split files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from ehrscale.schema import LABEL_COLUMNS, LABEL_DTYPES, TIME, LabelType, conform
from ehrscale.sources.base import Batch, Piece, Reader
from ehrscale.sources.columns import Column
from ehrscale.sources.numbers import Notation
from ehrscale.sources.survey import survey_files
from ehrscale.sources.tabular import Spelling, estimate_rows, is_blank, read_table
from ehrscale.sources.times import Clock
from ehrscale.store.manifest import Reading
from ehrscale.subjects import typed_ids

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
    "file": pl.Categorical(),
    "line": pl.Int64(),
}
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
    "boolean": "true or false (for other labels, set `label_type: class` or `number`)",
    "number": "a number",
    "class": "a class",
}


@dataclass(frozen=True)
class LabelReader(Reader):
    """Reads whichever of a subject, times, a label and a split its columns name."""

    columns: tuple[Column, ...]
    spelling: Spelling = field(default_factory=Spelling)
    timezone: str | None = None
    label_type: LabelType | None = None
    fixed_time: datetime | None = None
    fixed_split: str | None = None

    def survey(self, pieces: Sequence[Piece], known: Reading) -> Reading:
        # A prediction at a date is at its midnight anyway, so there is nothing to find out.
        known = known.model_copy(update={"holds_dates": {"time": False}})
        return survey_files(pieces, self.columns, self.spelling, known)

    def estimate_rows(self, piece: Piece) -> int:
        return estimate_rows(piece.url)

    def read(self, piece: Piece, reading: Reading) -> Iterator[Batch]:
        for batch in read_table(piece.url, self.columns, self.spelling.encoding):
            yield self.tidy(batch, piece.url, reading)

    def tidy(self, batch: Batch, url: str, reading: Reading) -> Batch:
        """Turn cells, named by their roles, into prediction rows."""
        clock = Clock(reading.day_first, self.timezone, "earliest")
        notation = Notation(self.spelling.decimal, reading.decimal)
        rows = batch.rows
        cells = batch.cell_types
        faults = {"its subject is empty": is_blank("subject", cells["subject"])}
        read: dict[str, pl.Series | pl.Expr] = {
            "prediction_time": pl.lit(self.fixed_time, TIME),
            "split": pl.lit(self.fixed_split, pl.String),
        }
        for role, column in (("time", "prediction_time"), ("stay_start", "stay_start")):
            if role in cells:
                read[column], zoned = clock.read(rows[role], url)
                batch.zoned |= zoned
                faults[f"its {column} is empty"] = is_blank(role, cells[role])
                faults[f"its {column} {clock.complaint}"] = pl.col(f"read_{column}").is_null()
        if "stay_start" in cells:
            begins_later = pl.col("read_stay_start") > pl.col("read_prediction_time")
            faults["its stay_start lies after its prediction_time"] = begins_later
        if "split" in cells:
            read["split"] = _word("split").replace_strict(_SPLITS, default=None)
            unknown = "its split is not train, tuning or held_out (`cohort.splits` draws new ones)"
            faults[unknown] = pl.col("read_split").is_null()
        label_roles = [r for r in ("label", *MEDS_LABEL_TYPES) if r in cells and rows[r].count()]
        for role in label_roles:
            label_type = self.label_type or MEDS_LABEL_TYPES.get(role, "boolean")
            column = LABEL_COLUMNS[label_type]
            label = _label(rows[role], label_type, notation, url)
            read[column] = pl.coalesce(read[column], label) if column in read else label
            given = ~is_blank(role, cells[role])
            faults[f"its label is not {_EXPECTED[label_type]}"] = given & label.is_null()
        if len(label_roles) > 1:
            filled = pl.sum_horizontal(pl.col(label_roles).is_not_null())
            faults["it has labels in several columns (choose one with `label`)"] = filled > 1

        batch.rows = rows.with_columns(**{f"read_{name}": value for name, value in read.items()})
        batch.put_aside(faults, list(cells))
        kept = batch.rows.select("file", "line", **{name: f"read_{name}" for name in read})
        subjects = typed_ids(batch.rows["subject"])
        batch.rows = conform(kept.with_columns(subject_id=subjects), LABEL_ROW)
        return batch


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
