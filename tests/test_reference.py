"""The generated pages of the manual, and the JSON Schemas."""

import re
import runpy
import sys

import pytest
import yaml
from jsonschema import Draft202012Validator

import ehrscale
import ehrscale.features
from ehrscale.features.families.aggregation import AGGREGATIONS
from ehrscale.manual.api import api_page
from ehrscale.manual.docstrings import as_markdown
from ehrscale.manual.options import json_schema, options_page
from ehrscale.pipeline.file import load_spec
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


def sections_of_options():
    """The lines of each spec's section, by the spec's name."""
    sections = {}
    for section in options_page().split("\n### ")[1:]:
        name, *lines = filter(None, section.splitlines())
        assert name not in sections
        sections[name] = lines
    return sections


@pytest.mark.parametrize(("name", "write"), [("options.md", options_page), ("api.md", api_page)])
def test_the_generated_pages_are_current(name, write):
    stored = (REPOSITORY / "docs" / name).read_text(encoding="utf-8")
    assert stored == write(), "Run `make docs`."


def test_one_command_rewrites_both_pages(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["manual"])
    with pytest.raises(SystemExit):
        runpy.run_module("ehrscale.manual", run_name="__main__")
    assert "there is no folder docs" in capsys.readouterr().err
    (tmp_path / "docs").mkdir()
    runpy.run_module("ehrscale.manual", run_name="__main__")
    assert (tmp_path / "docs/api.md").read_text(encoding="utf-8") == api_page()
    assert (tmp_path / "docs/options.md").read_text(encoding="utf-8") == options_page()


def test_the_api_page_has_every_export():
    page = api_page()
    for name in {*ehrscale.__all__, *ehrscale.features.__all__} - {"DEMO", "State", "Window"}:
        assert f"\n### {name}\n" in page or f"(options.md#{name.lower()})" in page, name
    assert all(name in page for name in ("`ehrscale.DEMO`", "`State`", "`Window`"))


def test_a_docstring_becomes_markdown():
    docstring = (
        "Do it\nwell.\n\n"
        "Args:\n    size: How big: in\n        bytes.\n    *rest: Others.\n\n"
        "Returns:\n    A thing\n    or two.\n\n"
        "Example:\n    >>> 1\n    1"
    )
    assert as_markdown(docstring, {"rest": "int"}) == [
        "Do it well.",
        "**Parameters**",
        "- `size`: How big: in bytes.\n- `*rest` (`int`): Others.",
        "**Returns:** A thing or two.",
        "**Example**",
        "```pycon\n>>> 1\n1\n```",
    ]
    assert "**Parameters**" not in as_markdown(docstring, {}, without=["Args"])


def test_every_key_has_words_of_its_own():
    for description, *lines in sections_of_options().values():
        rows = [line for line in lines if line.startswith("| `")]
        meanings = [row.split(" | ", 2)[2].removesuffix(" |") for row in rows]
        assert not [meaning for meaning in meanings if meaning in description]
    page = options_page()
    assert all(f"`{name}`" in page for name in AGGREGATIONS)


def test_every_spec_that_a_file_can_hold_has_a_section():
    sections = sections_of_options()
    for root in (ehrscale.Pipeline, ehrscale.Study):
        assert json_schema(root)["$defs"].keys() <= sections.keys()


def test_the_keys_that_every_family_has_are_listed_once():
    sections = sections_of_options()
    assert [name for name in sections if "| `max_codes` |" in str(sections[name])] == ["Family"]


@pytest.mark.parametrize("path", sorted((REPOSITORY / "pipelines").glob("*.yaml")), ids=str)
def test_editors_accept_the_shipped_files(editors, path):
    kind = ehrscale.Study if path.stem.startswith("study_") else ehrscale.Pipeline
    editors[kind].validate(as_an_editor_reads(path.read_text()))


@pytest.mark.parametrize("page", ["README.md", *PAGES], ids=str)
def test_the_manuals_yaml_is_valid(editors, page, monkeypatch):
    monkeypatch.chdir(REPOSITORY / "examples")
    rest = {"name": "p", "events": {"format": "synthetic"}, "cohort": {"kind": "labels"}}
    for example in map(as_an_editor_reads, examples(page, "yaml")):
        kind = ehrscale.Study if "grid" in example else ehrscale.Pipeline
        needs = rest | ({"features": {"w": {"kind": "windowed"}}} if "model" in example else {})
        is_whole = kind is ehrscale.Study or "features_from" in example
        whole = example if is_whole else needs | example
        editors[kind].validate(whole)
        load_spec(kind, whole)


@pytest.mark.parametrize(
    "block", [{"kind": "windowed", "windws": "7d"}, {"kind": "windowed", "aggregations": "avg"}, {}]
)
def test_editors_mark_a_slip(editors, block):
    pipeline = {"name": "p", "events": {"format": "synthetic"}, "features": {"w": block}}
    assert not editors[ehrscale.Pipeline].is_valid(pipeline)
