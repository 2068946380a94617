"""Giving rows their splits, so that no subject and no group is in two."""

import numpy as np
import polars as pl

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.base import Cohort
from ehrscale.cohorts.matching import first_place
from ehrscale.core.errors import DataError
from ehrscale.core.schema import SPLITS, Split
from ehrscale.core.subjects import group_keys, ids_like, loose_ids, subject_draws
from ehrscale.sources.mapping.labels import LEFT_OUT

_DEFAULT_SHARES: dict[Split, float] = {"train": 0.7, "tuning": 0.15, "held_out": 0.15}


def assign_splits(spec: Cohort, funnel: Candidates, given: pl.DataFrame) -> None:
    """Add `split`, and `drawn` where nothing gave it. `given` has subjects and their splits."""
    rows, time = funnel.rows, pl.col("prediction_time")
    if spec.split_at:
        split = _period(spec, time)
    elif spec.split_values and spec.group_by:
        listed = {v.lower(): name for name, values in spec.split_values.items() for v in values}
        split = pl.col(spec.group_by).str.to_lowercase().replace_strict(listed, default="train")
    else:
        split = pl.lit(_given_splits(rows["subject_id"], given))
    drawn = _drawn_splits(spec, group_keys(rows, spec.group_by))
    funnel.rows = rows.with_columns(split=split.fill_null(drawn), drawn=split.is_null())
    if None in spec.split_names.values():
        funnel.drop("its split is one that `split_names` leaves out", pl.col("split") == LEFT_OUT)
    if spec.split_at or spec.group_by:
        own = pl.col("split").sort_by(time, "split").first().over("subject_id")
        where = "period" if spec.split_at else "split"
        funnel.drop(f"its subject belongs to an earlier row's {where}", pl.col("split") != own)
    if spec.split_at:
        ends_in = _period(spec, pl.col("label_end").fill_null(time))
        funnel.drop("its label is settled after its period", ends_in != pl.col("split"))


def check_groups(spec: Cohort, groups: pl.DataFrame) -> None:
    """`groups` are the distinct pairs of `group` and `split` in the whole cohort."""
    if torn := groups.filter(pl.col("group").is_duplicated())["group"].n_unique():
        fix = "Set cohort.splits to draw new ones" if not spec.split_at else "Remove one of them"
        raise DataError(
            f"cohort.group_by: {torn:,} values of '{spec.group_by}' lie in several of the splits "
            f"that {'`split_at` makes' if spec.split_at else 'are given'}. {fix}."
        )
    present = set(groups["group"].str.to_lowercase())
    for values in (spec.split_values or {}).values():
        for value in (value for value in values if value.lower() not in present):
            raise DataError(f"cohort.split_values: no row has the {spec.group_by} '{value}'.")


def _period(spec: Cohort, time: pl.Expr) -> pl.Expr:
    period = pl.lit("train")
    for name, cut in sorted((spec.split_at or {}).items(), key=lambda item: item[1]):
        period = pl.when(time >= cut).then(pl.lit(name)).otherwise(period)
    return period


def _drawn_splits(spec: Cohort, keys: pl.Series) -> pl.Series:
    shares = spec.splits or _DEFAULT_SHARES
    names = [split for split in SPLITS if shares.get(split)]
    edges = np.cumsum([shares[split] for split in names])[:-1]
    return pl.Series(names).gather(np.searchsorted(edges, subject_draws(keys, spec.seed), "right"))


def _given_splits(ids: pl.Series, given: pl.DataFrame) -> pl.Series:
    given = given.drop_nulls("split")
    exact = given.with_columns(ids_like(given["subject_id"], ids.dtype)).drop_nulls("subject_id")
    _refuse_two_splits(exact)
    pairs = exact.select("subject_id", "split").unique()
    splits = ids.to_frame().join(pairs, "subject_id", "left", maintain_order="left")["split"]
    if pl.String not in (ids.dtype, given["subject_id"].dtype):
        return splits
    # A subject that was exported with other zeros must not pass for a new one. Of several
    # splits, `held_out` sorts first, and so never wins.
    loose = given.select(loose_ids(given["subject_id"]), "split").sort("subject_id", "split")
    loose = loose.unique("subject_id", keep="last")
    return splits.fill_null(
        loose_ids(ids).replace_strict(*loose, default=None, return_dtype=pl.String)
    )


def _refuse_two_splits(given: pl.DataFrame) -> None:
    torn = given.filter(pl.col("split").n_unique().over("subject_id") > 1)
    if len(torn):
        one = torn.filter(pl.col("subject_id") == torn["subject_id"][0])
        places = [
            f"{split} ({first_place(one.filter(split=split))})"
            for split in one["split"].unique().sort()
        ]
        raise DataError(
            f"One subject is in {' and in '.join(places)}. A model must not be tested on a "
            "subject that it has learned: give all of a subject's rows one split."
        )
