"""Putting a page together, and rendering it as HTML."""

import jinja2

from ehrscale.core.errors import SpecError, StoreError
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.provenance import provenance_item
from ehrscale.report.run import run_page
from ehrscale.report.study import study_page
from ehrscale.store.manifest import AnyManifest, StudyManifest
from ehrscale.store.parts import Parts
from ehrscale.studies.results import StudyResults


def render(parts: Parts, manifest: AnyManifest, min_count: int) -> str:
    """Make the report of a run or a study.

    Args:
        parts: Reads the version's data.
        manifest: The version.
        min_count: The fewest subjects that a count or a name on the page may stand for.

    Returns:
        An HTML document with no script and nothing to fetch.

    Raises:
        SpecError: If `min_count` is under 1.
        StoreError: If the version has no cohort.
    """
    if min_count < 1:
        raise SpecError("min_count: give at least 1, which hides nothing.")
    if not manifest.all_cohorts:
        raise StoreError(
            f"{manifest.reference} has only events. `ehrscale describe` profiles those."
        )
    disclosure = Disclosure(min_count)
    if isinstance(manifest, StudyManifest):
        page = study_page(parts, StudyResults(parts, manifest), disclosure)
    else:
        page = run_page(parts, manifest, disclosure)
    page.sections["How it was made"] = [provenance_item(manifest, disclosure)]
    page.sections = {heading: items for heading, items in page.sections.items() if items}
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
