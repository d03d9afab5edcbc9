"""Checks that the other domains work without one, in a copy of the tree.

Usage: python -m scripts.without_domain DOMAIN [PYTEST ARGUMENTS]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parent.parent
#: The domains that are built on another, and so go with it.
DEPENDENTS = {"images": ["recognition"]}
#: This test trains, resumes, scores and predicts with every task that there is.
_JOBS = "tests/test_all_tasks.py::test_it_trains_and_resumes_on_two_ranks_in_bf16_and_is_then_used"


def copy_without(domain: str, copy: Path, folders: tuple[str, ...]) -> None:
    """Copy these folders of the tree, except for the domain's code, YAML files and tests."""
    for folder in folders:
        shutil.copytree(ROOT / folder, copy / folder)
    domains = [domain, *DEPENDENTS.get(domain, [])]
    for name in domains:
        shutil.rmtree(copy / "trainers/domains" / name)
        shutil.rmtree(copy / "tests/domains" / name, ignore_errors=True)
    conf = copy / "conf"
    for file in conf.glob("*/*.yaml"):
        if any(f"trainers.domains.{name}." in file.read_text() for name in domains):
            file.unlink()
    default_task = _choices(conf / "config.yaml")["task"]
    for file in conf.glob("experiment/*.yaml"):
        choices = {"task": default_task} | _choices(file)
        if not all((conf / group / f"{name}.yaml").exists() for group, name in choices.items()):
            file.unlink()


def _choices(file: Path) -> dict[str, Any]:
    """Return the option of each group in a file's defaults list."""
    entries = [x for x in yaml.safe_load(file.read_text())["defaults"] if isinstance(x, dict)]
    return {key.removeprefix("override /"): x for entry in entries for key, x in entry.items()}


def main() -> int:
    domains = sorted(path.parent.name for path in ROOT.glob("trainers/domains/*/schema.py"))
    if len(sys.argv) < 2 or sys.argv[1] not in domains:
        sys.exit(f"Name the domain to leave out: {', '.join(domains)}.")
    with tempfile.TemporaryDirectory() as folder:
        copy_without(sys.argv[1], Path(folder), ("launcher", "trainers", "conf", "tests"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        command = [sys.executable, "-m", "pytest", "-q", _JOBS, "tests/domains", *sys.argv[2:]]
        return subprocess.call(command, cwd=folder, env=os.environ | {"PYTHONPATH": folder})


if __name__ == "__main__":
    sys.exit(main())
