"""The deployment files: validated, and their commands run as they stand."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import uuid

import kubernetes_validate
import polars as pl
import pytest
import yaml

from tests.clusters import kill, until
from tests.deploy.hosts import Hosts
from tests.support import REPOSITORY, command, synthetic

DEPLOY = REPOSITORY / "deploy"
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": uuid.uuid4().hex}
PIPELINE = synthetic(1500, model={"kind": "xgboost", "rounds": 20}, partitions=4)
CLUSTER, POLICY = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())


def needs(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{missing[0]} is not on the PATH")


def compose_config(folder, environment):
    needs("docker-compose")
    arguments = ["docker-compose", "--file", folder / "compose.yaml", "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], **environment}
    return subprocess.run(arguments, env=environment, capture_output=True, text=True)


@pytest.fixture
def deploy(tmp_path):
    folder = shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=lambda *_: ["certificates"])
    assert command("certificates", folder / "certificates").returncode == 0
    return folder


def test_certificates_are_private_and_never_overwritten(deploy):
    assert (deploy / "certificates").stat().st_mode & 0o077 == 0
    assert not (deploy / "certificates/ca.key").exists()
    assert command("certificates", deploy / "certificates").returncode == 2


def test_compose_has_no_default_password_and_exposes_little(deploy):
    refused = compose_config(deploy, {"AWS_ACCESS_KEY_ID": "tester"})
    assert (refused.returncode != 0, "choose a password" in refused.stderr) == (True, True)
    config = json.loads(compose_config(deploy, KEYS).stdout)
    ports = [port for service in config["services"].values() for port in service.get("ports", [])]
    assert {(p["host_ip"], p["target"]) for p in ports} == {
        ("127.0.0.1", 8786),
        ("127.0.0.1", 9000),
    }
    (network,) = config["services"]["worker"]["networks"]
    assert config["networks"][network]["internal"]


def test_kubernetes_objects_are_valid():
    spec, named = CLUSTER["spec"], {"apiVersion": "v1", "metadata": {"name": "ehrscale"}}
    for each in (
        POLICY,
        named | {"kind": "Pod", "spec": spec["scheduler"]["spec"]},
        named | {"kind": "Pod", "spec": spec["worker"]["spec"]},
        named | {"kind": "Service", "spec": spec["scheduler"]["service"]},
    ):
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)
    own = {"dask.org/cluster-name": CLUSTER["metadata"]["name"]}
    assert POLICY["spec"]["podSelector"]["matchLabels"] == own
    assert [port["port"] for port in spec["scheduler"]["service"]["ports"]] == [8786]


@pytest.mark.slow
def test_the_images_install_command_gives_a_working_program(tmp_path):
    uv = shutil.which("uv", path=f"{REPOSITORY}/.tools/uv/bin:{os.environ['PATH']}")
    if not uv:
        pytest.skip("uv is not on the PATH")
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    assert re.findall(r"^USER (.*)", dockerfile, re.M) == ["10001"]
    for names in re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.M):
        for name in names.split():
            copy = shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy
            copy(REPOSITORY / name, tmp_path / name)
    (install,) = re.findall(r"^RUN uv (.*)", dockerfile, re.M)
    where = {"UV_PROJECT_ENVIRONMENT": str(tmp_path / "opt"), "UV_PYTHON": sys.executable}
    arguments = install.replace("--compile-bytecode", "").split()  # That takes a minute.
    subprocess.run([uv, *arguments], cwd=tmp_path, env=os.environ | where, check=True)
    shutil.rmtree(tmp_path / "ehrscale")
    subprocess.run([tmp_path / "opt/bin/ehrscale", "certificates", "c"], cwd=tmp_path, check=True)
    modules = "import ehrscale.pipeline.driver, s3fs, xgboost"
    subprocess.run([tmp_path / "opt/bin/python", "-c", modules], cwd=tmp_path, check=True)
    shutil.rmtree(tmp_path / "opt")


def compose_service(config, name):
    service = config["services"][name]
    secrets = {
        os.path.basename(each.get("target", each["source"])): config["secrets"][each["source"]][
            "file"
        ]
        for each in service["secrets"]
    }
    return service["command"], service["environment"], secrets


def kubernetes_pod(role, certificates, storage):
    pod = CLUSTER["spec"][role]["spec"]
    (container,) = pod["containers"]
    environment = {variable["name"]: variable["value"] for variable in container["env"]}
    secrets = {i["path"]: certificates / i["key"] for i in pod["volumes"][0]["secret"]["items"]}
    environment |= storage if "envFrom" in container else {}
    return container["command"] + container["args"], environment, secrets


@pytest.mark.parametrize("platform", ["compose", "kubernetes"])
@pytest.mark.slow
def test_separate_hosts_that_share_only_s3(project, deploy, platform):
    needs("ip", "unshare", "minio")
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make network namespaces")
    config, certificates = json.loads(compose_config(deploy, KEYS).stdout), deploy / "certificates"
    _, storage, _ = bucket = compose_service(config, "bucket")
    dask = {
        role: compose_service(config, role)
        if platform == "compose"
        else kubernetes_pod(role, certificates, storage)
        for role in ("scheduler", "worker")
    }
    local = project.run_spec(PIPELINE)
    events = project.stored_events(local)
    labels = local.features.rows().rename({"label": "boolean_value"})
    pipeline = PIPELINE | {
        "events": {"format": "meds", "path": "events.parquet"},
        "cohort": {"kind": "labels", "path": "labels.csv"},
    }
    files = [project.write("events.parquet", events), project.write("labels.csv", labels)]
    files += [
        project.save(pipeline),
        *(certificates / n for n in ("ca.pem", "client.pem", "client.key")),
    ]
    names = ["scheduler", "worker1", "worker2", "minio", "client"]

    with Hosts(project.folder, names) as hosts, open(project.folder / "hosts.log", "w") as log:

        def client(*arguments):
            environment = storage | {"EHRSCALE_STORE": "s3://ehrscale/store"}
            return hosts.run("client", arguments, environment, {f.name: f for f in files})

        def python(code):
            return client("python", "-c", code)

        hosts.start("minio", *compose_service(config, "minio"), stdout=log, stderr=log)
        hosts.start("scheduler", *dask["scheduler"], stderr=log)
        for worker in ("worker1", "worker2"):
            hosts.start(worker, *dask["worker"], stderr=log)
        assert hosts.run("client", *bucket).returncode == 0
        upload = [f"/run/secrets/{file.name}" for file in files[:3]]
        assert not python(f"import s3fs; s3fs.S3FileSystem().put({upload}, 'ehrscale/in/')").stderr
        until(lambda: (project.folder / "hosts.log").read_text().count("Registered to") == 2)

        where = "--scheduler", "tls://scheduler:8786", "--tls", "/run/secrets"
        submitted = client("ehrscale", "submit", "s3://ehrscale/in/pipeline.yaml", *where)
        assert submitted.returncode == 0, submitted.stderr
        waited = client("ehrscale", "jobs", "wait", submitted.stdout.strip())
        assert "AUROC 0." in waited.stdout, waited.stderr
        expected = local.features.to_polars()
        queried = client("ehrscale", "query", "p").stdout
        assert pl.read_csv(io.StringIO(queried), schema=expected.schema).equals(expected)

        # All that listens beyond loopback speaks TLS: the scheduler, a worker and its nanny.
        for name, count in (("scheduler", 1), ("worker1", 2)):
            sockets = hosts.run(name, ["ss", "-Htln"], {}, {}).stdout
            ports = re.findall(r"(?<!127\.0\.0\.1):(\d+) ", sockets)
            assert len(set(ports)) == count, sockets
        assert python(HANDSHAKE.format(certificate=True)).stdout == "answered\n"
        assert python(HANDSHAKE.format(certificate=False)).stdout == "refused\n"


# The scheduler speaks first to a client that it accepts.
HANDSHAKE = """
import socket, ssl
context = ssl.create_default_context(cafile="/run/secrets/ca.pem")
context.check_hostname = False
if {certificate}:
    context.load_cert_chain("/run/secrets/client.pem", "/run/secrets/client.key")
