import shutil

import pytest

import ehrscale
from ehrscale.cluster import preflight
from ehrscale.cluster.progress import Progress
from ehrscale.cluster.remote import Remote
from ehrscale.core.errors import ClusterError
from ehrscale.store.backend import Backend
from tests.clusters import ProcessCluster
from tests.support import REPOSITORY, synthetic


def test_a_worker_with_other_code_is_named_before_and_during_a_run(project):
    other = shutil.copytree(REPOSITORY / "ehrscale", project.folder / "other/ehrscale")
    with open(other / "kernels/windows.py", "a") as kernel:
        kernel.write("# edited\n")
    with ProcessCluster(project.folder, workers=1) as cluster:
        (good,) = cluster.names()
        remote, backend = Remote(Progress(), cluster.client), Backend(project.store.url)
        remote.check(backend.files, [])
        (odd,) = cluster.add_workers(1, PYTHONPATH=str(other.parent))
        with pytest.raises(ClusterError, match=f"The worker {odd} has ehrscale code") as caught:
            project.run_spec(synthetic(), scheduler=cluster.file)
        assert good not in str(caught.value)
        assert project.parts() == set()
        cluster.kill_worker(good)
        with pytest.raises(ClusterError, match=f"The worker {odd} has ehrscale code"):
            remote.map(None, abs, [1])


def test_other_library_versions_are_named(project, scheduler, monkeypatch):
    versions = preflight.installed_versions() | {"numba": "0.1"}
    monkeypatch.setattr(preflight, "installed_versions", lambda: versions)
    with pytest.raises(ClusterError, match=r"worker \S+ has numba .* \(the client has 0.1\)"):
        project.run_spec(synthetic(), scheduler=scheduler)


def test_workers_that_cannot_reach_the_store_or_a_source_are_named(project, scheduler):
    with pytest.raises(ClusterError, match=r"worker tcp://\S+ does not see the client's store"):
        ehrscale.run(synthetic(), store="memory://here-only", scheduler=scheduler)
    with pytest.raises(ClusterError, match=r"worker tcp://\S+ does not find .*events"):
        project.run_spec(project.pipeline(), scheduler=scheduler)


@pytest.mark.parametrize(
    ("scheduler_text", "message"),
    [("absent.json", "neither an address"), ("tls://127.0.0.1:1", "needs a client certificate")],
)
def test_a_connection_that_cannot_work_is_refused_at_once(project, scheduler_text, message):
    with pytest.raises(ClusterError, match=message):
        project.run_spec(synthetic(), scheduler=scheduler_text)
