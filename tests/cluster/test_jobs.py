import json
import time

import pytest

import ehrscale
from ehrscale.core.errors import ClusterError, DataError, StoreError
from ehrscale.pipeline import driver
from ehrscale.store import jobs
from ehrscale.store.records import content_of
from tests.clusters import ProcessCluster, kill, until
from tests.support import Project, day, synthetic

pytestmark = pytest.mark.slow

MODEL = {"kind": "xgboost", "rounds": 20}
ENDLESS = {"kind": "xgboost", "rounds": 10**7, "early_stopping": None}


@pytest.fixture(scope="module")
def one_thread(tmp_path_factory):
    with ProcessCluster(tmp_path_factory.mktemp("cluster"), workers=1) as cluster:
        yield cluster


def submit(project, cluster, pipeline):
    return ehrscale.submit(pipeline, store=project.store, scheduler=cluster.file)


def reaches(job, label):
    until(lambda: (step := job.status().step) and step.label == label)


def test_a_job_runs_on_after_its_client_and_from_another_folder(project, one_thread):
    project.events((1, day(1), "A"))
    project.labels((1, day(2)))
    project.save(project.pipeline(events={"path": "events"}, cohort={"path": "labels.parquet"}))
    job_id = project.cli("submit", "pipeline.yaml", "--scheduler", one_thread.file).stdout.strip()
    followed = project.cli("jobs", "follow", job_id)
    assert (followed.returncode, "p@1 written to" in followed.stdout) == (0, True)
    assert project.cli("jobs").stdout.splitlines()[1].split() == [job_id, "p", "done", "p@1"]
    assert json.loads(project.cli("jobs", "wait", job_id, "--json").stdout)["version"] == 1
    assert project.store.features("p").to_numpy().tolist() == [[1]]


def test_two_jobs_finish_on_one_thread(project, one_thread):
    both = [
        submit(project, one_thread, synthetic(n, name=f"p{n}", model=MODEL)) for n in (900, 800)
    ]
    assert [job.wait(120).version for job in both] == [1, 1]


def test_a_driver_is_safe_to_run_twice(project, one_thread):
    job = submit(project, one_thread, synthetic(model=MODEL, partitions=4))
    twin = one_thread.client.submit(driver.drive, project.store.url, job.id, [], pure=False)
    assert job.wait(120).version == 1
    twin.result()
    one_thread.client.submit(driver.drive, project.store.url, job.id, [], pure=False).result()
    assert (len(project.store.ls()), job.status().state) == (1, "done")
    assert project.store.verify().faults == []


def test_a_mistake_is_refused_at_submission_or_shown_by_the_job(project, one_thread):
    project.events((7, day(1), "A"))
    project.write("labels.csv", "subject_id,when\n")
    with pytest.raises(DataError, match="no column 'prediction_time'"):
        submit(project, one_thread, project.pipeline())
    assert project.store.jobs() == []
    project.labels(("007", day(2)))
    job = submit(project, one_thread, project.pipeline())
    waited = project.cli("jobs", "wait", job.id)
    assert (waited.returncode, "leading zeros" in waited.stderr) == (2, True)
    assert "leading zeros" in project.cli("jobs", "show", job.id).stdout
    with pytest.raises(StoreError, match="has no job"):
        project.store.job("../versions").status()


def test_cancelling_stops_the_work(project, one_thread):
    job = submit(project, one_thread, synthetic(model=ENDLESS))
    reaches(job, "training")
    assert job.cancel().state in ("cancelling", "cancelled")
    with pytest.raises(ClusterError, match="was cancelled"):
        job.wait(60)
    (worker,) = one_thread.names()
    until(
        lambda: (
            not one_thread.client.run(lambda dask_worker: len(dask_worker.active_threads))[worker]
        )
    )
    assert project.store.ls() == []


def test_a_job_behind_a_long_task_is_queued_and_not_lost(project, one_thread, monkeypatch):
    monkeypatch.setattr(jobs, "LOST_AFTER_SECONDS", 4)
    busy = one_thread.client.submit(time.sleep, 8, pure=False)
    until(lambda: one_thread.running("sleep"))
    job = submit(project, one_thread, synthetic(50))
    states = [status.state for status in job.follow(60)]
    assert (states[:9], states[-1], busy.done()) == (["queued"] * 9, "done", True)


def test_a_job_whose_scheduler_died_is_lost(project, monkeypatch):
    monkeypatch.setattr(jobs, "LOST_AFTER_SECONDS", 5)
    with ProcessCluster(project.folder, workers=1) as cluster:
        job = submit(project, cluster, synthetic(model=ENDLESS))
        reaches(job, "training")
        kill(cluster.scheduler)
        with pytest.raises(ClusterError, match="was lost"):
            job.wait(60)


def test_a_worker_killed_in_every_stage(tmp_path):
    """The driver's among them. A replacement joins each time."""
    pipeline = synthetic(6000, model=MODEL | {"rounds": 300, "early_stopping": None}, partitions=64)
    here, there = Project(tmp_path / "here").run_spec(pipeline), Project(tmp_path / "there")
    with ProcessCluster(tmp_path, workers=3) as cluster:
        job = submit(there, cluster, pipeline)
        for task, spares_driver in (
            ("reading_events", False),
            ("building_cohort", True),
            ("computing_features", False),
            ("training-", True),
            ("training-", False),
        ):
            busy = until(lambda task=task: cluster.running(task))
            if task == "training-":
                time.sleep(2)
            (driving,) = until(lambda: cluster.running("job-"))
            others = [worker for worker in (*busy, *cluster.names()) if worker != driving]
            assert not job.status().is_over
            cluster.kill_worker(others[0] if spares_driver else driving)
            cluster.add_workers(1, wait=False)
            until(lambda: len(cluster.names()) > 1)
        assert job.wait(240).version == 1
    result = there.store.manifest("p")
    assert content_of(result.features) == content_of(here.manifest.features)
    assert result.held_out.metrics["auroc"] == pytest.approx(here.metrics["auroc"], abs=0.02)
    assert there.store.verify().faults == []


def test_a_job_that_keeps_losing_its_driver_says_so(project):
    with ProcessCluster(project.folder, workers=1) as cluster:
        job = submit(project, cluster, synthetic(model=ENDLESS))
        for _ in range(6):
            until(lambda: cluster.running("training-"))
            assert job.status().state == "running"
            cluster.kill_worker(*cluster.names())
            cluster.add_workers(1)
        with pytest.raises(ClusterError, match=r"failed\. The driver's worker was lost 6 times"):
            job.wait(60)
