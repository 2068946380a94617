"""A sample of a cohort's rows, with the age and sex of each."""

import polars as pl

from ehrscale.cohorts.attributes import attribute_from_events
from ehrscale.cohorts.derived import ages
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.timeline import Timeline
from ehrscale.store.events import StoredEvents
from ehrscale.store.matrix import read_rows
from ehrscale.store.parts import Parts
from ehrscale.store.records import CohortRecord, EventsRecord
from ehrscale.store.rows import row_partitions

# The trailing space keeps these columns apart from the cohort's attributes, whose names have none.
AGE = "age "
SEX = "sex "
PARTITION = "partition "
MAX_SAMPLE_ROWS = 200_000
_MAX_HELD_OUT_ROWS = 2_000_000
_STATED_AGE = Selector(codes=["Age", "age", "AGE"])


def sample_rows(
    parts: Parts, events: EventsRecord, cohort: CohortRecord, *, held_out: bool = False
) -> pl.DataFrame:
    """Read a cohort's first rows. They are a fair sample, as subjects are partitioned by hash.

    Args:
        parts: Reads the rows and the events.
        events: Where each subject's age and sex are found.
        cohort: Whose rows to read.
        held_out: Read only held-out rows that have a label, and allow more of them.

    Returns:
        The stored rows, in order, with the further columns `AGE`, `SEX` and `PARTITION`.
    """
    rows_left = _MAX_HELD_OUT_ROWS if held_out else MAX_SAMPLE_ROWS
    sex_codes = _sex_codes(parts, events)
    frames = []
    for number, partition in enumerate(row_partitions(cohort)):
        if rows_left == 0:
            break
        rows = read_rows(parts, partition)
        if held_out:
            rows = rows.filter(split="held_out").drop_nulls("label")
        rows = rows.head(rows_left)
        rows_left -= len(rows)
        timeline = Timeline(
            StoredEvents.of(parts, events).of_subjects(partition.subjects).read(), {}
        )
        frames.append(
            rows.with_columns(
                _ages(rows, timeline).alias(AGE),
                attribute_from_events(sex_codes, rows, timeline).alias(SEX),
                pl.lit(number).alias(PARTITION),
            )
        )
    return pl.concat(frames)


def _sex_codes(parts: Parts, events: EventsRecord) -> Selector:
    """Select the codes `sex` and `gender`, and those below them, in whatever case they have."""
    codes = parts.read_frame(events.codes, ["code"]).to_series()
    names = codes.str.extract(r"(?i)^(gender|sex)(?://|$)").drop_nulls().unique().sort()
    globs = [glob for name in names for glob in (f"{name}//*", name)]
    return Selector(codes=globs or "sex")


def _ages(rows: pl.DataFrame, timeline: Timeline) -> pl.Series:
    """Take each row's age from the date of birth, or failing that from a stated age."""
    since_birth = timeline.as_it_stood(timeline.subjects_and_times(rows), ages).fill_nan(None)
    stated = attribute_from_events(_STATED_AGE, rows, timeline).cast(pl.Float64, strict=False)
    return since_birth.fill_null(stated)
