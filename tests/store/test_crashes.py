"""`kill -9` at seeded random moments. EHRSCALE_KILLS sets how many for each stage."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import polars as pl
import pytest

from ehrscale.store.records import content_of
from tests.support import Project, cells_of, synthetic

KILLS = int(os.environ.get("EHRSCALE_KILLS", 2))
# Announces a stage as it begins and as the work after it would, and then lingers.
VICTIM = """
import sys, time, xgboost, ehrscale
from ehrscale.api import store as store_module
from ehrscale.pipeline import run

stage, pipeline, url = sys.argv[1:]
module = store_module if stage == "collect_garbage" else run
real = getattr(module, stage)

def announced(*arguments, **options):
    print("begun", flush=True)
    result = real(*arguments, **options)
    if stage != "train":
        print("done", flush=True)
    return result

setattr(module, stage, announced)
if stage == "collect_garbage":
    ehrscale.Store(url).gc()
else:
    ehrscale.run(pipeline, store=url, progress=False)
print("done", flush=True)
time.sleep(60)
"""


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """A store with version 1 and some garbage, and a source that has grown since."""
    project = Project(tmp_path_factory.mktemp("crashes"))
    generated = project.run_spec(synthetic(900, name="garbage", partitions=16))
    events = project.stored_events(generated).sample(fraction=1, shuffle=True, seed=0)
    project.write("labels.parquet", generated.features.rows().rename({"label": "boolean_value"}))
    model = {"kind": "xgboost", "rounds": 20}
    pipeline = project.pipeline(features=synthetic()["features"], model=model, partitions=8)
    pipeline["events"]["repeated_rows"] = "keep"
    project.pipeline_path = project.save(pipeline)
    for number, shard in enumerate(events.iter_slices(len(events) // 5)):
        project.write(f"events/{number}.parquet", shard)
        if number == 1:
            project.first = project.run_spec(project.pipeline_path)
    project.first_cells = cells_of(project.first.features)
    project.store.drop("garbage@1")
    clean = Project(project.folder / "clean")
    project.expected = outcome(clean.store, clean.run_spec(project.pipeline_path).version)
    return project


def start(scene, stage, folder):
    shutil.rmtree(folder / "store", ignore_errors=True)
    shutil.copytree(scene.folder / "store", folder / "store")
    arguments = [sys.executable, "-c", VICTIM, stage, scene.pipeline_path, folder / "store"]
    victim = subprocess.Popen(arguments, stdout=subprocess.PIPE, bufsize=0)
    assert victim.stdout.readline() == b"begun\n"
    return victim


def outcome(store, version):
    """A store that has grown has other files than a clean one, and the same values."""
    events = pl.concat(store.events("p", version).batches()).rows()
    return (
        events,
        cells_of(store.features("p", version)),
        content_of(store.manifest("p", version).model),
    )


@pytest.mark.parametrize("stage", ["ingest", "materialise", "train", "collect_garbage"])
@pytest.mark.slow
def test_a_kill_harms_nothing(scene, project, stage):
    with start(scene, stage, project.folder) as victim:
        began = time.perf_counter()
        victim.stdout.readline()
        duration = time.perf_counter() - began
        victim.kill()
    draw, kills = random.Random(stage), 0
    for attempt in itertools.count():
        assert attempt < 10 * KILLS + 10, "The kills keep missing the stage."
        with start(scene, stage, project.folder) as victim:
            time.sleep(draw.uniform(0, duration))
            victim.send_signal(signal.SIGKILL)
            in_time = b"done" not in victim.stdout.read()
        store = project.store
        assert store.manifest("p@1") == scene.first.manifest
        assert cells_of(store.features("p@1")) == scene.first_cells
        assert store.verify().faults == []
        assert all(
            outcome(store, later["version"]) == scene.expected for later in store.ls("p")[1:]
        )
        rerun = project.run_spec(scene.pipeline_path)
        assert (rerun.version, outcome(store, 2)) == (2, scene.expected)
        store.gc()
        assert store.verify().faults == []
        if in_time:
            kills += 1
        else:
            duration *= 0.9
        if kills == KILLS:
            break
