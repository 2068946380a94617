"""Finding the rows of some of a cohort's subjects, and counting them. A task does both."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from ehrscale.cohorts.attributes import attribute_values
from ehrscale.cohorts.base import ROW_COLUMNS, Cohort
from ehrscale.cohorts.inputs import CohortPartition, CohortSetup
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.splits import IS_DRAWN, assign_splits
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.schema import SPLITS
from ehrscale.core.subjects import Subjects, subject_hashes
from ehrscale.core.terms import Split
from ehrscale.sources.mapping.labels import ATTRIBUTE, LABEL_ROW
from ehrscale.store.events import StoredEvents
from ehrscale.store.records import AttritionStep, CohortRecord, Record, Spill, SplitCounts
from ehrscale.store.spills import concat_spilled, read_spills


class RowCounts(Record):
    """The counts of `CohortRecord` that have these names, for some subjects."""

    splits: dict[Split, SplitCounts]
    attrition: list[AttritionStep]
    rows_without_events: int
    subjects_without_rows: int
    rows_with_drawn_splits: int

    @classmethod
    def recorded_in(cls, cohort: CohortRecord) -> RowCounts:
        """Take the counts of a whole cohort.

        Args:
            cohort: Its record.

        Returns:
            Those of all its subjects.
        """
        return cls(**{name: getattr(cohort, name) for name in cls.model_fields})

    @staticmethod
    def total(added: Sequence[RowCounts], taken_back: Sequence[RowCounts] = ()) -> RowCounts:
        """Add up the counts of different subjects.

        Args:
            added: At least one, all from the same rules.
            taken_back: Counts that are in `added`, and no longer hold.

        Returns:
            Their sum.
        """
        signs = [1] * len(added) + [-1] * len(taken_back)
        dumps = [counts.model_dump() for counts in (*added, *taken_back)]
        return RowCounts.model_validate(_weighted_sum(dumps, signs))


def _weighted_sum(values: Sequence[Any], weights: Sequence[int]) -> Any:
    """Add up data of one shape, number by number. Texts are the same in each."""
    first = values[0]
    if isinstance(first, dict):
        return {key: _weighted_sum([value[key] for value in values], weights) for key in first}
    if isinstance(first, list):
        return [_weighted_sum(items, weights) for items in zip(*values, strict=True)]
    return first if isinstance(first, str) else sum(map(operator.mul, values, weights, strict=True))


@dataclass(frozen=True)
class TimelineReader:
    """Reads events as a cohort asks about them.

    Attributes:
        events: Those of all subjects.
        descendants: As for `Timeline`.
        partial_codes: Likewise.
    """

    events: StoredEvents
    descendants: Mapping[Selector, list[str]]
    partial_codes: Sequence[str]

    def read(self, subjects: Subjects) -> Timeline:
        """Read some subjects' events.

        Args:
            subjects: Whose.

        Returns:
            Their timeline.
        """
        return Timeline(
            self.events.of_subjects(subjects).read(), self.descendants, self.partial_codes
        )

    def summarise(
        self, summarise: Callable[[Timeline], pl.DataFrame], subjects: Subjects
    ) -> tuple[None, pl.DataFrame]:
        """Be a task for `map_and_merge` that has only a summary, and no result of its own.

        Args:
            summarise: Makes the summary.
            subjects: Those of a partition.

        Returns:
            None, and their summary.
        """
        return None, summarise(self.read(subjects))


@dataclass(frozen=True)
class RowFinder:
    """All that a worker needs to find any subjects' rows.

    Attributes:
        spec: The cohort.
        setup: What it has settled for all subjects.
        timelines: The events.
        label_inputs: A row of the tables whose origin is below this comes from a label table.
    """

    spec: Cohort
    setup: CohortSetup
    timelines: TimelineReader
    label_inputs: int

    def read_tables(self, spills: Sequence[Spill], subjects: Subjects) -> pl.DataFrame:
        """Read some subjects' rows of the cohort's tables.

        Args:
            spills: The tables' rows.
            subjects: Whose to read.

        Returns:
            The rows, each with its `origin`.
        """
        columns = table_columns(self.spec)
        return concat_spilled(
            read_spills(self.timelines.events.parts, spills, subjects, columns), columns
        )

    def find(self, subjects: Subjects, tables: pl.DataFrame) -> tuple[pl.DataFrame, RowCounts]:
        """Find some subjects' rows, with their attributes and splits.

        Args:
            subjects: Whose.
            tables: What `read_tables` gave for them.

        Returns:
            The rows as they are stored, and their counts.
        """
        spec = self.spec
        is_label = tables["origin"] < self.label_inputs
        timeline = self.timelines.read(subjects) if spec.reads_events else None
        ids = timeline.ids if timeline else self.timelines.events.of_subjects(subjects).ids()
        candidates = spec.find_rows(
            CohortPartition(tables.filter(is_label), ids, timeline), self.setup
        )
        attributes = attribute_values(
            spec.attributes,
            candidates.rows,
            tables.filter(~is_label),
            timeline,
            spec.missing_markers,
        )
        kept = [name for name in ROW_COLUMNS if name in candidates.rows]
        candidates.rows = candidates.rows.select(kept).with_columns(**attributes)
        assign_splits(spec, candidates, tables.select("subject_id", "split", "file", "line"))

        rows = candidates.rows.select(self._stored_columns(candidates.rows))
        # Partitions are runs of hashes, so this order is the same for any number of them.
        rows = rows.sort(pl.Series(subject_hashes(rows["subject_id"])), *rows.columns)
        return rows, RowCounts(
            splits=count_splits(rows),
            attrition=candidates.steps,
            rows_without_events=int((~rows["subject_id"].is_in(ids.implode())).sum()),
            subjects_without_rows=int((~ids.is_in(rows["subject_id"].implode())).sum()),
            rows_with_drawn_splits=int(candidates.rows[IS_DRAWN].sum()),
        )

    def _stored_columns(self, rows: pl.DataFrame) -> list[str]:
        names = ["subject_id", "prediction_time"]
        if self.setup.label_type:
            names.append("label")
        names.append("split")
        if self.setup.has_stays:
            names.append("stay_start")
        names += self.spec.attributes
        if "outcome_time" in rows:
            names.append("outcome_time")
        return names


def table_columns(spec: Cohort) -> dict[str, pl.DataType]:
    """List what the rows of a cohort's tables hold.

    Args:
        spec: The cohort.

    Returns:
        The type of each column besides `subject_id` and `origin`.
    """
    return LABEL_ROW | {ATTRIBUTE + name: pl.String() for name in spec.attributes}


def count_splits(rows: pl.DataFrame) -> dict[Split, SplitCounts]:
    """Count the rows, subjects, labels and positives in each split.

    Args:
        rows: `subject_id`, `split` and perhaps `label`.

    Returns:
        The counts of every split, also of an empty one. Only boolean labels can be positive.
    """
    label = pl.col("label") if "label" in rows else pl.lit(None).first()
    counts = rows.group_by("split").agg(
        rows=pl.len(),
        subjects=pl.col("subject_id").n_unique(),
        labelled=label.count(),
        positives=label.sum() if rows.schema.get("label") == pl.Boolean else 0,
    )
    by_split = counts.rows_by_key("split", named=True, unique=True)
    return {split: SplitCounts(**by_split.get(split, {})) for split in SPLITS}


def total_splits(partitions: Sequence[Mapping[Split, SplitCounts]]) -> dict[Split, SplitCounts]:
    """Add up the counts of several partitions, which share no subjects.

    Args:
        partitions: What `count_splits` gave for each.

    Returns:
        The counts of every split.
    """
    totals = {}
    for split in SPLITS:
        dumps = [counts[split].model_dump() for counts in partitions]
        totals[split] = SplitCounts(**_weighted_sum(dumps, [1] * len(dumps)))
    return totals
