"""Matching a table's subject ids to those of the events."""

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.subjects import ids_like, loose_ids


def matched_ids(labels: pl.DataFrame, subjects: pl.Series) -> pl.Series:
    """Write the ids of label rows as the events do.

    Args:
        labels: Rows with `subject_id`, `file` and `line`.
        subjects: The ids that have events.

    Returns:
        Each row's id, in the type of `subjects`. It need not be among them.

    Raises:
        DataError: If an id cannot have that type, or would match but for leading zeros.
    """
    labels = with_stored_spelling(labels, subjects)
    refuse_near_misses(labels, subjects)
    ids = ids_like(labels["subject_id"], subjects.dtype)
    if ids.has_nulls():
        raise DataError(
            f"{first_place(labels.filter(ids.is_null()))}: the subject matches no events. The "
            "events' ids are plain integers, and this one is other text, or has leading zeros. "
            "Write ids the same way in labels and events."
        )
    return ids


def refuse_near_misses(rows: pl.DataFrame, subjects: pl.Series) -> None:
    """Refuse an id that is nearly a subject's, since its row would silently lose a whole history.

    Args:
        rows: Rows with `subject_id`, `file` and `line`.
        subjects: The ids that they should match.

    Raises:
        DataError: If an id would match but for leading zeros.
    """
    ids = ids_like(rows["subject_id"], subjects.dtype)
    unmatched = rows.filter(~ids.is_in(subjects.implode()).fill_null(False))
    if unmatched.is_empty() or rows["subject_id"].dtype == subjects.dtype == pl.Int64:
        return
    near = unmatched.filter(loose_ids(unmatched["subject_id"]).is_in(loose_ids(subjects).implode()))
    if len(near):
        raise DataError(
            f"{first_place(near)}: the subject has no events, but would match but for leading "
            "zeros (007 is not 7). Write ids the same way here and in the events: export them as "
            "text."
        )


def with_stored_spelling(rows: pl.DataFrame, subjects: pl.Series) -> pl.DataFrame:
    """Turn the id 7 back into `7.0`, where a version of the first release holds it so.

    Args:
        rows: Rows with `subject_id`.
        subjects: The stored ids.

    Returns:
        The rows, with ids as text if any stored id ends in `.0`.
    """
    if subjects.dtype != pl.String or not subjects.str.ends_with(".0").any():
        return rows
    ids = rows["subject_id"].cast(pl.String)
    as_floats = ids + ".0"
    is_stored_so = as_floats.is_in(subjects.implode())
    return rows.with_columns(as_floats.zip_with(is_stored_so, ids).alias("subject_id"))


def first_place(rows: pl.DataFrame) -> str:
    """Point a message at the first of some faulty rows.

    Args:
        rows: At least one row, with `file` and `line`.

    Returns:
        Words such as `labels.csv, line 7`.
    """
    file, line = rows.sort("file", "line").select("file", "line").row(0)
    return f"{file}, line {line}"
