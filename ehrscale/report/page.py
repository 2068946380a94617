"""Putting a page together."""

import json
from typing import Any

import jinja2

from ehrscale.core.errors import SpecError, StoreError
from ehrscale.pipeline.summary import lineage
from ehrscale.report.content import Bar, Item, ReportTable
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.run import run_page
from ehrscale.report.study import study_page
from ehrscale.store.manifest import Manifest
from ehrscale.store.parts import Parts
from ehrscale.studies.results import StudyResults

# Paths may name patients, and so may the filters and maps of a table.
_SHOWN_OF_A_COHORT = (
    *("kind", "index", "outcome", "take", "offset", "step", "gap", "horizon", "until"),
    *("follow_up", "on_death", "target", "creatinine", "baseline", "label", "group_by"),
    *("index_between", "onset", "onset_after"),
)


def render(parts: Parts, manifest: Manifest, min_count: int) -> str:
    if min_count < 1:
        raise SpecError("min_count: give at least 1, which hides nothing.")
    if manifest.cohort is None:
        raise StoreError(
            f"{manifest.reference} has only events. `ehrscale describe` profiles those."
        )
    rules = Disclosure(min_count)
    if manifest.study:
        page = study_page(parts, StudyResults(parts, manifest), rules)
    else:
        page = run_page(parts, manifest, rules)
    page.sections["How it was made"] = [_lineage(manifest, rules)]
    page.sections = {name: items for name, items in page.sections.items() if items}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    is_synthetic = manifest.spec["events"]["format"] == "synthetic"
    return templates.get_template("page.html").render(
        manifest=manifest, page=page, min_count=min_count, is_synthetic=is_synthetic
    )


def _lineage(manifest: Manifest, rules: Disclosure) -> Item:
    steps, spec, events = lineage(manifest), manifest.spec, manifest.events
    cohort = {key: value for key, value in spec["cohort"].items() if key in _SHOWN_OF_A_COHORT}
    cohorts = [each.cohort for each in manifest.study.datasets] if manifest.study else []
    others = [
        count
        for each in filter(None, [manifest.cohort, *cohorts])
        for step in each.attrition
        for count in (step.rows, step.subjects)
    ]
    size = f"{rules.count(events.rows)} events of {rules.beside(events.subjects, others)} subjects"
    rows: list[list[str | Bar]] = [
        ["Events", f"{spec['events']['format']}: {size}", steps["events"]["content"]],
        ["Cohort", _settings(cohort), steps["cohort"]["content"]],
    ]
    for name, block in manifest.features.items():
        written = _settings(spec.get("features", {}).get(name, {"kind": block.spec["kind"]}))
        text = f"{written} ({block.columns.rows:,} columns)"
        rows.append([f"Features: {name}", text, steps["features"][name]["content"]])
    if model := manifest.model:
        settings = (spec.get("model") or {"kind": model.spec["kind"]}) | model.tuned
        rows.append(["Model", _settings(settings), steps["model"]["content"]])
    if manifest.origin:
        rows.append(["Fitted", f"by {manifest.origin.reference}, and applied unchanged", ""])
    libraries = ", ".join(f"{name} {version}" for name, version in manifest.libraries.items())
    text = f"Made with {libraries}. `ehrscale describe {manifest.reference}` lists the files."
    return Item(
        text=text.replace("`", ""),
        table=ReportTable(["Step", "Settings", "Fingerprint"], rows, (0, 1, 2)),
    )


def _settings(spec: dict[str, Any]) -> str:
    def plain(value: Any) -> str:
        if isinstance(value, dict):
            return " ".join(
                plain(v) if k in ("codes", "*") else f"{k} {plain(v)}"
                for k, v in value.items()
                if k != "path"
            )
        if isinstance(value, list):
            return ", ".join(map(plain, value[:12])) + ", ..." * (len(value) > 12)
        return value if isinstance(value, str) else json.dumps(value)

    return "; ".join(plain(v) if k == "kind" else f"{k}: {plain(v)}" for k, v in spec.items())
