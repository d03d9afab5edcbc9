"""Tells a job that has run out of memory how to go on."""

import shlex
from contextlib import suppress
from dataclasses import replace

from launcher.config.overrides import quoted
from launcher.config.schema import SETTINGS
from launcher.config.tree import is_program, show
from launcher.errors import ConfigError
from launcher.job.job import Job, Outcome
from launcher.runs.differences import differences, global_batch
from launcher.runs.folder import RunFolder


def with_memory_advice(outcome: Outcome, job: Job) -> Outcome:
    """Add the ways to need less memory to the error of a job that ran out of it, or may have."""
    if outcome.failure not in ("memory", "kill"):
        return outcome
    if outcome.failure == "kill":
        outcome = replace(outcome, error=f"{outcome.error} That may have been for lack of memory.")
    if is_program(job.config):
        return outcome
    folder, command = RunFolder(outcome.directory or job.directory), None
    if job.trains and not job.lists_attributes:  # `check --resume` deletes its runs
        with suppress(ConfigError, OSError):
            command = _command_with_smaller_batches(job, folder)
    ways = ["mixed precision", "more trainer.devices"]
    if not job.action:
        ways.append("trainer.activation_checkpointing")
        if job.config["trainer"]["strategy"] != "fsdp":
            ways.append("trainer.strategy=fsdp")
    if not command and job.config["trainer"]["batch_size"] > 1:
        ways.insert(0, "a lower trainer.batch_size")
    if "head" in job.config:
        keys = ("sample_rate", "workspace_mb")
        ways += [f"a lower head.{key}" for key in keys if key in job.config["head"]]
        ways += ["head.dtype=bf16"] if "dtype" in job.config["head"] else []
    advice = f"To need less memory, use {', '.join(ways[:-1])} or {ways[-1]}."
    if command:
        advice += f" Or continue with the same global batch, in smaller parts:\n  {command}"
    return replace(outcome, error=f"{outcome.error}\n{advice}")


def _command_with_smaller_batches(job: Job, folder: RunFolder) -> str | None:
    """Return the command that continues the job with at most half of its batch size."""
    trainer, planned = job.config["trainer"], global_batch(job.config)
    if trainer["batch_size"] == 1:
        return None
    if folder.holds_run:
        planned = folder.read_record()["timeline"]["global_batch"]
        words = ["resume", str(folder.path), *_unrecorded_overrides(job, folder)]
    else:
        # The job may come from a sweep or from Python, so there is no command line to repeat.
        folder.keep_config(job.config)
        words = ["--from", str(folder.path), f"output_dir={quoted(str(folder.path))}"]
    share = planned // (trainer["devices"] * trainer["nodes"])
    size = max(each for each in range(1, trainer["batch_size"] // 2 + 1) if share % each == 0)
    words += [f"trainer.batch_size={size}", f"trainer.accumulate={share // size}"]
    return shlex.join(["launcher", *words])


def _unrecorded_overrides(job: Job, folder: RunFolder) -> list[str]:
    """Return the settings of this launch that a resume wouldn't find in the run's folder."""
    changes = differences(folder.read_config(), job.config)
    for key in ("output_dir", "trainer.batch_size", "trainer.accumulate"):
        changes.pop(key, None)
    return [
        f"{key}={quoted(new) if isinstance(new, str) else show(new)}"
        for key, (old, new) in changes.items()
        if key in SETTINGS and "not set" not in (old, new)
    ]
