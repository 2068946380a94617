"""For whom a model works: its held-out metrics by age, sex and attribute."""

from collections.abc import Iterator, Mapping

import polars as pl

from ehrscale.evaluation.metrics import bootstrap_metrics, resamples_for, to_evaluation
from ehrscale.evaluation.titles import title
from ehrscale.kernels.jit import Array
from ehrscale.pipeline.summary import with_interval
from ehrscale.report.content import Item, ReportTable, TableRow
from ehrscale.report.disclosure import HIDDEN, Disclosure, count_subjects
from ehrscale.report.held_out import HeldOutPredictions
from ehrscale.report.traits import trait_heading


def subgroup_items(
    held_out: HeldOutPredictions, traits: Mapping[str, pl.Series], disclosure: Disclosure
) -> Iterator[Item]:
    """Evaluate a model within each level of each trait.

    Args:
        held_out: Its predictions.
        traits: What `traits_of` returns for their rows.
        disclosure: Hides the counts and the metrics of small groups.

    Yields:
        One table, unless there are no traits.
    """
    if not traits:
        return
    rows: list[TableRow] = []
    for name, levels in traits.items():
        rows.append([trait_heading(name)])
        rows += _level_rows(held_out, levels, disclosure)
    header = ["", "Predictions"]
    if held_out.target.predicts_risk:
        header.append("With the outcome")
    header += [title(metric) for metric in held_out.target.subgroup_metrics]
    text = f"Held-out predictions, with 95% intervals.{held_out.sample_note}"
    yield Item(text=text, table=ReportTable(header, rows))


def _level_rows(
    held_out: HeldOutPredictions, levels: pl.Series, disclosure: Disclosure
) -> Iterator[TableRow]:
    rows = held_out.rows
    groups = {level: (levels == level).to_numpy() for level in levels.unique().sort()}
    if held_out.target.predicts_risk:
        is_case = rows["label"].to_numpy()
        subjects = [
            [count_subjects(rows, group & outcome) for group in groups.values()]
            for outcome in (is_case, ~is_case)
        ]
    else:
        subjects = [[count_subjects(rows, group) for group in groups.values()]]
    hides_counts = disclosure.rows_to_hide(*subjects)

    for (level, group), is_hidden in zip(groups.items(), hides_counts, strict=True):
        size = int(group.sum())
        row: TableRow = [level, HIDDEN if is_hidden else f"{size:,}"]
        if held_out.target.predicts_risk:
            cases = int(rows["label"].filter(group).sum())
            row.append(HIDDEN if is_hidden else f"{cases / size:.1%}")
        yield [*row, *_metrics_in_words(held_out, group, disclosure)]


def _metrics_in_words(
    held_out: HeldOutPredictions, group: Array, disclosure: Disclosure
) -> list[str]:
    target = held_out.target
    rows = held_out.rows.filter(group)
    if not disclosure.has_enough(rows):
        return ["too few" for _ in target.subgroup_metrics]
    resamples = resamples_for(len(held_out.rows))
    replicates = bootstrap_metrics(
        target, rows, held_out.scores[group], held_out.threshold, resamples
    )
    evaluation = to_evaluation(replicates, len(rows), {}).model_dump()
    return [with_interval(evaluation, metric) for metric in target.subgroup_metrics]
