"""Cohorts whose rows may belong to stays, some of which are still open where the records end."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.derived import Derived
from ehrscale.cohorts.inputs import CohortSetup, Coverage, WholeSource
from ehrscale.cohorts.stays import (
    count_stays_by_day,
    has_many_open_stays,
    merge_stays_by_day,
    start_of_open_stays,
)
from ehrscale.cohorts.timeline import Timeline
from ehrscale.store.records import AttritionStep


class StayBased(Derived):
    """A cohort that follows its rows to the end of a stay.

    Near the end of the records only the short stays have ended, so keeping those would bias the
    cohort. If the first attempt loses many open stays, it finds the day from which they pile up,
    and leaves out all stays from then on.
    """

    @abstractmethod
    def find_stays(self, timeline: Timeline, coverage: Coverage) -> Candidates:
        """Find one partition's stays, the open ones included.

        Args:
            timeline: The partition's events.
            coverage: How far the whole source's records reach.

        Returns:
            The rows of `index_rows`, with the prediction's `time` and the stay's `end`, which is
            NEVER while it is open.
        """

    def revise(
        self, setup: CohortSetup, attrition: Sequence[AttritionStep], source: WholeSource
    ) -> CohortSetup:
        if not has_many_open_stays(attrition):  # Few extracts need the extra pass.
            return setup
        count = partial(_count_stays, self, setup.coverage)
        open_from = source.scan(count, merge_stays_by_day, start_of_open_stays)
        return replace(setup, coverage=replace(setup.coverage, open_from=open_from))


def _count_stays(cohort: StayBased, coverage: Coverage, timeline: Timeline) -> pl.DataFrame:
    return count_stays_by_day(cohort.find_stays(timeline, coverage))
