"""How a version was made: each step's settings and fingerprint, with no file's name."""

import json
from typing import Any

from ehrscale.pipeline.summary import lineage
from ehrscale.report.content import Item, ReportTable, TableRow
from ehrscale.report.disclosure import Disclosure
from ehrscale.store.manifest import AnyManifest

# A cohort's other settings are paths, filters and maps of values, which may name patients.
_SAFE_COHORT_SETTINGS = {
    "kind",
    "index",
    "outcome",
    "take",
    "offset",
    "step",
    "gap",
    "horizon",
    "until",
    "follow_up",
    "on_death",
    "target",
    "creatinine",
    "baseline",
    "label",
    "group_by",
    "index_between",
    "onset",
    "onset_after",
}
_MAX_LIST_ITEMS = 12


def provenance_item(manifest: AnyManifest, disclosure: Disclosure) -> Item:
    """Tabulate the steps of a run or a study.

    Args:
        manifest: A version with a cohort. Of a study, the first data set is shown.
        disclosure: Applied to the counts of events and subjects.

    Returns:
        A table with a row for each step, under the versions of the libraries.
    """
    events = _events_in_words(manifest, disclosure)
    manifest = manifest.as_pipeline()
    steps = lineage(manifest)
    spec = manifest.spec
    cohort = {key: value for key, value in spec["cohort"].items() if key in _SAFE_COHORT_SETTINGS}
    rows: list[TableRow] = [
        ["Events", events, steps["events"]["content"]],
        ["Cohort", _settings_in_words(cohort), steps["cohort"]["content"]],
    ]
    # A version that applies another's fit has no features and no model in its own spec.
    for name, block in manifest.features.items():
        settings = spec.get("features", {}).get(name, {"kind": block.spec["kind"]})
        text = f"{_settings_in_words(settings)} ({block.columns.rows:,} columns)"
        rows.append([f"Features: {name}", text, steps["features"][name]["content"]])
    if model := manifest.model:
        settings = (spec.get("model") or {"kind": model.spec["kind"]}) | model.tuned
        rows.append(["Model", _settings_in_words(settings), steps["model"]["content"]])
    if manifest.origin:
        rows.append(["Fitted", f"by {manifest.origin.reference}, and applied unchanged", ""])
    libraries = ", ".join(f"{name} {version}" for name, version in manifest.libraries.items())
    return Item(
        text=f"Made with {libraries}. ehrscale describe {manifest.reference} lists the files.",
        table=ReportTable(["Step", "Settings", "Fingerprint"], rows, text_columns=(0, 1, 2)),
    )


def _events_in_words(manifest: AnyManifest, disclosure: Disclosure) -> str:
    other_totals = []
    for cohort in manifest.all_cohorts:
        for step in cohort.attrition:
            other_totals += [step.rows, step.subjects]
    record = manifest.as_pipeline().events
    events = disclosure.count(record.rows)
    subjects = disclosure.count_beside(record.subjects, other_totals)
    return f"{manifest.spec['events']['format']}: {events} events of {subjects} subjects"


def _settings_in_words(settings: dict[str, Any]) -> str:
    """Word settings on one line, as in "windowed; windows: 30d, all"."""
    return "; ".join(
        _value_in_words(value) if key == "kind" else f"{key}: {_value_in_words(value)}"
        for key, value in settings.items()
    )


def _value_in_words(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(
            _value_in_words(inner) if key in ("codes", "*") else f"{key} {_value_in_words(inner)}"
            for key, inner in value.items()
            if key != "path"
        )
    if isinstance(value, list):
        text = ", ".join(_value_in_words(item) for item in value[:_MAX_LIST_ITEMS])
        return f"{text}, ..." if len(value) > _MAX_LIST_ITEMS else text
    return value if isinstance(value, str) else json.dumps(value)
