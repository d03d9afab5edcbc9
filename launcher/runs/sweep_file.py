"""Reads `sweep.json`, which holds a sweep's command and the config of each of its jobs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from launcher.config.tree import Tree, to_tree
from launcher.errors import ConfigError
from launcher.runs.folder import FAILURE_FILE
from launcher.runs.migrate import FORMAT, migrate_sweep


@contextmanager
def reading_sweep(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the file's content in today's format. A missing entry in the block means damage."""
    file = folder / "sweep.json"
    try:
        content = json.loads(file.read_bytes())
        if content["format"] > FORMAT:
            raise ConfigError(f"{file} has format {content['format']}. Upgrade launcher.")
        for job in content["jobs"].values():
            if "yaml" in job:
                job["config"] = to_tree(OmegaConf.create(job.pop("yaml")))
        yield migrate_sweep(content)
    except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError) as error:
        raise ConfigError(f"{file} is damaged. Choose another output_dir.") from error


def waiting_jobs(folder: Path) -> dict[str, Tree]:
    """Return the config of each job of the sweep's last command that has not begun, by its name.

    A file that can't be read gives none.
    """

    def has_begun(name: str) -> bool:
        return any((folder / name / file).is_file() for file in ("run.json", FAILURE_FILE))

    try:
        # The configs are slow to upgrade, and a finished sweep needs none.
        content = json.loads((folder / "sweep.json").read_bytes())
        names = [x for x in content["command"].get("jobs", content["jobs"]) if not has_begun(x)]
        if not names:
            return {}
        with reading_sweep(folder) as content:
            return {name: content["jobs"][name]["config"] for name in names}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ConfigError):
        return {}
