"""The commands' lesser options, called in this process."""

import json

import pytest
from typer.testing import CliRunner

from ehrscale.cli import app
from ehrscale.core.errors import SpecError, StoreError
from tests.support import Project, day, windowed


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Two versions, between which every value has risen by 100."""
    project = Project(tmp_path_factory.mktemp("commands"))
    project.labels(*[(subject, day(5), "train", subject % 2 == 0) for subject in range(60)])
    for rise in (0, 100):
        project.events(*[(subject, day(1), "K", subject + rise) for subject in range(60)])
        project.run(windowed("all", "last"))
    return project


def output_of(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def cli(project):
    return lambda *arguments: output_of(*arguments, "--store", project.store.url)


def test_listing_and_describing(cli):
    assert [version["version"] for version in json.loads(cli("ls", "--json"))] == [1, 2]
    (table,) = json.loads(cli("describe", "p", "--tables", "--json"))
    assert table["stored"] == 60
    assert json.loads(cli("describe", "p", "--set-aside", "--json")) == []
    assert json.loads(cli("jobs", "--json")) == []


def test_drift(cli):
    assert "mean 29.5 -> 129.5" in cli("diff", "p@1", "p@2")
    assert json.loads(cli("diff", "p@1", "p@2", "--json"))["drift"][0]["name"] == "w/K/all/last"


def test_a_tag_can_be_removed_once(cli):
    cli("tag", "p@1", "best")
    assert "Removed the tag" in cli("tag", "p", "best", "--delete")
    with pytest.raises(StoreError, match="no tag 'best'"):
        cli("tag", "p", "best", "--delete")


def test_export(cli, project):
    cli("export", "p", "--meds", project.folder / "meds")
    exported = {"name": "again", "events": {"format": "meds", "path": str(project.folder / "meds")}}
    assert Project(project.folder / "other").run_spec(exported).manifest.events.rows == 60


def test_what_needs_no_store():
    assert "format: synthetic" in output_of("demo", "--show")
    assert output_of("schema", "--markdown").startswith("# Options")
    assert "grid" in json.loads(output_of("schema", "--study"))["$defs"]["Study"]["properties"]


@pytest.mark.parametrize(
    "arguments",
    [
        ("describe", "p", "--columns", "--codes"),
        ("query", "p", "7"),
        ("query", "p", "--long", "--sparse", "folder"),
        ("query", "p", "--at", "keys.csv", "--output", "keys.csv"),
    ],
)
def test_options_that_clash(cli, arguments):
    with pytest.raises(SpecError, match="--"):
        cli(*arguments)
