"""Real schedulers and workers on loopback, as processes that a test may kill."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from distributed import Client

QUIET = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)
    return result


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class ProcessCluster:
    def __init__(self, folder, workers):
        self.folder, self.file = folder, folder / "scheduler.json"
        self._count, self._workers = 0, {}
        self.scheduler = self._start("scheduler", "--port", "0")
        until(self.file.exists)
        self.client = Client(scheduler_file=self.file, set_as_default=False)
        self.add_workers(workers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        for process in (*self._workers.values(), self.scheduler):
            kill(process)

    def add_workers(self, count, wait=True, **environment):
        names = [f"w{self._count + i}" for i in range(count)]
        self._count += count
        for name in names:
            options = "--nthreads", "1", "--no-nanny", "--name", name
            self._workers[name] = self._start("worker", *options, **environment)
        if wait:
            until(lambda: set(names) <= set(self.names().values()))
        return [address for address, name in self.names().items() if name in names]

    def names(self):
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        return {address: worker["name"] for address, worker in workers.items()}

    def running(self, prefix):
        """The workers that have a task of this name."""
        tasks = self.client.processing().items()
        return [worker for worker, keys in tasks if any(prefix in str(key) for key in keys)]

    def kill_worker(self, address):
        kill(self._workers.pop(self.names()[address]))

    def _start(self, role, *options, **environment):
        command = [sys.executable, "-m", "distributed.cli.dask_" + role, *QUIET, *options]
        with open(self.folder / "cluster.log", "ab") as log:
            return subprocess.Popen(
                [*command, "--scheduler-file", self.file],
                env=os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self.folder)} | environment,
                cwd=self.folder,
                stderr=log,
                start_new_session=True,
            )
