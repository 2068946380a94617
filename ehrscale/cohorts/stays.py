"""Pairing each stay with its own end, and dealing with the stays that have none."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ehrscale.cohorts.attrition import Candidates, rows_lost
from ehrscale.cohorts.moments import Moments
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.errors import DataError
from ehrscale.core.globs import matches
from ehrscale.core.schema import DEATH_CODE
from ehrscale.core.times import DAY, day_of, earliest
from ehrscale.kernels.jit import Array
from ehrscale.kernels.stays import UNPAIRED, order_marks, pair_marks
from ehrscale.kernels.timeline import NEVER, positions_after
from ehrscale.store.records import AttritionStep

# The checks below find their counts by these words.
_UNPAIRED_RULE = "its stay cannot be paired with an end: that is missing, or stays overlap"
_DIED_IN_OPEN_STAY_RULE = "its stay has no end, and the subject died"
_OPEN_RULE = "its stay has no end"

_FEWEST_FOR_A_PATTERN = 20  # Fewer odd stays than this may be chance.
_SHARE_STILL_OPEN = 0.01  # Fewer open stays than this hardly bias the lengths of the others.
_JUST_BEFORE_A_STAY = DAY // 4  # Intensive care may begin before the admission is stamped.
_LONGEST_PAUSE_IN_A_STAY = 7 * DAY


def starts_matching(ends: Selector, codes: pl.Series) -> Selector | None:
    """Guess from their names which events start the stays that others end.

    Args:
        ends: Events such as `ICU_DISCHARGE//*` or `VISIT_END//9201`.
        codes: Every code that some event has.

    Returns:
        The matching `..._ADMISSION` or `VISIT` events, or None if there are none.
    """
    globs = []
    for glob in ends.codes:
        prefix, _, rest = glob.rstrip("*").partition("//")
        if prefix.endswith("DISCHARGE"):
            admission = prefix.removesuffix("DISCHARGE") + "ADMISSION"
            globs += [admission, f"{admission}//*"]
        elif prefix == "VISIT_END":
            globs.append(f"VISIT//{rest}*" if glob.endswith("*") else f"VISIT//{rest}")
    return Selector(codes=globs) if matches(codes, globs).any() else None


def stay_ends(starts: Moments | None, ends: Moments, subject: Array, moment: Array) -> Array:
    """Find the end of the stay that holds each moment. No stay takes another's end.

    Args:
        starts: The events that start stays. With None, stays cannot be checked, and each moment
            takes the next end.
        ends: The events that end stays.
        subject: For each row, its subject's position.
        moment: For each row, a time in the stay or just before it.

    Returns:
        The time of the end, or NEVER if the stay is still open, or UNPAIRED if its end is
        missing or cannot be told from another stay's.
    """
    next_end = ends.next_time(subject, moment - 1)
    if starts is None:
        return next_end
    stays = _paired_stays(starts, ends)
    end, is_inside = _latest_stay(stays, starts, subject, moment)
    next_start = starts.next_time(subject, moment)
    # Outside every stay, the next end is free to take only if no stay starts before it.
    is_free = next_start >= next_end
    is_about_to_start = next_start <= moment + _JUST_BEFORE_A_STAY
    end_of_next, _ = _latest_stay(stays, starts, subject, next_start)
    return np.select(
        [is_inside, is_free, is_about_to_start], [end, next_end, end_of_next], UNPAIRED
    )


def _paired_stays(starts: Moments, ends: Moments) -> pl.DataFrame:
    """Rows of `subject`, `start` and `end`, in order. `kernels/stays.py` has the method."""
    began = pl.DataFrame({"subject": starts.subject, "time": starts.time})
    ended = pl.DataFrame({"subject": ends.subject, "time": ends.time})
    marks = pl.concat([began.with_columns(starts=1, ends=0), ended.with_columns(starts=0, ends=1)])
    instants = marks.cast(pl.Int64).group_by("subject", "time").sum().sort("subject", "time")
    subject, time, starting, ending = (column.to_numpy(writable=True) for column in instants)
    is_date = earliest(time) < time
    subject, time, is_start = order_marks(subject, time, starting, ending, is_date)
    end = pair_marks(subject, time, is_start)
    return pl.DataFrame({"subject": subject, "start": time, "end": end}).filter(is_start)


def _latest_stay(
    stays: pl.DataFrame, starts: Moments, subject: Array, moment: Array
) -> tuple[Array, Array]:
    """The end of the last stay to start by each moment, and whether that stay holds the moment."""
    edges = np.searchsorted(stays["subject"], np.arange(len(starts.edges)))
    latest = positions_after(edges, stays["start"].to_numpy(writable=True), subject, moment) - 1
    has_begun = latest >= edges[subject]
    end = np.append(stays["end"], UNPAIRED)[latest]
    return end, has_begun & ((end >= moment) | (end == UNPAIRED))


def spell_numbers(rows: pl.DataFrame) -> pl.Series:
    """Tell a subject's stays apart by the pauses between rows, where no column does so.

    Args:
        rows: Predictions, in order of subject and `prediction_time`.

    Returns:
        A number that rises after each pause of over a week. It is 0 throughout if the rows have
        a `stay` or a `stay_start`.
    """
    if any(name in rows and rows[name].count() for name in ("stay", "stay_start")):
        return pl.zeros(len(rows), pl.UInt32, eager=True)
    pauses = rows["prediction_time"].diff().dt.total_microseconds() > _LONGEST_PAUSE_IN_A_STAY
    return pauses.fill_null(False).cum_sum()


def drop_unpaired_stays(stays: Candidates) -> None:
    """Drop the stays whose end is not known.

    Args:
        stays: Rows with the `end` that `stay_ends` gave.
    """
    stays.drop(_UNPAIRED_RULE, pl.col("end") == UNPAIRED)


def drop_open_stays(stays: Candidates, timeline: Timeline, open_from: int) -> None:
    """Drop the stays that have not ended, even those that have had the outcome.

    Args:
        stays: Rows with `subject`, `index` and `end`.
        timeline: The events of their partition.
        open_from: From this time on, finished stays go too, since they are just the short ones.
    """
    if open_from < NEVER:
        rule = f"from {day_of(open_from)} on, stays run past the extract's end"
        stays.drop(rule, pl.col("index") >= open_from)
    death = timeline.select(DEATH_CODE).next_time(stays["subject"], stays["index"] - 1)
    stays.drop(_DIED_IN_OPEN_STAY_RULE, (stays["end"] == NEVER) & (death < NEVER))
    stays.drop(_OPEN_RULE, pl.col("end") == NEVER)


def has_many_open_stays(attrition: Sequence[AttritionStep]) -> bool:
    """Say whether it is worth looking for the day from which open stays pile up.

    Args:
        attrition: The whole cohort's counts.

    Returns:
        True if `drop_open_stays` left out more living subjects' stays than chance would.
    """
    return rows_lost(attrition, _OPEN_RULE) >= _FEWEST_FOR_A_PATTERN


def count_stays_by_day(stays: Candidates) -> pl.DataFrame:
    """Count one partition's stays by the day of their index.

    Args:
        stays: Rows with `index` and `end`.

    Returns:
        Rows of a `day` since 1970, its number of `stays`, and how many of those are `open`.
    """
    by_day = stays.rows.group_by(day=pl.col("index") // DAY)
    return by_day.agg(stays=pl.len().cast(pl.Int64), open=(pl.col("end") == NEVER).sum())


def merge_stays_by_day(counts: list[pl.DataFrame]) -> pl.DataFrame:
    """Add up the counts of several partitions.

    Args:
        counts: Tables as `count_stays_by_day` makes them.

    Returns:
        One such table.
    """
    return pl.concat(counts).group_by("day").sum()


def start_of_open_stays(by_day: pl.DataFrame) -> int:
    """Find the day from which stays are open more often than missing ends explain.

    Args:
        by_day: The whole source's table from `merge_stays_by_day`.

    Returns:
        The start of the day from which the excess of open stays is greatest, in microseconds.
        NEVER if there is no clear excess.
    """
    day, stays, still_open = (column.to_numpy() for column in by_day.sort("day"))
    # In the earlier half of the stays, an open one has merely lost its end.
    is_early = stays.cumsum() - stays < stays.sum() / 2
    share_missing = still_open[is_early].sum() / stays[is_early].sum()
    excess = still_open - (2 * share_missing + _SHARE_STILL_OPEN) * stays
    excess_from_day = excess[::-1].cumsum()[::-1]
    if excess_from_day.max() >= _FEWEST_FOR_A_PATTERN / 2:
        return int(day[excess_from_day.argmax()]) * DAY
    return NEVER


def refuse_stays_ended_by_death(attrition: Sequence[AttritionStep], key: str) -> None:
    """Refuse records that have no discharge for those who die. The cohort would lose just those.

    Args:
        attrition: The whole cohort's counts.
        key: The option that names the ends of stays, for the message.

    Raises:
        DataError: If most stays without an end are followed by death.
    """
    died = rows_lost(attrition, _DIED_IN_OPEN_STAY_RULE)
    others = rows_lost(attrition, _OPEN_RULE) + rows_lost(attrition, _UNPAIRED_RULE)
    if died >= _FEWEST_FOR_A_PATTERN and died > others:
        raise DataError(
            f"cohort.{key}: {died:,} stays have no end and are followed by death, which is most "
            f"of the stays without an end. If a death ends a stay, add {DEATH_CODE} to `{key}`."
        )


def is_mostly_unpaired(attrition: Sequence[AttritionStep]) -> bool:
    """Say whether the starts and ends seem to belong to different kinds of stay.

    Args:
        attrition: The whole cohort's counts.

    Returns:
        True if over a third of the stays could not be paired with an end.
    """
    unpaired = rows_lost(attrition, _UNPAIRED_RULE)
    paired = next((step.rows for step in attrition if step.rule == _UNPAIRED_RULE), 0)
    return unpaired >= _FEWEST_FOR_A_PATTERN and unpaired > paired / 2
