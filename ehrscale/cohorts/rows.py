"""One partition's labels, matched to its subjects and given their splits."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrscale.cohorts.labels import Cohort
from ehrscale.errors import DataError
from ehrscale.schema import LABEL_COLUMNS, SPLITS, LabelType, Split
from ehrscale.subjects import ids_like, loose_ids, subject_draws, subject_hashes

_DEFAULT_SHARES: dict[Split, float] = {"train": 0.7, "tuning": 0.15, "held_out": 0.15}


@dataclass(frozen=True)
class RowBuilder:
    spec: Cohort
    label_type: LabelType | None
    has_stays: bool

    def build(
        self, labels: pl.DataFrame, splits: pl.DataFrame, subjects: pl.Series
    ) -> tuple[pl.DataFrame, int]:
        """The rows in the order of their subjects' hashes, and how many had no split given.

        Partitions are runs of hashes, so this order is the same for any number of them.
        """
        rows = labels.with_columns(subject_id=_matched_ids(labels, subjects))
        given = splits.with_columns(subject_id=ids_like(splits["subject_id"], subjects.dtype))
        given = pl.concat([rows, given], how="vertical_relaxed").drop_nulls(["subject_id", "split"])
        _refuse_two_splits(given)
        split_of = given.select("subject_id", given_split="split").unique()
        rows = rows.join(split_of, on="subject_id", how="left", maintain_order="left")
        if pl.String in (subjects.dtype, splits["subject_id"].dtype):
            near = _splits_of_near_ids(rows["subject_id"], splits)
            rows = rows.with_columns(pl.col("given_split").fill_null(near))
        drawn = rows["given_split"].null_count()
        label = pl.col(LABEL_COLUMNS[self.label_type]) if self.label_type else None
        rows = rows.select(
            "subject_id",
            "prediction_time",
            *([] if label is None else [label.alias("label")]),
            pl.col("given_split").fill_null(self._drawn_splits(rows["subject_id"])).alias("split"),
            *(["stay_start"] if self.has_stays else []),
        )
        return rows.sort(pl.Series(subject_hashes(rows["subject_id"])), *rows.columns), drawn

    def _drawn_splits(self, ids: pl.Series) -> pl.Series:
        shares = self.spec.splits or _DEFAULT_SHARES
        names = [split for split in SPLITS if shares.get(split)]
        edges = np.cumsum([shares[split] for split in names])[:-1]
        draws = subject_draws(ids, self.spec.seed)
        return pl.Series(names).gather(np.searchsorted(edges, draws, side="right"))


def refuse_near_misses(rows: pl.DataFrame, subjects: pl.Series) -> None:
    """An id that is nearly a subject's would silently lose a whole history."""
    ids = ids_like(rows["subject_id"], subjects.dtype)
    unmatched = rows.filter(~ids.is_in(subjects.implode()).fill_null(False))
    if unmatched.is_empty() or rows["subject_id"].dtype == subjects.dtype == pl.Int64:
        return
    near = unmatched.filter(loose_ids(unmatched["subject_id"]).is_in(loose_ids(subjects).implode()))
    if len(near):
        dotted = near["subject_id"].cast(pl.String).str.contains(r"\.0+$").any()
        dotted = dotted or subjects.cast(pl.String).str.contains(r"\.0+$").any()
        cause = "a trailing '.0' (7.0 is not 7)" if dotted else "leading zeros (007 is not 7)"
        raise DataError(
            f"{_first_place(near)}: the subject has no events, but would match but for {cause}. "
            "Write ids the same way here and in the events: export them as text."
        )


def _matched_ids(labels: pl.DataFrame, subjects: pl.Series) -> pl.Series:
    """The labels' ids in the events' type."""
    refuse_near_misses(labels, subjects)
    ids = ids_like(labels["subject_id"], subjects.dtype)
    if ids.has_nulls():
        raise DataError(
            f"{_first_place(labels.filter(ids.is_null()))}: the subject matches no events. The "
            "events' ids are plain integers, and this one is other text, or has leading zeros "
            "or a trailing '.0'. Write ids the same way in labels and events."
        )
    return ids


def _splits_of_near_ids(ids: pl.Series, splits: pl.DataFrame) -> pl.Series:
    """A subject that was exported with other zeros must not pass for a new one."""
    loose = splits.select(loose_ids(splits["subject_id"]), "split").drop_nulls()
    # Of several, `held_out` sorts first, and so never wins.
    loose = loose.sort("subject_id", "split").unique("subject_id", keep="last")
    return loose_ids(ids).replace_strict(*loose, default=None, return_dtype=pl.String)


def _refuse_two_splits(given: pl.DataFrame) -> None:
    torn = given.filter(pl.col("split").n_unique().over("subject_id") > 1)
    if len(torn):
        one = torn.filter(pl.col("subject_id") == torn["subject_id"][0])
        places = [
            f"{split} ({_first_place(one.filter(split=split))})"
            for split in one["split"].unique().sort()
        ]
        raise DataError(
            f"One subject is in {' and in '.join(places)}. A model must not be tested on a "
            "subject that it has learned: give all of a subject's rows one split."
        )


def _first_place(rows: pl.DataFrame) -> str:
    file, line = rows.sort("file", "line").select("file", "line").row(0)
    return f"{file}, line {line}"
