"""Which of a study's candidates predicts best: their metrics, alerts and curves."""

from collections.abc import Iterator, Sequence

import polars as pl

from ehrscale.evaluation.titles import TITLES, title
from ehrscale.pipeline.summary import Summary, with_interval
from ehrscale.report.alerts import alerts_item
from ehrscale.report.content import Card, Item, ReportTable, TableRow
from ehrscale.report.curves import ScoreCurve, performance_plots
from ehrscale.report.disclosure import (
    HIDDEN,
    Disclosure,
    metric_or_hidden,
    without_threshold_metrics,
)
from ehrscale.report.figures import forest_plot
from ehrscale.store.results import StudyResult
from ehrscale.studies.results import StudyResults

_MAX_CARDS = 3
_MAX_CURVES = 5
# Beside the study's own metric stand the first two of these that its candidates have.
_FURTHER_METRICS = ("auroc", "auprc", "brier", "accuracy", "mae", "r2")


def candidate_cards(study: StudyResults, disclosure: Disclosure) -> list[Card]:
    """Pick the candidates whose metric stands in large print.

    Args:
        study: Its stored results.
        disclosure: Hides a metric that would reveal a small count.

    Returns:
        A card for each of the best few. None for a study of several data sets.
    """
    ranked = study.ranked()
    if len(ranked) != 1:
        return []
    (results,) = ranked.values()
    metric = study.record.metric
    cards = []
    for result in [result for result in results if not result.is_partial][:_MAX_CARDS]:
        words = metric_or_hidden(_disclosed_evaluation(study, result, disclosure), metric)
        value, _, interval = words.partition(" ")
        cards.append(Card(value, result.candidate, f"{TITLES[metric]} {interval}"))
    return cards


def candidate_items(study: StudyResults, disclosure: Disclosure) -> Iterator[Item]:
    """Compare the candidates, best first.

    Args:
        study: Its stored results.
        disclosure: A comparator that too few subjects have is left out.

    Yields:
        For each data set, its metrics and any alerts. For a lone data set, curves too.
    """
    ranked = study.ranked()
    for dataset, all_results in ranked.items():
        results = [
            result
            for result in all_results
            if not result.is_partial
            or disclosure.has_enough(study.predictions(result.candidate, dataset))
        ]
        yield _metrics_item(study, dataset, results, disclosure)
        alerts = {
            result.candidate: result.evaluation.alerts
            for result in results
            if result.evaluation.alerts
        }
        if alerts:
            first = next(result for result in study.record.results if result.dataset == dataset)
            yield alerts_item(alerts, disclosure, paced_by=f"“{first.candidate}”")
        are_of_risks = "brier" in results[0].evaluation.metrics
        if are_of_risks and len(ranked) == 1:
            yield from _curve_items(study, results[:_MAX_CURVES], disclosure)


def _metrics_item(
    study: StudyResults, dataset: str, results: Sequence[StudyResult], disclosure: Disclosure
) -> Item:
    metric = study.record.metric
    available = results[0].evaluation.metrics
    further_metrics = [name for name in _FURTHER_METRICS if name != metric and name in available][
        :2
    ]
    evaluations = {
        result.candidate: _disclosed_evaluation(study, result, disclosure) for result in results
    }
    # A difference from the best would give a hidden value back.
    hides_differences = any(metric not in shown["metrics"] for shown in evaluations.values())

    rows: list[TableRow] = []
    estimates = {}
    for candidate, evaluation in evaluations.items():
        if candidate == results[0].candidate:
            difference = ""
        elif hides_differences:
            difference = HIDDEN
        else:
            difference = with_interval(evaluation, "behind_best")
        without_intervals: Summary = evaluation | {"intervals": {}}
        further = [metric_or_hidden(without_intervals, name) for name in further_metrics]
        rows.append([candidate, metric_or_hidden(evaluation, metric), difference, *further])
        value = evaluation["metrics"].get(metric)
        if value is not None:
            low, high = evaluation["intervals"].get(metric, (value, value))
            estimates[candidate] = (value, low, high)

    header = ["Candidate", title(metric), "Against the best", *map(title, further_metrics)]
    text = "Means over the folds, with 95% intervals from resampling subjects."
    plots = (forest_plot(estimates, title(metric)),) if estimates else ()
    return Item(dataset, text, ReportTable(header, rows), plots)


def _curve_items(
    study: StudyResults, results: Sequence[StudyResult], disclosure: Disclosure
) -> Iterator[Item]:
    curves = {}
    for result in results:
        rows = _first_repeat(study, result)
        if disclosure.has_enough(rows):
            are_risks = result.evaluation.metrics["brier"] is not None
            curves[result.candidate] = ScoreCurve.of(
                rows, rows["score"].to_numpy(), are_risks=are_risks
            )
    if curves:
        text = "The leading candidates, with the folds of the first repeat pooled."
        yield Item("Curves", text, figures=performance_plots(curves, disclosure.min_count))


def _disclosed_evaluation(
    study: StudyResults, result: StudyResult, disclosure: Disclosure
) -> Summary:
    """Give a candidate's evaluation, less the metrics that would reveal a small count."""
    rows = _first_repeat(study, result)
    classes = rows["label"].unique().sort().to_list() if rows["label"].dtype == pl.String else []
    if classes and rows["score"].dtype != pl.Array(pl.Float32, len(classes)):
        has_small_cell = True  # Some fold never saw a class, which is therefore rare.
    else:
        has_small_cell = disclosure.has_small_cell(
            rows, rows["score"].to_numpy(), rows["threshold"].to_numpy(), classes
        )
    evaluation = result.evaluation.model_dump()
    return without_threshold_metrics(evaluation) if has_small_cell else evaluation


def _first_repeat(study: StudyResults, result: StudyResult) -> pl.DataFrame:
    """Give one prediction for each row, from the fold that held it out."""
    return study.predictions(result.candidate, result.dataset).filter(repeat=0)
