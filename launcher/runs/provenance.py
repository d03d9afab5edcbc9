"""The software and the machine that a run is made with."""

import math
import os
import platform
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

_PACKAGES = ("launcher", "torch", "numpy", "pillow", "hydra-core")
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def provenance() -> dict[str, Any]:
    """Return the versions, the git commit and the hardware, for a run's record."""
    commit = _git("rev-parse", "HEAD")
    changes = commit and _git("--no-optional-locks", "status", "--porcelain", "-uno")
    return {
        "versions": dict(library_versions()),
        "git": {"commit": commit, "dirty": bool(changes)} if commit else None,
        "hardware": {"host": platform.node(), "platform": platform.platform(), "cores": cores()},
    }


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # a checkout needn't be installed
            versions[package] = metadata.version(package)
    return versions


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


def spare_memory(processes: int, fraction: float = 1) -> int:
    """Return how many more bytes this process could take, if it were back at its peak.

    Args:
        processes: How many ranks share the machine, whether or not they have started yet.
        fraction: The share of the memory that they may take together.
    """
    import psutil  # slow to import, and commands don't need it

    unit = 1 if sys.platform == "darwin" else 2**10
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    now, total = psutil.Process().memory_info(), host_memory()
    # Slurm may enforce its limit without a cgroup.
    if (megabytes := os.environ.get("SLURM_MEM_PER_NODE", "")).isdecimal() and int(megabytes):
        total = min(total, int(megabytes) * 2**20)
    free = min([psutil.virtual_memory().available, *_free_in_cgroups()]) // processes
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free = min(free, address_space - now.vms)
    return min(int(total * fraction) // processes - peak, free - (peak - now.rss))


def _free_in_cgroups() -> Iterator[int]:
    """Yield the memory that is left under each cgroup's limit. Cached files count as free."""
    for folder, is_version_1 in _cgroups("memory"):
        files = ("limit_in_bytes", "usage_in_bytes") if is_version_1 else ("max", "current")
        prefix = "total_" if is_version_1 else ""
        with suppress(OSError, ValueError):  # no such file, or the limit is "max"
            limit, used = (int((folder / f"memory.{file}").read_text()) for file in files)
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            cached = sum(int(stat.get(prefix + x, 0)) for x in ("active_file", "inactive_file"))
            yield limit - used + cached


def _cgroup_limits(controller: str, file: str, version_1: list[str]) -> Iterator[list[int]]:
    """Yield the limits of this process's cgroup and its parents, as containers and Slurm set."""
    for folder, is_version_1 in _cgroups(controller):
        files = version_1 if is_version_1 else [file]  # version 1 has a file for each number
        with suppress(OSError, ValueError):  # no such file, or the limit is "max"
            yield [int(word) for each in files for word in (folder / each).read_text().split()]


def _cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield the folders of this process's cgroup and its parents, and whether each is version 1."""
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)  # only version 1 names its controllers
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for part in (group, *group.parents):
                yield _CGROUPS / controllers / part, bool(controllers)


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout).strip()
