"""Matching a table's subject ids to those of the events."""

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.subjects import ids_like, loose_ids


def refuse_near_misses(rows: pl.DataFrame, subjects: pl.Series) -> None:
    """An id that is nearly a subject's would silently lose a whole history."""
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
    """The id 7.0 is read as 7, and a version of the first release may hold it as it was written."""
    if subjects.dtype != pl.String or not subjects.str.ends_with(".0").any():
        return rows
    ids = rows["subject_id"].cast(pl.String)
    is_stored_so = (ids + ".0").is_in(subjects.implode())
    return rows.with_columns((ids + ".0").zip_with(is_stored_so, ids).alias("subject_id"))


def matched_ids(labels: pl.DataFrame, subjects: pl.Series) -> pl.Series:
    """The labels' ids in the events' type."""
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


def first_place(rows: pl.DataFrame) -> str:
    file, line = rows.sort("file", "line").select("file", "line").row(0)
    return f"{file}, line {line}"
