"""The software and the machine that a run is made with."""

import math
import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

_PACKAGES = ("launcher", "torch", "numpy", "pillow", "hydra-core")
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def provenance() -> dict[str, Any]:
    """Return the versions, the git commit and the hardware, for a run's record."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # a checkout needn't be installed
            versions[package] = metadata.version(package)
    commit = _git("rev-parse", "HEAD")
    changes = commit and _git("--no-optional-locks", "status", "--porcelain", "-uno")
    return {
        "versions": versions,
        "git": {"commit": commit, "dirty": bool(changes)} if commit else None,
        "hardware": {"host": platform.node(), "platform": platform.platform(), "cores": cores()},
    }


def cores() -> int:
    """Return how many cores this process may use, under its affinity, its cgroup and Slurm."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _cgroup_limits("cpu", "cpu.max", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    limits = [visible or 1, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)]
    # A cluster that doesn't bind tasks shows a job all of the node's cores.
    if (granted := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        limits.append(int(granted))
    return max(1, min(limits))


def host_memory() -> int:
    """Return how many bytes of memory this process may use."""
    limits = _cgroup_limits("memory", "memory.max", ["memory.limit_in_bytes"])
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *chain(*limits)])


def _cgroup_limits(controller: str, file: str, version_1: list[str]) -> Iterator[list[int]]:
    """Yield the limits of this process's cgroup and its parents, as containers and Slurm set."""
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Version 1 names its controllers, and keeps each number in a file of its own.
        files, group = version_1 if controllers else [file], Path(name.lstrip("/"))
        for folder in (_CGROUPS / controllers / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no such file, or the limit is "max"
                yield [int(word) for each in files for word in (folder / each).read_text().split()]


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout).strip()
