"""The limits of control groups and of SLURM, on made-up folders and environments."""

import os

import pytest

from ehrscale.core import limits

GIGABYTE = 1 << 30


@pytest.fixture
def limits_under(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)

    def find(files, **slurm):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for name, value in slurm.items():
            monkeypatch.setenv(f"SLURM_{name}", value)
        return limits.cpu_limit.__wrapped__(), limits.memory_limit.__wrapped__()

    return find


def test_a_limit_on_a_group_above_counts(limits_under):
    files = {
        "own": "0::/slurm/job/step\n",
        "slurm/job/cpu.max": "250000 100000\n",
        "slurm/job/memory.max": f"{GIGABYTE}\n",
        "slurm/job/step/cpu.max": "max 100000\n",
        "slurm/job/step/memory.max": "max\n",
    }
    assert limits_under(files) == (3, GIGABYTE)


def test_control_groups_of_version_1(limits_under):
    files = {
        "own": "4:memory:/job\n3:cpu,cpuacct:/job\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "400000\n",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
        "memory/job/memory.limit_in_bytes": f"{GIGABYTE}\n",
    }
    assert limits_under(files) == (4, GIGABYTE)


@pytest.mark.parametrize(
    ("slurm", "cores"),
    [
        ({"CPUS_PER_TASK": "2", "CPUS_ON_NODE": "8", "MEM_PER_NODE": "1024"}, 2),
        ({"CPUS_ON_NODE": "8", "MEM_PER_CPU": "128"}, 8),
    ],
)
def test_slurm_may_only_state_its_limits(limits_under, slurm, cores):
    assert limits_under({}, **slurm) == (cores, GIGABYTE)
