"""Who was studied: attrition, splits, and a baseline table by outcome."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import polars as pl

from ehrscale.cohorts.attributes import from_events
from ehrscale.cohorts.derived import ages
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.arrays import filled
from ehrscale.features.matrix import read_rows
from ehrscale.report.content import Bar, Item, ReportTable
from ehrscale.report.disclosure import HIDDEN, OTHERS, Disclosure, count_and_share, subjects_in
from ehrscale.store.layout import read_events
from ehrscale.store.manifest import CohortRecord, EventsRecord
from ehrscale.store.parts import Parts

AGE, SEX, PARTITION = "age ", "sex ", "partition "  # No attribute's name has a space.
MOST_ROWS, MOST_HELD_OUT_ROWS = 200_000, 2_000_000
_STATED_AGE = Selector(codes=["Age", "age", "AGE"])
_MOST_LEVELS = 12
_AGE_BANDS = [18, 45, 65, 80]
_SPLITS = {"train": "Training", "tuning": "Tuning", "held_out": "Held out"}


def described_rows(
    parts: Parts, events: EventsRecord, cohort: CohortRecord, *, held_out: bool = False
) -> pl.DataFrame:
    """The first rows, a fair sample, with their `partition`, and age and sex from the events."""
    most = MOST_HELD_OUT_ROWS if held_out else MOST_ROWS
    codes = parts.read_frame(events.codes, ["code"]).to_series()
    names = codes.str.extract(r"(?i)^(gender|sex)(?://|$)").drop_nulls().unique().sort()
    sexes = Selector(codes=[glob for name in names for glob in (f"{name}//*", name)] or "sex")
    frames: list[pl.DataFrame] = []
    for number, (partition, part) in enumerate(zip(events.partitions, cohort.parts, strict=True)):
        if (room := most - sum(map(len, frames))) <= 0:
            break
        rows = read_rows(parts, part)
        if held_out:
            rows = rows.filter(split="held_out").drop_nulls("label")
        rows = rows.head(room)
        timeline = Timeline(partial(read_events, parts, partition), {})
        subjects, times = (
            timeline.subjects_of(rows["subject_id"]),
            filled(rows["prediction_time"], 0),
        )
        age = pl.Series(ages(timeline, subjects, times.copy()), nan_to_null=True)
        age = age.fill_null(from_events(_STATED_AGE, rows, timeline).cast(pl.Float64, strict=False))
        sex = from_events(sexes, rows, timeline)
        frames.append(
            rows.with_columns(age.alias(AGE), sex.alias(SEX), pl.lit(number).alias(PARTITION))
        )
    return pl.concat(frames)


def traits(
    rows: pl.DataFrame, cohort: CohortRecord, comparators: Collection[str], rules: Disclosure
) -> dict[str, pl.Series]:
    """Each row's group by age, sex and every attribute that has some, as an ordered Enum."""
    found = {}
    if rows[AGE].count():
        # A band with a handful at either end joins its neighbour.
        cuts = [
            c
            for c in _AGE_BANDS
            if min((rows[AGE] < c).sum(), (rows[AGE] >= c).sum()) >= 5 * rules.least
        ]
        names = [f"{a} to {b - 1}" for a, b in pairwise(cuts)]
        names = [f"under {cuts[0]}", *names, f"{cuts[-1]} and over"] if cuts else ["any"]
        found[AGE] = _banded(rows[AGE], cuts, names)
    for name in (name for name in (SEX, *cohort.attributes) if rows[name].count()):
        numbers = rows[name].cast(pl.Float64, strict=False)
        is_score = numbers.count() == rows[name].count() and numbers.n_unique() > _MOST_LEVELS
        # Whole numbers may be the ids of sites, which have no order.
        if is_score and (name in comparators or (numbers % 1 != 0).any()):
            thirds = np.quantile(numbers.drop_nulls().to_numpy(), [1 / 3, 2 / 3]).tolist()
            found[name] = _banded(
                numbers, thirds, ["lowest third", "middle third", "highest third"]
            )
            continue
        pooled = rules.pooled(rows, name)
        counts = pooled.alias("value").value_counts().filter(pl.col("value") != OTHERS)
        common = counts.sort("count", "value", descending=[True, False])["value"].head(_MOST_LEVELS)
        if len(common):
            levels = pl.Enum([*common.sort(), OTHERS])
            found[name] = pooled.cast(levels, strict=False).fill_null(OTHERS)
    return found