try:
    answer = context.wrap_socket(socket.create_connection(("scheduler", 8786), 10)).recv(1)
except (ssl.SSLError, ConnectionError):
    answer = b""
print("answered" if answer else "refused")
"""


@pytest.mark.slow
def test_the_slurm_script_with_a_stand_in_for_slurm(project, deploy):
    """`sbatch` runs the job's script here, and `scancel` kills it."""
    stand_ins = {
        "sbatch": 'setsid bash "$1" >>jobs.log 2>&1 &\necho $! | tee -a pids\nsleep 1',
        "scancel": 'kill -9 -- "-$1"',
    }
    for name, script in stand_ins.items():
        project.write(f"bin/{name}", f"#!/bin/bash\n{script}\n").chmod(0o755)
    file, tls = project.folder / "scheduler.json", deploy / "certificates"
    options = ["--tls", tls, "--interface", "lo", "--jobs", "2", "--cores", "1"]
    launcher = subprocess.Popen(
        [sys.executable, deploy / "slurm.py", *options],
        cwd=project.folder,
        env=os.environ | {"PATH": f"{project.folder}/bin:{os.environ['PATH']}"},
        start_new_session=True,
    )
    try:
        log = project.folder / "jobs.log"
        until(lambda: log.exists() and log.read_text().count("Registered to") == 2)
        assert json.loads(file.read_text())["address"].startswith("tls://127.0.0.1:")
        result = project.run_spec(PIPELINE, scheduler=file, tls=tls)
        assert result.metrics["auroc"] > 0.6
        launcher.terminate()
        assert launcher.wait(60) == 0
    finally:
        kill(launcher)
        for pid in (project.folder / "pids").read_text().split():
            subprocess.run(["bash", project.folder / "bin/scancel", pid], capture_output=True)
