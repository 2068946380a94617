"""The page of a pipeline's run."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from ehrscale import durations
from ehrscale.engine.examples import Labelled
from ehrscale.evaluation.comparators import ELAPSED, as_scores
from ehrscale.evaluation.metrics import TITLES, replicate, summarised
from ehrscale.features.base import family_of
from ehrscale.features.panels import FittedBlock, Panel, share_in_words, weights_panel
from ehrscale.kernels.jit import Array
from ehrscale.models.spec import Target
from ehrscale.pipeline.summary import facts_in_words, with_interval
from ehrscale.query.features import FeatureSet
from ehrscale.query.matrix import StoredMatrix
from ehrscale.query.model import Model
from ehrscale.report import figures, population
from ehrscale.report.content import Bar, Card, Item, Page, Table
from ehrscale.report.disclosure import HIDDEN, Disclosure, subjects_in
from ehrscale.report.leading import leading_features
from ehrscale.report.pathways import pathways
from ehrscale.report.support import common_columns, most_rows_of_a_subject
from ehrscale.store.layout import read_state
from ehrscale.store.manifest import Alerts, Evaluation, Manifest
from ehrscale.store.parts import Parts

_EXPLAINED_ROWS = 3000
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


def run_page(parts: Parts, manifest: Manifest, rules: Disclosure) -> Page:
    page, cohort = Page(), manifest.cohort
    assert cohort
    rows = population.described_rows(parts, manifest.events, cohort)
    traits = population.traits(rows, cohort, rules)
    page.sections["Who was studied"] = [
        *([population.attrition(cohort, rules)] if cohort.attrition else []),
        population.splits(cohort, rows, rules),
        *population.baseline(rows, traits, rules),
    ]
    if manifest.model and manifest.held_out:
        is_held_out = rows["split"].eq_missing("held_out") & rows["label"].is_not_null()
        own = {name: levels.filter(is_held_out) for name, levels in traits.items()}
        _add_model(page, parts, manifest, rows.filter(is_held_out), own, rules)
    for name in manifest.features:
        page.sections[f"Features: {name}"] = list(_panels(parts, manifest, name, rules))
    return page


def _add_model(
    page: Page,
    parts: Parts,
    manifest: Manifest,
    rows: pl.DataFrame,
    traits: dict[str, pl.Series],
    rules: Disclosure,
) -> None:
    model, found = Model(parts, manifest), manifest.held_out
    assert found
    assert manifest.model
    suspects = model.columns.filter(pl.col("name").is_in(list(found.giveaways)))
    named = common_columns(parts, manifest, suspects, rules.least)["name"]
    page.warnings += [
        f"{name if name in named else 'A rare feature'} alone separates the training outcomes "
        f"(AUROC {area:.2f}). Check that it is known before the prediction, and is no consequence "
        "of the outcome."
        for name, area in found.giveaways.items()
    ]
    if not rules.has_enough(rows):
        page.lead = "The held-out subjects, or those with one of the outcomes, are too few to show."
        return
    matrix = StoredMatrix(parts, manifest.features, model.columns)
    chosen = [
        (own[population.PARTITION][0], own) for own in rows.partition_by(population.PARTITION)
    ]
    scores = np.concatenate([model.scores(batch.values) for batch in matrix.batches(chosen, 8192)])
    target = Target(manifest.model.label_type, manifest.model.classes)
    shown = found.model_dump()
    items = []
    if target.label_type == "boolean":
        positive = rows["label"].to_numpy()
        cells = 2 * positive + (scores >= model.threshold)
        if rules.is_small(*(subjects_in(rows, cells == cell) for cell in range(4))):
            shown["metrics"] = {k: v for k, v in found.metrics.items() if k not in _AT_A_THRESHOLD}
        _open_with(page, shown, model.threshold)
        curves = {"model": (positive, scores, True), **_comparator_curves(rows, found)}
        text = "Dotted lines show chance, or perfect calibration. Bars are 95% intervals."
        items.append(Item(text=text, figures=figures.performance(curves, rules.least)))
    items += [_metrics(shown, found, model.threshold), *_comparisons(found, rules)]
    subgroups = _subgroups(target, rows, scores, model.threshold, traits, rules)
    # Features are picked on training rows, so that held-out ones can check them.
    assert manifest.cohort
    training = Labelled(parts, manifest.cohort.parts).first("train", _EXPLAINED_ROWS)
    sample = next(matrix.batches(training, _EXPLAINED_ROWS))
    page.sections = {
        "How well it predicts": items,
        "What it relies on": [
            *_rules(parts, model, rules),
            *_weights(parts, model, rules),
            *(
                leading_features(model, sample, rules)
                if model.predictor.explanation() is None
                else pathways(parts, model, rules)
            ),
        ],
        "For whom it works": list(subgroups),
        **page.sections,
    }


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


def _rules(parts: Parts, model: Model, rules: Disclosure) -> Iterator[Item]:
    manifest = model.manifest
    if not (manifest.model and (learned := manifest.model.rules)):
        return
    counts = Disclosure(rules.least * most_rows_of_a_subject(parts, manifest))
    is_vague = counts.is_small(*(n for r in learned for n in (r.rows, r.cases, r.rows - r.cases)))
    common = common_columns(parts, manifest, model.columns, rules.least)
    families = {name: family_of(block.spec) for name, block in manifest.features.items()}
    named = [f"[{families[own['block']].in_words(own)}]" for own in common.to_dicts()]
    rows: list[list[str | Bar]] = [
        [
            " and ".join(
                test if any(words in test for words in named) else "a test of a rare feature"
                for test in rule.conditions
            )
            or "otherwise",
            (counts.rounded if is_vague else counts.count)(rule.rows),
            share_in_words(rule.cases, rule.rows, counts.least),
        ]
        for rule in learned
    ]
    text = "The first that applies gives the risk."
    yield Item("Rules", text, Table(["If", "Training rows", "Risk"], rows))


def _weights(parts: Parts, model: Model, rules: Disclosure) -> Iterator[Item]:
    if (weights := model.predictor.weights()) is None:
        return
    columns = model.columns.with_columns(weight=weights)
    columns = common_columns(parts, model.manifest, columns, rules.least).with_columns(
        words=pl.coalesce("description", "code"), edge=pl.col("window").str.split("-").list.last()
    )
    ages = {e: durations.microseconds(e) for e in columns["edge"].unique() if e[0].isdigit()}
    if ages:
        edges = sorted(ages, key=ages.__getitem__)
        grid = columns.pivot("edge", index="words", values="weight", aggregate_function="mean")
        text = "How likely each is to be tried at a split, for the weightiest."
        yield _item(weights_panel(grid["words"].to_list(), edges, grid[edges].to_numpy(), text))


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


def _subgroups(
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


def _panels(parts: Parts, manifest: Manifest, name: str, rules: Disclosure) -> Iterator[Item]:
    record, features = manifest.features[name], FeatureSet.of(parts, manifest)
    columns = common_columns(parts, manifest, features.columns.filter(block=name), rules.least)
    state, held_out = read_state(parts, record.state), partial(_held_out, features)
    min_rows = rules.least * most_rows_of_a_subject(parts, manifest)
    block = FittedBlock(name, columns, state, rules.least, min_rows, held_out)
    return map(_item, family_of(record.spec).panels(block) if len(columns) else ())


def _item(panel: Panel) -> Item:
    table = None
    if panel.table is not None:
        cells = panel.table.cast(pl.String).fill_null("")
        is_number = r"^(\W*\d|hidden|under|over|$)"
        texts = [i for i, c in enumerate(cells) if not c.str.contains(is_number).all()]
        table = Table(cells.columns, [list(row) for row in cells.rows()], tuple(texts))
    drawn = (figures.svg(panel.draw, 9, panel.height),) if panel.draw else ()
    return Item(panel.title, panel.text, table, drawn)


def _held_out(features: FeatureSet, names: list[str]) -> pl.DataFrame:
    own = features.with_columns(features.columns.filter(pl.col("name").is_in(names)))
    return own.select(split="held_out").to_polars().filter(pl.col("subject_id").is_first_distinct())
