"""Job records. They live in the store, so they outlast the client and the cluster.

A job's folder, `jobs/ID/`, holds:

- `job.json`: the submission;
- `alive`: the heartbeat, which workers rewrite while the scheduler has the job;
- `progress.json`: the current step, once a driver runs;
- `losses.json`: the steps during which a driver was lost;
- `cancel`: an empty file, if the user has asked the job to stop;
- `end.json`: how it ended, which the first driver to finish creates.
"""

import re
import secrets
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal, Self

from ehrscale.core.errors import ClusterError, StoreError
from ehrscale.store.files import Files
from ehrscale.store.records import Record

HEARTBEAT_SECONDS = 2
LOST_AFTER_SECONDS = 60
_JOBS = "jobs"
_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
_LOST_MESSAGE = (
    "Its scheduler has died, or has no worker left. Submit it again: it resumes from its "
    "finished parts."
)

JobState = Literal["queued", "running", "cancelling", "done", "failed", "cancelled", "lost"]


class Submission(Record):
    """What was submitted.

    Attributes:
        name: The name that the job publishes under.
        pipeline: The pipeline's fields, as the user gave them.
        submitted: When, in UTC.
    """

    name: str
    pipeline: dict[str, Any]
    submitted: datetime


class JobStep(Record):
    """How far a running job has come.

    Attributes:
        label: What it is doing, such as "reading events".
        done: How many of that step's tasks are finished.
        total: How many it has. None if that is not known beforehand, as in training.
    """

    label: str
    done: int = 0
    total: int | None = None


class _DriverLosses(Record):
    """The label of the current step, for each time that a job's driver was lost."""

    steps: list[str]


class JobEnding(Record):
    """How a job ended. The fields are those of `JobStatus`."""

    state: Literal["done", "failed", "cancelled"]
    version: int | None = None
    summary: str | None = None
    error: str | None = None


class JobStatus(Record):
    """Where a job stands.

    Attributes:
        id: What `Store.job` and `ehrscale jobs` know it by.
        name: The name that it publishes under.
        submitted: When, in UTC.
        state: `queued`, `running` or `cancelling`, and in the end `done`, `failed`, `cancelled` or
            `lost`. A job is lost when no worker has reported it alive for a minute.
        step: Its progress. None until it starts, and once it has recorded its ending.
        version: The number of the version that it published, once it is done.
        summary: The run's summary as text, once it is done.
        error: Why it failed or was lost.
    """

    id: str
    name: str
    submitted: datetime
    state: JobState
    step: JobStep | None = None
    version: int | None = None
    summary: str | None = None
    error: str | None = None

    @property
    def is_over(self) -> bool:
        """Whether it is done, failed, cancelled or lost."""
        return self.state not in ("queued", "running", "cancelling")


