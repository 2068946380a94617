"""The page of a pipeline's run."""

import numpy as np
import polars as pl

from ehrscale.evaluation.doubts import doubts
from ehrscale.features.matrix import StoredMatrix
from ehrscale.models.spec import Target
from ehrscale.query.features import FeatureSet
from ehrscale.query.model import Model
from ehrscale.report import headline, population
from ehrscale.report.content import Page
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.importance import reliance
from ehrscale.report.panels import block_panels
from ehrscale.report.performance import performance, sample_note, shown_metrics, subgroups
from ehrscale.report.support import Support
from ehrscale.store.manifest import Manifest
from ehrscale.store.parts import Parts


def run_page(parts: Parts, manifest: Manifest, rules: Disclosure) -> Page:
    page, cohort = Page(), manifest.cohort
    assert cohort
    support = Support(parts, manifest.features, cohort, rules.least)
    rows = population.described_rows(parts, manifest.events, cohort)
    traits = population.traits(rows, cohort, manifest.spec.get("comparators", ()), rules)
    page.sections["Who was studied"] = [
        *([population.attrition(cohort, rules)] if cohort.attrition else []),
        population.splits(cohort, rows, rules),
        *population.baseline(rows, traits, rules),
    ]
    if manifest.model and manifest.held_out:
        _add_model(page, Model(parts, manifest), support, rows, rules)
    elif cohort.label_type:
        page.lead = f"The outcome is {headline.outcome_in_words(parts, manifest)}."
    for name in manifest.features:
        page.sections[f"Features: {name}"] = list(
            block_panels(FeatureSet.of(parts, manifest), name, support)
        )
    return page


def _add_model(
    page: Page, model: Model, support: Support, sample: pl.DataFrame, rules: Disclosure
) -> None:
    manifest, found = model.manifest, model.manifest.held_out
    assert found
    assert manifest.model
    suspects = model.columns.filter(pl.col("name").is_in(list(found.giveaways)))
    named = support.common(suspects)["name"]
    page.warnings += [
        f"{name if name in named else 'A rare feature'} alone separates the training outcomes "
        f"(AUROC {area:.2f}). Check that it is known before the prediction, and is no consequence "
        "of the outcome."
        for name, area in found.giveaways.items()
    ]
    rows = population.described_rows(support.parts, manifest.events, support.cohort, held_out=True)
    page.lead = f"This model predicts {headline.outcome_in_words(support.parts, manifest)}. "
    if not rules.has_enough(rows):
        page.lead += (
            "The held-out subjects, or those with one of the outcomes, are too few to show."
        )
        return
    matrix = StoredMatrix(support.parts, manifest.features, model.columns)
    chosen = [
        (own[population.PARTITION][0], own) for own in rows.partition_by(population.PARTITION)
    ]
    scores = np.concatenate([model.scores(batch.values) for batch in matrix.batches(chosen, 8192)])
    target = Target(manifest.model.label_type, manifest.model.classes)
    shown = shown_metrics(model, rows, scores, rules)
    counts = support.cohort.splits["held_out"]
    subjects = f"{counts.subjects:,} subjects" if counts.labelled == counts.rows else "subjects"
    page.lead += (
        f"It was tested on {found.rows:,} predictions for {subjects} that it had never "
        f"seen. {headline.kind_of_test(manifest, sample, rows)}"
    )
    if target.label_type == "boolean":
        page.lead += f" {headline.results_in_words(shown, model.threshold)}"
    page.warnings += doubts(found)
    page.cards = headline.cards(shown)
    traits = population.traits(rows, support.cohort, found.comparators, rules)
    note = sample_note(rows, found)
    page.sections = {
        "How well it predicts": performance(model, shown, rows, scores, rules),
        "What it relies on": list(reliance(model, matrix, support)),
        "For whom it works": list(
            subgroups(target, rows, scores, model.threshold, traits, rules, note)
        ),
        **page.sections,
    }
