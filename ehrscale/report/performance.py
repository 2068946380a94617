"""How well a model predicts its held-out rows, alone and against simpler means."""

from collections.abc import Iterator, Mapping

import polars as pl

from ehrscale.evaluation.comparators import ELAPSED, as_scores
from ehrscale.evaluation.titles import TITLES, title
from ehrscale.pipeline.summary import Summary, facts_in_words, with_interval
from ehrscale.report.alerts import alerts_item
from ehrscale.report.content import Item, ReportTable, TableRow
from ehrscale.report.curves import ScoreCurve, performance_plots
from ehrscale.report.disclosure import Disclosure, metric_or_hidden
from ehrscale.report.headline import percent
from ehrscale.report.held_out import HeldOutPredictions
from ehrscale.store.results import Evaluation

_SAME_ROWS = "On the same held-out predictions."
_MEANINGS = {
    "auroc": "How often a case is ranked above a non-case. Chance is 0.5.",
    "auprc": "The mean share of flags that are right. Chance is the outcome's rate.",
    "accuracy": "Predictions that are right.",
    "sensitivity": "Cases that are flagged.",
    "specificity": "Non-cases that are not flagged.",
    "precision": "Flags that are right (positive predictive value).",
    "f1": "The harmonic mean of sensitivity and precision.",
    "mcc": "The correlation of flags with outcomes. Chance is 0.",
    "brier": "The mean squared error of the risks. Lower is better.",
    "calibration_slope": "Ideally 1. Below it, risks are too extreme.",
    "observed_over_expected": "Ideally 1. Above it, risks are too low.",
    "rmse": "The root of the mean squared error.",
    "mae": "The mean absolute error.",
    "r2": "The share of the variance that is explained.",
}


def performance_items(
    held_out: HeldOutPredictions, disclosed: Summary, disclosure: Disclosure
) -> Iterator[Item]:
    """Show how well a model predicts.

    Args:
        held_out: Its predictions.
        disclosed: What `held_out.disclosed_evaluation` returns.
        disclosure: A comparator that too few subjects have is left out.

    Yields:
        Plots, metrics, shortcuts, comparators and alerts, as far as the model has them.
    """
    evaluation = held_out.evaluation
    comparators = {
        name: comparator
        for name, comparator in evaluation.comparators.items()
        # Elapsed time is a built-in comparator, and no column of the rows.
        if name == ELAPSED or disclosure.has_enough(held_out.rows.drop_nulls(name))
    }
    if held_out.target.predicts_risk:
        yield _curves_item(held_out, comparators, disclosure)
    yield _metrics_item(held_out, disclosed)
    if evaluation.shortcuts:
        yield shortcuts_item(evaluation.shortcuts, _SAME_ROWS)
    if comparators:
        yield _comparators_item(comparators, evaluation.rows, disclosure)
    if evaluation.alerts:
        alerts = {"model": evaluation.alerts}
        for name, comparator in comparators.items():
            if comparator.alerts:
                alerts[name] = comparator.alerts
        yield alerts_item(alerts, disclosure, paced_by="the model")


def shortcuts_item(shortcuts: Mapping[str, Evaluation], which_rows: str) -> Item:
    """Tabulate what can be predicted from the shape of the records alone, such as their length.

    Args:
        shortcuts: At least one, by name. Each has one metric, and perhaps the model's gain in it.
        which_rows: A closing sentence that says where they were measured.

    Returns:
        The table.
    """
    metrics = list(next(iter(shortcuts.values())).metrics)
    header = ["Alone", f"Its {TITLES[metrics[0]]}"]
    if len(metrics) > 1:
        header.append("The model's gain")
    rows: list[TableRow] = [
        [name.capitalize(), *(with_interval(shortcut.model_dump(), metric) for metric in metrics)]
        for name, shortcut in shortcuts.items()
    ]
    text = (
        "None of these says what is wrong with a patient. Where one does about as well as a model, "
        "the choice of the cohort may be what predicts. Where records have no dates, calendar time "
        f"is the time since each began. {which_rows}"
    )
    return Item("What the records' shape alone predicts", text, ReportTable(header, rows))


def _curves_item(
    held_out: HeldOutPredictions, comparators: Mapping[str, Evaluation], disclosure: Disclosure
) -> Item:
    curves = {"model": ScoreCurve.of(held_out.rows, held_out.scores, are_risks=True)}
    for name, comparator in comparators.items():
        if name == ELAPSED:
            continue  # It is no attribute, so the rows do not hold it.
        scores = pl.Series(as_scores(held_out.rows[name]))
        rows = held_out.rows.select("subject_id", "label", score=scores).drop_nans("score")
        if rows["label"].n_unique() == 2:
            are_risks = comparator.metrics["brier"] is not None
            curves[name] = ScoreCurve.of(rows, rows["score"].to_numpy(), are_risks=are_risks)
    text = "Dotted lines show chance, or perfect calibration. Bars are 95% intervals."
    plots = performance_plots(curves, disclosure.min_count)
    return Item(text=text + held_out.sample_note, figures=plots)


def _metrics_item(held_out: HeldOutPredictions, disclosed: Summary) -> Item:
    evaluation = held_out.evaluation
    rows: list[TableRow] = [
        [title(metric), metric_or_hidden(disclosed, metric), _MEANINGS[metric]]
        for metric in evaluation.metrics
    ]
    text = "Intervals come from resampling subjects."
    if held_out.target.predicts_risk:
        threshold = percent(held_out.threshold)
        text += f" A flag is a risk of {threshold} or more, fixed without these rows."
    if evaluation.facts:
        text += f" Of the model: {facts_in_words(evaluation.facts)}."
    table = ReportTable(["Metric", "Value (95% interval)", "Meaning"], rows, text_columns=(0, 2))
    return Item("Held-out metrics", text, table)


def _comparators_item(
    comparators: Mapping[str, Evaluation], held_out_rows: int, disclosure: Disclosure
) -> Item:
    totals = [held_out_rows, *(comparator.rows for comparator in comparators.values())]
    rows: list[TableRow] = []
    for name, comparator in comparators.items():
        if comparator.rows == held_out_rows:
            size = f"{comparator.rows:,}"
        else:
            size = disclosure.count_beside(comparator.rows, totals)
        metrics = [
            with_interval(comparator.model_dump(), metric)
            for metric in ("auroc", "auroc_gain", "auprc_gain")
        ]
        rows.append([name, size, *metrics])
    header = ["Comparator", "Predictions", "Its AUROC", "The model's gain in AUROC", "In AUPRC"]
    return Item("Against simpler means", _SAME_ROWS, ReportTable(header, rows))
