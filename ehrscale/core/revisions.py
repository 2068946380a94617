"""Revisions: rows of one table, subject and key, of which each replaces the one before.

The store keeps every revision. On reading, each is given the time at which it was replaced. A
prediction at t then sees the revisions that were known by t, and not yet replaced.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from ehrscale.core.arrays import read_only, to_numpy_filled
from ehrscale.core.events import SortedEvents
from ehrscale.core.times import earliest
from ehrscale.kernels.jit import Array
from ehrscale.kernels.revisions import shares_key
from ehrscale.kernels.runs import run_positions
from ehrscale.kernels.timeline import NEVER
from ehrscale.kernels.windows import NO_TIME

# The further column of events among which some are replaced. For the others, it holds NEVER.
REPLACED_AT = "replaced_at"
# The `revised_at` of a row that has no recording time, and has still been given a `known_time`.
NEVER_RECORDED = NO_TIME + 1
_EVENTS_AT_ONCE = 1 << 21
_EVENT = ["subject", "key"]  # What the revisions of one event share.
_PLACE = ["origin", "file_number", "line"]


def resolve_revisions(events: SortedEvents) -> SortedEvents:
    """Work out when each revision was replaced.

    Args:
        events: As they are stored. `origin` must rank their files by path.

    Returns:
        The events that some prediction can see. If any of them is replaced later, they have the
        column `REPLACED_AT`. Deletions have done their work, and are gone.
    """
    if "key" not in events.columns:
        return events
    revised = np.flatnonzero(shares_key(read_only(events.edges), read_only(events["key"])))
    replaced_at = _replacement_times(events, revised)
    is_ever_seen = replaced_at > np.maximum(events["time"][revised], events["known_time"][revised])
    unseen = np.append(revised[~is_ever_seen], np.flatnonzero(events["is_deletion"]))
    spent = {"key", "line", "revised_at", "is_deletion"}
    columns = {name: column for name, column in events.columns.items() if name not in spent}
    if (replaced_at[is_ever_seen] < NEVER).any():
        columns[REPLACED_AT] = np.full(len(events), NEVER)
        columns[REPLACED_AT][revised] = replaced_at
    return replace(events, columns=columns).without(unseen)


def idle_deletions(events: SortedEvents) -> pl.DataFrame:
    """Find the deletions that come before every event with their key, and so delete nothing.

    Args:
        events: As for `resolve_revisions`.

    Returns:
        The `origin` and `line` of each. `is_misplaced` is true if there is such an event, and the
        deletion comes first only for want of a recording time.
    """
    is_deletion = events["is_deletion"] > 0
    is_involved = is_deletion
    if is_deletion.any():
        is_involved = is_deletion | shares_key(read_only(events.edges), read_only(events["key"]))
    revisions = _in_order(_revisions_at(events, np.flatnonzero(is_involved)))
    is_event = pl.col("is_deletion") == 0
    is_recorded = pl.col("revised_at") != NO_TIME
    is_misplaced = ~is_recorded & (is_event & is_recorded).any().over(_EVENT)
    marked = revisions.with_columns(is_misplaced=is_misplaced)
    return marked.filter(is_event.cum_sum().over(_EVENT) == 0).select(
        "origin", "line", "is_misplaced"
    )


def recording_times(events: SortedEvents, positions: Array) -> Array:
    """Find when some revisions were recorded, which is what orders them.

    Args:
        events: As they are stored. They have `revised_at` only where `known_time` is another time.
        positions: Among the events.

    Returns:
        Each one's time, or `NO_TIME` if its row gave none.
    """
    revised_at = events["revised_at"][positions]
    times = np.where(revised_at == NO_TIME, events["known_time"][positions], revised_at)
    return np.where(times == NEVER_RECORDED, NO_TIME, times)


def latest_revisions(events: SortedEvents) -> SortedEvents:
    """Keep what is true as far as the records now say.

    Args:
        events: As `resolve_revisions` gives them.

    Returns:
        Those that nothing replaces.
    """
    if REPLACED_AT not in events.columns:
        return events
    columns = dict(events.columns)
    return replace(events, columns=columns).where(columns.pop(REPLACED_AT) == NEVER)


def as_they_stood(
    events: SortedEvents, rows: pl.DataFrame
) -> Iterator[tuple[SortedEvents, pl.DataFrame]]:
    """Give each row a copy of its subject's events that lacks those replaced by its time.

    So no family needs to know of revisions. Rows that see the same revisions share a copy.

    Args:
        events: As `resolve_revisions` gives them.
        rows: `subject_id` and `prediction_time`. Each subject's stand together, in order of time.

    Yields:
        Events and rows, for one run of the rows after another. Where there are revisions, each
        copy goes by a number in place of its subject's id.
    """
    if REPLACED_AT not in events.columns or rows.is_empty():
        yield latest_revisions(events), rows
        return
    times = to_numpy_filled(rows["prediction_time"], NO_TIME)
    first = events.ids.search_sorted(rows["subject_id"], "left").to_numpy()
    after = events.ids.search_sorted(rows["subject_id"], "right").to_numpy()
    starts = events.edges[first]
    lengths = events.edges[after] - starts
    copy_of_row = _copy_numbers(events, rows, times)
    first_rows = np.flatnonzero(np.diff(copy_of_row, prepend=-1))
    batch_of_copy = lengths[first_rows].cumsum() // _EVENTS_AT_ONCE
    for batch in np.split(first_rows, np.flatnonzero(np.diff(batch_of_copy)) + 1):
        numbers = copy_of_row[batch]
        copies = replace(
            events.taken(run_positions(starts[batch], lengths[batch])),
            ids=pl.Series("subject_id", numbers),
            edges=np.append(0, lengths[batch].cumsum()),
        )
        now = np.repeat(times[batch], lengths[batch])
        # An event that is not yet known stays, and is hidden by its `known_time`. But some, such as
        # a birth, count before they are recorded, so a correction that is still to come must go.
        corrections = _corrections(copies)
        is_standing = copies.columns.pop(REPLACED_AT) > now
        is_standing[corrections] &= copies["known_time"][corrections] <= now[corrections]
        run = slice(batch[0], np.searchsorted(copy_of_row, numbers[-1], "right"))
        yield copies.where(is_standing), rows[run].with_columns(subject_id=copy_of_row[run])


def _corrections(events: SortedEvents) -> Array:
    """The positions of the events that became known just as one of their subject's was replaced."""

    def moments(positions: Array, column: str) -> pl.DataFrame:
        subject = events.subject_at(positions)
        return pl.DataFrame(
            {"position": positions, "subject": subject, "time": events[column][positions]}
        )

    replaced = moments(np.flatnonzero(events[REPLACED_AT] < NEVER), REPLACED_AT)
    is_likely = pl.Series(events["known_time"]).is_in(replaced["time"].implode())
    likely = moments(np.flatnonzero(is_likely), "known_time")
    return likely.join(replaced, ["subject", "time"], "semi")["position"].to_numpy()


