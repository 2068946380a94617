"""What the commands print: to a pipe, to a terminal, and when there is nothing to show."""

import json
import logging
import subprocess
import sys

import polars as pl
import pytest
from typer.testing import CliRunner

from ehrscale.cli import app
from ehrscale.cli.logs import show_logs
from ehrscale.core.errors import SpecError
from tests.support import Project, day, windowed


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A model `p`, its fit `applied`, a study `s`, and `raw`, which has only events of 25 codes."""
    project = Project(tmp_path_factory.mktemp("output"))
    project.events(*[(s, day(1), f"C{c:02}", s % 2) for s in range(60) for c in range(25)])
    project.labels(*[(s, day(2), "train" if s < 40 else "test", s % 2 == 1) for s in range(60)])
    pipeline = project.pipeline(windowed("all", "last"), model={"kind": "naive_bayes"})
    project.run_spec(pipeline)
    project.run_spec(pipeline | {"name": "raw"}, until="events")
    project.run_spec(
        {"name": "applied", "fitted": "p"} | {key: pipeline[key] for key in ("events", "cohort")}
    )
    study = project.write("study.yaml", json.dumps({"name": "s", "pipeline": pipeline, "folds": 2}))
    project.compared = invoke("compare", study, "--store", project.store.url).stdout
    return project


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def cli(project):
    return lambda *arguments: invoke(*arguments, "--store", project.store.url)


def test_an_empty_list_is_explained_on_standard_error(cli):
    for arguments, words in (["ls", "--subject", 999], "no such versions"), (["jobs"], "no jobs"):
        result = cli(*arguments)
        assert (result.stdout, words in result.stderr) == ("", True)


def test_the_list_shows_a_models_first_metric_and_marks_a_study(cli):
    endings = {line.split()[0]: line.split()[-1] for line in cli("ls").stdout.splitlines()}
    assert (endings["p@1"], endings["s@1"], endings["raw@1"]) == ("1.000", "study", "-")


def test_a_study_is_printed_and_described(cli, project):
    assert "2 stratified folds" in project.compared
    described = json.loads(cli("describe", "s", "--json").stdout)
    assert described["study"] == json.loads(json.dumps(project.store.study("s").summary()))


def test_a_long_profile_is_cut_short_but_whole_in_json(cli):
    assert "and 5 more, which --json lists" in cli("describe", "raw").stdout
    assert len(json.loads(cli("describe", "raw", "--json").stdout)["profile"]) == 25


def test_the_lineage_names_an_applied_fit(cli):
    assert "fitted by p@1" in cli("describe", "applied").stdout


def test_columns_are_written_to_a_file_but_never_over_a_source(cli, project):
    cli("describe", "p", "--output", project.folder / "columns.csv")
    assert len(pl.read_csv(project.folder / "columns.csv")) == 25
    with pytest.raises(SpecError, match="would replace a source file"):
        cli("describe", "p", "--output", project.labels_path)


@pytest.mark.parametrize(
    ("selection", "rows", "note"),
    [
        ([], 40, "This is the start of 60 or more rows"),
        (["--features", "w/C00/*", "--subjects", "3,4"], 2, ""),
    ],
)
def test_a_terminal_gets_a_preview(project, capsys, monkeypatch, selection, rows, note):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("POLARS_TABLE_WIDTH", "400")
    app(["query", "p", *selection, "--store", project.store.url], standalone_mode=False)
    out, err = capsys.readouterr()
    assert (out.count("2024-01-02"), err[:36]) == (rows, note)


@pytest.mark.slow
def test_a_reader_that_has_seen_enough_causes_no_traceback(project):
    command = [sys.executable, "-m", "ehrscale", "query", "p", "--long"]
    with subprocess.Popen(
        [*command, "--store", project.store.url], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_predict_loads_its_plugins(cli, project):
    plugin = project.write("broken.py", "import an_absent_library")
    with pytest.raises(SpecError, match="an_absent_library"):
        cli("predict", "p", "--plugin", plugin)


def test_init_prints_its_draft(project):
    table = project.write("labs.csv", "patient_id,time,code,value\n1,2024-01-01 10:00,K,4.5\n")
    assert "format: table" in invoke("init", table).stdout


def test_a_certificate_needs_a_real_host_name(tmp_path):
    with pytest.raises(SpecError, match="'two words' is neither a host name"):
        invoke("certificates", tmp_path / "tls", "--host", "two words")
    assert not list(tmp_path.glob("tls/*"))


def test_a_malformed_log_message_does_not_stop_the_command(capsys):
    show_logs(verbose=False)
    record = logging.LogRecord("ehrscale", logging.WARNING, "", 0, "%d", ("text",), None)
    (handler,) = [h for h in logging.getLogger().handlers if "ehrscale" in type(h).__module__]
    handler.handle(record)
    assert "Logging error" in capsys.readouterr().err
