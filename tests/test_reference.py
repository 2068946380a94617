"""The generated page of options, and the JSON Schemas."""

import re

import pytest
import yaml
from jsonschema import Draft202012Validator

import ehrscale
from ehrscale.features.families.aggregation import AGGREGATIONS
from ehrscale.manual.options import json_schema, reference_page
from tests.support import REPOSITORY, examples

PAGES = sorted(path.relative_to(REPOSITORY) for path in (REPOSITORY / "docs").glob("*.md"))


@pytest.fixture(scope="module")
def editors():
    schemas = {kind: json_schema(kind) for kind in (ehrscale.Pipeline, ehrscale.Study)}
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    return {kind: Draft202012Validator(schema) for kind, schema in schemas.items()}


def as_an_editor_reads(text):
    """YAML 1.2 has no dates, and `on` is a word."""
    text = re.sub(r"\b(\d{4}-\d\d-\d\d|on(?=:))", r'"\1"', text)
    return yaml.safe_load(text)


def test_the_page_is_current():
    stale = "Run `ehrscale schema --markdown > docs/options.md`."
    assert (REPOSITORY / "docs/options.md").read_text() == reference_page(), stale


def test_every_key_has_words_of_its_own():
    for section in reference_page().split("\n### ")[1:]:
        lead, *rows = filter(None, section.splitlines()[1:])
        meanings = [row.split(" | ", 2)[2].removesuffix(" |") for row in rows if row[:3] == "| `"]
        assert not [meaning for meaning in meanings if meaning in lead]
    assert all(f"`{name}`" in reference_page() for name in AGGREGATIONS)


@pytest.mark.parametrize("path", sorted((REPOSITORY / "pipelines").glob("*.yaml")), ids=str)
def test_editors_accept_the_shipped_files(editors, path):
    kind = ehrscale.Study if path.stem.startswith("study_") else ehrscale.Pipeline
    editors[kind].validate(as_an_editor_reads(path.read_text()))


@pytest.mark.parametrize("page", ["README.md", *PAGES], ids=str)
def test_the_manuals_yaml_is_valid(editors, page, monkeypatch):
    from ehrscale.pipeline.file import load_spec

    monkeypatch.chdir(REPOSITORY / "examples")
    rest = {"name": "p", "events": {"format": "synthetic"}, "cohort": {"kind": "labels"}}
    for example in map(as_an_editor_reads, examples(page, "yaml")):
        kind = ehrscale.Study if "grid" in example else ehrscale.Pipeline
        needs = rest | ({"features": {"w": {"kind": "windowed"}}} if "model" in example else {})
        whole = example if kind is ehrscale.Study else needs | example
        editors[kind].validate(whole)
        load_spec(kind, whole)


@pytest.mark.parametrize(
    "block", [{"kind": "windowed", "windws": "7d"}, {"kind": "windowed", "aggregations": "avg"}, {}]
)
def test_editors_mark_a_slip(editors, block):
    pipeline = {"name": "p", "events": {"format": "synthetic"}, "features": {"w": block}}
    assert not editors[ehrscale.Pipeline].is_valid(pipeline)
