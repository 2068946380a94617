"""How well a model predicts its held-out rows, and for whom."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from ehrscale.evaluation.comparators import ELAPSED, as_scores
from ehrscale.evaluation.metrics import (
    AT_A_THRESHOLD,
    TITLES,
    replicate,
    resamples_for,
    summarised,
    title,
)
from ehrscale.kernels.jit import Array
from ehrscale.models.spec import Target
from ehrscale.pipeline.summary import Summary, facts_in_words, with_interval
from ehrscale.query.model import Model
from ehrscale.report import figures
from ehrscale.report.content import Bar, Item, ReportTable
from ehrscale.report.disclosure import HIDDEN, Disclosure, subjects_in
from ehrscale.report.headline import percent
from ehrscale.store.manifest import Alerts, Evaluation

MEANINGS = {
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
    "mae": "The mean error.",
    "r2": "The share of the variance that is explained.",
}


def shown_metrics(model: Model, rows: pl.DataFrame, scores: Array, rules: Disclosure) -> Summary:
    """The held-out evaluation, less the metrics from which a small count could be worked out."""
    assert model.manifest.held_out
    assert model.manifest.model
    shown, classes = model.manifest.held_out.model_dump(), model.manifest.model.classes
    if rests_on_small_cell(rows, scores, model.threshold, classes, rules):
        return without_counted_metrics(shown)
    return shown


def without_counted_metrics(shown: Summary) -> Summary:
    """Metrics at a threshold are ratios of four counts, which they would give away."""
    metrics = {name: v for name, v in shown["metrics"].items() if name not in AT_A_THRESHOLD}
    return shown | {"metrics": metrics}


def rests_on_small_cell(
    rows: pl.DataFrame,
    scores: Array,
    threshold: float | Array,
    classes: list[str],
    rules: Disclosure,
) -> bool:
    if rows["label"].dtype == pl.Boolean:
        return rules.has_small_cell(rows, scores >= threshold)
    if not classes:
        return False
    predicted = pl.Series(classes).gather(scores.reshape(len(rows), -1).argmax(axis=1))
    is_right = predicted == rows["label"]
    return rules.is_small(subjects_in(rows, is_right), subjects_in(rows, ~is_right))


def performance(
    model: Model, shown: Summary, rows: pl.DataFrame, scores: Array, rules: Disclosure
) -> list[Item]:
    found, items = model.manifest.held_out, []
    assert found
    comparators = {
        name: other
        for name, other in found.comparators.items()
        if name == ELAPSED or rules.has_enough(rows.drop_nulls(name))
    }
    if rows["label"].dtype == pl.Boolean:
        curves = {"model": figures.Curve.of(rows, scores, are_risks=True)}
        curves |= _comparator_curves(rows, comparators)
        text = "Dotted lines show chance, or perfect calibration. Bars are 95% intervals."
        text += sample_note(rows, found)
        items.append(Item(text=text, figures=figures.performance(curves, rules.least)))
    items.append(_metrics(shown, found, model.threshold))
    if found.shortcuts:
        items.append(shortcuts(found.shortcuts, "On the same held-out predictions."))
    return [*items, *_comparisons(found, comparators, rules)]


def sample_note(rows: pl.DataFrame, found: Evaluation) -> str:
    return f" This is a sample of {len(rows):,} of them." if len(rows) < found.rows else ""


def shortcuts(found: Mapping[str, Evaluation], where: str) -> Item:
    names = list(next(iter(found.values())).metrics)
    rows: list[list[str | Bar]] = [
        [name.capitalize(), *(with_interval(own.model_dump(), metric) for metric in names)]
        for name, own in found.items()
    ]
    header = ["Alone", f"Its {TITLES[names[0]]}", "The model's gain"][: len(names) + 1]
    text = (
        "None of these says what is wrong with a patient. Where one does about as well as a model, "
        "the choice of the cohort may be what predicts. Where records have no dates, calendar time "
        f"is the time since each began. {where}"
    )
    return Item("What the records' shape alone predicts", text, ReportTable(header, rows))


def _metrics(shown: dict[str, Any], found: Evaluation, threshold: float) -> Item:
    rows: list[list[str | Bar]] = [
        [
            title(name),
            with_interval(shown, name) if name in shown["metrics"] else HIDDEN,
            MEANINGS[name],
        ]
        for name in found.metrics
    ]
    text = "Intervals come from resampling subjects."
    if "f1" in found.metrics:
        text += f" A flag is a risk of {percent(threshold)} or more, fixed without these rows."
    text += f" Of the model: {facts_in_words(found.facts)}." * bool(found.facts)
    return Item(
        "Held-out metrics",
        text,
        ReportTable(["Metric", "Value (95% interval)", "Meaning"], rows, (0, 2)),
    )


def _comparator_curves(
    rows: pl.DataFrame, others: Mapping[str, Evaluation]
) -> dict[str, figures.Curve]:
    curves = {}
    for name in (name for name in others if name != ELAPSED):
        own = rows.select("subject_id", "label", score=pl.Series(as_scores(rows[name]))).drop_nans(
            "score"
        )
        if own["label"].n_unique() == 2:
            are_risks = others[name].metrics["brier"] is not None
            curves[name] = figures.Curve.of(own, own["score"].to_numpy(), are_risks)
    return curves


def _comparisons(
    found: Evaluation, others: Mapping[str, Evaluation], rules: Disclosure
) -> Iterator[Item]:
    if others:
        sizes = [found.rows, *(other.rows for other in others.values())]
        rows: list[list[str | Bar]] = [
            [
                name,
                f"{other.rows:,}" if other.rows == found.rows else rules.beside(other.rows, sizes),
                *(
                    with_interval(other.model_dump(), m)
                    for m in ("auroc", "auroc_gain", "auprc_gain")
                ),
            ]
            for name, other in others.items()
        ]
        header = ["Comparator", "Predictions", "Its AUROC", "The model's gain in AUROC", "In AUPRC"]
        yield Item(
            "Against simpler means", "On the same held-out predictions.", ReportTable(header, rows)
        )
    if found.alerts:
        yield alerts(
            {"model": found.alerts} | {n: o.alerts for n, o in others.items() if o.alerts}, rules
        )


def alerts(counts: dict[str, Alerts], rules: Disclosure, paced_by: str = "the model") -> Item:
    has_onsets = all(own.has_onsets for own in counts.values())
    totals_differ = rules.differ_by_few(own.events for own in counts.values())
    rows: list[list[str | Bar]] = []
    for name, own in counts.items():
        row: list[str | Bar] = [name, HIDDEN if totals_differ else _caught(own, rules)]
        if has_onsets:
            row.append(f"{own.median_lead_hours:.1f} h" if own.caught >= rules.least else HIDDEN)
        rows.append([*row, f"{own.false_per_patient_day or 0:.2f}"])
    if has_onsets:
        header = ["Events caught before their onset", "Median lead time"]
        text = (
            "An alert counts if its prediction has the outcome and comes before the onset, so no "
            "lead is longer than the labels look ahead. The metrics above count every prediction "
            "with the outcome, those after the onset too."
        )
    else:
        header = ["Events with an alert, perhaps too late"]
        text = "No onset is recorded, so an alert may have come after it."
    text += " Every flagged prediction without the outcome is a false alert. Elapsed time knows "
    text += f"only how long the stay has lasted, and alerts about as often as {paced_by}."
    table = ReportTable(["", *header, "False alerts per patient-day"], rows)
    return Item("Alerts during a stay", text, table)


def _caught(own: Alerts, rules: Disclosure) -> str:
    if rules.is_small(own.events):
        return HIDDEN
    missed = own.events - own.caught
    if not rules.is_small(own.caught, missed):
        return f"{own.caught:,} of {own.events:,}"
    # Among few events, either bound would leave too few counts possible.
    if own.events < 2 * rules.least:
        return HIDDEN
    bound = "all but fewer than" if rules.is_small(missed) else "fewer than"
    return f"{bound} {rules.least} of {own.events:,}"


def subgroups(
    target: Target,
    rows: pl.DataFrame,
    scores: Array,
    threshold: float,
    traits: dict[str, pl.Series],
    rules: Disclosure,
    note: str,
) -> Iterator[Item]:
    is_boolean = target.label_type == "boolean"
    names = {"boolean": ["auroc", "observed_over_expected"], "class": ["auroc", "accuracy"]}
    metrics = names.get(target.label_type, ["rmse", "mae"])
    table: list[list[str | Bar]] = []
    for name, levels in traits.items():
        groups = {level: (levels == level).to_numpy() for level in levels.unique().sort()}
        sizes = [int(own.sum()) for own in groups.values()]
        cases = (
            [int(rows["label"].filter(own).sum()) for own in groups.values()]
            if is_boolean
            else sizes
        )
        outcomes = [rows["label"].to_numpy() == v for v in (True, False)] if is_boolean else [True]
        is_hidden = rules.hidden(
            *([subjects_in(rows, own & o) for own in groups.values()] for o in outcomes)
        )
        table.append([name.strip().replace("_", " ").capitalize()])
        for place, (level, own) in enumerate(groups.items()):
            cells = ["too few"] * len(metrics)
            if rules.has_enough(some := rows.filter(own)):
                found = summarised(
                    replicate(target, some, scores[own], threshold, resamples_for(len(rows))), 0, {}
                )
                cells = [with_interval(found.model_dump(), metric) for metric in metrics]
            size, rate = f"{sizes[place]:,}", f"{cases[place] / sizes[place]:.1%}"
            if is_hidden[place]:
                size = rate = HIDDEN
            table.append([level, size, *[rate] * is_boolean, *cells])
    if table:
        header = ["", "Predictions", *["With the outcome"] * is_boolean, *map(title, metrics)]
        yield Item(
            text=f"Held-out predictions, with 95% intervals.{note}",
            table=ReportTable(header, table),
        )
