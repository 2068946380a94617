"""The columns and names that every stage shares."""

import polars as pl

from ehrscale.core.terms import IdType, LabelType, Split

SPLITS: tuple[Split, ...] = ("train", "tuning", "held_out")
BIRTH_CODE = "MEDS_BIRTH"
DEATH_CODE = "MEDS_DEATH"
OBSERVATION_START = "OBSERVATION_START"
OBSERVATION_END = "OBSERVATION_END"

TIME = pl.Datetime("us")
ID_DTYPES: dict[IdType, pl.DataType] = {"integer": pl.Int64(), "text": pl.String()}

# These follow `subject_id`, whose type depends on the source. Events are sorted by all of them.
EVENT_COLUMNS: dict[str, pl.DataType] = {
    "time": TIME,
    "code": pl.Categorical(),
    "numeric_value": pl.Float32(),
    "text_value": pl.String(),
    "known_time": TIME,
}

# Events have these too, where they come from a table with a `key`. `core/revisions.py` uses them.
REVISION_COLUMNS: dict[str, pl.DataType] = {
    "key": pl.Int64(),
    "line": pl.Int64(),
    "recorded_at": TIME,
    "is_deletion": pl.UInt8(),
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

# The columns that identify a prediction row.
ROW_KEYS = ["subject_id", "prediction_time"]


def conform(rows: pl.DataFrame, columns: dict[str, pl.DataType]) -> pl.DataFrame:
    """Give a table a fixed set of columns.

    Args:
        rows: A table with `subject_id`, which keeps its type.
        columns: The other columns that are wanted, with their types.

    Returns:
        `subject_id` and exactly those columns, in order. One that the table lacks is null.
    """
    present = {column.name: column for column in rows}
    conformed = [present["subject_id"]]
    for name, dtype in columns.items():
        if name in present:
            conformed.append(present[name].cast(dtype))
        else:
            conformed.append(pl.Series(name, [], dtype).clear(len(rows)))
    return pl.DataFrame(conformed)
