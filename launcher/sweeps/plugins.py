"""Sweeps under a third-party Hydra sweeper or launcher. Each job returns its objective."""

import os
from collections.abc import Sequence
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from launcher.config.compose import Composer
from launcher.config.overrides import quoted
from launcher.config.tree import META
from launcher.errors import ConfigError
from launcher.execution.launch import launch, report
from launcher.job.job import Outcome
from launcher.results.junit import check_junit_path, write_junit
from launcher.results.rows import find_rows
from launcher.runs.folder import RunFolder
from launcher.secrets import redact_override
from launcher.source import Source
from trainers.errors import TrainingError


def sweep_with_plugins(
    source: Source, composer: Composer, overrides: Sequence[str], folder: str, junit: Path | None
) -> int:
    if composer.saved:
        raise ConfigError("--from: Hydra's plugins compose from the config groups. Leave it out.")
    check_junit_path(junit, [], folder)

    def run_job(_config: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        own, folder = list(hydra.overrides.task), hydra.runtime.output_dir
        typed = [*(text for text in overrides if text.lstrip("+").startswith("hydra")), *own]
        jobs_composer = source.composer(typed)
        config = jobs_composer.finish(jobs_composer.draft(typed), True, hydra.job.num)
        config[META]["hydra"].pop("callbacks", None)  # Hydra's runner calls them
        outcome = launch(config | {"output_dir": folder}, own, from_server=True)
        if outcome.error:
            RunFolder(Path(folder)).write_failure(config, outcome.error)
        if (report(outcome) and not outcome.unmet) or not outcome.directory:
            raise TrainingError(f"{folder}: {outcome.error or outcome.status}")
        return RunFolder(outcome.directory).read_record()["objective"]["value"]

    # Hydra saves its arguments, and the values of env_copy, which jobs inherit anyway.
    arguments = [redact_override(text) for text in overrides if not text.startswith("output_dir=")]
    arguments += [f"hydra.sweep.dir={quoted(folder)}", "hydra.job.chdir=false"]
    arguments.append("hydra.job.env_copy=[]")
    code = 0
    try:
        composer.search_path.run_main(composer.root, ["--multirun", *arguments], run_job)
    except TrainingError:  # the job has printed its cause
        code = 1
    # A launcher plugin may have run the jobs elsewhere, so only their folders know.
    rows = {os.path.relpath(row.dir, folder): row for row in find_rows(Path(folder))}
    jobs = [(name, Outcome.of_record(row.record, row.config)) for name, row in rows.items()]
    write_junit(junit, "launcher sweep", jobs)
    return code or int(any(row.unmet for row in rows.values()))
