"""How jobs ended, as JUnit XML for a CI system."""

import re
import xml.etree.ElementTree as ET
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.job.job import Outcome
from launcher.runs.folder import RunFolder
from launcher.runs.outputs import SWEEP_FILES, check_output, paths_in, writing

#: These jobs didn't fail, but have no final metrics to judge.
_SKIPPED = ("pending", "paused", "pruned")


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
        is_sweeps = any(file.is_relative_to(root / name) for name in SWEEP_FILES)
        if is_sweeps or RunFolder(root).owns(file) or root.is_relative_to(file):
            raise ConfigError(f"--junit: {folder} needs the name {path}. Choose another.")
    check_output("--junit", path, {given for config in configs for given in paths_in(config)})


def write_junit(path: Path | None, command: str, jobs: Sequence[tuple[str, Outcome]]) -> None:
    """Write a test case for each named job, unless `path` is None."""
    if path is None:
        return
    suites = ET.Element("testsuites")
    suite = ET.SubElement(suites, "testsuite", name=command, tests=str(len(jobs)), errors="0")
    for name, outcome in jobs:
        case = ET.SubElement(suite, "testcase", classname="launcher", name=_legal(name))
        if outcome.exit_code:
            cause = _legal(outcome.error or "\n".join(outcome.unmet) or outcome.status)
            failure = ET.SubElement(case, "failure", message=cause.splitlines()[0])
            failure.text = _legal(outcome.traceback or "") + cause
        elif outcome.status in _SKIPPED:
            ET.SubElement(case, "skipped", message=outcome.status)
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    with writing("--junit", path):
        ET.ElementTree(suites).write(path, encoding="utf-8", xml_declaration=True)


def _legal(text: str) -> str:
    """Return the text without the characters that XML forbids."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]", "\ufffd", text)
