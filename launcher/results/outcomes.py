"""Tells how jobs ended: on the console, and as JUnit XML for a CI system.

A result goes to stdout, as JSON for a program and in a short form on a terminal.
"""

import json
import math
import os
import re
import shlex
import sys
import xml.etree.ElementTree as ET
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.config.tree import Tree, show
from launcher.errors import ConfigError
from launcher.job.job import Outcome
from launcher.runs.folder import Record, RunFolder
from launcher.runs.outputs import SWEEP_FILES, check_output, paths_in, writing

#: These jobs didn't fail, but have no final metrics to judge.
_SKIPPED = ("pending", "paused", "pruned")
_RESULT_FIELDS = ("status", "step", "objective", "metrics")


def print_errors(outcome: Outcome) -> int:
    """Print a job's error and the conditions that it has failed, and return its exit code."""
    if outcome.error:
        print(f"{outcome.traceback or ''}error: {outcome.error}", file=sys.stderr)
    elif is_main_rank():
        for failure in outcome.unmet:
            print(f"error: {failure}", file=sys.stderr)
    return outcome.exit_code


def print_training_outcome(outcome: Outcome, config: Tree) -> int:
    """Print a training job's result or its error, and return its exit code."""
    if outcome.status == "pending" and outcome.directory:
        print_submitted(outcome.directory)
        return 0
    run = RunFolder(outcome.directory) if outcome.directory else None
    if run is None or not run.holds_run or outcome.error or not is_main_rank():
        return print_errors(outcome)
    record = run.read_record()
    if sys.stdout.isatty():
        print(f"The run is in {run.path}\n{describe_objective(run, record)}")
    else:
        print(json.dumps({"dir": str(run.path)} | {key: record[key] for key in _RESULT_FIELDS}))
        if config["log"]["level"] in ("debug", "info"):
            print(describe_objective(run, record), file=sys.stderr)
    if outcome.status != "finished":
        print(f"To continue: launcher resume {shlex.quote(str(run.path))}", file=sys.stderr)
    return print_errors(outcome)


def print_submitted(folder: Path) -> None:
    """Print the folder of the jobs that `cluster.wait=false` has left to Slurm."""
    if not sys.stdout.isatty():
        print(json.dumps({"dir": str(folder), "status": "pending"}))
    name = shlex.quote(str(folder))
    print(f"To watch: launcher runs {name}\nTo stop: launcher stop {name}", file=sys.stderr)


def print_result(result: Mapping[str, Any]) -> None:
    """Print the result of a command such as `eval`: on a terminal, a line for each entry."""
    if not sys.stdout.isatty():
        print(json.dumps(result))
        return
    width = max(map(len, result), default=0)
    for name, value in result.items():
        print(f"{name:<{width}}  {f'{value:.4g}' if isinstance(value, float) else show(value)}")


def describe_objective(run: RunFolder, record: Record) -> str:
    """Return a sentence that compares a run's objective with its first value and its best one.

    The values come from metrics.jsonl, so they cover all launches of the run.
    """
    name, mode = record["objective"]["name"], record["objective"]["mode"]
    scores = {event["step"]: event[name] for event in run.read_events(name) if name in event}
    if not scores:
        return f"{name} has no value yet."
    first, last = min(scores), max(scores)

    def at(step: int) -> str:
        return f"{math.nan if scores[step] is None else scores[step]:.4g} at step {step}"

    if first == last:
        return f"{name} is {at(last)}."
    sentence = f"{name} went from {at(first)} to {at(last)}."
    finite = [step for step, score in scores.items() if score is not None]
    if not finite:
        return sentence
    choose = max if mode == "max" else min
    best = choose(finite, key=lambda step: scores[step])
    return f"{sentence} The best was {at(best)}."


def is_main_rank() -> bool:
    """Return whether this is rank 0 under torchrun, or a process that torchrun didn't start."""
    return os.environ.get("RANK", "0") == "0"


def check_junit_path(path: Path | None, configs: Iterable[Tree], folder: str | None = None) -> None:
    """Refuse a path that would overwrite something.

    `folder` is that of the run or the sweep, and may not exist yet.
    """
    if path is None:
        return
    if path.is_dir() or (path.is_file() and path.read_bytes().lstrip()[:1] not in (b"", b"<")):
        raise ConfigError(f"--junit: {path} exists, and is not XML. Choose another name.")
    if folder:
        file, root = path.resolve(), Path(folder).resolve()
        is_sweep_file = any(file.is_relative_to(root / name) for name in SWEEP_FILES)
        if is_sweep_file or RunFolder(root).owns(file) or root.is_relative_to(file):
            raise ConfigError(f"--junit: {folder} needs the name {path}. Choose another.")
    check_output("--junit", path, {given for config in configs for given in paths_in(config)})


def write_junit(path: Path | None, command: str, jobs: Sequence[tuple[str, Outcome]]) -> None:
    """Write a test case for each named job, unless `path` is None."""
    if path is None:
        return
    suites = ET.Element("testsuites")
    suite = ET.SubElement(suites, "testsuite", name=command, tests=str(len(jobs)), errors="0")
    for name, outcome in jobs:
        case = ET.SubElement(suite, "testcase", classname="launcher", name=_xml_safe(name))
        if outcome.exit_code:
            cause = _xml_safe(outcome.error or "\n".join(outcome.unmet) or outcome.status)
            failure = ET.SubElement(case, "failure", message=cause.splitlines()[0])
            failure.text = _xml_safe(outcome.traceback or "") + cause
        elif outcome.status in _SKIPPED:
            ET.SubElement(case, "skipped", message=outcome.status)
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    with writing("--junit", path):
        ET.ElementTree(suites).write(path, encoding="utf-8", xml_declaration=True)


def _xml_safe(text: str) -> str:
    """Return the text without the characters that XML forbids."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]", "\ufffd", text)
