"""Who was studied: attrition, splits, and a baseline table by outcome."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from ehrscale.core.terms import has_risk_labels
from ehrscale.report.content import Item, ReportTable, TableRow
from ehrscale.report.disclosure import HIDDEN, Disclosure, count_subjects
from ehrscale.report.sample import AGE, MAX_SAMPLE_ROWS
from ehrscale.report.traits import trait_heading
from ehrscale.store.records import AttritionStep, CohortRecord

_SPLIT_TITLES = {"train": "Training", "tuning": "Tuning", "held_out": "Held out"}
_MAX_CLASS_COLUMNS = 6


def attrition_item(
    cohort: CohortRecord,
    disclosure: Disclosure,
    title: str = "Selection",
    cohorts_on_page: Sequence[CohortRecord] = (),
) -> Item:
    """Tabulate what each rule leaves of a cohort.

    Args:
        cohort: A rule of it that changes no row is passed over.
        disclosure: If any difference between counts is small, all counts are rounded.
        title: The item's heading.
        cohorts_on_page: All that the page shows, if several. Their counts can be subtracted too.

    Returns:
        The table.
    """
    steps = cohort.attrition[:1]
    steps += [after for before, after in pairwise(cohort.attrition) if after.rows != before.rows]
    must_round = _reveals_small_count(steps, cohorts_on_page, disclosure)
    count_in_words = disclosure.rounded if must_round else disclosure.count

    rows: list[TableRow] = []
    for index, step in enumerate(steps):
        left_out = ""
        if index > 0:
            change = step.rows - steps[index - 1].rows
            left_out = f"+{count_in_words(change)}" if change > 0 else count_in_words(-change)
        rule = step.rule[0].upper() + step.rule[1:]
        rows.append([rule, left_out, count_in_words(step.rows), count_in_words(step.subjects)])
    text = ""
    if must_round:
        nearest = disclosure.rounding_step
        text = f"Counts are rounded to the nearest {nearest}, so that small ones stay hidden."
    return Item(title, text, ReportTable(["Step", "Left out", "Predictions", "Subjects"], rows))


def splits_item(cohort: CohortRecord, sample: pl.DataFrame, disclosure: Disclosure) -> Item:
    """Tabulate the size of each split, and how many of its rows have the outcome.

    Args:
        cohort: Holds the counts.
        sample: Rows of all splits, in which the subjects with each outcome are counted.
        disclosure: Hides a small split, and another with it.

    Returns:
        The table.
    """
    splits = {split: counts for split, counts in cohort.splits.items() if counts.rows}
    # The page's lead gives the held-out counts.
    stated = list(splits).index("held_out") if "held_out" in splits else None
    subjects = [counts.subjects for counts in splits.values()]
    hides_size = disclosure.rows_to_hide(subjects, stated=stated)
    header = ["Split", "Predictions", "Subjects"]
    rows: list[TableRow] = []
    for (split, counts), is_hidden in zip(splits.items(), hides_size, strict=True):
        sizes = [HIDDEN, HIDDEN] if is_hidden else [f"{counts.rows:,}", f"{counts.subjects:,}"]
        rows.append([_SPLIT_TITLES[split], *sizes])

    if has_risk_labels(cohort.label_type):
        header.append("With the outcome")
        positives = [counts.positives for counts in splits.values()]
        negatives = [counts.labelled - counts.positives for counts in splits.values()]
        subjects_by_outcome = [
            [count_subjects(sample, group & sample["split"].eq_missing(split)) for split in splits]
            for group in _outcome_groups(sample).values()
        ]
        hides_outcome = disclosure.rows_to_hide(
            subjects, positives, negatives, *subjects_by_outcome, stated=stated
        )
        for row, counts, is_hidden in zip(rows, splits.values(), hides_outcome, strict=True):
            row.append(HIDDEN if is_hidden else _count_and_share(counts.positives, counts.labelled))
    return Item("Splits", "No subject is in two.", ReportTable(header, rows))


def baseline_items(
    sample: pl.DataFrame, traits: Mapping[str, pl.Series], disclosure: Disclosure
) -> Iterator[Item]:
    """Tabulate age, sex and the attributes by outcome, as in a paper's first table.

    Args:
        sample: What `sample_rows` returns.
        traits: What `traits_of` returns for those rows.
        disclosure: Hides a small level, and another with it.

    Yields:
        The table, unless there are no traits or some outcome has too few subjects.
    """
    groups = _outcome_groups(sample)
    masks = list(groups.values())
    if not traits or any(count_subjects(sample, mask) < disclosure.min_count for mask in masks):
        return
    rows: list[TableRow] = [["Predictions", *(f"{mask.sum():,}" for mask in masks)]]
    for name, levels in traits.items():
        rows.append([trait_heading(name)])
        if name == AGE:
            quartiles = [_age_quartiles(sample.filter(mask), disclosure) for mask in masks]
            rows.append(["median (quartiles)", *quartiles])
        rows += _level_rows(sample, levels, masks, disclosure)

    if len(sample) == MAX_SAMPLE_ROWS:
        text = f"A sample of {MAX_SAMPLE_ROWS:,} predictions from all splits"
    else:
        text = "Predictions of all splits"
    if sample["subject_id"].is_duplicated().any():
        text += ", in which a subject counts as often as it is predicted"
    yield Item("Baseline by outcome", f"{text}.", ReportTable(["", *groups], rows))


def _reveals_small_count(
    steps: Sequence[AttritionStep], cohorts_on_page: Sequence[CohortRecord], disclosure: Disclosure
) -> bool:
    for before, after in pairwise(steps):
        if disclosure.is_small(abs(before.rows - after.rows), before.subjects - after.subjects):
            return True
    all_steps = [step for cohort in cohorts_on_page for step in cohort.attrition]
    rows = [step.rows for step in all_steps]
    subjects = [step.subjects for step in all_steps]
    return disclosure.differ_by_few(rows) or disclosure.differ_by_few(subjects)


def _outcome_groups(rows: pl.DataFrame) -> dict[str, pl.Series]:
    """Give a mask for each outcome or class, by its title, or one mask for all the rows."""
    label = rows.get_column("label", default=None)
    if label is not None and label.dtype == pl.Boolean:
        return {
            "Without the outcome": label.eq_missing(False),
            "With the outcome": label.eq_missing(True),
        }
    if label is not None and label.dtype == pl.String and label.n_unique() <= _MAX_CLASS_COLUMNS:
        return {name: label.eq_missing(name) for name in label.drop_nulls().unique().sort()}
    return {"All": rows["subject_id"].is_not_null()}


def _level_rows(
    sample: pl.DataFrame, levels: pl.Series, groups: Sequence[pl.Series], disclosure: Disclosure
) -> Iterator[TableRow]:
    """Give a row for each level of one trait, with a cell for each group's mask."""
    names = levels.unique().sort().to_list()
    subjects = [
        [count_subjects(sample, group & (levels == name)) for name in names] for group in groups
    ]
    for name, is_hidden in zip(names, disclosure.rows_to_hide(*subjects), strict=True):
        row: TableRow = [name]
        for group in groups:
            count = int((levels.filter(group) == name).sum())
            row.append(HIDDEN if is_hidden else _count_and_share(count, int(group.sum())))
        yield row


def _age_quartiles(rows: pl.DataFrame, disclosure: Disclosure) -> str:
    rows = rows.drop_nulls(AGE)
    if rows["subject_id"].n_unique() < disclosure.min_count:
        return HIDDEN
    lower, median, upper = np.quantile(rows[AGE], [0.25, 0.5, 0.75])
    return f"{median:.0f} ({lower:.0f} to {upper:.0f})"


def _count_and_share(count: int, total: int) -> str:
    return f"{count:,} ({count / max(total, 1):.1%})"
