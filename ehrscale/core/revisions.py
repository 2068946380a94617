"""Revisions: rows of one table, subject and key, of which each replaces the one before.

The store keeps every revision. On reading, each is given the span in which it stood: from its
recording until it was replaced. A prediction at t sees those that stood at t, if they were known.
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
from ehrscale.kernels.tallies import NO_TIME
from ehrscale.kernels.timeline import NEVER

# The further columns of events among which some are replaced. An event that corrects no other
# stands from NO_TIME, and one that nothing replaces until NEVER.
STANDS_FROM = "stands_from"
REPLACED_AT = "replaced_at"
# The values of `is_deletion`: a row that `deleted` matches, and any other that gives no event.
STATED_DELETION, IMPLIED_DELETION = 1, 2
# The `recorded_at` of a row that has no recording time, and has still been given a `known_time`.
NEVER_RECORDED = NO_TIME + 1
_EVENTS_AT_ONCE = 1 << 21
_EVENT = ["subject", "key"]  # What the revisions of one event share.
_PLACE = ["origin", "file_number", "line"]
# Of revisions that are in order: a stated deletion that no event precedes.
_IS_IDLE = (pl.col("is_deletion") == STATED_DELETION) & (
    (pl.col("is_deletion") == 0).cum_sum().over(_EVENT) == 0
)


def resolve_revisions(events: SortedEvents) -> SortedEvents:
    """Work out when each revision was replaced.

    Args:
        events: As they are stored. `origin` must rank their files by path.

    Returns:
        The events that some prediction can see. If any of them is replaced later, they have the
        columns `STANDS_FROM` and `REPLACED_AT`. Deletions have done their work, and are gone.
    """
    if "key" not in events.columns:
        return events
    revised = np.flatnonzero(shares_key(read_only(events.edges), read_only(events["key"])))
    resolved = events.without_columns("key", "line", "recorded_at", "is_deletion")
    deletions = np.flatnonzero(events["is_deletion"])
    if not len(revised):  # As for most single subjects, whose history is wanted at once.
        return resolved.without(deletions)
    revisions = _with_replacement_times(_revisions_at(events, revised))
    known = np.maximum(events["time"][revised], events["known_time"][revised])
    is_ever_seen = revisions[REPLACED_AT].to_numpy() > known
    unseen = np.append(revised[~is_ever_seen], deletions)
    seen = revisions.with_columns(position=revised).filter(is_ever_seen, is_deletion=0)
    if (seen[REPLACED_AT] < NEVER).any():
        is_correction = pl.col(REPLACED_AT) > pl.min(REPLACED_AT).over(_EVENT)
        corrections = seen.filter(is_correction)
        stands_from, replaced_at = np.full(len(events), NO_TIME), np.full(len(events), NEVER)
        stands_from[corrections["position"]] = corrections["recorded_at"]
        replaced_at[seen["position"]] = seen[REPLACED_AT]
        spans = {STANDS_FROM: stands_from, REPLACED_AT: replaced_at}
        resolved = replace(resolved, columns=resolved.columns | spans)
    return resolved.without(unseen)


def count_idle_deletions(events: SortedEvents) -> int:
    """Count the rows that `deleted` has matched, and that no event with their key precedes.

    Args:
        events: As for `resolve_revisions`.

    Returns:
        Their number.
    """
    is_involved = events["is_deletion"] == STATED_DELETION
    if not is_involved.any():
        return 0
    is_involved |= shares_key(read_only(events.edges), read_only(events["key"]))
    return len(_in_order(_revisions_at(events, np.flatnonzero(is_involved))).filter(_IS_IDLE))


def untimed_revisions(events: SortedEvents) -> Array:
    """Find the revisions that cannot replace their event, for want of a recording time.

    An event's first row may lack that time, so a row counts only if it is a stated deletion, or
    comes in a later file than a row that has one.

    Args:
        events: As for `resolve_revisions`.

    Returns:
        Their positions.
    """
    if not events.columns.keys() >= {"key", "known_time"}:
        return np.empty(0, np.int64)
    revised = np.flatnonzero(shares_key(read_only(events.edges), read_only(events["key"])))
    revisions = _in_order(_revisions_at(events, revised).with_columns(position=revised))
    is_recorded = pl.col("recorded_at") != NO_TIME
    is_event = pl.col("is_deletion") == 0
    file = pl.struct("origin", "file_number").rank("dense")
    revisions = revisions.with_columns(file=file)

    def follows_a_recorded_event(by: str) -> pl.Expr:
        return pl.col(by) > pl.when(is_event & is_recorded).then(by).min().over(_EVENT)

    is_deletion = pl.col("is_deletion") == STATED_DELETION
    is_later = (is_deletion & follows_a_recorded_event("place")) | (
        ~is_deletion & follows_a_recorded_event("file")
    )
    return revisions.filter(~is_recorded, is_later)["position"].to_numpy()


def recording_times(events: SortedEvents, positions: Array) -> Array:
    """Find when some revisions were recorded, which is what orders them.

    Args:
        events: As they are stored. They have `recorded_at` only where `known_time` is another time.
        positions: Among the events.

    Returns:
        Each one's time, or `NO_TIME` if its row gave none.
    """
    recorded_at = events["recorded_at"][positions]
    times = np.where(recorded_at == NO_TIME, events["known_time"][positions], recorded_at)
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
    return events.without_columns(STANDS_FROM, REPLACED_AT).where(events[REPLACED_AT] == NEVER)


def as_they_stood(
    events: SortedEvents, rows: pl.DataFrame
) -> Iterator[tuple[SortedEvents, pl.DataFrame]]:
    """Give each row a copy of its subject's events with only the revisions that stood then.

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
        # A late event stays, and is hidden by its `known_time`. That would not do for a correction,
        # since some events, such as a birth, count before they are recorded.
        is_standing = (copies[STANDS_FROM] <= now) & (now < copies[REPLACED_AT])
        standing = copies.without_columns(STANDS_FROM, REPLACED_AT).where(is_standing)
        run = slice(batch[0], np.searchsorted(copy_of_row, numbers[-1], "right"))
        yield standing, rows[run].with_columns(subject_id=copy_of_row[run])


