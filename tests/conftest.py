import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import Project

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def open_data():
    def find(name):
        folder = Path(os.environ.get("EHRSCALE_TEST_DATA", "")) / name
        if not (os.environ.get("EHRSCALE_TEST_DATA") and folder.exists()):
            pytest.skip(f"the open data set {name} is not under EHRSCALE_TEST_DATA")
        return folder.resolve()

    return find


@pytest.fixture(scope="session")
def scheduler():
    """The address of a real scheduler with two worker processes, on loopback."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        yield cluster.scheduler_address
