"""XGBoost's distributed training: one member per worker, each fed from its own partitions.

The members find each other through a tracker, which runs on the first of their workers.
"""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future, KilledWorker, Worker, get_worker, secede
from distributed.comm import get_address_host
from distributed.worker import thread_state
lazy from xgboost.collective import CommunicatorContext
lazy from xgboost.core import XGBoostError
lazy from xgboost.tracker import RabitTracker

from ehrscale.cluster.base import Member, memory_of
from ehrscale.core.limits import cpu_limit
from ehrscale.models.training import Resources

_SECONDS_BETWEEN_CHECKS = 1
# The trackers of this worker, by job. A tracker has to outlive the call that starts it.
_trackers: dict[str, Any] = {}


class BrokenCollectiveError(Exception):
    """A member was lost, and with it the work of all. The text completes "because ..."."""


class Collective:
    """The running members of one training job.

    Attributes:
        futures: Each member's model, by rank.
    """

    def __init__(self, client: Client, workers: list[str], futures: list[Future[Any]]) -> None:
        self.futures = futures
        self._client = client
        self._workers = workers
        self._checked_at = time.monotonic()

    def check_workers(self) -> None:
        """Notice a lost worker. A task that is tied to one would otherwise wait for ever.

        It may be called often, since it asks the scheduler at most once a second.

        Raises:
            BrokenCollectiveError: If a member's worker has left the cluster.
        """
        if time.monotonic() - self._checked_at <= _SECONDS_BETWEEN_CHECKS:
            return
        self._checked_at = time.monotonic()
        lost = set(self._workers) - set(self._client.nthreads())
        if lost:
            raise BrokenCollectiveError(f"the worker {min(lost)} was lost")


@contextmanager
def start[ResultT](
    client: Client, member: Member[ResultT], partitions: int
) -> Iterator[Collective]:
    """Start a member in each worker process, and stop their tracker when the block ends.

    Args:
        client: The connection to the scheduler.
        member: What each member runs.
        partitions: How many there are to share out, which also limits the number of members.

    Yields:
        The members, for the caller to wait for.

    Raises:
        BrokenCollectiveError: If they cannot start, or a member's worker dies.
    """
    memory_by_worker = _choose_workers(client, most=partitions)
    workers = list(memory_by_worker)
    job = uuid.uuid4().hex
    tracker_args = _start_tracker_for(client, job, workers) if len(workers) > 1 else None
    # Members must agree on whether to train from disk, so all plan for the smallest memory.
    memory = min(memory_by_worker.values())
    futures = [
        client.submit(
            _run_member,
            member,
            range(rank, partitions, len(workers)),
            memory,
            tracker_args,
            key=f"training-{job}-{rank}",
            workers=[address],
        )
        for rank, address in enumerate(workers)
    ]
    try:
        yield Collective(client, workers, futures)
    except KilledWorker as error:
        raise BrokenCollectiveError(f"the worker {error.last_worker.address} died") from None
    finally:
        if tracker_args and client.status == "running":
            with suppress(OSError):
                client.run(_stop_tracker, job, on_error="ignore")


def _choose_workers(client: Client, most: int) -> dict[str, int]:
    """Pick one worker of each process. Returns their memory limits, in order of address."""
    processes: dict[str, _WorkerProcess] = client.run(_describe_process, on_error="ignore")
    # Workers that share a process gain nothing from a collective, which opens ports.
    one_per_process = {
        (process.host, process.pid): address for address, process in sorted(processes.items())
    }
    chosen = sorted(one_per_process.values())[:most]
    if not chosen:
        raise BrokenCollectiveError("no worker answered")
    return {address: processes[address].memory for address in chosen}


def _start_tracker_for(client: Client, job: str, workers: list[str]) -> dict[str, Any]:
    """Start a tracker on the first worker. Returns what a member needs in order to join it."""
    host = workers[0]
    answers = client.run(_start_tracker, job, len(workers), workers=[host], on_error="return")
    answer = answers.get(host)
    if not isinstance(answer, dict):
        raise BrokenCollectiveError(f"the tracker on {host} did not start: {answer}")
    return answer


# The rest runs on the workers. Dask fills in a parameter that is named `dask_worker`.


@dataclass(frozen=True)
class _WorkerProcess:
    host: str
    pid: int
    memory: int


def _describe_process(dask_worker: Worker) -> _WorkerProcess:
    host = get_address_host(dask_worker.address)
    return _WorkerProcess(host, os.getpid(), memory_of(dask_worker))


def _start_tracker(job: str, members: int, dask_worker: Worker) -> dict[str, Any]:
    tracker = RabitTracker(members, host_ip=get_address_host(dask_worker.address), sortby="task")
    _trackers[job] = tracker
    tracker.start()
    return dict(tracker.worker_args())


def _stop_tracker(job: str) -> None:
    def free(tracker: Any) -> None:
        with suppress(XGBoostError):
            tracker.free()

    # Freeing waits for members that may never report, so it must stay off the event loop.
    if job in _trackers:
        threading.Thread(target=free, args=[_trackers.pop(job)], daemon=True).start()


def _run_member[ResultT](
    member: Member[ResultT], partitions: range, memory: int, tracker_args: dict[str, Any] | None
) -> ResultT:
    """Train as one member. Without `tracker_args`, it is the only one."""
    worker = get_worker()
    task_key = thread_state.key
    # Members wait for each other. Holding a task slot meanwhile could deadlock two jobs.
    secede()

    # Dask cannot stop a running task, so the member looks for itself after each round.
    def stop_if_cancelled() -> None:
        if worker.state.tasks[task_key].state == "cancelled":
            raise BrokenCollectiveError("it was cancelled")

    resources = Resources(min(worker.state.nthreads, cpu_limit()), memory, worker.local_directory)
    if not tracker_args:
        return member(partitions, resources, stop_if_cancelled)
    rank = f"{partitions.start:06}"  # The tracker sorts these as text.
    try:
        with CommunicatorContext(**tracker_args, dmlc_task_id=rank):
            return member(partitions, resources, stop_if_cancelled)
    except XGBoostError as error:
        cause = " ".join(str(error).partition("Stack trace")[0].split())[:400]
        raise BrokenCollectiveError(f"XGBoost failed on {worker.address}: {cause}") from None
