"""Submitted jobs. The driver is a task on a worker, which Dask runs again if that is lost.

A second driver finds the first one's receipts, and then its version, and adds nothing.
"""

import asyncio
import math
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from distributed import (
    Client,
    Reschedule,
    Scheduler,
    Worker,
    fire_and_forget,
    get_worker,
    worker_client,
)
from distributed.core import Status

from ehrscale.cluster.progress import Advance, Progress
from ehrscale.cluster.remote import Remote
from ehrscale.core.errors import ClusterError, ClusterLostError, EhrscaleError
from ehrscale.core.plugins import load_plugin
from ehrscale.pipeline.file import load_pipeline
from ehrscale.pipeline.plan import make_plan
from ehrscale.pipeline.run import run_pipeline
from ehrscale.pipeline.spec import Pipeline
from ehrscale.store.backend import Backend
from ehrscale.store.jobs import BEAT_SECONDS, Ending, Job, JobStep, Submission

_WITNESSES = 3
_MOST_LOSSES_PER_STEP = 6
_watching: dict[str, "asyncio.Task[None]"] = {}


def submit(pipeline: Pipeline, backend: Backend, client: Client) -> Job:
    backend.exists()
    make_plan(pipeline, backend.files, Remote(Progress(), client))
    backend.create()
    written = pipeline.model_dump(mode="json", exclude_unset=True)
    submission = Submission(name=pipeline.name, pipeline=written, submitted=datetime.now(UTC))
    job = Job.create(backend.files, submission)
    modules = [load_plugin(plugin) for plugin in pipeline.plugins]
    # It jumps the queue, since it takes a task slot only for a moment.
    driver = client.submit(drive, backend.files.url, job.id, modules, key=_key(job), priority=100)
    fire_and_forget(driver)
    # The client may not leave before the scheduler has the job.
    while not (driver.done() or client.sync(_is_pending, client.scheduler, job)):
        time.sleep(0.05)
    _call_witnesses(client, job)
    return job


def drive(url: str, job_id: str, modules: list[str]) -> None:
    """Which code to import comes from the client, and never from the store."""
    backend = Backend(url)
    job = Job(backend.files, job_id)
    # This gives up the task's slot, so even one single-threaded worker can do the work.
    with worker_client() as client:
        try:
            _count_restart(client, job)
            progress = _Recorded(job, client)
            progress.check(now=True)
            written = job.submission.pipeline
            pipeline = load_pipeline(written, {"plugins": modules} if "plugins" in written else {})
            outcome = run_pipeline(pipeline, backend, Remote(progress, client))
            job.end(Ending(state="done", version=outcome.manifest.version, summary=str(outcome)))
        except _StoppedError:
            job.end(Ending(state="cancelled"))
        except Exception as error:
            if get_worker().status in (Status.closing, Status.closed, Status.closing_gracefully):
                raise Reschedule from None
            if not isinstance(error, ClusterLostError):
                job.end(Ending(state="failed", error=_explained(error)))
            raise


def _count_restart(client: Client, job: Job) -> None:
    """Give up on a job that keeps losing its driver at one step.

    Dask's own count would end a long job at its fourth expired allocation, and silently.
    """
    client.run_on_scheduler(_forget_lost_workers, _key(job))
    if (step := job.step) and job.count_loss(step.label) >= _MOST_LOSSES_PER_STEP:
        raise ClusterError(
            f"The driver's worker was lost {_MOST_LOSSES_PER_STEP} times during '{step.label}'. "
            "Check the workers' memory and wall time, and submit again to resume."
        )


def _forget_lost_workers(key: str, dask_scheduler: Scheduler) -> None:
    if task := dask_scheduler.tasks.get(key):
        task.suspicious = 0


class _StoppedError(Exception):
    """The job was cancelled, or another driver has ended it."""


class _Recorded(Progress):
    """Progress in the job's record, which is also where a cancellation shows."""

    def __init__(self, job: Job, client: Client) -> None:
        self._job, self._client, self._step = job, client, JobStep(label="starting")
        self._checked = self._witnessed = -math.inf

    @contextmanager
    def step(self, label: str, total: int | None) -> Iterator[Advance]:
        def advance() -> None:
            self._step = self._step.model_copy(update={"done": self._step.done + 1})

        self._step = JobStep(label=label, total=total)
        self.check(now=True)
        yield advance

    def check(self, *, now: bool = False) -> None:
        if now or time.monotonic() - self._checked > 1:
            self._checked = time.monotonic()
            if self._job.should_stop:
                raise _StoppedError
            self._job.report(self._step)
        if time.monotonic() - self._witnessed > 10:
            self._witnessed = time.monotonic()
            _call_witnesses(self._client, self._job, get_worker().address)


def _explained(error: Exception) -> str:
    if isinstance(error, EhrscaleError):
        return str(error)
    # Another library's message could quote patient data, so only its place is recorded.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__} in {frame.name}, {frame.filename} line {frame.lineno}. The log "
        f"of the worker {get_worker().address} has the traceback."
    )


def _key(job: Job) -> str:
    return f"job-{job.id}"


def _call_witnesses(client: Client, job: Job, *also: str) -> None:
    """Have a few workers vouch for the job while the scheduler has it, queued or running."""
    workers = list({*sorted(client.nthreads())[:_WITNESSES], *also})
    client.run(_start_watching, job, workers=workers, on_error="ignore")


def _start_watching(job: Job, dask_worker: Worker) -> None:
    async def watch() -> None:
        with suppress(OSError):  # With the scheduler gone, the job falls silent.
            while await _is_pending(dask_worker.scheduler, job):
                with suppress(EhrscaleError):
                    await asyncio.to_thread(job.beat)
                await asyncio.sleep(BEAT_SECONDS)
        del _watching[job.id]

    if job.id not in _watching:
        _watching[job.id] = asyncio.create_task(watch())


async def _is_pending(scheduler: Any, job: Job) -> bool:
    states = await scheduler.get_task_status(keys=[_key(job)])
    return states[_key(job)] in ("waiting", "queued", "no-worker", "processing")
