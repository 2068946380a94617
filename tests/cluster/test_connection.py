"""Addresses and certificates that cannot work are refused before any connection is tried."""

import pytest

import ehrscale
from ehrscale.cluster import preflight
from ehrscale.cluster.certificates import make_certificates
from ehrscale.core.errors import ClusterError, SpecError
from tests.support import synthetic


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda key: None, "is not encrypted, but certificates are given"),
        (lambda key: key.unlink(), r"Cannot read \S+client\.key"),
        (lambda key: key.with_name("scheduler.key").replace(key), "from another set"),
    ],
)
def test_certificates_that_do_not_fit(project, spoil, cause):
    tls = project.folder / "tls"
    make_certificates(tls)
    spoil(tls / "client.key")
    with pytest.raises(ClusterError, match=cause):
        project.run_spec(synthetic(), scheduler="tcp://127.0.0.1:1", tls=tls)


def test_a_job_needs_a_cluster(project):
    with pytest.raises(SpecError, match="either a scheduler or a client"):
        ehrscale.submit(synthetic(), store=project.store)


def test_a_late_worker_checks_the_store(project):
    needs = preflight.WorkerRequirements(preflight.installed_versions(), project.store.url, [])
    assert needs.find_fault().startswith("does not see the client's store")
    project.write("store/ehrscale-store.json", "{")
    assert needs.find_fault().startswith("failed: ")
