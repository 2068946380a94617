"""The package as users get it: from a wheel or a git URL, away from this checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY

UV = shutil.which("uv", path=f"{REPOSITORY}/.tools/uv/bin:{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(not UV, reason="uv is not on the PATH")


def files_of(folder):
    found = (path for path in (folder / "ehrscale").rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in found if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installs")
    source, caches = folder / "source", shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY / "ehrscale", source / "ehrscale", ignore=caches)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, source)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.org"
    for command in (
        [*git, "init", "--quiet"],
        [*git, "add", "."],
        [*git, "commit", "--quiet", "--no-verify", "--message", "All"],
        [UV, "build", "--quiet", "--wheel", "--python", sys.executable, "--out-dir", folder],
    ):
        subprocess.run(command, cwd=source, check=True)
    origins = {"wheel": next(folder.glob("*.whl")), "git": f"git+{source.as_uri()}"}
    for name, origin in origins.items():
        options = "--quiet", "--no-deps", "--python", sys.executable, "--target", folder / name
        subprocess.run([UV, "pip", "install", *options, origin], check=True)
    return folder


def test_both_hold_every_file(installs):
    assert files_of(installs / "wheel") == files_of(installs / "git") == files_of(REPOSITORY)


@pytest.mark.slow
def test_the_demo_runs_read_only_and_compiles_once(installs, tmp_path):
    # Permissions bind root only in a user namespace of its own.
    as_a_user = ["unshare", "--user"] if os.geteuid() == 0 else []
    settings = {"PYTHONPATH": str(installs / "wheel"), "NUMBA_DEBUG_CACHE": "1"}
    settings |= {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}

    def demo(store):
        command = [sys.executable, "-m", "ehrscale", "demo", "--set=events.subjects=500"]
        command += ["--json", "--store", store]
        return subprocess.check_output(as_a_user + command, cwd=tmp_path, env=settings, text=True)

    subprocess.run(["chmod", "-R", "a-w", installs / "wheel"], check=True)
    try:
        first, second = demo("first"), demo("second")
    finally:
        subprocess.run(["chmod", "-R", "u+w", installs / "wheel"], check=True)
    assert f"data saved to '{tmp_path}" in first
    assert f"data loaded from '{tmp_path}" in second
    assert "saved" not in second
    assert json.loads(second[second.index("{\n") :])["held_out"]["metrics"]["auroc"] > 0.5
