"""Repeated, stratified folds in which no subject and no group is divided."""

from typing import Annotated

import polars as pl
from pydantic import Field

from ehrscale.core.errors import DataError
from ehrscale.core.schema import Split
from ehrscale.core.spec import OneOrMore, Seed, Spec
from ehrscale.core.subjects import group_keys, subject_hashes
from ehrscale.kernels.hashing import hash_integers

_STRATA_OF_A_NUMBER = 5


class Folds(Spec):
    """Folds that are stratified by the label, and the same for any partitioning."""

    folds: Annotated[int, Field(ge=2, le=1000)] = 10
    """How many."""
    repeats: Annotated[int, Field(ge=1, le=100)] = 1
    """How often they are dealt."""
    group_by: str | None = None
    """An attribute, such as hospital, that no fold divides. Nor does any divide a subject, or a
    group of the cohort's own `group_by`."""
    splits: Annotated[OneOrMore[Split], Field(min_length=1)] = ("train", "tuning")
    """The rows that take part. `held_out` is left for the final test of whatever wins."""
    seed: Seed = 0
    """Of the dealing."""


def deal(spec: Folds, rows: pl.DataFrame, cohorts_group: str | None) -> tuple[pl.DataFrame, int]:
    """A column of folds for each repeat, and how many rows could have had one.

    Where the study and the cohort group by different attributes, the coarser is dealt. A subject,
    or a group of the finer one, then keeps the fold of its first row and loses its other rows.
    """
    is_usable = rows["split"].is_in(spec.splits) & rows["label"].is_not_null()
    named = [name for name in (spec.group_by, cohorts_group) if name]
    named.sort(key=lambda name: group_keys(rows, name).n_unique())
    group_by, finer = (named[0], named[-1]) if named else (None, None)
    rows = rows.select(
        "subject_id",
        "prediction_time",
        "label",
        key=group_keys(rows, group_by),
        finer=group_keys(rows, finer),
        usable=is_usable,
    )
    groups = _by_stratum(rows.filter("usable"))
    if len(groups) < spec.folds:
        what = f"values of {group_by}" if group_by else "subjects"
        raise DataError(
            f"folds: the labelled rows of {' and '.join(spec.splits)} have {len(groups):,} {what}, "
            f"too few for {spec.folds} folds."
        )
    columns = {}
    for repeat in range(spec.repeats):
        hashes = subject_hashes(groups["key"], (spec.seed + 1) << 32 | repeat)
        ordered = groups.with_columns(order=hashes, draw=hash_integers(hashes.view("i8")))
        ordered = ordered.sort("stratum", "size", "order", descending=True)
        # Each run of alike groups, one for each fold, is dealt out in an order of its own.
        hand = pl.int_range(pl.len()) // spec.folds
        dealt = ordered.select(
            "key", fold=pl.col("draw").rank("ordinal").over(hand).cast(pl.Int16) - 1
        )
        joined = rows.join(dealt, on="key", how="left", maintain_order="left")
        joined = joined.with_columns(fold=pl.when("usable").then("fold"))
        first = pl.col("fold").sort_by("prediction_time", maintain_order=True).drop_nulls().first()
        for whole in ("subject_id", "finer") if finer != group_by else ("subject_id",):
            is_with_first = pl.col("fold") == first.over(whole)
            joined = joined.with_columns(fold=pl.when(is_with_first).then("fold"))
        columns[f"repeat {repeat}"] = joined["fold"]
    return pl.DataFrame(columns), int(is_usable.sum())


def _by_stratum(rows: pl.DataFrame) -> pl.DataFrame:
    """A group's stratum is its number of positives, its rarest class, or a band of its mean."""
    label, dtype = pl.col("label"), rows["label"].dtype
    if dtype == pl.String:
        rarity = pl.struct(-pl.len().over("label").cast(pl.Int64), label).rank("dense")
        rows = rows.with_columns(label=rarity)
    elif dtype != pl.Boolean:
        rows = rows.with_columns(label.rank("min") * _STRATA_OF_A_NUMBER // (pl.len() + 1))
    stratum = label.sum() if dtype == pl.Boolean else label.max()
    return rows.group_by("key").agg(stratum=stratum, size=pl.len())
