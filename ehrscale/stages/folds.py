"""Folds of a cohort. Each is a cohort of the same rows, in which that fold is held out."""

from dataclasses import dataclass
from functools import partial

import polars as pl

from ehrscale.core.terms import Split
from ehrscale.evaluation.folds import Folds, assign_folds, takes_part
from ehrscale.stages.cohort_rows import count_splits, total_splits
from ehrscale.stages.context import Context
from ehrscale.store.keys import reuse_key
from ehrscale.store.parts import Parts
from ehrscale.store.records import CohortRecord, Part, Record, SplitCounts
from ehrscale.store.rows import row_partition, row_partitions


class FoldAssignment(Record):
    """Which fold each row of a cohort is in.

    Attributes:
        parts: One for each part of the cohort, with a column of folds for each repeat.
        rows: How many rows could be in a fold.
        left_out: How many of those are in none, because a subject or a group would be divided.
            It is the most of any repeat.
    """

    parts: list[Part]
    rows: int
    left_out: int


def store_folds(context: Context, spec: Folds, cohort: CohortRecord) -> FoldAssignment:
    """Assign a cohort's rows to folds and store that, unless it is stored already.

    Args:
        context: The store and the cluster.
        spec: The design of the folds.
        cohort: With labels. One task reads all of its rows.

    Returns:
        The same assignment for any partitioning of the cohort.
    """

    def compute() -> FoldAssignment:
        return context.cluster.call(None, partial(_assign, context.backend.parts, spec, cohort))

    key = reuse_key(store_folds, spec, cohort.group_by, cohort.parts, cohort.deltas)
    return context.backend.receipts.once(key, FoldAssignment, compute)


def _assign(parts: Parts, spec: Folds, cohort: CohortRecord) -> FoldAssignment:
    partitions = [partition.read(parts) for partition in row_partitions(cohort)]
    rows = pl.concat(partitions)
    folds = assign_folds(spec, rows, cohort.group_by)
    fold_parts = []
    start = 0
    for partition in partitions:
        fold_parts.append(parts.write_frame("folds", folds.slice(start, len(partition))))
        start += len(partition)
    eligible = int(takes_part(spec, rows).sum())
    fewest_assigned = min(repeat.count() for repeat in folds)
    return FoldAssignment(parts=fold_parts, rows=eligible, left_out=eligible - fewest_assigned)


@dataclass(frozen=True)
class Fold:
    """One fold of one repeat.

    Attributes:
        cohort: With its own splits.
        assignment: The folds of its rows.
        group_by: The attribute whose groups stay whole when training sets rows aside for tuning.
        repeat: Counts from 0.
        number: Counts from 0 within the repeat.
    """

    cohort: CohortRecord
    assignment: FoldAssignment
    group_by: str | None
    repeat: int
    number: int

    def as_cohort(self, context: Context) -> CohortRecord:
        """Store the cohort with this fold as `held_out` and the other folds as `train`.

        Args:
            context: The store and the cluster.

        Returns:
            All the same rows, so that stored features still line up. One that is in no fold has no
            split.
        """
        write = partial(self._write_partition, context.backend.parts)
        written = context.cluster.map(None, write, range(len(self.cohort.parts)))
        parts, counts = zip(*written, strict=True)
        changes = {
            "parts": list(parts),
            "deltas": [],
            "splits": total_splits(counts),
            "group_by": self.group_by,
        }
        return self.cohort.model_copy(update=changes)

    def _write_partition(
        self, parts: Parts, partition: int
    ) -> tuple[Part, dict[Split, SplitCounts]]:
        fold = pl.lit(parts.read_frame(self.assignment.parts[partition]).to_series(self.repeat))
        split = (
            pl.when(fold == self.number)
            .then(pl.lit("held_out"))
            .when(fold.is_not_null())
            .then(pl.lit("train"))
        )
        rows = row_partition(self.cohort, partition).read(parts).with_columns(split=split)
        return parts.write_frame("cohort", rows), count_splits(rows)