def _copy_numbers(events: SortedEvents, rows: pl.DataFrame, times: Array) -> Array:
    """Number the runs of rows that have one subject, and no replacement between them."""
    replaced = np.flatnonzero(events[REPLACED_AT] < NEVER)
    replacements = pl.DataFrame(
        {
            "subject_id": events.ids.gather(events.subject_at(replaced)),
            "latest": events[REPLACED_AT][replaced],
        }
    )
    with_latest = (
        pl.DataFrame({"subject_id": rows["subject_id"], "time": times})
        .join_asof(
            replacements.sort("subject_id", "latest"),
            left_on="time",
            right_on="latest",
            by="subject_id",
            check_sortedness=False,
        )
        .select(pl.struct("subject_id", "latest").rle_id().cast(pl.Int64))
    )
    return with_latest.to_series().to_numpy()


def _replacement_times(events: SortedEvents, positions: Array) -> Array:
    """For each of some events, when a later revision of its key was first recorded, or NEVER."""
    rows = _revisions_at(events, positions)
    # One row of a wide table is several events, which are replaced together.
    revisions = _in_order(rows.unique())
    next_time = pl.col("revised_at").shift(-1, fill_value=NEVER).cum_min(reverse=True)
    revisions = revisions.with_columns(next_time.over(_EVENT).alias(REPLACED_AT))
    timed = rows.join(revisions, rows.columns, "left", maintain_order="left")
    return timed[REPLACED_AT].to_numpy()


def _revisions_at(events: SortedEvents, positions: Array) -> pl.DataFrame:
    columns = {name: events[name][positions] for name in ("key", "is_deletion", *_PLACE)}
    times = recording_times(events, positions)
    return pl.DataFrame(columns | {"subject": events.subject_at(positions), "revised_at": times})


def _in_order(revisions: pl.DataFrame) -> pl.DataFrame:
    """Sort revisions by time. A bare date ties with all of its day, and ties go by `_PLACE`."""
    ends = revisions["revised_at"].to_numpy()
    revisions = revisions.with_columns(rank="revised_at", start=earliest(ends))
    is_date = pl.col("start") < pl.col("revised_at")
    if revisions.select(is_date.any()).item():
        # Each revision learns of the next date among its event's, and may lie within that day.
        day_start, day_end = (
            pl.when(is_date).then(name).backward_fill().over(_EVENT)
            for name in ("start", "revised_at")
        )
        rank = pl.when(day_start <= pl.col("revised_at")).then(day_end).otherwise("revised_at")
        revisions = revisions.sort("revised_at").with_columns(rank=rank)
    return revisions.sort(*_EVENT, "rank", *_PLACE)
