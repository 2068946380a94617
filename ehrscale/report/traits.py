"""A cohort's rows with their age and sex, and the groups into which a report divides them."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import polars as pl

from ehrscale.cohorts.attributes import attribute_from_events
from ehrscale.cohorts.derived import ages
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.arrays import to_numpy_filled
from ehrscale.features.matrix import read_rows
from ehrscale.report.disclosure import NOT_RECORDED, RARE_VALUES, Disclosure
from ehrscale.store.layout import read_events
from ehrscale.store.manifest import CohortRecord, EventsRecord
from ehrscale.store.parts import Parts

# The space keeps these columns apart from the cohort's attributes, whose names have none.
AGE = "age "
SEX = "sex "
PARTITION = "partition "
MAX_SAMPLE_ROWS = 200_000
_MAX_HELD_OUT_ROWS = 2_000_000
_MAX_LEVELS = 12
_AGE_CUTS = (18, 45, 65, 80)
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
    room = _MAX_HELD_OUT_ROWS if held_out else MAX_SAMPLE_ROWS
    sex_codes = _sex_codes(parts, events)
    frames = []
    for number, (partition, part) in enumerate(zip(events.partitions, cohort.parts, strict=True)):
        if room == 0:
            break
        rows = read_rows(parts, part)
        if held_out:
            rows = rows.filter(split="held_out").drop_nulls("label")
        rows = rows.head(room)
        room -= len(rows)
        timeline = Timeline(partial(read_events, parts, partition), {})
        frames.append(
            rows.with_columns(
                _ages(rows, timeline).alias(AGE),
                attribute_from_events(sex_codes, rows, timeline).alias(SEX),
                pl.lit(number).alias(PARTITION),
            )
        )
    return pl.concat(frames)


def traits_of(
    rows: pl.DataFrame, cohort: CohortRecord, comparators: Collection[str], disclosure: Disclosure
) -> dict[str, pl.Series]:
    """Group rows by age, by sex and by each of the cohort's attributes.

    Args:
        rows: What `sample_rows` returns.
        cohort: Names the attributes.
        comparators: The attributes that are known to be scores.
        disclosure: Values that few subjects have are pooled.

    Returns:
        By column, each row's group as an ordered Enum. A column with nothing to show is left out.
    """
    traits = {}
    if rows[AGE].count():
        traits[AGE] = _age_bands(rows[AGE], disclosure)
    for name in (SEX, *cohort.attributes):
        if not rows[name].count():
            continue
        if _is_score(rows[name], is_comparator=name in comparators):
            traits[name] = _thirds(rows[name].cast(pl.Float64))
            continue
        levels = _common_levels(disclosure.pool_rare_values(rows, name))
        if levels is not None:
            traits[name] = levels
    return traits


def trait_heading(name: str) -> str:
    """Title a trait in a table.

    Args:
        name: A key of what `traits_of` returns.

    Returns:
        As in "Care unit" for `care_unit`.
    """
    return name.strip().replace("_", " ").capitalize()


def _sex_codes(parts: Parts, events: EventsRecord) -> Selector:
    """Select the codes `sex` and `gender`, and those below them, in whatever case they have."""
    codes = parts.read_frame(events.codes, ["code"]).to_series()
    names = codes.str.extract(r"(?i)^(gender|sex)(?://|$)").drop_nulls().unique().sort()
    globs = [glob for name in names for glob in (f"{name}//*", name)]
    return Selector(codes=globs or "sex")


def _ages(rows: pl.DataFrame, timeline: Timeline) -> pl.Series:
    """Take each row's age from the date of birth, or failing that from a stated age."""
    subjects = timeline.subjects_of(rows["subject_id"])
    times = to_numpy_filled(rows["prediction_time"], 0).copy()
    since_birth = pl.Series(ages(timeline, subjects, times), nan_to_null=True)
    stated = attribute_from_events(_STATED_AGE, rows, timeline).cast(pl.Float64, strict=False)
    return since_birth.fill_null(stated)


def _age_bands(age: pl.Series, disclosure: Disclosure) -> pl.Series:
    # A band with a handful of rows at either end joins its neighbour.
    min_rows = 5 * disclosure.min_count
    cuts = [cut for cut in _AGE_CUTS if min((age < cut).sum(), (age >= cut).sum()) >= min_rows]
    if not cuts:
        return _banded(age, cuts, ["any"])
    inner = [f"{start} to {stop - 1}" for start, stop in pairwise(cuts)]
    return _banded(age, cuts, [f"under {cuts[0]}", *inner, f"{cuts[-1]} and over"])


def _is_score(values: pl.Series, *, is_comparator: bool) -> bool:
    """Whether an attribute is a number on a scale, with too many values to list."""
    numbers = values.cast(pl.Float64, strict=False)
    if numbers.count() < values.count() or numbers.n_unique() <= _MAX_LEVELS:
        return False
    # Whole numbers may be the ids of sites, which have no order.
    return is_comparator or bool((numbers % 1 != 0).any())


def _thirds(numbers: pl.Series) -> pl.Series:
    cuts = np.quantile(numbers.drop_nulls().to_numpy(), [1 / 3, 2 / 3]).tolist()
    return _banded(numbers, cuts, ["lowest third", "middle third", "highest third"])


def _banded(numbers: pl.Series, cuts: Sequence[float], names: list[str]) -> pl.Series:
    """Name the band of each number. One that equals a cut belongs to the band above."""
    levels = [*names, NOT_RECORDED]
    band = np.searchsorted(cuts, numbers.to_numpy(), "right")
    band = np.where(numbers.is_null().to_numpy(), len(names), band)
    return pl.Series(levels, dtype=pl.Enum(levels)).gather(band)


def _common_levels(values: pl.Series) -> pl.Series | None:
    """Keep the most frequent values, and pool the rest. None if every value is rare."""
    counts = values.alias("value").value_counts().filter(pl.col("value") != RARE_VALUES)
    if counts.is_empty():
        return None
    frequent = counts.sort("count", "value", descending=[True, False])["value"].head(_MAX_LEVELS)
    levels = pl.Enum([*frequent.sort(), RARE_VALUES])
    return values.cast(levels, strict=False).fill_null(RARE_VALUES)
