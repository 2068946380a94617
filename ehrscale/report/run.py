"""The page of a pipeline's run."""

import numpy as np
import polars as pl

from ehrscale.models.spec import Target
from ehrscale.query.features import FeatureSet
from ehrscale.query.matrix import StoredMatrix
from ehrscale.query.model import Model
from ehrscale.report import population
from ehrscale.report.content import Page
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.panels import block_panels
from ehrscale.report.performance import performance, subgroups
from ehrscale.report.reliance import reliance
from ehrscale.report.support import Support
from ehrscale.store.manifest import Manifest
from ehrscale.store.parts import Parts


def run_page(parts: Parts, manifest: Manifest, rules: Disclosure) -> Page:
    page, cohort = Page(), manifest.cohort
    assert cohort
    support = Support(parts, manifest.features, cohort, rules.least)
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
        _add_model(page, Model(parts, manifest), support, rows.filter(is_held_out), own, rules)
    for name in manifest.features:
        page.sections[f"Features: {name}"] = list(
            block_panels(FeatureSet.of(parts, manifest), name, support)
        )
    return page


def _add_model(
    page: Page,
    model: Model,
    support: Support,
    rows: pl.DataFrame,
    traits: dict[str, pl.Series],
    rules: Disclosure,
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
    if not rules.has_enough(rows):
        page.lead = "The held-out subjects, or those with one of the outcomes, are too few to show."
        return
    matrix = StoredMatrix(support.parts, manifest.features, model.columns)
    chosen = [
        (own[population.PARTITION][0], own) for own in rows.partition_by(population.PARTITION)
    ]
    scores = np.concatenate([model.scores(batch.values) for batch in matrix.batches(chosen, 8192)])
    target = Target(manifest.model.label_type, manifest.model.classes)
    page.sections = {
        "How well it predicts": performance(page, model, rows, scores, rules),
        "What it relies on": list(reliance(model, matrix, support)),
        "For whom it works": list(subgroups(target, rows, scores, model.threshold, traits, rules)),
        **page.sections,
    }
