"""The cores and the memory that this process may use.

A limit may be set on the process's own control group or on any above it, as SLURM and systemd do,
or only be stated in a SLURM job's environment. Dask looks at neither.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

lazy import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_MEGABYTE = 1 << 20


@cache
def cpu_limit() -> int:
    """Find how many threads are worth running at once.

    Returns:
        The least of the cores that the process may run on, its quota, and its SLURM task's cores.
    """
    limits = [os.process_cpu_count() or 1]
    for folder in _control_groups("cpu"):
        quota = _numbers_in(folder / "cpu.max", folder / "cpu.cfs_quota_us")
        quota += _numbers_in(folder / "cpu.cfs_period_us")
        if len(quota) == 2:  # Microseconds of each period. With no limit, only the period is given.
            limits.append(math.ceil(quota[0] / quota[1]))
    if cores := _from_slurm("CPUS_PER_TASK") or _from_slurm("CPUS_ON_NODE"):
        limits.append(cores)
    return min(limits)


@cache
def memory_limit() -> int:
    """Find how much memory the process may use.

    Returns:
        In bytes, the least of the machine's memory and of its control groups' and SLURM's limits.
    """
    limits = [int(psutil.virtual_memory().total)]
    for folder in _control_groups("memory"):
        names = "memory.max", "memory.high", "memory.limit_in_bytes"
        limits += _numbers_in(*(folder / name for name in names))
    per_core = _from_slurm("MEM_PER_CPU") * _from_slurm("CPUS_ON_NODE")
    if megabytes := _from_slurm("MEM_PER_NODE") or per_core:
        limits.append(megabytes * _MEGABYTE)
    return min(limits)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of those above it. Only Linux has any."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names none.
            group = PurePosixPath(path.lstrip("/"))
            yield from (_GROUPS / controllers / each for each in (group, *group.parents))


def _numbers_in(*files: Path) -> list[int]:
    """The numbers in those files that exist. Both `max` and -1 mean that there is no limit."""
    numbers = []
    for file in files:
        with suppress(OSError):
            numbers += [int(word) for word in file.read_text().split() if word.isdigit()]
    return numbers


def _from_slurm(name: str) -> int:
    setting = os.environ.get(f"SLURM_{name}", "")
    return int(setting) if setting.isdigit() else 0
