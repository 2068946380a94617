import os
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path

import fsspec
import pytest
from hypothesis import HealthCheck, settings

import ehrscale
from tests.support import Project

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=3000)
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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A real S3 server on loopback, named in the environment that child processes inherit."""
    if not shutil.which("minio"):
        pytest.skip("minio is not on the PATH")
    address = f"127.0.0.1:{free_port()}"
    user, password = "tester", uuid.uuid4().hex
    settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    settings |= {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password}
    command = ["minio", "server", tmp_path_factory.mktemp("minio"), "--quiet", "--address", address]
    command += ["--console-address", f"127.0.0.1:{free_port()}"]
    with (
        subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://{address}",
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(name, value)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            for _ in range(300):
                try:
                    direct.open(f"http://{address}/minio/health/cluster").close()
                    break
                except OSError:
                    time.sleep(0.1)
            yield
        finally:
            server.kill()


@pytest.fixture
def bucket(minio):
    url = f"s3://b{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(url)
    return url


@pytest.fixture(params=["disk", "minio"])
def anywhere(request, tmp_path):
    """A project whose store is on local disk, and one whose store is on S3."""
    project = Project(tmp_path)
    if request.param == "minio":
        project.store = ehrscale.Store(f"{request.getfixturevalue('bucket')}/store")
    return project


@pytest.fixture(scope="session")
def scheduler():
    """The address of a real scheduler with two worker processes, on loopback."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        yield cluster.scheduler_address
