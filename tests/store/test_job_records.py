"""Following and cancelling a job need only its record, so these tests play its driver."""

import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from ehrscale.core.errors import ClusterError, StoreError
from ehrscale.store import jobs
from ehrscale.store.backend import Backend
from ehrscale.store.jobs import Job, JobEnding, JobStep, Submission
from tests.test_command_output import invoke


@pytest.fixture
def job(project):
    backend = Backend(project.store.url)
    backend.create()
    return Job.create(backend.files, Submission(name="p", pipeline={}, submitted=datetime.now(UTC)))


@pytest.fixture
def cli(project, job):
    return lambda command: invoke("jobs", command, job.id, "--store", project.store.url)


def test_following_shows_each_change_once(job, cli, monkeypatch):
    reading = JobStep(label="reading", done=1, total=4)
    steps = [reading, reading, JobStep(label="training")]

    def go_on(seconds):
        if steps:
            job.record_step(steps.pop(0))
        else:
            job.record_ending(JobEnding(state="done", version=3))

    monkeypatch.setattr(jobs, "time", SimpleNamespace(**vars(time) | {"sleep": go_on}))
    result = cli("follow")
    assert result.stderr.splitlines() == ["queued  ", "running  reading 1/4", "running  training"]
    assert result.stdout.endswith("done\np@3\n")


def test_cancelling_asks_the_driver_to_stop(job, cli):
    assert cli("cancel").stdout == f"job       {job.id} of p: cancelling\n"
    assert job.should_stop


def test_waiting_gives_up_and_leaves_the_job(project, job):
    with pytest.raises(ClusterError, match="is still queued after 0 seconds"):
        job.wait(0)
    assert not job.should_stop
    assert repr(project.store.jobs()) == f"[<Job {job.id}>]"


def test_lost_drivers_are_counted_by_step(job):
    assert list(map(job.record_loss, ["reading", "training", "reading"])) == [1, 1, 2]


def test_a_damaged_record_is_named(project, job):
    project.write(f"store/jobs/{job.id}/end.json", "{")
    with pytest.raises(StoreError, match=f"{job.id}/? is damaged"):
        job.status()
