"""The top of a page: what was predicted, in whom it was tested, and how that went."""

from typing import Any

import polars as pl

from ehrscale.cohorts.base import cohort_of
from ehrscale.evaluation.comparators import ELAPSED
from ehrscale.evaluation.metrics import AT_A_THRESHOLD, title
from ehrscale.report.content import Card
from ehrscale.sources import source_of
from ehrscale.store.manifest import Manifest
from ehrscale.store.parts import Parts

_CARDS = ("auroc", "auprc", "sensitivity", "precision", "observed_over_expected", "r2", "mae")
_SUBJECTS_OF_A_SITE = 5  # With fewer for each value, an attribute names people.


def outcome_in_words(parts: Parts, manifest: Manifest) -> str:
    codes = parts.read_frame(manifest.events.codes, ["code", "description"]).drop_nulls()

    def describe(glob: str) -> str:
        known = codes.filter(code=glob)["description"]
        return f"{known[0]} ({glob})" if len(known) else glob.removesuffix("//*")

    spec = manifest.spec["cohort"]
    cohort = cohort_of(spec)
    words = cohort.outcome_name or cohort.outcome_in_words(describe)
    if not (words or spec.get("path")):
        words = source_of(manifest.spec["events"]).outcome_name()
    return words or "the outcome that its table of labels gives"


def kind_of_test(manifest: Manifest, sample: pl.DataFrame, held_out: pl.DataFrame) -> str:
    """Whether the held-out subjects come from another place or time than those learned from."""
    assert manifest.cohort
    if manifest.origin:
        fit = f"The model was fitted as {manifest.origin.reference}, and applied unchanged"
        fitted_on = {source.checksum for source in manifest.origin.sources}
        if not any(source.checksum in fitted_on for source in manifest.events.sources):
            return f"{fit} to other records, so the test is external."
        return f"{fit} to the same source, so the test is internal."
    training = sample.filter(split="train")
    for name in manifest.cohort.attributes:
        values = held_out[name].drop_nulls().unique()
        is_site = 0 < len(values) * _SUBJECTS_OF_A_SITE <= held_out["subject_id"].n_unique()
        learned = training[name].drop_nulls()
        if is_site and len(learned) and not learned.is_in(values.implode()).any():
            return f"The test is external: no held-out {name} was among those learned from."
    if begins := (manifest.spec["cohort"].get("split_at") or {}).get("held_out"):
        return f"The test is on a later period of the same source, from {begins[:10]}."
    if manifest.cohort.rows_with_drawn_splits:
        return "The test is internal: those subjects were drawn from the same source."
    return "The splits were given, and nothing in the cohort shows the test to be external."


def results_in_words(shown: dict[str, Any], threshold: float) -> str:
    """For labels that are true or false. `shown` is an evaluation, less any hidden metrics."""
    metrics, cases, rows = shown["metrics"], shown["class_counts"]["true"], shown["rows"]
    text = (
        f"Of those predictions, {cases / rows:.1%} had the outcome. Given one with it and one "
        f"without, the model ranks them correctly {metrics['auroc']:.0%} of the time."
    )
    if metrics.get("precision") is not None:
        text += (
            f" Flagging every risk of {percent(threshold)} or more flags "
            f"{metrics['sensitivity']:.0%} of the predictions with the outcome and "
            f"{percent(1 - metrics['specificity'])} of the others, so that "
            f"{percent(metrics['precision'])} of the flags are right."
        )
    if clock := shown["comparators"].get(ELAPSED):
        text += (
            f" The time since the stay began, with nothing else, ranks them correctly "
            f"{clock['metrics']['auroc']:.0%} of the time."
        )
    return text


def percent(share: float) -> str:
    """With enough digits that a rare outcome's risk does not read as 0%."""
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def cards(shown: dict[str, Any]) -> list[Card]:
    found = []
    for name in (name for name in _CARDS if shown["metrics"].get(name) is not None):
        form = percent if name in AT_A_THRESHOLD else "{:.2f}".format
        ends = " to ".join(map(form, shown["intervals"].get(name, ())))
        found.append(Card(form(shown["metrics"][name]), title(name), ends))
    return found
