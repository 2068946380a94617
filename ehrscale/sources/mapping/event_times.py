"""When each event happened, and when it became known."""

from dataclasses import replace

import polars as pl

from ehrscale.core import durations
from ehrscale.core.schema import BIRTH_CODE, TIME
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.mapping.time_columns import PERIOD_START, TimeReader

TIME_ROLES = ("time", "known_time")


def add_event_times(
    batch: RowBatch, reader: TimeReader, known_after: str | None
) -> dict[str, pl.Expr]:
    """Parse a batch's times into the new columns `read_time` and `read_known_time`.

    The column `recorded_at` keeps the recording time as the table gives it.

    Args:
        batch: Rows with their roles filled in. A role that they lack gives nulls.
        reader: The table's reader of times.
        known_after: The least delay from an event until it is known, if there is one.

    Returns:
        Faults for `RowBatch.put_aside`: the times that are written but cannot be read.
    """
    faults = {}
    for role in TIME_ROLES:
        parsed = f"read_{role}"
        if role not in batch.rows:
            batch.rows = batch.rows.with_columns(pl.lit(None, TIME).alias(parsed))
            continue
        times = reader.read(batch, role)
        may_be_periods = reader.precision != "time" or PERIOD_START in batch.rows
        if role == "time" and may_be_periods:
            times = _with_early_births(times, reader, batch)
        if times.has_nulls():
            is_unread = pl.col(role).is_not_null() & pl.col(parsed).is_null()
            faults[f"its {role} {reader.unreadable_reason}"] = is_unread
        batch.rows = batch.rows.hstack([times.alias(parsed)])
    batch.rows = batch.rows.with_columns(recorded_at="read_known_time")
    if known_after:
        delay = pl.duration(microseconds=durations.microseconds(known_after))
        known = pl.max_horizontal("read_known_time", pl.col("read_time") + delay)
        batch.rows = batch.rows.with_columns(read_known_time=known)
    if PERIOD_START in batch.rows:
        batch.rows = batch.rows.with_columns(read_known_time=_known_time_or_period_start())
    return faults


def _known_time_or_period_start() -> pl.Expr:
    """Store the start of a month or a year in the recording time, where that is free.

    An event that is dated only by its month or year counts from the end of it, and cohorts need
    to know how early it may have been. A recording time that is no later than its event hides
    nothing, so it can carry that.
    """
    known = pl.col("read_known_time")
    start = pl.col(PERIOD_START)
    is_free = start.is_not_null() & (known <= pl.col("read_time")).fill_null(True)
    return pl.when(is_free).then(start).otherwise(known)


def _with_early_births(times: pl.Series, reader: TimeReader, batch: RowBatch) -> pl.Series:
    """A birth counts from the start of its day, or whatever is done that day would precede it."""
    if "code" not in batch.rows:
        return times
    code = batch.rows["code"]
    if code.dtype != pl.Categorical:
        return times
    is_birth = (code == BIRTH_CODE) | code.cat.starts_with(f"{BIRTH_CODE}//")
    if not is_birth.any():
        return times
    early = replace(reader, clock=replace(reader.clock, leaning="earliest"))
    births = early.read(RowBatch(batch.rows.filter(is_birth)), "time")
    return times.clone().scatter(is_birth.arg_true(), births)