def _copy_numbers(events: SortedEvents, rows: pl.DataFrame, times: Array) -> Array:
    """Number the runs of rows that have one subject, and no revision between them."""
    replaced = np.flatnonzero(events[REPLACED_AT] < NEVER)
    corrections = np.flatnonzero(events[STANDS_FROM] > NO_TIME)
    revisions = pl.DataFrame(
        {
            "subject_id": events.ids.gather(events.subject_at(np.append(replaced, corrections))),
            "latest": np.append(events[REPLACED_AT][replaced], events[STANDS_FROM][corrections]),
        }
    )
    with_latest = (
        pl.DataFrame({"subject_id": rows["subject_id"], "time": times})
        .join_asof(
            revisions.sort("subject_id", "latest"),
            left_on="time",
            right_on="latest",
            by="subject_id",
            check_sortedness=False,
        )
        .select(pl.struct("subject_id", "latest").rle_id().cast(pl.Int64))
    )
    return with_latest.to_series().to_numpy()


def _with_replacement_times(rows: pl.DataFrame) -> pl.DataFrame:
    """Add when a later revision of each row's key was first recorded, or NEVER."""
    # One row of a wide table is several events, which are replaced together.
    revisions = _in_order(rows.unique())
    next_time = pl.col("recorded_at").shift(-1, fill_value=NEVER).cum_min(reverse=True)
    revisions = revisions.with_columns(next_time.over(_EVENT).alias(REPLACED_AT))
    return rows.join(revisions, rows.columns, "left", maintain_order="left")


def _revisions_at(events: SortedEvents, positions: Array) -> pl.DataFrame:
    columns = {name: events[name][positions] for name in ("key", "is_deletion", *_PLACE)}
    times = recording_times(events, positions)
    return pl.DataFrame(columns | {"subject": events.subject_at(positions), "recorded_at": times})


def _in_order(revisions: pl.DataFrame) -> pl.DataFrame:
    """Sort revisions by their recording time, and then by their `place` in the files."""
    revisions = _by_time_and_place(revisions.sort(_PLACE).with_row_index("place"))
    is_idle = revisions.select(_IS_IDLE).to_series()
    if not is_idle.any():
        return revisions
    # A deletion cannot have come before its event, so where the times allow, it goes last.
    place = pl.col("place") + is_idle.cast(pl.UInt32) * len(revisions)
    return _by_time_and_place(revisions.with_columns(place))


def _by_time_and_place(revisions: pl.DataFrame) -> pl.DataFrame:
    """A bare date stands for the end of its day, unless its place shows that it came first."""
    revisions = revisions.sort(*_EVENT, "recorded_at", "place")
    day_start = pl.lit(earliest(revisions["recorded_at"].to_numpy()))
    is_date = day_start < pl.col("recorded_at")
    revisions = revisions.with_columns(is_date=is_date, day_start=day_start)
    if not revisions["is_date"].any():
        return revisions
    last_time, last_place = (
        pl.when(~pl.col("is_date")).then(name).forward_fill().over(_EVENT)
        for name in ("recorded_at", "place")
    )
    comes_first = (last_time >= pl.col("day_start")) & (last_place > pl.col("place"))
    rank = pl.when(comes_first).then("day_start").otherwise("recorded_at")
    return revisions.sort(*_EVENT, rank, "place")
