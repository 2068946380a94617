"""Giving rows their splits, so that no subject and no group is in two."""

from collections.abc import Mapping
from datetime import datetime

import numpy as np
import polars as pl

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.base import Cohort, LaterSplit
from ehrscale.cohorts.matching import first_place
from ehrscale.core.errors import DataError
from ehrscale.core.schema import SPLITS
from ehrscale.core.subjects import group_keys, ids_like, loose_ids, subject_draws
from ehrscale.core.terms import Split
from ehrscale.sources.mapping.labels import LEFT_OUT

IS_DRAWN = "split is drawn"  # No attribute can have this name.
_DEFAULT_SHARES: dict[Split, float] = {"train": 0.7, "tuning": 0.15, "held_out": 0.15}


def assign_splits(spec: Cohort, candidates: Candidates, given: pl.DataFrame) -> None:
    """Give one partition's rows their splits, and drop the rows that would blur them.

    Args:
        spec: The cohort, which says how to split.
        candidates: Its rows, with their attributes. They gain `split`, and `IS_DRAWN`, which is
            true where that was drawn at random.
        given: `subject_id`, `split`, `file` and `line` of every row that the cohort's tables have
            in this partition. A split may be null.

    Raises:
        DataError: If the tables put a subject into two splits.
    """
    rows = candidates.rows
    time = pl.col("prediction_time")
    if spec.split_at:
        split = _period_of(time, spec.split_at)
    elif spec.split_values and spec.group_by:
        by_value = {
            value.lower(): name for name, values in spec.split_values.items() for value in values
        }
        split = pl.col(spec.group_by).str.to_lowercase().replace_strict(by_value, default="train")
    else:
        split = pl.lit(_given_splits(rows["subject_id"], given))
    drawn = _drawn_splits(spec, group_keys(rows, spec.group_by))
    candidates.rows = rows.with_columns(
        split.is_null().alias(IS_DRAWN), split=split.fill_null(drawn)
    )

    split = pl.col("split")
    if None in spec.split_names.values():
        candidates.drop("its split is one that `split_names` leaves out", split == LEFT_OUT)
    if spec.split_at or spec.group_by:
        first_split = split.sort_by(time, "split").first().over("subject_id")
        noun = "period" if spec.split_at else "split"
        candidates.drop(f"its subject belongs to an earlier row's {noun}", split != first_split)
    if spec.split_at:
        settled_in = _period_of(pl.col("label_end").fill_null(time), spec.split_at)
        candidates.drop("its label is settled after its period", settled_in != split)


def check_groups(spec: Cohort, groups: pl.DataFrame) -> None:
    """Check the groups of `group_by`, which may span partitions.

    Args:
        spec: The cohort.
        groups: The distinct pairs of `group` and `split` among all of its rows.

    Raises:
        DataError: If a group lies in two splits, or `split_values` names one that has no rows.
    """
    divided = groups.filter(pl.col("group").is_duplicated())["group"].n_unique()
    if divided:
        problem = f"{divided:,} values of '{spec.group_by}' lie in several of the splits"
        if spec.split_at:
            raise DataError(
                f"cohort.group_by: {problem} that `split_at` makes. Remove one of them."
            )
        raise DataError(
            f"cohort.group_by: {problem} that are given. Set cohort.splits to draw new ones."
        )
    present = set(groups["group"].str.to_lowercase())
    for values in (spec.split_values or {}).values():
        for value in values:
            if value.lower() not in present:
                raise DataError(f"cohort.split_values: no row has the {spec.group_by} '{value}'.")


def _period_of(time: pl.Expr, starts: Mapping[LaterSplit, datetime]) -> pl.Expr:
    period = pl.lit("train")
    for name in sorted(starts, key=starts.__getitem__):
        period = pl.when(time >= starts[name]).then(pl.lit(name)).otherwise(period)
    return period


def _drawn_splits(spec: Cohort, keys: pl.Series) -> pl.Series:
    """A split for each row, which depends only on the seed and its subject's or group's key."""
    shares = spec.splits or _DEFAULT_SHARES
    names = [split for split in SPLITS if shares.get(split)]
    edges = np.cumsum([shares[split] for split in names])[:-1]
    return pl.Series(names).gather(np.searchsorted(edges, subject_draws(keys, spec.seed), "right"))


def _given_splits(ids: pl.Series, given: pl.DataFrame) -> pl.Series:
    """The split that the tables give each id, or null."""
    given = given.drop_nulls("split")
    exact = given.with_columns(ids_like(given["subject_id"], ids.dtype)).drop_nulls("subject_id")
    _refuse_two_splits(exact)
    pairs = exact.select("subject_id", "split").unique()
    splits = ids.to_frame().join(pairs, "subject_id", "left", maintain_order="left")["split"]
    if pl.String not in (ids.dtype, given["subject_id"].dtype):
        return splits
    # A subject that was exported with other leading zeros must not pass for a new one. If it
    # matches several splits, `held_out` sorts first, and so never wins.
    loose = given.select(loose_ids(given["subject_id"]), "split").sort("subject_id", "split")
    loose = loose.unique("subject_id", keep="last")
    loose_splits = loose_ids(ids).replace_strict(
        loose["subject_id"], loose["split"], default=None, return_dtype=pl.String
    )
    return splits.fill_null(loose_splits)


def _refuse_two_splits(given: pl.DataFrame) -> None:
    conflicting = given.filter(pl.col("split").n_unique().over("subject_id") > 1)
    if conflicting.is_empty():
        return
    example = conflicting.filter(pl.col("subject_id") == conflicting["subject_id"][0])
    places = [
        f"{split} ({first_place(example.filter(split=split))})"
        for split in example["split"].unique().sort()
    ]
    raise DataError(
        f"One subject is in {' and in '.join(places)}. A model must not be tested on a "
        "subject that it has learned: give all of a subject's rows one split."
    )
