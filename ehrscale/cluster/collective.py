"""XGBoost's distributed training: one member per worker, each fed from its own partitions."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from distributed import Client, Future, KilledWorker, Worker, get_worker, secede
from distributed.comm import get_address_host
from distributed.system import MEMORY_LIMIT
from distributed.worker import thread_state

from ehrscale.cluster.base import Member, Result
from ehrscale.models.spec import Resources

# A tracker has to outlive the call that starts it.
_trackers: dict[str, Any] = {}


class BrokenTeamError(Exception):
    """A member was lost, and with it the work of all."""


class Team:
    def __init__(self, client: Client, workers: list[str], futures: list[Future[Any]]) -> None:
        self.futures = futures
        self._client, self._workers = client, workers
        self._checked = time.monotonic()

    def check(self) -> None:
        """A task that is tied to a lost worker would wait for it for ever."""
        if time.monotonic() - self._checked > 1:
            self._checked = time.monotonic()
            if lost := set(self._workers) - set(self._client.nthreads()):
                raise BrokenTeamError(f"the worker {min(lost)} was lost")


@contextmanager
def start(client: Client, member: Member[Result], partitions: int) -> Iterator[Team]:
    # Workers that share a process gain nothing from a collective, which opens ports.
    found = sorted(client.run(_describe, on_error="ignore").items())
    by_process = {process: (address, memory) for address, (process, memory) in found}
    chosen = dict(sorted(by_process.values())[:partitions])
    workers, job, meeting = list(chosen), uuid.uuid4().hex, None
    if not workers:
        raise BrokenTeamError("no worker answered")
    if len(workers) > 1:
        started = client.run(
            _start_tracker, job, len(workers), workers=workers[:1], on_error="return"
        )
        if not isinstance(meeting := started.get(workers[0]), dict):
            raise BrokenTeamError(f"the tracker on {workers[0]} did not start: {meeting}")
    # Members must agree on whether to train from disk, so all plan for the smallest memory.
    memory = min(chosen.values())
    futures = [
        client.submit(
            _take_part,
            member,
            range(rank, partitions, len(workers)),
            memory,
            meeting,
            key=f"training-{job}-{rank}",
            workers=[address],
        )
        for rank, address in enumerate(workers)
    ]
    try:
        yield Team(client, workers, futures)
    except KilledWorker as error:
        raise BrokenTeamError(f"the worker {error.last_worker.address} died") from None
    finally:
        if meeting and client.status == "running":
            with suppress(OSError):
                client.run(_stop_tracker, job, on_error="ignore")


def _describe(dask_worker: Worker) -> tuple[tuple[str, int], int]:
    process = get_address_host(dask_worker.address), os.getpid()
    return process, dask_worker.memory_manager.memory_limit or MEMORY_LIMIT


def _start_tracker(job: str, members: int, dask_worker: Worker) -> dict[str, Any]:
    from xgboost.tracker import RabitTracker

    host = get_address_host(dask_worker.address)
    tracker = _trackers[job] = RabitTracker(members, host_ip=host, sortby="task")
    tracker.start()
    return dict(tracker.worker_args())


def _stop_tracker(job: str) -> None:
    from xgboost.core import XGBoostError

    # Freeing waits for members that may never report, which a worker's event loop must not.
    def free(tracker: Any) -> None:
        with suppress(XGBoostError):
            tracker.free()

    if job in _trackers:
        threading.Thread(target=free, args=[_trackers.pop(job)], daemon=True).start()


def _take_part(
    member: Member[Result], partitions: range, memory: int, meeting: dict[str, Any] | None
) -> Result:
    from xgboost.collective import CommunicatorContext
    from xgboost.core import XGBoostError

    worker, key = get_worker(), thread_state.key
    # Members wait for each other. Holding a task slot meanwhile could deadlock two jobs.
    secede()

    def stop_if_cancelled() -> None:
        """Dask cannot stop a running task."""
        if worker.state.tasks[key].state == "cancelled":
            raise BrokenTeamError("it was cancelled")

    resources = Resources(worker.state.nthreads, memory, worker.local_directory)
    rank = f"{partitions.start:06}"
    try:
        with CommunicatorContext(**meeting, dmlc_task_id=rank) if meeting else nullcontext():
            return member(partitions, resources, stop_if_cancelled)
    except XGBoostError as error:
        if not meeting:
            raise
        cause = " ".join(str(error).partition("Stack trace")[0].split())[:400]
        raise BrokenTeamError(f"XGBoost failed on {worker.address}: {cause}") from None
