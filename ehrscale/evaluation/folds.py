"""Repeated, stratified folds in which no subject and no group is divided."""

from typing import Annotated

import polars as pl
from pydantic import Field

from ehrscale.core.errors import DataError
from ehrscale.core.spec import OneOrMore, Seed, Spec
from ehrscale.core.subjects import group_keys, subject_hashes
from ehrscale.core.terms import Split
from ehrscale.kernels.hashing import hash_integers

_STRATA_OF_A_NUMBER = 5


class Folds(Spec):
    """Folds that are stratified by the label, and the same for any partitioning."""

    folds: Annotated[int, Field(ge=2, le=1000)] = 10
    """How many folds to divide the rows into. Each is held out once, while the others train. Use
    fewer if the outcome is rare, so that every fold has cases."""
    repeats: Annotated[int, Field(ge=1, le=100)] = 1
    """How often to divide the rows into folds, each time differently. More repeats give steadier
    means, and take that many times as long."""
    group_by: str | None = None
    """An attribute of the cohort, such as hospital, whose groups each stay within one fold. A
    subject always does, and so does a group of the cohort's own `group_by`."""
    splits: Annotated[OneOrMore[Split], Field(min_length=1)] = ("train", "tuning")
    """The splits whose rows are divided into folds. By default `held_out` is left for a final test
    of the winner. Add it if there will be no such test."""
    seed: Seed = 0
    """The seed of the random assignment to folds. Change it to get other folds."""


def takes_part(spec: Folds, rows: pl.DataFrame) -> pl.Series:
    """Tell which rows could be in a fold.

    Args:
        spec: It names the splits that take part.
        rows: With `split` and `label`.

    Returns:
        For each row, whether it has a label and is in one of those splits.
    """
    return rows["split"].is_in(spec.splits) & rows["label"].is_not_null()


def assign_folds(spec: Folds, rows: pl.DataFrame, cohort_group_by: str | None) -> pl.DataFrame:
    """Assign whole groups to folds. With no attribute to group by, each subject is a group.

    If the study and the cohort group by different attributes, the coarser one is assigned. A
    subject, or a group of the finer one, then keeps the fold of its first row, and its rows in
    other folds are left out.

    Args:
        spec: The design of the folds.
        rows: The whole cohort, with its attributes.
        cohort_group_by: The attribute whose groups the cohort itself keeps whole.

    Returns:
        A column for each repeat, with each row's fold from 0, or null if it is in none.

    Raises:
        DataError: If there are fewer groups than folds.
    """
    attributes = [name for name in (spec.group_by, cohort_group_by) if name]
    attributes.sort(key=lambda name: group_keys(rows, name).n_unique())
    coarser = attributes[0] if attributes else None
    finer = attributes[-1] if attributes else None
    rows = rows.select(
        "subject_id",
        "prediction_time",
        "label",
        group=group_keys(rows, coarser),
        finer_group=group_keys(rows, finer),
        takes_part=takes_part(spec, rows),
    )
    groups = _stratified_groups(rows.filter("takes_part"))
    if len(groups) < spec.folds:
        what = f"values of {coarser}" if coarser else "subjects"
        raise DataError(
            f"folds: the labelled rows of {' and '.join(spec.splits)} have {len(groups):,} {what}, "
            f"too few for {spec.folds} folds."
        )
    columns = {}
    for repeat in range(spec.repeats):
        folds = _folds_of_groups(spec, groups, repeat)
        assigned = rows.join(folds, on="group", how="left", maintain_order="left")
        assigned = assigned.with_columns(fold=pl.when("takes_part").then("fold"))
        assigned = _keep_in_first_fold(assigned, "subject_id")
        if finer != coarser:
            assigned = _keep_in_first_fold(assigned, "finer_group")
        columns[f"repeat {repeat}"] = assigned["fold"]
    return pl.DataFrame(columns)


def _stratified_groups(rows: pl.DataFrame) -> pl.DataFrame:
    """Each `group` with its `size` and its `stratum`.

    The stratum is its number of positives, its rarest class, or the quantile of its highest number.
    """
    label = pl.col("label")
    dtype = rows["label"].dtype
    if dtype == pl.Boolean:
        return rows.group_by("group").agg(stratum=label.sum(), size=pl.len())
    if dtype == pl.String:
        level = pl.struct(-pl.len().over("label").cast(pl.Int64), label).rank("dense")
    else:
        level = label.rank("min") * _STRATA_OF_A_NUMBER // (pl.len() + 1)
    rows = rows.with_columns(level=level)
    return rows.group_by("group").agg(stratum=pl.col("level").max(), size=pl.len())


def _folds_of_groups(spec: Folds, groups: pl.DataFrame, repeat: int) -> pl.DataFrame:
    """Sort alike groups together, and spread each run of `spec.folds` over all folds at random."""
    hashes = subject_hashes(groups["group"], (spec.seed + 1) << 32 | repeat)
    ordered = groups.with_columns(order=hashes, draw=hash_integers(hashes.view("i8")))
    ordered = ordered.sort("stratum", "size", "order", descending=True)
    run = pl.int_range(pl.len()) // spec.folds
    return ordered.select("group", fold=pl.col("draw").rank("ordinal").over(run).cast(pl.Int16) - 1)


def _keep_in_first_fold(rows: pl.DataFrame, unit: str) -> pl.DataFrame:
    """Leave out the rows of each unit that are not in the fold of its earliest row."""
    fold = pl.col("fold")
    first_fold = fold.sort_by("prediction_time", maintain_order=True).drop_nulls().first()
    return rows.with_columns(fold=pl.when(fold == first_fold.over(unit)).then("fold"))
