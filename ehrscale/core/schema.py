"""The columns and names that every stage shares."""

from typing import Literal

import polars as pl

IdType = Literal["integer", "text"]
LabelType = Literal["boolean", "class", "number"]
Split = Literal["train", "tuning", "held_out"]

SPLITS: tuple[Split, ...] = ("train", "tuning", "held_out")
BIRTH_CODE = "MEDS_BIRTH"
DEATH_CODE = "MEDS_DEATH"
OBSERVATION_START, OBSERVATION_END = "OBSERVATION_START", "OBSERVATION_END"

TIME = pl.Datetime("us")
ID_DTYPES: dict[IdType, pl.DataType] = {"integer": pl.Int64(), "text": pl.String()}

# After `subject_id`, which is an integer or text. Events are stored sorted by all of them.
EVENT_COLUMNS: dict[str, pl.DataType] = {
    "time": TIME,
    "code": pl.Categorical(),
    "numeric_value": pl.Float32(),
    "text_value": pl.String(),
    "known_time": TIME,
}

# The column that holds each type of label in a MEDS label file and in predictions.
LABEL_COLUMNS: dict[LabelType, str] = {
    "boolean": "boolean_value",
    "class": "categorical_value",
    "number": "float_value",
}
LABEL_DTYPES: dict[LabelType, pl.DataType] = {
    "boolean": pl.Boolean(),
    "class": pl.String(),
    "number": pl.Float64(),
}

ROW_KEYS = ["subject_id", "prediction_time"]


def conform(rows: pl.DataFrame, columns: dict[str, pl.DataType]) -> pl.DataFrame:
    """`subject_id` and exactly these columns, with nulls for those that the rows lack."""
    present = {column.name: column for column in rows}
    typed = [
        present[name].cast(dtype)
        if name in present
        else pl.Series(name, [], dtype).clear(len(rows))
        for name, dtype in columns.items()
    ]
    return pl.DataFrame([present["subject_id"], *typed])
