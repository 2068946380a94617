"""Job records. They live in the store, so they outlast the client and the cluster.

A job's folder holds `job.json`; `progress.json`, `losses.json` and `alive` as it runs;
`cancel` if that was asked for; and `end.json`, which the first driver to finish creates.
"""

import re
import secrets
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, Self, TypeVar

from ehrscale.core.errors import ClusterError, StoreError
from ehrscale.store.files import Files
from ehrscale.store.manifest import Record

BEAT_SECONDS = 2
LOST_AFTER_SECONDS = 60
_JOBS = "jobs"
_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")

State = Literal["queued", "running", "cancelling", "done", "failed", "cancelled", "lost"]
Kind = TypeVar("Kind", bound=Record)


class Submission(Record):
    name: str
    pipeline: dict[str, Any]
    submitted: datetime


class JobStep(Record):
    label: str
    done: int = 0
    total: int | None = None


class Losses(Record):
    steps: list[str]


class Ending(Record):
    state: Literal["done", "failed", "cancelled"]
    version: int | None = None
    summary: str | None = None
    error: str | None = None


class Status(Record):
    id: str
    name: str
    submitted: datetime
    state: State
    step: JobStep | None = None
    version: int | None = None
    summary: str | None = None
    error: str | None = None

    @property
    def is_over(self) -> bool:
        return self.state not in ("queued", "running", "cancelling")


class Job:
    """A submitted pipeline."""

    def __init__(self, files: Files, id: str) -> None:
        self.id, self._files = id, files

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    @classmethod
    def create(cls, files: Files, submission: Submission) -> Self:
        job = cls(files, f"{submission.submitted:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}")
        job.beat()
        files.create(job._path("job.json"), submission.model_dump_json().encode())
        return job

    @classmethod
    def all(cls, files: Files) -> list[Self]:
        jobs = [cls(files, id) for id in files.names(_JOBS) if _ID.fullmatch(id)]
        return [job for job in jobs if job._read("job.json", Submission)]

    @property
    def submission(self) -> Submission:
        if _ID.fullmatch(self.id) and (submission := self._read("job.json", Submission)):
            return submission
        raise StoreError(f"{self._files.url} has no job '{self.id}'. `ehrscale jobs` lists them.")

    @property
    def ending(self) -> Ending | None:
        return self._read("end.json", Ending)

    @property
    def step(self) -> JobStep | None:
        return self._read("progress.json", JobStep)

    @property
    def should_stop(self) -> bool:
        return not {"cancel", "end.json"}.isdisjoint(self._files.names(self._path("")))

    def status(self) -> Status:
        submission = self.submission
        known = {"id": self.id, "name": submission.name, "submitted": submission.submitted}
        silence = time.time() - self._files.modified(self._path("alive"))
        if ending := self.ending:
            return Status.model_validate(known | dict(ending))
        step = self.step
        state = "running" if step else "queued"
        if silence > LOST_AFTER_SECONDS:
            state = "cancelled" if self.should_stop else "lost"
        elif self.should_stop:
            state = "cancelling"
        error = _LOST if state == "lost" else None
        return Status.model_validate(known | {"state": state, "step": step, "error": error})

    def follow(self, timeout: float | None = None) -> Iterator[Status]:
        """Its status every half second, until it is over."""
        started = time.monotonic()
        while not (status := self.status()).is_over:
            yield status
            if timeout is not None and time.monotonic() - started > timeout:
                raise ClusterError(
                    f"Job {self.id} is still {status.state} after {timeout:g} seconds."
                )
            time.sleep(0.5)
        yield status

    def wait(self, timeout: float | None = None) -> Status:
        """Returns once it is done, and raises if it failed, was cancelled or was lost."""
        (status,) = deque(self.follow(timeout), maxlen=1)
        if status.state != "done":
            verb = "" if status.state == "failed" else "was "
            raise ClusterError(f"Job {self.id} {verb}{status.state}. {status.error or ''}".strip())
        return status

    def cancel(self) -> Status:
        """Ask the job to stop. Its finished parts stay, for a later run to resume from."""
        if self.status().state in ("queued", "running", "lost"):
            self._files.replace(self._path("cancel"), b"")
        return self.status()

    def beat(self) -> None:
        self._files.replace(self._path("alive"), b"")

    def report(self, step: JobStep) -> None:
        self._files.replace(self._path("progress.json"), step.model_dump_json().encode())

    def count_loss(self, label: str) -> int:
        """Note that a driver was lost during a step, and return how many have been."""
        losses = self._read("losses.json", Losses) or Losses(steps=[])
        steps = [*losses.steps, label]
        self._files.replace(
            self._path("losses.json"), Losses(steps=steps).model_dump_json().encode()
        )
        return steps.count(label)

    def end(self, ending: Ending) -> None:
        self._files.create(self._path("end.json"), ending.model_dump_json().encode())

    def _read(self, name: str, kind: type[Kind]) -> Kind | None:
        try:
            with suppress(FileNotFoundError):
                return kind.model_validate_json(self._files.read(self._path(name)))
        except ValueError:
            url = self._files.url_of(self._path(""))
            raise StoreError(f"The job record {url} is damaged. Remove that folder.") from None
        return None

    def _path(self, name: str) -> str:
        return f"{_JOBS}/{self.id}/{name}"


_LOST = (
    "Its scheduler has died, or has no worker left. Submit it again: it resumes from its "
    "finished parts."
)
