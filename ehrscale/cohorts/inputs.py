"""What the cohort stage hands to a cohort, and what the cohort settles from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import polars as pl

from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.terms import LabelType
from ehrscale.kernels.timeline import NEVER
from ehrscale.store.records import SourceFile


class PartitionScan(Protocol):
    """One pass over the events of every partition, on the workers."""

    def __call__[ResultT](
        self,
        summarise: Callable[[Timeline], pl.DataFrame],
        merge: Callable[[list[pl.DataFrame]], pl.DataFrame],
        finish: Callable[[pl.DataFrame], ResultT],
    ) -> ResultT:
        """Reduce all partitions to one result. The three functions must be picklable.

        Args:
            summarise: Makes a small table of one partition.
            merge: Makes one such table of several. It is applied to its own results too.
            finish: Turns the table of the whole source into the result.

        Returns:
            What `finish` gives.
        """


@dataclass(frozen=True)
class WholeSource:
    """What a cohort may learn of all the data before it looks at one partition.

    Attributes:
        codes: Every code that some event has.
        files: What was read from each file of labels, splits and attributes.
        scan: Reads every partition's events, so it is worth avoiding.
    """

    codes: pl.Series
    files: Sequence[SourceFile]
    scan: PartitionScan


@dataclass(frozen=True)
class Coverage:
    """How far the records reach, which no single partition can tell. Times are in microseconds.

    Attributes:
        has_periods: Whether the source has observation periods.
        end: The last time for which it has records, or NEVER if no such limit applies.
        stay_starts: The events that start the cohort's stays, where those are known.
        open_from: Of the stays that began from this time on, many go on past the end of the
            records. NEVER if there is no such time.
    """

    has_periods: bool = False
    end: int = NEVER
    stay_starts: Selector | None = None
    open_from: int = NEVER


@dataclass(frozen=True)
class CohortSetup:
    """What a cohort has settled for all partitions.

    Attributes:
        label_type: The type of the column `label`, or None if the rows have no labels.
        has_stays: Whether the rows have a `stay_start`.
        coverage: How far the records reach, for a cohort that finds its labels in them.
    """

    label_type: LabelType | None
    has_stays: bool = False
    coverage: Coverage = Coverage()


@dataclass(frozen=True)
class CohortPartition:
    """One partition's share of the data. It holds all that is known of its subjects.

    Attributes:
        labels: Its rows of the cohort's label tables, with the columns of `LABEL_ROW` and one
            for each attribute. It is empty if the cohort has no such tables.
        subjects: The ids of its subjects that have events.
        timeline: Their events, or None if the cohort says that it reads none.
    """

    labels: pl.DataFrame
    subjects: pl.Series
    timeline: Timeline | None
