"""Keeping a submitted job's record alive for as long as the scheduler has the job.

The driver cannot do this itself, since it may be waiting in the queue, or between two workers.
So a few workers ask the scheduler about the job, and record a heartbeat each time that it is
still there. A job whose heartbeat stops is reported as lost.
"""

import asyncio
from contextlib import suppress
from typing import Any

from distributed import Client, Worker

from ehrscale.core.errors import EhrscaleError
from ehrscale.store.jobs import HEARTBEAT_SECONDS, Job

_WORKERS_PER_JOB = 3
# The heartbeats that this worker is sending, by job id.
_heartbeats: dict[str, asyncio.Task[None]] = {}


def driver_key(job: Job) -> str:
    """Name the task that drives a job.

    Args:
        job: A submitted job.

    Returns:
        The key by which Dask's scheduler knows that task.
    """
    return f"job-{job.id}"


async def is_pending(scheduler: Any, job: Job) -> bool:
    """Ask the scheduler about a job.

    Args:
        scheduler: A client's or a worker's connection to it.
        job: A submitted job.

    Returns:
        Whether its driver is queued or running.
    """
    states = await scheduler.get_task_status(keys=[driver_key(job)])
    return states[driver_key(job)] in ("waiting", "queued", "no-worker", "processing")


def start_heartbeats(client: Client, job: Job, driver_worker: str | None = None) -> None:
    """Have a few workers send a job's heartbeat. Calling it again replaces those that are gone.

    Args:
        client: The connection to the scheduler.
        job: One whose driver the scheduler already has.
        driver_worker: The address of the worker that runs the driver, which then sends it too.
    """
    workers = set(sorted(client.nthreads())[:_WORKERS_PER_JOB])
    if driver_worker:
        workers.add(driver_worker)
    client.run(_start_heartbeat, job, workers=list(workers), on_error="ignore")


def _start_heartbeat(job: Job, dask_worker: Worker) -> None:
    if job.id not in _heartbeats:
        _heartbeats[job.id] = asyncio.create_task(_send_heartbeats(job, dask_worker))


async def _send_heartbeats(job: Job, worker: Worker) -> None:
    with suppress(OSError):  # With the scheduler gone, the job falls silent.
        while await is_pending(worker.scheduler, job):
            with suppress(EhrscaleError):  # The store may answer the next time.
                await asyncio.to_thread(job.record_heartbeat)
            await asyncio.sleep(HEARTBEAT_SECONDS)
    del _heartbeats[job.id]
