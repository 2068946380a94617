"""A local cluster of separate processes, and a record of what any cluster's processes use."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
from distributed import Client

from ehrscale.cluster.connection import connect

# Workers on other machines cannot import this file.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


@contextmanager
def local_cluster(workers: int, memory: str) -> Iterator[Client]:
    with cluster_processes(workers, memory, sys.executable) as file, connect(file, None) as client:
        yield client


@contextmanager
def cluster_processes(workers: int, memory: str, python: object) -> Iterator[Path]:
    """Single-threaded workers on loopback, which are killed if they pass their memory limit."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "scheduler.json")
        common = ["--host", "127.0.0.1", "--scheduler-file", file, "--no-dashboard"]
        common += ["--dashboard-address", "127.0.0.1:0"]
        roles = [
            ["scheduler", "--port", 0],
            ["worker", "--nworkers", workers, "--nthreads", 1, "--memory-limit", memory],
        ]
        settings = {"POLARS_MAX_THREADS": "1", "DASK_LOGGING__DISTRIBUTED": "error"}
        processes = [
            subprocess.Popen(
                list(map(str, [python, "-P", "-m", "dask", *role, *common])),
                env=os.environ | settings,
            )
            for role in roles
        ]
        try:
            while not file.exists():
                time.sleep(0.1)
            with connect(file, None) as client:
                client.wait_for_workers(workers)
            yield file
        finally:
            for process in reversed(processes):
                process.terminate()
                process.wait()


def usage() -> dict[str, float]:
    """This process's CPU time, and its peak memory since the last call, sampled every 20 ms."""
    process, name = psutil.Process(), "peak-memory"
    sampler: Any = next((t for t in threading.enumerate() if t.name == name), None)
    if sampler is None:

        def sample() -> None:
            while True:
                sampler.peak = max(sampler.peak, process.memory_info().rss)
                time.sleep(0.02)

        sampler = threading.Thread(target=sample, name=name, daemon=True)
        sampler.peak = process.memory_info().rss
        sampler.start()
    peak, sampler.peak = sampler.peak, process.memory_info().rss
    return {"peak": peak, "cpu": sum(process.cpu_times()[:2])}


def _of_worker(dask_worker: Any) -> dict[str, float]:
    sent, tasks = dask_worker.transfer_outgoing_bytes_total, dask_worker.state.executed_count
    return usage() | {"sent": sent, "tasks": tasks}


@contextmanager
def watched(client: Client) -> Iterator[dict[str, Any]]:
    """Fills the dict that it yields when the block ends."""

    def look() -> tuple[Any, ...]:
        return time.perf_counter(), client.run(_of_worker), client.run_on_scheduler(usage), usage()

    figures: dict[str, Any] = {}
    began, workers_before, scheduler_before, _ = look()
    yield figures
    ended, workers, scheduler, own = look()

    def growth(name: str) -> float:
        return sum(now[name] - workers_before.get(a, {name: 0})[name] for a, now in workers.items())

    figures |= {
        "seconds": round(ended - began, 1),
        "worker_peak_gb": round(max(worker["peak"] for worker in workers.values()) / 1e9, 2),
        "client_peak_gb": round(own["peak"] / 1e9, 2),
        "scheduler_peak_gb": round(scheduler["peak"] / 1e9, 2),
        "scheduler_cpu_seconds": round(scheduler["cpu"] - scheduler_before["cpu"], 1),
        "tasks": growth("tasks"),
        "mb_between_workers": round(growth("sent") / 1e6, 1),
        "workers_lost": len(workers_before.keys() - workers.keys()),
    }
