"""What users see while they wait, and what they need not wait for."""

import json
import subprocess
import sys
import time

import pytest

from ehrscale.cli.output import print_features
from ehrscale.cluster import progress
from ehrscale.query import wide_text
from tests.support import day, synthetic, windowed


def test_a_log_gets_a_line_now_and_then(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    log = ""
    with progress.shown_progress().step("reading events", 2) as advance:
        advance()
        deadline = time.monotonic() + 60
        while "reading events 1/2: running for" not in log:
            assert time.monotonic() < deadline
            time.sleep(0.01)
            log += capsys.readouterr().err
        advance()
    assert capsys.readouterr().err.splitlines()[-1].startswith("reading events 2/2: done in")


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("ls", {"numba", "polars", "scipy"}),
        ("describe p", {"numba", "polars", "scipy"}),
        ("query p --subjects 1", set()),
    ],
)
def test_a_read_only_command_does_not_import_the_engine(project, command, unwanted):
    project.run_spec(synthetic(50))
    arguments = "-X", "importtime", "-m", "ehrscale", *command.split(), "--store", project.store.url
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"dask", "ehrscale.features", "ehrscale.stages", *unwanted}


@pytest.mark.parametrize("subjects", [["=1", "b"], ["b"]])
@pytest.mark.parametrize("start", [None, day(9)])
def test_very_wide_rows_are_exported_as_others_are(project, monkeypatch, capfd, subjects, start):
    project.events(
        ("=1", day(1), 'a,"é', 1e-9), ("=1", day(1), "K", 0.1), ("b", day(1), "K\x1b", 3e20)
    )
    project.labels(("=1", day(2)), ("b", day(2)))
    stored = project.run(windowed("all", ["count", "mean"])).features
    selection = stored.select(subjects=subjects, start=start)
    exports = []
    for fewest in (100, 1):
        monkeypatch.setattr(wide_text, "_VERY_MANY_COLUMNS", fewest)
        print_features(selection, long=False, as_json=False)
        piped = [capfd.readouterr().out]
        print_features(selection, long=False, as_json=True)
        piped.append(json.loads(capfd.readouterr().out))
        counts = [selection.write(project.folder / name) for name in ("out.csv", "out.json")]
        as_json = json.loads((project.folder / "out.json").read_text())
        exports.append((counts, (project.folder / "out.csv").read_text(), as_json, piped))
    assert exports[0] == exports[1]
