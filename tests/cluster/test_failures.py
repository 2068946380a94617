"""What a user is told when workers are absent, fail or die. All clusters are on loopback."""

import os
from contextlib import contextmanager

import pytest
from distributed import Client, LocalCluster
from xgboost.core import XGBoostError

import ehrscale
from ehrscale.cluster import collective, preflight, remote
from ehrscale.cluster.progress import Progress
from ehrscale.cluster.remote import Remote
from ehrscale.core.errors import ClusterError
from ehrscale.core.source_code import PLUGIN_SOURCES
from ehrscale.pipeline import driver
from tests.clusters import until
from tests.support import day, synthetic

pytestmark = pytest.mark.slow


@contextmanager
def started(workers, *, processes=False, allowed_failures=3):
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=processes,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"allowed_failures": allowed_failures},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client():
    """Of one worker in this process, which therefore sees what a test patches."""
    with started(1) as client:
        yield client


@pytest.fixture(autouse=True)
def _two_attempts(monkeypatch):
    monkeypatch.setattr(remote, "_TRAINING_ATTEMPTS", 2)


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_a_callers_client_stays_open_and_an_address_needs_no_scheme(project, client):
    project.events((1, day(1), "A"))
    address = client.scheduler.address.removeprefix("tcp://")
    for where in ({"scheduler": address}, {"client": client}):
        assert project.run_spec(project.pipeline(), **where).manifest.events.rows == 1
    assert client.status == "running"


def test_a_cluster_without_workers(project, monkeypatch):
    monkeypatch.setattr(remote, "_SECONDS_FOR_A_FIRST_WORKER", 0.1)
    with started(0) as client:
        with pytest.raises(ClusterError, match="has had no worker"):
            project.run_spec(synthetic(), client=client)
        with (
            pytest.raises(collective.BrokenCollectiveError, match="no worker answered"),
            collective.start(client, print, partitions=1),
        ):
            pass


@pytest.mark.parametrize(
    ("owner", "check", "error", "who"),
    [
        (preflight, "version_mismatch", ImportError("no ehrscale"), "The scheduler"),
        (preflight, "is_reachable", ConnectionResetError(), r"The worker \S+"),
    ],
)
def test_who_cannot_answer_the_checks_is_named(
    project, client, monkeypatch, owner, check, error, who
):
    monkeypatch.setattr(owner, check, raising(error))
    with pytest.raises(ClusterError, match=f"{who} did not answer: {type(error).__name__}"):
        project.run_spec(project.pipeline(), client=client)


def test_every_worker_is_tried_before_a_call_is_given_up(client):
    with pytest.raises(ClusterError, match="No worker answers: tcp://127"):
        Remote(Progress(), client).call_without_queueing(raising(ConnectionResetError()))


def test_a_job_records_where_a_library_failed_but_not_its_words(project, client, monkeypatch):
    monkeypatch.setattr(driver, "run_pipeline", raising(ValueError("patient 4711")))
    job = ehrscale.submit(synthetic(), store=project.store, client=client)
    with pytest.raises(ClusterError, match=r"failed\. ValueError in fail, \S+ line") as caught:
        job.wait(60)
    assert "patient" not in str(caught.value)


@pytest.mark.parametrize(("allowed_failures", "fate"), [(0, "died"), (3, "was lost")])
def test_training_that_kills_every_worker(allowed_failures, fate):
    with (
        started(1, processes=True, allowed_failures=allowed_failures) as client,
        pytest.raises(ClusterError, match=rf"2 times, last because the worker \S+ {fate}"),
    ):
        Remote(Progress(), client).train(None, lambda *_: os._exit(1), partitions=1)


def test_a_task_that_kills_its_worker():
    with started(1, processes=True, allowed_failures=0) as client:
        with pytest.raises(ClusterError, match=r"Workers died each time.*out of memory"):
            Remote(Progress(), client).map(None, lambda code: os._exit(code), [1])
        until(client.nthreads)  # A worker that is restarting cannot be closed cleanly.


def test_xgboosts_error_is_given_without_its_stack(scheduler):
    member = raising(XGBoostError("no\nroute Stack trace: [bt] (0)"))
    with (
        Client(scheduler, set_as_default=False) as client,
        pytest.raises(ClusterError, match=r"because XGBoost failed on \S+ no route\. Check"),
    ):
        Remote(Progress(), client).train(None, member, partitions=2)


def test_a_tracker_that_cannot_start(scheduler, monkeypatch):
    monkeypatch.setattr(collective, "_start_tracker", raising(RuntimeError("no port")))
    with (
        Client(scheduler, set_as_default=False) as client,
        pytest.raises(ClusterError, match=r"the tracker on \S+ did not start: no port"),
    ):
        Remote(Progress(), client).train(None, print, partitions=2)


def test_a_plugin_that_loads_only_on_the_client(project):
    source = f"import os\nif os.getpid() != {os.getpid()}: import an_absent_library"
    name = ehrscale.load_plugin(project.write("here_only.py", source))
    try:
        with (
            started(1, processes=True) as client,
            pytest.raises(ClusterError, match=r"On the cluster: .*an_absent_library"),
        ):
            project.run_spec(synthetic(), client=client)
    finally:
        del PLUGIN_SOURCES[name]  # Later tests' clusters would be sent it too.
