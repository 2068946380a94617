import io
import json
import shlex
import socket
import subprocess
import sys

import polars as pl
import pytest

from tests.support import REPOSITORY, Project, examples


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("cli"))
    project.ran = project.cli("demo", "--set", "events.subjects=1500")
    return project


def test_run_shows_progress_and_a_summary(demo):
    assert demo.ran.returncode == 0, demo.ran.stderr
    assert "computing features" in demo.ran.stderr
    headings = [line[:10].strip() for line in demo.ran.stdout.splitlines() if line[0] != " "]
    expected = ["version", "events", "cohort", "features", "model", "held out", "alone", "seconds"]
    assert headings == expected
    assert "synthetic rows" in demo.ran.stdout


def test_query(demo):
    wide = demo.cli("query", "demo@1", "--subjects", "3,5", 8, "--features", "who/*").stdout
    expected = demo.store.features("demo").select(subjects=[3, 5, 8], features="who/*").to_polars()
    assert pl.read_csv(io.StringIO(wide), schema=expected.schema).equals(expected)
    long = demo.cli("query", "demo", "--subjects", 3, "--features", "who/age", "--long", "--json")
    (cell,) = json.loads(long.stdout)
    assert (cell["feature"], cell["value"]) == ("who/age", pytest.approx(expected["who/age"][0]))


def test_predict(demo):
    demo.cli("predict", "demo", "--split", "held_out", "--output", "out.parquet")
    expected = demo.store.model("demo").predict(split="held_out")
    assert pl.read_parquet(demo.folder / "out.parquet").equals(expected)


def test_ls_and_describe(demo):
    assert demo.cli("ls").stdout.splitlines()[1].startswith("demo@1 ")
    assert "subjects: 1500" in demo.cli("describe", "demo").stdout
    assert json.loads(demo.cli("describe", "demo", "--json").stdout)["cohort"]["rows"] == 1500
    assert demo.cli("describe", "demo", "--columns").stdout.startswith("name,block,code,")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.yaml"], "Cannot read the pipeline"),
        (["query", "dmeo"], "Did you mean 'demo'"),
        (["predict", "demo@9"], "demo@9"),
    ],
)
def test_a_mistake_exits_2_with_one_message(demo, arguments, message):
    done = demo.cli(*arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_an_absent_scheduler_is_named(demo):
    with socket.socket() as unused_port:
        unused_port.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_port.getsockname()[1]}"
        done = demo.cli("run", REPOSITORY / "pipelines/demo.yaml", "--scheduler", address)
    assert done.returncode == 2
    assert f"Cannot reach a Dask scheduler at {address}" in done.stderr


# The real program, with one more command, which logs as a module of ehrscale and as Dask would.
LOGGING_PROGRAM = """
import logging
from ehrscale.cli import app, main

@app.command()
def log():
    import distributed

    logger = logging.getLogger("ehrscale.stages.example")
    logger.debug("a detail")
    logger.info("reading %s", "a\\x1b[2Jb")
    logger.warning("%d codes are new", 3)
    logging.getLogger("distributed.worker").error("a traceback")
    logging.getLogger("asyncio").error("a traceback")

main()
"""
INFO = r"info: reading a\x1b[2Jb"
WARNING = "warning: 3 codes are new"


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], [WARNING]), (["-v"], [INFO, WARNING]), (["--verbose"], [INFO, WARNING])],
)
def test_only_ehrscales_logs_are_shown_and_info_only_when_asked(options, expected):
    command = [sys.executable, "-c", LOGGING_PROGRAM, *options, "log"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.splitlines() == expected
    assert done.stdout == ""


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ehrscale", "run", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "polars", "pyarrow", "numba", "dask", "scipy", "fsspec"}


def test_the_readmes_commands_run(demo):
    lines = examples("README.md", "sh")[0].splitlines()
    demo_line = next(number for number, line in enumerate(lines) if "ehrscale demo" in line)
    for line in lines[demo_line + 1 :]:
        done = demo.cli(*shlex.split(line, comments=True)[1:])
        assert done.returncode == 0, done.stderr
    assert "AUROC" in (demo.folder / "report.html").read_text()
