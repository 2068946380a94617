"""Submitted jobs. A job's driver is a task on a worker that runs the whole pipeline.

If that worker is lost, Dask runs the driver again on another. A second driver finds the first
one's receipts, and then its version, and so adds nothing.
"""

import logging
import math
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from distributed import Client, Reschedule, Scheduler, fire_and_forget, get_worker, worker_client
from distributed.core import Status

from ehrscale.cluster.progress import Advance, Progress
from ehrscale.cluster.remote import Remote
from ehrscale.core.errors import ClusterError, ClusterLostError, EhrscaleError
from ehrscale.core.plugins import load_plugin
from ehrscale.pipeline.file import load_pipeline
from ehrscale.pipeline.heartbeat import driver_key, is_pending, start_heartbeats
from ehrscale.pipeline.plan import make_plan
from ehrscale.pipeline.run import run_pipeline
from ehrscale.pipeline.spec import Pipeline
from ehrscale.store.backend import Backend
from ehrscale.store.jobs import Job, JobEnding, JobStep, Submission

_log = logging.getLogger(__name__)

_MOST_LOSSES_PER_STEP = 6
_SECONDS_BETWEEN_REPORTS = 1
_SECONDS_BETWEEN_HEARTBEAT_STARTS = 10
_CLOSING = (Status.closing, Status.closed, Status.closing_gracefully)


def submit(pipeline: Pipeline, backend: Backend, client: Client) -> Job:
    """Hand a pipeline to a cluster, where it runs on after this process has ended.

    Args:
        pipeline: What to run.
        backend: The store, which gets the job's record and its results.
        client: The connection to the scheduler. It may be closed once this returns.

    Returns:
        The job, which the scheduler now has.

    Raises:
        EhrscaleError: For any mistake that planning finds. No job is recorded then.
    """
    # These two raise for a store of a newer format, and for mistakes in the pipeline.
    backend.exists()
    make_plan(pipeline, backend, Remote(Progress(), client))
    backend.create()
    fields = pipeline.model_dump(mode="json", exclude_unset=True)
    submission = Submission(name=pipeline.name, pipeline=fields, submitted=datetime.now(UTC))
    job = Job.create(backend.files, submission)
    modules = [load_plugin(plugin) for plugin in pipeline.plugins]
    # It jumps the queue, since it takes a task slot only for a moment.
    driver = client.submit(
        drive, backend.files.url, job.id, modules, key=driver_key(job), priority=100
    )
    fire_and_forget(driver)
    # The client may not leave before the scheduler has the job.
    while not (driver.done() or client.sync(is_pending, client.scheduler, job)):
        time.sleep(0.05)
    start_heartbeats(client, job)
    _log.info("Submitted job %s.", job.id)
    return job


def drive(url: str, job_id: str, modules: list[str]) -> None:
    """Run a job on this worker, and record how it ends.

    Args:
        url: The store that holds the job's record.
        job_id: Which job.
        modules: The names of the plugins to import. They come from the client, so that nobody
            can make a worker run code by editing the record.
    """
    backend = Backend(url)
    job = Job(backend.files, job_id)
    # This gives up the task's slot, so even one single-threaded worker can do the work.
    with worker_client() as client:
        try:
            job.record_ending(_run_job(job, backend, client, modules))
        except _JobStoppedError:
            job.record_ending(JobEnding(state="cancelled"))
        except Exception as error:
            # An error on a worker that is shutting down is no fault of the job.
            if get_worker().status in _CLOSING:
                raise Reschedule from None
            # With the scheduler gone, the job's heartbeat stops and shows it as lost.
            if not isinstance(error, ClusterLostError):
                job.record_ending(JobEnding(state="failed", error=_safe_message(error)))
            raise


def _run_job(job: Job, backend: Backend, client: Client, modules: list[str]) -> JobEnding:
    _count_restart(client, job)
    progress = _JobProgress(job, client)
    progress.check(now=True)
    fields = job.submission.pipeline
    overrides = {"plugins": modules} if "plugins" in fields else {}
    published = run_pipeline(load_pipeline(fields, overrides), backend, Remote(progress, client))
    return JobEnding(state="done", version=published.manifest.version, summary=str(published))


def _count_restart(client: Client, job: Job) -> None:
    """Give up on a job that keeps losing its driver at one step.

    Dask's own count would end a long job at its fourth expired allocation, and silently.
    """
    client.run_on_scheduler(_reset_dask_failure_count, driver_key(job))
    step = job.step
    if step is None:  # This is the job's first driver.
        return
    losses = job.record_loss(step.label)
    _log.info("Job %s lost its driver during '%s' (loss %d there).", job.id, step.label, losses)
    if losses >= _MOST_LOSSES_PER_STEP:
        raise ClusterError(
            f"The driver's worker was lost {_MOST_LOSSES_PER_STEP} times during '{step.label}'. "
            "Check the workers' memory and wall time, and submit again to resume."
        )


def _reset_dask_failure_count(key: str, dask_scheduler: Scheduler) -> None:
    if task := dask_scheduler.tasks.get(key):
        task.suspicious = 0


class _JobStoppedError(Exception):
    """The job was cancelled, or another driver has ended it."""


class _JobProgress(Progress):
    """Writes progress to the job's record, and stops the run if a cancellation shows there."""

    def __init__(self, job: Job, client: Client) -> None:
        self._job = job
        self._client = client
        self._step = JobStep(label="starting")
        self._reported_at = -math.inf
        self._heartbeats_started_at = -math.inf

    @contextmanager
    def step(self, label: str, total: int | None) -> Iterator[Advance]:
        def advance() -> None:
            self._step = self._step.model_copy(update={"done": self._step.done + 1})

        self._step = JobStep(label=label, total=total)
        self.check(now=True)
        yield advance

    def check(self, *, now: bool = False) -> None:
        if now or time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._reported_at = time.monotonic()
            if self._job.should_stop:
                raise _JobStoppedError
            self._job.record_step(self._step)
        # The workers that send the heartbeat can be lost too, so others are asked now and then.
        if time.monotonic() - self._heartbeats_started_at > _SECONDS_BETWEEN_HEARTBEAT_STARTS:
            self._heartbeats_started_at = time.monotonic()
            start_heartbeats(self._client, self._job, get_worker().address)


def _safe_message(error: Exception) -> str:
    """Word an error for the job's record."""
    if isinstance(error, EhrscaleError):
        return str(error)
    # Another library's message could quote patient data, so only its place is recorded.
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__} in {frame.name}, {frame.filename} line {frame.lineno}. The log "
        f"of the worker {get_worker().address} has the traceback."
    )
