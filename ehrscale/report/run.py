"""The page of a pipeline's run."""

from collections.abc import Iterator

import polars as pl

from ehrscale.evaluation.doubts import doubts
from ehrscale.query.features import FeatureSet
from ehrscale.query.model import Model
from ehrscale.report import headline, population
from ehrscale.report.content import Item, Page
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.held_out import HeldOutPredictions
from ehrscale.report.importance import importance_items
from ehrscale.report.panels import block_panels
from ehrscale.report.performance import performance_items
from ehrscale.report.sample import sample_rows
from ehrscale.report.subgroups import subgroup_items
from ehrscale.report.support import Support
from ehrscale.report.traits import traits_of
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.parts import Parts
from ehrscale.store.results import Evaluation


def run_page(parts: Parts, manifest: PipelineManifest, disclosure: Disclosure) -> Page:
    """Describe a run: its model if it has been evaluated, its cohort, and its features.

    Args:
        parts: Reads the version's data.
        manifest: A version with a cohort.
        disclosure: What the page may show.

    Returns:
        The page, but for its last section on how it was made.
    """
    cohort = manifest.cohort
    assert cohort
    support = Support(parts, manifest.features, cohort, disclosure.min_count)
    sample = sample_rows(parts, manifest.events, cohort)
    if manifest.model and manifest.held_out:
        page = _model_page(Model(parts, manifest), sample, support, disclosure)
    elif cohort.label_type:
        page = Page(lead=f"The outcome is {headline.outcome_in_words(parts, manifest)}.")
    else:
        page = Page()
    page.sections["Who was studied"] = list(_population_items(manifest, sample, disclosure))
    for name in manifest.features:
        panels = block_panels(FeatureSet.of(parts, manifest), name, support)
        page.sections[f"Features: {name}"] = list(panels)
    return page


def _model_page(
    model: Model, sample: pl.DataFrame, support: Support, disclosure: Disclosure
) -> Page:
    """Start a page with all that it says of the model."""
    manifest = model.manifest
    evaluation = manifest.held_out
    assert evaluation
    page = Page(
        lead=f"This model predicts {headline.outcome_in_words(support.parts, manifest)}. ",
        warnings=list(_leakage_warnings(model, evaluation, support)),
    )
    rows = sample_rows(support.parts, manifest.events, support.cohort, held_out=True)
    if not disclosure.has_enough(rows):
        page.lead += (
            "The held-out subjects, or those with one of the outcomes, are too few to show."
        )
        return page

    held_out = HeldOutPredictions.of(support.parts, model, rows)
    disclosed = held_out.disclosed_evaluation(disclosure)
    counts = support.cohort.splits["held_out"]
    # The stored count includes subjects with no label, who were not tested.
    subjects = f"{counts.subjects:,} subjects" if counts.labelled == counts.rows else "subjects"
    page.lead += (
        f"It was tested on {evaluation.rows:,} predictions for {subjects} that it had never "
        f"seen. {headline.validation_in_words(manifest, sample, rows)}"
    )
    if held_out.target.predicts_risk:
        page.lead += f" {headline.results_in_words(disclosed, model.threshold)}"
    page.warnings += doubts(evaluation)
    page.cards = headline.metric_cards(disclosed)
    traits = traits_of(rows, support.cohort, evaluation.comparators, disclosure)
    page.sections = {
        "How well it predicts": list(performance_items(held_out, disclosed, disclosure)),
        "What it relies on": list(importance_items(model, support)),
        "For whom it works": list(subgroup_items(held_out, traits, disclosure)),
    }
    return page


def _leakage_warnings(model: Model, evaluation: Evaluation, support: Support) -> Iterator[str]:
    """Warn of each feature that nearly decides the label by itself."""
    suspects = model.columns.filter(pl.col("name").is_in(list(evaluation.giveaways)))
    common_names = support.common_columns(suspects)["name"]
    for name, auroc in evaluation.giveaways.items():
        feature = name if name in common_names else "A rare feature"
        yield (
            f"{feature} alone separates the training outcomes (AUROC {auroc:.2f}). Check that it "
            "is known before the prediction, and is no consequence of the outcome."
        )


def _population_items(
    manifest: PipelineManifest, sample: pl.DataFrame, disclosure: Disclosure
) -> Iterator[Item]:
    cohort = manifest.cohort
    assert cohort
    if cohort.attrition:
        yield population.attrition_item(cohort, disclosure)
    yield population.splits_item(cohort, sample, disclosure)
    traits = traits_of(sample, cohort, manifest.spec.get("comparators", ()), disclosure)
    yield from population.baseline_items(sample, traits, disclosure)
