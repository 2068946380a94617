"""Which end belongs to which stay. No stay takes another's."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ehrscale.cohorts.funnel import Funnel, rows_lost
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.timeline import Moments, Timeline
from ehrscale.errors import DataError
from ehrscale.globs import matches
from ehrscale.kernels.jit import Array
from ehrscale.kernels.stays import UNPAIRED, order_marks, pair_marks
from ehrscale.kernels.timeline import NEVER, positions_after
from ehrscale.schema import DEATH_CODE
from ehrscale.store.manifest import Step

_UNPAIRED = "its stay cannot be paired with an end: that is missing, or stays overlap"
_DIED_IN_OPEN_STAY = "its stay has no end, and the subject died"
_OPEN = "its stay has no end"
_FEWEST_FOR_A_PATTERN = 20


def starts_matching(ends: Selector, codes: pl.Series) -> Selector | None:
    """What starts the stays that these events end, if the codes say so by their names."""
    globs = []
    for glob in ends.codes:
        kind, _, rest = glob.rstrip("*").partition("//")
        if kind.endswith("DISCHARGE"):
            admission = kind.removesuffix("DISCHARGE") + "ADMISSION"
            globs += [admission, f"{admission}//*"]
        elif kind == "VISIT_END":
            globs.append(f"VISIT//{rest}*" if glob.endswith("*") else f"VISIT//{rest}")
    return Selector(codes=globs) if matches(codes, globs).any() else None


def stay_ends(starts: Moments | None, ends: Moments, subject: Array, moment: Array) -> Array:
    """When the stay that holds each moment ends: NEVER if it is still open, or UNPAIRED.

    With no `starts`, stays cannot be checked, and each ends with the next end.
    """
    next_end = ends.next_time(subject, moment - 1)
    if starts is None:
        return next_end
    paired = _paired_ends(starts, ends)
    edges = np.searchsorted(paired["subject"], np.arange(len(starts.edges)))
    place = positions_after(edges, paired["start"].to_numpy(writable=True), subject, moment) - 1
    has_begun = place >= edges[subject]
    end = np.append(paired["end"], UNPAIRED)[place]
    is_inside = has_begun & ((end >= moment) | (end == UNPAIRED))
    # Outside every stay, the next end is nobody else's only if no stay starts before it.
    is_free = starts.next_time(subject, moment) >= next_end
    return np.where(is_inside, end, np.where(is_free, next_end, UNPAIRED))


def _paired_ends(starts: Moments, ends: Moments) -> pl.DataFrame:
    marks = pl.concat(
        pl.DataFrame({"subject": own.subject, "time": own.time}).with_columns(
            starts=pl.lit(own is starts, pl.Int64), ends=pl.lit(own is not starts, pl.Int64)
        )
        for own in (starts, ends)
    )
    instants = marks.group_by("subject", "time").sum().sort("subject", "time")
    subject, time, is_start = order_marks(*(column.to_numpy(writable=True) for column in instants))
    end = pair_marks(subject, time, is_start)
    return pl.DataFrame({"subject": subject, "start": time, "end": end}).filter(is_start)


def drop_unpaired_stays(funnel: Funnel) -> None:
    funnel.drop(_UNPAIRED, pl.col("end") == UNPAIRED)


def drop_open_stays(funnel: Funnel, timeline: Timeline) -> None:
    """Keeping those that had the outcome, and no others, would make it seem commoner."""
    death = timeline.select(DEATH_CODE).next_time(funnel["subject"], funnel["index"] - 1)
    funnel.drop(_DIED_IN_OPEN_STAY, (funnel["end"] == NEVER) & (death < NEVER))
    funnel.drop(_OPEN, pl.col("end") == NEVER)


def refuse_stays_ended_by_death(attrition: Sequence[Step], key: str) -> None:
    """Some records have no discharge for those who die, and the cohort would lose just those."""
    died, others = rows_lost(attrition, _DIED_IN_OPEN_STAY), rows_lost(attrition, _OPEN)
    if died >= _FEWEST_FOR_A_PATTERN and died > others + rows_lost(attrition, _UNPAIRED):
        raise DataError(
            f"cohort.{key}: {died:,} stays have no end and are followed by death, which is most "
            f"of the stays without an end. If a death ends a stay, add {DEATH_CODE} to `{key}`."
        )


def is_mostly_unpaired(attrition: Sequence[Step]) -> bool:
    unpaired = rows_lost(attrition, _UNPAIRED)
    left = next((step.rows for step in attrition if step.rule == _UNPAIRED), 0)
    return unpaired >= _FEWEST_FOR_A_PATTERN and unpaired > left / 2
