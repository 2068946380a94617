"""Folds of a cohort. Each is a cohort of the same rows, in which that fold is held out."""

from dataclasses import dataclass
from functools import partial

import polars as pl

from ehrscale.core.schema import Split
from ehrscale.evaluation.folds import Folds, deal
from ehrscale.stages.cohort import count_splits, total_splits
from ehrscale.stages.context import Context
from ehrscale.store.keys import reuse_key
from ehrscale.store.manifest import CohortRecord, Part, Record, SplitCounts
from ehrscale.store.parts import Parts


class Dealt(Record):
    parts: list[Part]  # Each row's fold in each repeat, or null.
    rows: int  # Of those that could take part.
    left_out: int  # Rows of subjects whose groups fell in different folds.


def deal_folds(context: Context, spec: Folds, cohort: CohortRecord) -> Dealt:
    key = reuse_key(deal_folds, spec, cohort.group_by, cohort.parts)
    work = partial(_deal, context.backend.parts, spec, cohort)
    return context.backend.receipts.once(key, Dealt, partial(context.cluster.call, "", work))


def _deal(parts: Parts, spec: Folds, cohort: CohortRecord) -> Dealt:
    rows = pl.concat(map(parts.read_frame, cohort.parts))
    folds, usable = deal(spec, rows, cohort.group_by)
    written, start = [], 0
    for part in cohort.parts:
        written.append(parts.write_frame("folds", folds.slice(start, part.rows)))
        start += part.rows
    return Dealt(parts=written, rows=usable, left_out=usable - min(c.count() for c in folds))


@dataclass(frozen=True)
class Fold:
    cohort: CohortRecord
    dealt: Dealt
    group_by: str | None
    repeat: int
    number: int

    def as_cohort(self, context: Context) -> CohortRecord:
        relabel = partial(self._relabel, context.backend.parts)
        found = context.cluster.map("", relabel, range(len(self.cohort.parts)))
        parts, counts = zip(*found, strict=True)
        changes = {"parts": list(parts), "splits": total_splits(counts), "group_by": self.group_by}
        return self.cohort.model_copy(update=changes)

    def _relabel(self, parts: Parts, partition: int) -> tuple[Part, dict[Split, SplitCounts]]:
        fold = pl.lit(parts.read_frame(self.dealt.parts[partition]).to_series(self.repeat))
        split = (
            pl.when(fold == self.number)
            .then(pl.lit("held_out"))
            .when(fold >= 0)
            .then(pl.lit("train"))
        )
        rows = parts.read_frame(self.cohort.parts[partition]).with_columns(split=split)
        return parts.write_frame("cohort", rows), count_splits(rows)
