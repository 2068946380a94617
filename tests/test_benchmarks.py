"""Every benchmark script runs to its end at a tiny size, with its own checks, and with no peers."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
LIBRARIES = {"common", "environments", "shapes", "timed_jobs", "watch", "mine_file"}
# Each command, and a piece of what it prints last.
COMMANDS = {
    "all.py --list": "windowed.py polars",
    "autoencoder.py epoch 300": "an epoch",
    "cohort.py --subjects 500": "from stored",
    "ingest.py csv --rows 20000 --repeats 1": "times as long",
    "ingest.py meds --subjects 200 --repeats 1": "rows in",
    "lookup.py --subjects 100": "rows looked up",
    "nightly.py nights --subjects 2000 --nights 1": "equal_cells",
    "patterns.py mining {physionet2012}": "support 0.06",
    "scale.py --subjects 500": "nanoseconds_per_event",
    "shapelets.py {physionet2012}": "equal histograms",
    "skew.py hourly --shrink 1000": "workers_lost",
    "stay_length.py --hours 10 20 --subjects 20 --only median": "times",
    "store.py --subjects 100": "median_seconds",
    "study.py {demo} --set events.subjects=300 --set model.rounds=2": "It adds",
    "timings.py timings --sizes 1000 --only family:?trend,?icu": "family: trend, icu",
    "training.py --subjects 500": "times_as_long",
    "trends.py {physionet2012} 5": "better in",
    "waits.py files {physionet2019} --repeats 1": "the bare loop",
    "weights.py forest --trees 2": "times as fast",
    "weights.py weighting --subjects 200": "equal cells",
    "windowed.py polars --subjects 200 --shard-subjects 100 --repeats 1": "equal_cells",
}


def first_members(archive, count):
    with zipfile.ZipFile(archive) as packed:
        names = sorted(name for name in packed.namelist() if not name.endswith("/"))[:count]
        return {name: packed.read(name) for name in names}


def small_physionet2012(source, folder):
    members = first_members(source / "set-a.zip", 200)
    with zipfile.ZipFile(folder / "set-a.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    outcomes = (source / "Outcomes-a.txt").read_text().splitlines(keepends=True)
    (folder / "Outcomes-a.txt").write_text("".join(outcomes[: len(members) + 1]))


def small_physionet2019(source, folder):
    for name, content in first_members(source / "training_setA.zip", 20).items():
        (folder / Path(name).name).write_bytes(content)


def test_every_script_has_a_command():
    scripts = {path.stem for path in BENCHMARKS.glob("*.py")} - LIBRARIES
    assert scripts == {command.partition(".py")[0] for command in COMMANDS}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_script_runs_at_a_tiny_size(command, tmp_path, open_data):
    places = {"demo": BENCHMARKS.parent / "ehrscale/demo.yaml"}
    for name, shrink in (
        ("physionet2012", small_physionet2012),
        ("physionet2019", small_physionet2019),
    ):
        if name in command:
            places[name] = tmp_path / name
            places[name].mkdir()
            shrink(open_data(name), places[name])
    script, *arguments = (word.format(**places) for word in command.split())
    done = subprocess.run(
        [sys.executable, BENCHMARKS / script, *arguments],
        cwd=tmp_path,
        env=os.environ | {"BENCHMARK_PEERS": "none"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert COMMANDS[command] in done.stdout
