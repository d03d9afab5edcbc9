"""What a run was made with."""

import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from typing import Any

_PACKAGES = ("launcher", "torch", "numpy", "pillow", "hydra-core")


def provenance() -> dict[str, Any]:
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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout).strip()
