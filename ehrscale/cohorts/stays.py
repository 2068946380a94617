"""Which end belongs to which stay. No stay takes another's."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ehrscale.cohorts.attrition import Candidates, rows_lost
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.timeline import DAY, Moments, Timeline, earliest
from ehrscale.core.errors import DataError
from ehrscale.core.globs import matches
from ehrscale.core.schema import DEATH_CODE
from ehrscale.kernels.jit import Array
from ehrscale.kernels.stays import UNPAIRED, order_marks, pair_marks
from ehrscale.kernels.timeline import NEVER, positions_after
from ehrscale.store.manifest import AttritionStep

_UNPAIRED = "its stay cannot be paired with an end: that is missing, or stays overlap"
_DIED_IN_OPEN_STAY = "its stay has no end, and the subject died"
_OPEN = "its stay has no end"
_FEWEST_FOR_A_PATTERN = 20
_SHARE_STILL_OPEN = 0.01  # Fewer than this leave the lengths of the others all but unbiased.
_JUST_BEFORE_A_STAY = DAY // 4  # Intensive care may begin before the admission is stamped.
_LONGEST_PAUSE_IN_A_STAY = 7 * DAY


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
    end, is_inside = _ends_around(paired, starts, subject, moment)
    next_start = starts.next_time(subject, moment)
    # Outside every stay, the next end is nobody else's only if no stay starts before it.
    is_free = next_start >= next_end
    is_about_to_start = next_start <= moment + _JUST_BEFORE_A_STAY
    end_of_next, _ = _ends_around(paired, starts, subject, next_start)
    return np.select(
        [is_inside, is_free, is_about_to_start], [end, next_end, end_of_next], UNPAIRED
    )


def _ends_around(
    paired: pl.DataFrame, starts: Moments, subject: Array, moment: Array
) -> tuple[Array, Array]:
    """The end of the last stay to start by each moment, and whether that stay holds the moment."""
    edges = np.searchsorted(paired["subject"], np.arange(len(starts.edges)))
    place = positions_after(edges, paired["start"].to_numpy(writable=True), subject, moment) - 1
    has_begun = place >= edges[subject]
    end = np.append(paired["end"], UNPAIRED)[place]
    return end, has_begun & ((end >= moment) | (end == UNPAIRED))


def _paired_ends(starts: Moments, ends: Moments) -> pl.DataFrame:
    began, ended = (pl.DataFrame({"subject": m.subject, "time": m.time}) for m in (starts, ends))
    marks = pl.concat([began.with_columns(starts=1, ends=0), ended.with_columns(starts=0, ends=1)])
    instants = marks.cast(pl.Int64).group_by("subject", "time").sum().sort("subject", "time")
    subject, time, starting, ending = (column.to_numpy(writable=True) for column in instants)
    subject, time, is_start = order_marks(subject, time, starting, ending, earliest(time) < time)
    end = pair_marks(subject, time, is_start)
    return pl.DataFrame({"subject": subject, "start": time, "end": end}).filter(is_start)


def spell_numbers(rows: pl.DataFrame) -> pl.Series:
    """Tells a subject's stays apart, where rows in order of time say nothing of their stay."""
    if any(name in rows and rows[name].count() for name in ("stay", "stay_start")):
        return pl.zeros(len(rows), pl.UInt32, eager=True)
    pauses = rows["prediction_time"].diff().dt.total_microseconds() > _LONGEST_PAUSE_IN_A_STAY
    return pauses.fill_null(False).cum_sum()


def drop_unpaired_stays(funnel: Candidates) -> None:
    funnel.drop(_UNPAIRED, pl.col("end") == UNPAIRED)


def drop_open_stays(funnel: Candidates, timeline: Timeline, open_from: int) -> None:
    """Keeping those that had the outcome, or just the short ones beside them, would bias it."""
    if open_from < NEVER:
        day = np.datetime64(open_from, "us").astype("datetime64[D]")
        funnel.drop(
            f"from {day} on, stays run past the extract's end", pl.col("index") >= open_from
        )
    death = timeline.select(DEATH_CODE).next_time(funnel["subject"], funnel["index"] - 1)
    funnel.drop(_DIED_IN_OPEN_STAY, (funnel["end"] == NEVER) & (death < NEVER))
    funnel.drop(_OPEN, pl.col("end") == NEVER)


def has_many_open_stays(attrition: Sequence[AttritionStep]) -> bool:
    return rows_lost(attrition, _OPEN) >= _FEWEST_FOR_A_PATTERN


def count_stays_by_day(stays: Candidates) -> pl.DataFrame:
    by_day = stays.rows.group_by(day=pl.col("index") // DAY)
    return by_day.agg(stays=pl.len().cast(pl.Int64), open=(pl.col("end") == NEVER).sum())


def merge_stays_by_day(counts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(counts).group_by("day").sum()


def start_of_open_stays(by_day: pl.DataFrame) -> int:
    """Where the last stretch begins in which stays are open more often than ends go missing.

    It is the stretch with the greatest excess of open stays. With no clear excess, NEVER.
    """
    day, stays, still_open = (column.to_numpy() for column in by_day.sort("day"))
    is_early = stays.cumsum() - stays < stays.sum() / 2
    missing = still_open[is_early].sum() / stays[is_early].sum()
    excess = (still_open - (2 * missing + _SHARE_STILL_OPEN) * stays)[::-1].cumsum()[::-1]
    return int(day[excess.argmax()]) * DAY if excess.max() >= _FEWEST_FOR_A_PATTERN / 2 else NEVER


def refuse_stays_ended_by_death(attrition: Sequence[AttritionStep], key: str) -> None:
    """Some records have no discharge for those who die, and the cohort would lose just those."""
    died, others = rows_lost(attrition, _DIED_IN_OPEN_STAY), rows_lost(attrition, _OPEN)
    if died >= _FEWEST_FOR_A_PATTERN and died > others + rows_lost(attrition, _UNPAIRED):
        raise DataError(
            f"cohort.{key}: {died:,} stays have no end and are followed by death, which is most "
            f"of the stays without an end. If a death ends a stay, add {DEATH_CODE} to `{key}`."
        )


def is_mostly_unpaired(attrition: Sequence[AttritionStep]) -> bool:
    unpaired = rows_lost(attrition, _UNPAIRED)
    left = next((step.rows for step in attrition if step.rule == _UNPAIRED), 0)
    return unpaired >= _FEWEST_FOR_A_PATTERN and unpaired > left / 2