def attrition(
    cohort: CohortRecord,
    rules: Disclosure,
    title: str = "Selection",
    beside: Sequence[CohortRecord] = (),
) -> Item:
    """The cohorts `beside` it stand on the same page."""
    steps = [*cohort.attrition[:1], *(b for a, b in pairwise(cohort.attrition) if a.rows != b.rows)]
    changes = [0, *(b.rows - a.rows for a, b in pairwise(steps))]
    people = [a.subjects - b.subjects for a, b in pairwise(steps)]
    is_vague = rules.is_small(*map(abs, changes), *people)
    every = [step for each in beside for step in each.attrition]
    is_vague |= rules.differ_by_few(step.rows for step in every)
    is_vague |= rules.differ_by_few(step.subjects for step in every)
    shown = rules.rounded if is_vague else rules.count
    rows: list[list[str | Bar]] = [
        [
            step.rule[0].upper() + step.rule[1:],
            f"{'+' if change > 0 else ''}{shown(abs(change))}" if change else "",
            shown(step.rows),
            shown(step.subjects),
        ]
        for step, change in zip(steps, changes, strict=True)
    ]
    text = ""
    if is_vague:
        text = f"Counts are rounded to the nearest {rules.step}, so that small ones stay hidden."
    return Item(title, text, ReportTable(["Step", "Left out", "Predictions", "Subjects"], rows))


def splits(cohort: CohortRecord, sample: pl.DataFrame, rules: Disclosure) -> Item:
    counts = {split: own for split, own in cohort.splits.items() if own.rows}
    stated = list(counts).index("held_out") if "held_out" in counts else None
    sizes = [[own.subjects for own in counts.values()]]
    outcomes = [
        *sizes,
        [own.positives for own in counts.values()],
        [own.labelled - own.positives for own in counts.values()],
    ]
    for outcome in _outcome_groups(sample).values() if cohort.label_type == "boolean" else ():
        outcomes.append(
            [subjects_in(sample, outcome & sample["split"].eq_missing(s)) for s in counts]
        )
    hides_size, hides_outcome = (rules.hidden(*own, stated=stated) for own in (sizes, outcomes))
    rows: list[list[str | Bar]] = [
        [
            _SPLITS[split],
            HIDDEN if hides_size[place] else f"{own.rows:,}",
            HIDDEN if hides_size[place] else f"{own.subjects:,}",
            HIDDEN if hides_outcome[place] else count_and_share(own.positives, own.labelled),
        ]
        for place, (split, own) in enumerate(counts.items())
    ]
    width = 4 if cohort.label_type == "boolean" else 3
    header = ["Split", "Predictions", "Subjects", "With the outcome"][:width]
    return Item(
        "Splits", "No subject is in two.", ReportTable(header, [row[:width] for row in rows])
    )


def baseline(rows: pl.DataFrame, found: dict[str, pl.Series], rules: Disclosure) -> Iterator[Item]:
    groups = _outcome_groups(rows)
    if not found or any(
        rows.filter(g)["subject_id"].n_unique() < rules.least for g in groups.values()
    ):
        return
    table: list[list[str | Bar]] = [["Predictions", *(f"{g.sum():,}" for g in groups.values())]]
    for name, levels in found.items():
        table.append([name.strip().replace("_", " ").capitalize()])
        if name == AGE:
            table.append(
                [
                    "median (quartiles)",
                    *(_quartiles(rows.filter(g).drop_nulls(AGE), rules) for g in groups.values()),
                ]
            )
        names = levels.unique().sort().to_list()
        counts = [
            [int((levels.filter(g) == level).sum()) for level in names] for g in groups.values()
        ]
        people = [
            [subjects_in(rows, g & (levels == level)) for level in names] for g in groups.values()
        ]
        for place, is_hidden in enumerate(rules.hidden(*people)):
            cells = [count_and_share(own[place], sum(own)) for own in counts]
            table.append([names[place], *([HIDDEN] * len(cells) if is_hidden else cells)])
    text = "Predictions of all splits"
    if len(rows) == MOST_ROWS:
        text = f"A sample of {MOST_ROWS:,} predictions from all splits"
    if rows["subject_id"].is_duplicated().any():
        text += ", in which a subject counts as often as it is predicted"
    yield Item("Baseline by outcome", f"{text}.", ReportTable(["", *groups], table))


def _outcome_groups(rows: pl.DataFrame) -> dict[str, pl.Series]:
    label = rows.get_column("label", default=None)
    if label is not None and label.dtype == pl.Boolean:
        return {
            "Without the outcome": label.eq_missing(False),
            "With the outcome": label.eq_missing(True),
        }
    if label is not None and label.dtype == pl.String and label.n_unique() <= 6:
        return {name: label.eq_missing(name) for name in label.drop_nulls().unique().sort()}
    return {"All": rows["subject_id"].is_not_null()}


def _banded(numbers: pl.Series, cuts: list[float] | list[int], names: list[str]) -> pl.Series:
    levels = pl.Series([*names, "not recorded"], dtype=pl.Enum([*names, "not recorded"]))
    band = np.searchsorted(cuts, numbers.to_numpy(), "right")
    return levels.gather(np.where(numbers.is_null().to_numpy(), len(names), band))


def _quartiles(rows: pl.DataFrame, rules: Disclosure) -> str:
    if rows["subject_id"].n_unique() < rules.least:
        return HIDDEN
    return "{1:.0f} ({0:.0f} to {2:.0f})".format(*np.quantile(rows[AGE], [0.25, 0.5, 0.75]))
