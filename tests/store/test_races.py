import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ehrscale.core.errors import StoreError
from ehrscale.stages import features
from ehrscale.store.backend import Backend
from ehrscale.store.manifest import PipelineContents
from tests.support import day, windowed

WRITER = """
import sys
from ehrscale import run
print("ready", flush=True)
sys.stdin.readline()
overrides = {"features.w.windows": sys.argv[3]}
print(run(sys.argv[1], store=sys.argv[2], overrides=overrides, progress=False).version)
"""


def daily(project):
    project.events(*[(i, day(at), "A") for i in range(8) for at in range(1, 21)])
    project.labels(*[(i, day(20)) for i in range(8)])


@pytest.mark.slow
def test_eight_processes_lose_no_commit(anywhere):
    daily(anywhere)
    path = anywhere.save(anywhere.pipeline(partitions=2))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = {
        days: subprocess.Popen(
            [sys.executable, "-c", WRITER, path, anywhere.store.url, f"{days}d"], **pipes
        )
        for days in range(1, 9)
    }
    for writer in writers.values():
        writer.stdout.readline()
    for writer in writers.values():
        print(file=writer.stdin, flush=True)
    versions = {days: int(writer.communicate()[0]) for days, writer in writers.items()}
    assert sorted(versions.values()) == list(range(1, 9))
    anywhere.store.gc()
    for days, version in versions.items():
        assert anywhere.store.features("p", version).to_numpy().tolist() == [[days]] * 8


def test_eight_writers_that_publish_at_one_instant(anywhere):
    daily(anywhere)
    manifest = anywhere.run().manifest
    versions, line = Backend(anywhere.store.url).versions, threading.Barrier(8)

    def publish(writer):
        numbers = {}
        for turn in range(4):
            contents = PipelineContents(spec={"by": [writer, turn]}, events=manifest.events)
            line.wait()
            numbers[versions.publish("q", contents)[0].version] = [writer, turn]
        return numbers

    with ThreadPoolExecutor(8) as pool:
        claimed = [claim for claims in pool.map(publish, range(8)) for claim in claims.items()]
    stored = [(manifest.version, manifest.spec["by"]) for manifest in versions.history("q")]
    assert sorted(claimed) == sorted(stored)
    assert len(stored) == 32


@pytest.mark.slow
def test_gc_racing_a_resumed_run_breaks_nothing(anywhere, monkeypatch):
    daily(anywhere)
    finished = threading.Event()

    def collect():
        collections = 0
        while not finished.is_set():
            with suppress(StoreError):
                anywhere.store.gc()
                collections += 1
        return collections

    def die(*_):
        raise KeyboardInterrupt

    for days in range(1, 6):
        with monkeypatch.context() as patch:
            patch.setattr(features, "_choose_columns_and_record", die)
            with pytest.raises(KeyboardInterrupt):
                anywhere.run(windowed(f"{days}d"), partitions=4)
        finished.clear()
        with ThreadPoolExecutor(1) as pool:
            collector = pool.submit(collect)
            finished.wait(0.004 * (days - 1) ** 2)
            try:
                result = anywhere.run(windowed(f"{days}d"), partitions=4)
            finally:
                finished.set()
            collector.result()
        assert result.features.to_numpy().tolist() == [[days]] * 8
        assert anywhere.store.verify().faults == []


def test_a_run_whose_parts_were_collected_while_it_slept_publishes_nothing(project, monkeypatch):
    daily(project)
    describe = features._choose_columns_and_record

    def after_a_long_sleep(*arguments):
        records = describe(*arguments)
        for lease in (project.folder / "store/leases").iterdir():
            lease.unlink()
        project.store.gc()
        return records

    with monkeypatch.context() as patch:
        patch.setattr(features, "_choose_columns_and_record", after_a_long_sleep)
        with pytest.raises(StoreError, match="before it could publish"):
            project.run()
    assert project.store.ls() == []
    assert project.run().features.to_numpy().tolist() == [[20]] * 8
