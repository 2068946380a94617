"""How well a model predicts its held-out rows, and for whom."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from ehrscale.evaluation.comparators import ELAPSED, as_scores
from ehrscale.evaluation.metrics import TITLES, replicate, summarised
from ehrscale.kernels.jit import Array
from ehrscale.models.spec import Target
from ehrscale.pipeline.summary import facts_in_words, with_interval
from ehrscale.query.model import Model
from ehrscale.report import figures
from ehrscale.report.content import Bar, Card, Item, Page, Table
from ehrscale.report.disclosure import HIDDEN, Disclosure, subjects_in
from ehrscale.store.manifest import Alerts, Evaluation

_RESAMPLES = 300
_AT_A_THRESHOLD = ("accuracy", "sensitivity", "specificity", "precision", "f1", "mcc")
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


def performance(
    page: Page, model: Model, rows: pl.DataFrame, scores: Array, rules: Disclosure
) -> list[Item]:
    """Also gives the page its lead and its cards."""
    found, items = model.manifest.held_out, []
    assert found
    shown = found.model_dump()
    if rows["label"].dtype == pl.Boolean:
        positive = rows["label"].to_numpy()
        cells = 2 * positive + (scores >= model.threshold)
        if rules.is_small(*(subjects_in(rows, cells == cell) for cell in range(4))):
            shown["metrics"] = {k: v for k, v in found.metrics.items() if k not in _AT_A_THRESHOLD}
        _open_with(page, shown, model.threshold)
        curves = {"model": (positive, scores, True), **_comparator_curves(rows, found)}
        text = "Dotted lines show chance, or perfect calibration. Bars are 95% intervals."
        items.append(Item(text=text, figures=figures.performance(curves, rules.least)))
    return [*items, _metrics(shown, found, model.threshold), *_comparisons(found, rules)]


def _open_with(page: Page, found: dict[str, Any], threshold: float) -> None:
    metrics, cases, rows = found["metrics"], found["class_counts"]["true"], found["rows"]
    page.lead = (
        f"The model was tested on {rows:,} predictions for subjects that it had never seen. "
        f"The outcome followed {cases / rows:.1%} of them. Given one with the outcome and one "
        f"without, it ranks them correctly {metrics['auroc']:.0%} of the time."
    )
    if metrics.get("precision") is not None:
        page.lead += (
            f" Flagging every risk of {threshold:.0%} or more catches {metrics['sensitivity']:.0%} "
            f"of the cases, and {metrics['precision']:.0%} of the flags are right."
        )
    for name in ("auroc", "auprc", "sensitivity", "precision", "calibration_slope"):
        if metrics.get(name) is not None:
            form = ".0%" if name in _AT_A_THRESHOLD else ".2f"
            ends = " to ".join(format(end, form) for end in found["intervals"].get(name, ()))
            page.cards.append(Card(format(metrics[name], form), title(name), ends))


def title(metric: str) -> str:
    return TITLES[metric][0].upper() + TITLES[metric][1:]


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
    text += f" A flag is a risk of {threshold:.1%} or more, which was fixed without these rows." * (
        "f1" in found.metrics
    )
    text += f" Of the model: {facts_in_words(found.facts)}." * bool(found.facts)
    return Item(
        "Held-out metrics", text, Table(["Metric", "Value (95% interval)", "Meaning"], rows, (0, 2))
    )


def _comparator_curves(rows: pl.DataFrame, found: Evaluation) -> figures.Curves:
    curves = {}
    for name in (name for name in found.comparators if name != ELAPSED):
        own = rows.select("label", score=pl.Series(as_scores(rows[name]))).drop_nans("score")
        if own["label"].n_unique() == 2:
            are_risks = found.comparators[name].metrics["brier"] is not None
            curves[name] = own["label"].to_numpy(), own["score"].to_numpy(), are_risks
    return curves


def _comparisons(found: Evaluation, rules: Disclosure) -> Iterator[Item]:
    others = {name: other for name, other in found.comparators.items() if other.rows >= rules.least}
    if others:
        rows: list[list[str | Bar]] = [
            [
                name,
                f"{other.rows:,}",
                *(
                    with_interval(other.model_dump(), m)
                    for m in ("auroc", "auroc_gain", "auprc_gain")
                ),
            ]
            for name, other in others.items()
        ]
        header = ["Comparator", "Predictions", "Its AUROC", "The model's gain in AUROC", "In AUPRC"]
        yield Item(
            "Against simpler means", "On the same held-out predictions.", Table(header, rows)
        )
    if found.alerts:
        yield alerts(
            {"model": found.alerts} | {n: o.alerts for n, o in others.items() if o.alerts}, rules
        )


def alerts(counts: dict[str, Alerts], rules: Disclosure, paced_by: str = "the model") -> Item:
    rows: list[list[str | Bar]] = []
    for name, own in counts.items():
        is_small = rules.is_small(own.caught, own.events - own.caught)
        caught = HIDDEN if is_small else f"{own.caught:,} of {own.events:,}"
        lead = f"{own.median_lead_hours:.1f} h" if own.caught >= rules.least else HIDDEN
        rows.append([name, caught, lead, f"{own.false_per_patient_day or 0:.2f}"])
    header = ["", "Events caught", "Median lead time", "False alerts per patient-day"]
    text = "Elapsed time knows only how long the stay has lasted, and "
    text += f"alerts about as often as {paced_by}."
    return Item("Alerts during a stay", text, Table(header, rows))


def subgroups(
    target: Target,
    rows: pl.DataFrame,
    scores: Array,
    threshold: float,
    traits: dict[str, pl.Series],
    rules: Disclosure,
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
        shown = rules.parts(
            *([subjects_in(rows, own & o) for own in groups.values()] for o in outcomes)
        )
        table.append([name.strip().replace("_", " ").capitalize()])
        for place, (level, own) in enumerate(groups.items()):
            cells = ["too few"] * len(metrics)
            if rules.has_enough(some := rows.filter(own)):
                found = summarised(
                    replicate(target, some, scores[own], threshold, _RESAMPLES), 0, {}
                )
                cells = [with_interval(found.model_dump(), metric) for metric in metrics]
            size, rate = (
                shown[place](sizes[place], 1)[0],
                shown[place](cases[place], sizes[place])[1],
            )
            table.append([level, size, *[rate] * is_boolean, *cells])
    if table:
        header = ["", "Predictions", *["With the outcome"] * is_boolean, *map(title, metrics)]
        yield Item(text="Held-out predictions, with 95% intervals.", table=Table(header, table))
