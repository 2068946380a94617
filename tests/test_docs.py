"""The manual's Python examples run, on a small demo."""

import re

import pytest

import ehrscale
from tests.support import REPOSITORY, examples

PAGES = sorted(
    f"docs/{path.name}" for path in (REPOSITORY / "docs").glob("*.md") if examples(path, "python")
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


def test_polars_alone_reads_the_same_features(folder, monkeypatch):
    names = run_examples("docs/format.md", folder, monkeypatch)
    assert "ehrscale" not in names
    expected = ehrscale.Store().features("demo").to_polars(long=True)
    assert names["features"].sort(expected.columns).equals(expected.sort(expected.columns))


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    for page in (REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
