"""The top of a page: what was predicted, in whom it was tested, and how that went."""

import polars as pl

from ehrscale.cohorts.base import stored_cohort
from ehrscale.evaluation.comparators import ELAPSED
from ehrscale.evaluation.titles import THRESHOLD_METRICS, title
from ehrscale.pipeline.summary import Summary
from ehrscale.report.content import Card
from ehrscale.sources import source_of
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.parts import Parts

_CARD_METRICS = (
    "auroc",
    "auprc",
    "sensitivity",
    "precision",
    "observed_over_expected",
    "r2",
    "mae",
)
# An attribute with fewer subjects for each of its values names people, and not sites.
_MIN_SUBJECTS_PER_SITE = 5


def outcome_in_words(parts: Parts, manifest: PipelineManifest) -> str:
    """Name what a version's labels stand for.

    Args:
        parts: Reads the descriptions of the version's codes.
        manifest: A version with a cohort.

    Returns:
        A phrase that can follow "This model predicts".
    """
    codes = parts.read_frame(manifest.events.codes, ["code", "description"]).drop_nulls()

    def describe(glob: str) -> str:
        descriptions = codes.filter(code=glob)["description"]
        return f"{descriptions[0]} ({glob})" if len(descriptions) else glob.removesuffix("//*")

    spec = manifest.spec["cohort"]
    cohort = stored_cohort(spec)
    words = cohort.outcome_name or cohort.outcome_in_words(describe)
    if not words and not spec.get("path"):
        # With no file of labels, the labels came with the events.
        words = source_of(manifest.spec["events"]).outcome_name()
    return words or "the outcome that its table of labels gives"


def validation_in_words(
    manifest: PipelineManifest, sample: pl.DataFrame, held_out: pl.DataFrame
) -> str:
    """Say whether the held-out subjects come from another place or time than the training ones.

    Args:
        manifest: A version with a model.
        sample: Rows of all splits, with the cohort's attributes.
        held_out: The held-out rows, with the same columns.

    Returns:
        A sentence that calls the test internal, later or external.
    """
    assert manifest.cohort
    if manifest.origin:
        fit = f"The model was fitted as {manifest.origin.reference}, and applied unchanged"
        fitted_on = {source.checksum for source in manifest.origin.sources}
        if any(source.checksum in fitted_on for source in manifest.events.sources):
            return f"{fit} to the same source, so the test is internal."
        return f"{fit} to other records, so the test is external."
    training = sample.filter(split="train")
    for attribute in manifest.cohort.attributes:
        if _has_only_new_sites(attribute, training, held_out):
            return f"The test is external: no held-out {attribute} was among those learned from."
    split_times = manifest.spec["cohort"].get("split_at") or {}
    if start := split_times.get("held_out"):
        return f"The test is on a later period of the same source, from {start[:10]}."
    if manifest.cohort.rows_with_drawn_splits:
        return "The test is internal: those subjects were drawn from the same source."
    return "The splits were given, and nothing in the cohort shows the test to be external."


def results_in_words(evaluation: Summary, threshold: float) -> str:
    """Explain the main metrics of risks to a reader who does not know their names.

    Args:
        evaluation: The held-out one as plain data, less any hidden metrics.
        threshold: The risk from which a prediction is a flag.

    Returns:
        A few sentences.
    """
    metrics = evaluation["metrics"]
    rate = evaluation["class_counts"]["true"] / evaluation["rows"]
    text = (
        f"Of those predictions, {rate:.1%} had the outcome. Given one with it and one "
        f"without, the model ranks them correctly {metrics['auroc']:.0%} of the time."
    )
    if metrics.get("precision") is not None:
        text += (
            f" Flagging every risk of {percent(threshold)} or more flags "
            f"{metrics['sensitivity']:.0%} of the predictions with the outcome and "
            f"{percent(1 - metrics['specificity'])} of the others, so that "
            f"{percent(metrics['precision'])} of the flags are right."
        )
    if elapsed := evaluation["comparators"].get(ELAPSED):
        text += (
            f" The time since the stay began, with nothing else, ranks them correctly "
            f"{elapsed['metrics']['auroc']:.0%} of the time."
        )
    return text


def metric_cards(evaluation: Summary) -> list[Card]:
    """Pick the metrics that stand in large print.

    Args:
        evaluation: The held-out one as plain data, less any hidden metrics.

    Returns:
        A card for each main metric that is defined, with its interval as the note.
    """
    cards = []
    for metric in _CARD_METRICS:
        value = evaluation["metrics"].get(metric)
        if value is None:
            continue
        in_words = percent if metric in THRESHOLD_METRICS else "{:.2f}".format
        interval = " to ".join(in_words(end) for end in evaluation["intervals"].get(metric, ()))
        cards.append(Card(in_words(value), title(metric), interval))
    return cards


def percent(share: float) -> str:
    """Word a share with enough digits that a rare outcome's risk does not read as 0%.

    Args:
        share: From 0 to 1.

    Returns:
        As in "35%" or "0.42%".
    """
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _has_only_new_sites(attribute: str, training: pl.DataFrame, held_out: pl.DataFrame) -> bool:
    """Whether an attribute looks like a site, and no held-out value of it is in training."""
    held_out_values = held_out[attribute].drop_nulls().unique()
    training_values = training[attribute].drop_nulls()
    if held_out_values.is_empty() or training_values.is_empty():
        return False
    is_site = len(held_out_values) * _MIN_SUBJECTS_PER_SITE <= held_out["subject_id"].n_unique()
    return is_site and not training_values.is_in(held_out_values.implode()).any()
