"""The Python examples of the manual and of docstrings run, on a small demo."""

import doctest
import importlib
import re

import polars as pl
import pytest

import ehrscale
from tests.store.nights import OUTCOME, Hospital
from tests.support import REPOSITORY, examples

PAGES = sorted(
    f"docs/{path.name}" for path in (REPOSITORY / "docs").glob("*.md") if examples(path, "python")
)
MODULES_WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts)
    for path in (REPOSITORY / "ehrscale").rglob("*.py")
    if re.search(r"^ +>>> ", path.read_text(encoding="utf-8"), re.M)
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    options = {"store": folder / "ehrscale-store", "overrides": {"events.subjects": 800}}
    ehrscale.run(REPOSITORY / "pipelines/demo.yaml", progress=False, **options)
    return folder


def run_examples(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("EHRSCALE_STORE", raising=False)
    names = {}
    for example in examples(page, "python"):
        exec(example, names)
    return names


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, folder, monkeypatch):
    assert len(run_examples(page, folder, monkeypatch)) > 1


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_the_examples_in_docstrings_are_true(module, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("EHRSCALE_STORE", raising=False)
    assumed = {"ehrscale": ehrscale, "pl": pl}
    results = doctest.testmod(importlib.import_module(module), extraglobs=assumed, verbose=False)
    assert results.attempted
    assert not results.failed


def test_polars_alone_reads_the_same_features(folder, monkeypatch):
    names = run_examples("docs/format.md", folder, monkeypatch)
    assert "ehrscale" not in names
    expected = ehrscale.Store().features("demo").to_polars(long=True)
    assert names["features"].sort(expected.columns).equals(expected.sort(expected.columns))


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in (REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)


def test_polars_alone_reads_a_version_with_deltas_and_layers(project, monkeypatch):
    hospital = Hospital(project, cohort=OUTCOME)
    for _ in range(3):
        hospital.night()
        result = hospital.run(name="demo")
    assert result.manifest.cohort.deltas
    (snippet,) = examples("docs/format.md", "python")
    monkeypatch.chdir(project.folder)
    names = {}
    exec(snippet.replace("ehrscale-store", "store").replace("1.json", "3.json"), names)
    expected = result.features.to_polars(long=True)
    assert names["features"].sort(expected.columns).equals(expected.sort(expected.columns))
