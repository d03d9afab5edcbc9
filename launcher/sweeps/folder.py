"""A sweep's folder: `sweep.json`, which freezes its jobs, and a run folder for each."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.config.built_in import root_defaults
from launcher.config.hidden import comparable
from launcher.config.overrides import Override
from launcher.config.tree import META, Tree, assign, is_program, select, to_yaml
from launcher.errors import ConfigError
from launcher.job.job import Job
from launcher.runs.code import Code, code_to_run, read_code, todays_code, write_code
from launcher.runs.differences import differences, resume_rule, settings_hash
from launcher.runs.folder import RunFolder, for_storage
from launcher.runs.migrate import FORMAT, complete_config
from launcher.runs.remote import in_subfolder
from launcher.runs.sweep_file import reading_sweep
from launcher.secrets import redact_override
from launcher.sweeps.matrix import Matrix, Point
from trainers.system.atomic_write import replace_file

_MAX_SLUG = 80
_NUMBER = f"{META}.hydra.job.num"


class SweepFolder:
    """The folder of one sweep, with the content of its `sweep.json` once `load` has read it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: Every job that was ever part of the sweep, by its folder's name.
        self.jobs: dict[str, dict[str, Any]] = {}
        #: What `launcher resume` repeats.
        self.command: dict[str, Any] = {}
        #: The user's code, which all jobs run. None in a new sweep, or in one of format 1.
        self.code: Code | None = None
        self._keeps_code = True
        if RunFolder(path).holds_run:
            raise ConfigError(f"output_dir: {path} holds a single run. Choose another folder.")

    def load(self) -> None:
        if not (self.path / "sweep.json").is_file():
            # A launch that was killed at its very start leaves the lock and the code.
            left_by_launch = ["code"] if (self.path / ".lock").exists() else []
            for name in ("results.csv", "study.journal", "code"):
                if os.path.lexists(self.path / name) and name not in left_by_launch:
                    raise ConfigError(
                        f"output_dir: {self.path} has no sweep.json, but a {name} that a sweep "
                        "would overwrite. Choose another folder."
                    )
            return
        with reading_sweep(self.path) as content:
            self.jobs, self.command = dict(content["jobs"]), dict(content["command"])
            self.code = read_code(self.path, content.get("code"))
            self._keeps_code = self.code is not None

    def save(self) -> None:
        (self.path / "logs").mkdir(exist_ok=True)
        jobs = dict(self.jobs)
        for name, job in jobs.items():
            if json.loads(json.dumps(job)) != job:  # JSON turns a mapping's integer keys into text
                jobs[name] = job | {"yaml": to_yaml(job["config"])}
        content = {"format": FORMAT, "command": self.command, "jobs": jobs}
        if self._keeps_code:
            content["code"] = write_code(self.path, self.code or {})
        replace_file(self.path / "sweep.json", json.dumps(content).encode())

    def choose_code_snapshot(self, configs: list[Tree], imported: Code | None = None) -> None:
        """Choose the code that the jobs run, before any is added.

        Code that differs from the sweep's is refused, unless the `code` key says which to use.
        `imported` are modules that the jobs run, though no config names them.
        """
        offered = todays_code(self.code or {}) | imported if imported else None
        self.code = code_to_run(configs, self.code, self.path, offered)

    def store_code_snapshot(self, job: Job) -> None:
        """Store the modules that a job imported only as it ran, so that later jobs run them too."""
        run = RunFolder(job.directory)
        if self.code is None or not run.holds_run:
            return
        code = read_code(run.path, run.read_record().get("code")) or {}
        new = {file: module for file, module in code.items() if file not in self.code}
        if new:
            self.code.update(new)
            self.save()

    def register_jobs(self, points: Sequence[Point]) -> list[Job]:
        """Return the jobs for these points. One that the sweep already knows keeps its folder."""
        # A key that doesn't affect results, such as log.every, is part of a job's hash only
        # if some jobs differ in nothing else. Otherwise a rerun may change it.
        first: dict[str, Tree] = {}
        distinguishing_keys: set[str] = set()
        for point in points:
            alike = first.setdefault(settings_hash(point.config), point.config)
            distinguishing_keys |= differences(alike, point.config).keys()
        known = {
            settings_hash(job["config"], distinguishing_keys): name
            for name, job in self.jobs.items()
        }
        keys = [settings_hash(point.config, distinguishing_keys) for point in points]
        # The config of a job in an older format may lack values, and so have another hash.
        unclaimed: dict[str, list[str]] = {}
        claimed = {known.get(key) for key in keys}
        # The order is kept, since it alone tells apart the jobs that differ only in secrets.
        for name in (name for name in self.jobs if name not in claimed):
            unclaimed.setdefault(_numeric_settings(self.jobs[name]["config"]), []).append(name)
        jobs = []
        for point, key in zip(points, keys, strict=True):
            candidates = [] if key in known else unclaimed.get(_numeric_settings(point.config), [])
            for name in candidates:
                stored = self.comparable_config(name, point.config)
                if settings_hash(stored, distinguishing_keys) == key:
                    known[key] = name
                    candidates.remove(name)
                    break
            name = known.get(key) or self._new_name(point, key)
            jobs.append(self.add(name, point.config, point.overrides))
        return jobs

    def add(self, name: str, config: Tree, overrides: list[str]) -> Job:
        """Enter a job under this name, in place of any earlier config, and return it."""
        config = config | {"output_dir": None, "sweep": root_defaults()["sweep"]}
        if is_program(config):  # it may use its number as a seed, so no later job gets the same
            number = select(self.jobs.get(name), f"config.{_NUMBER}", len(self.jobs))
            assign(config, _NUMBER, number)
        overrides = [*map(redact_override, overrides)]
        self.jobs.setdefault(name, {}).update(overrides=overrides, config=for_storage(config))
        log = self.path / "logs" / f"{name.replace('/', '_')}.log"
        return Job(
            in_subfolder(config, name),
            self.path / name,
            overrides,
            log=log,
            code={} if self.code is None else self.code,
        )

    def compose_again(self, name: str, matrix: Matrix) -> Point:
        """Compose a search's trial under today's command, with the values that it drew."""
        trial = self.jobs[name]
        drawn = [Override.parse(text) for text in trial["overrides"]]
        values = {}
        for axis in matrix.swept:
            texts = [override.text for override in drawn if override.key == axis.key]
            # A key that the trial's options lack has no override, and any value will do.
            values[axis.name] = (
                texts[axis.repeat] if axis.repeat < len(texts) else axis.choices_or_ends[0]
            )
        return matrix.point(values, select(trial["config"], f"{META}.hydra.job.num", 0))

    def comparable_config(self, name: str, current: Tree) -> Tree:
        """Return a job's config, in a form in which it can be compared with `current`."""
        return complete_config(self.jobs[name]["config"], current)

    def name_of(self, job: Job) -> str:
        return str(job.directory.relative_to(self.path))

    def _new_name(self, point: Point, key: str) -> str:
        chosen = subdir(point.config)
        if chosen and chosen not in (*self.jobs, "logs", "slurm"):
            return chosen
        return "_".join(filter(None, [chosen or slug(point.swept), key]))


def _numeric_settings(config: Tree) -> str:
    """Return a text of the numbers that no migration changes, to narrow the search for a job."""
    ours = {name: config.get(name) for name in ("seed", "model", "dataset", "optimizer")}
    numbers = ((k, float(x)) for k, x in comparable(ours).items() if type(x) in (int, float))
    return repr(sorted(pair for pair in numbers if resume_rule(pair[0]) == "fixed"))


def subdir(config: Tree) -> str:
    """Return the user's `hydra.sweep.subdir`, if any, as a path inside the sweep's folder."""
    parts = str(select(config, f"{META}.hydra.sweep.subdir", "")).split("/")
    return "/".join(part for part in parts if part.strip("."))


def slug(overrides: Sequence[str]) -> str:
    """Return a readable and safe file name for the overrides: `optimizer.lr=0.1` gives `lr-0.1`."""
    parts = []
    for override in overrides:
        key, _, value = override.partition("=")
        parts.append(f"{key.rpartition('.')[2]}-{value.rstrip('/').rpartition('/')[2]}")
    return re.sub(r"[^A-Za-z0-9._-]+", "-", "_".join(parts))[:_MAX_SLUG].strip("-.")
