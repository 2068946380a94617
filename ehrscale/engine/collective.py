"""XGBoost's distributed training: one member per worker, each fed from its own partitions."""

import os
import uuid
from contextlib import nullcontext
from typing import Any

from distributed import Client, Worker, as_completed, get_worker, secede
from distributed.comm import get_address_host

from ehrscale.engine.cluster import Member, Result

# A tracker has to outlive the call that starts it.
_trackers: dict[str, Any] = {}


def train_together(client: Client, member: Member[Result], partitions: int) -> Result:
    client.wait_for_workers(1)
    # Workers that share a process gain nothing from a collective, which opens ports.
    by_process = {process: address for address, process in sorted(client.run(_process).items())}
    workers = sorted(by_process.values())[:partitions]
    job = uuid.uuid4().hex
    meeting = None
    if len(workers) > 1:
        meeting = client.run(_start_tracker, job, len(workers), workers=workers[:1])[workers[0]]
    futures = [
        client.submit(
            _take_part,
            member,
            range(rank, partitions, len(workers)),
            meeting,
            key=f"training-{job}-{rank}",
            workers=[address],
        )
        for rank, address in enumerate(workers)
    ]
    try:
        for future in as_completed(futures, loop=client.loop):
            future.result()
        result: Result = futures[0].result()
        return result
    finally:
        client.cancel(futures)
        if meeting:
            client.run(_stop_tracker, job, workers=workers[:1], on_error="ignore")


def _process(dask_worker: Worker) -> tuple[str, int]:
    return get_address_host(dask_worker.address), os.getpid()


def _start_tracker(job: str, members: int, dask_worker: Worker) -> dict[str, Any]:
    from xgboost.tracker import RabitTracker

    host = get_address_host(dask_worker.address)
    tracker = _trackers[job] = RabitTracker(members, host_ip=host, sortby="task")
    tracker.start()
    return dict(tracker.worker_args())


def _stop_tracker(job: str) -> None:
    _trackers.pop(job, None)


def _take_part(member: Member[Result], partitions: range, meeting: dict[str, Any] | None) -> Result:
    from xgboost.collective import CommunicatorContext

    # Members wait for each other. Holding a task slot meanwhile could deadlock two jobs.
    secede()
    rank = f"{partitions.start:06}"
    with CommunicatorContext(**meeting, dmlc_task_id=rank) if meeting else nullcontext():
        return member(partitions, get_worker().state.nthreads, lambda: None)