class Job:
    """A submitted pipeline. Following or cancelling it needs only the store, and no cluster.

    Attributes:
        id: The time of submission and some random digits, such as `20250131-142500-3fa9c1`.

    Example:
        `job = ehrscale.submit("pipeline.yaml", scheduler="scheduler.json")`, and then
        `job.wait().version`.
    """

    def __init__(self, files: Files, id: str) -> None:
        self.id = id
        self._files = files

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    @classmethod
    def create(cls, files: Files, submission: Submission) -> Self:
        """Record a new job. It does not start it.

        Args:
            files: The store.
            submission: What the job is to run.

        Returns:
            The job, under a new id.
        """
        job = cls(files, f"{submission.submitted:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}")
        job.record_heartbeat()  # It comes first, since `status` expects every job to have one.
        files.create(job._path("job.json"), submission.model_dump_json().encode())
        return job

    @classmethod
    def all(cls, files: Files) -> list[Self]:
        """List a store's jobs.

        Args:
            files: The store.

        Returns:
            All that were ever submitted, oldest first.
        """
        jobs = [cls(files, id) for id in files.names(_JOBS) if _ID.fullmatch(id)]
        # A folder without a submission is that of a job that is just being created.
        return [job for job in jobs if job._read("job.json", Submission)]

    @property
    def submission(self) -> Submission:
        """What was submitted. Raises a `StoreError` if the store has no such job."""
        # The id comes from the user, and must not lead out of the jobs' folder.
        submission = self._read("job.json", Submission) if _ID.fullmatch(self.id) else None
        if submission is None:
            raise StoreError(
                f"{self._files.url} has no job '{self.id}'. `ehrscale jobs` lists them."
            )
        return submission

    @property
    def ending(self) -> JobEnding | None:
        """How it ended. None until a driver has recorded that."""
        return self._read("end.json", JobEnding)

    @property
    def step(self) -> JobStep | None:
        """The progress that a driver last recorded. None until one has started."""
        return self._read("progress.json", JobStep)

    @property
    def should_stop(self) -> bool:
        """Whether it was cancelled, or some driver has already ended it."""
        names = self._files.names(self._path(""))
        return "cancel" in names or "end.json" in names

    def status(self) -> JobStatus:
        """Read where the job stands.

        Returns:
            Its state and progress at this moment.

        Raises:
            StoreError: If the store has no such job, or its record is damaged.
        """
        submission = self.submission
        header = {"id": self.id, "name": submission.name, "submitted": submission.submitted}
        # The heartbeat is read before the ending, so a job that has just ended is not lost.
        silent_seconds = time.time() - self._files.modified(self._path("alive"))
        if ending := self.ending:
            return JobStatus.model_validate(header | dict(ending))
        step = self.step
        if silent_seconds > LOST_AFTER_SECONDS:
            state = "cancelled" if self.should_stop else "lost"
        elif self.should_stop:
            state = "cancelling"
        else:
            state = "running" if step else "queued"
        error = _LOST_MESSAGE if state == "lost" else None
        return JobStatus.model_validate(header | {"state": state, "step": step, "error": error})

    def follow(self, timeout: float | None = None) -> Iterator[JobStatus]:
        """Watch the job until it is over.

        Args:
            timeout: The most seconds to watch for. None sets no limit.

        Yields:
            Its status, every half second. The last one is over.

        Raises:
            ClusterError: If the time runs out. The job goes on.
        """
        started = time.monotonic()
        while True:
            status = self.status()
            yield status
            if status.is_over:
                return
            if timeout is not None and time.monotonic() - started > timeout:
                raise ClusterError(
                    f"Job {self.id} is still {status.state} after {timeout:g} seconds."
                )
            time.sleep(0.5)

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait until the job is done.

        Args:
            timeout: The most seconds to wait. None sets no limit.

        Returns:
            Its final status, with the version that it published.

        Raises:
            ClusterError: If it failed, was cancelled or was lost, or the time runs out.
        """
        status = next(status for status in self.follow(timeout) if status.is_over)
        if status.state != "done":
            fate = "failed" if status.state == "failed" else f"was {status.state}"
            raise ClusterError(f"Job {self.id} {fate}. {status.error or ''}".strip())
        return status

    def cancel(self) -> JobStatus:
        """Ask the job to stop. Its finished parts stay, for a later run to resume from.

        Returns:
            Its status just afterwards, which is `cancelling` until its driver has noticed.
        """
        if self.status().state in ("queued", "running", "lost"):
            self._files.replace(self._path("cancel"), b"")
        return self.status()

    def record_heartbeat(self) -> None:
        """Note that the scheduler still has the job, so that it is not taken for lost."""
        self._files.replace(self._path("alive"), b"")

    def record_step(self, step: JobStep) -> None:
        """Note the job's progress.

        Args:
            step: It replaces the one recorded before.
        """
        self._files.replace(self._path("progress.json"), step.model_dump_json().encode())

    def record_loss(self, label: str) -> int:
        """Note that the job's driver was lost.

        Args:
            label: That of the step that the driver was in.

        Returns:
            How many drivers have now been lost in steps with this label.
        """
        losses = self._read("losses.json", _DriverLosses) or _DriverLosses(steps=[])
        steps = [*losses.steps, label]
        self._files.replace(
            self._path("losses.json"), _DriverLosses(steps=steps).model_dump_json().encode()
        )
        return steps.count(label)

    def record_ending(self, ending: JobEnding) -> None:
        """Note how the job ended.

        Args:
            ending: It is ignored if another driver has recorded one first.
        """
        self._files.create(self._path("end.json"), ending.model_dump_json().encode())

    def _read[RecordT: Record](self, name: str, kind: type[RecordT]) -> RecordT | None:
        try:
            return kind.model_validate_json(self._files.read(self._path(name)))
        except FileNotFoundError:
            return None
        except ValueError:
            url = self._files.url_of(self._path(""))
            raise StoreError(f"The job record {url} is damaged. Remove that folder.") from None

    def _path(self, name: str) -> str:
        return f"{_JOBS}/{self.id}/{name}"
