"""Runs `launcher` in real processes, forked from a server that has imported torch once."""

import json
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from trainers.system.signals import stop_signals_blocked

TINY = (
    "dataset.num_classes=41",
    "dataset.samples_per_class=8",
    "dataset.image_size=8",
    "model.widths=[4]",
    "model.embedding_size=8",
    "trainer.batch_size=8",
    "trainer.duration=6steps",
    "trainer.device=cpu",
    "eval.every=3",
    "log.every=2",
)

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preloaded"])


def _run(arguments, cwd, output, environment):
    os.setsid()
    os.chdir(cwd)
    os.environ.update(environment)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(output / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = ["launcher", *arguments]
    from launcher.__main__ import main
    from tests import remotes
    from tests.preloaded import draw_no_plots, fork_the_sweeps_server

    if "DRAW_PLOTS" not in environment:
        draw_no_plots()
    if "CUDA_VISIBLE_DEVICES" not in environment:  # those tests are about clean processes
        fork_the_sweeps_server()
    remotes.prepare()
    if arguments[:1] == ["train.py"]:  # a user's Hydra program
        _run_program(arguments)
    else:
        main()


def _run_program(arguments):
    if "NEW_INTERPRETER" in os.environ:
        os.execv(sys.executable, [sys.executable, *arguments])
    with stop_signals_blocked():  # now, so that no job inherits what the script sets up
        forkserver.ensure_running()
    sys.argv, sys.path[:0] = arguments, [os.getcwd()]
    runpy.run_path(arguments[0], run_name="__main__")


@dataclass
class Result:
    code: int
    out: str
    err: str


class Launch:
    def __init__(self, arguments, cwd, environment):
        self._output = tempfile.TemporaryDirectory()
        arguments = [str(argument) for argument in arguments]
        self._process = _context.Process(
            target=_run, args=(arguments, cwd, Path(self._output.name), environment)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def running(self):
        return self._process.is_alive()

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def signal(self, number, whole_group=False):
        with suppress(ProcessLookupError):
            (os.killpg if whole_group else os.kill)(self.pid, number)

    def wait(self, timeout=180):
        self._process.join(timeout)
        out, err = (Path(self._output.name, name).read_text() for name in ("out", "err"))
        assert not self.running, f"still running:\n{err}"
        return Result(self._process.exitcode, out, err)


class Command:
    def __init__(self, cwd):
        self.cwd = cwd
        self._launches = []

    def start(self, *arguments, **environment):
        self._launches.append(Launch(arguments, self.cwd, environment))
        return self._launches[-1]

    def __call__(self, *arguments, code=0, timeout=180, **environment):
        result = self.start(*arguments, **environment).wait(timeout)
        assert result.code == code, result.err
        return result

    def train(self, *overrides, into="run", base=TINY, code=0, **environment):
        result = self(*base, *overrides, f"output_dir={into}", code=code, **environment)
        return Run(self.cwd / into, result)

    def refused(self, *arguments):
        """The message of a command that must fail as bad input, and leave no run folder."""
        result = self(*arguments, code=2)
        assert "Traceback" not in result.err
        assert not (self.cwd / "outputs").exists()
        return result.err

    def kill_all(self):
        for launch in self._launches:
            if launch.running:
                launch.signal(signal.SIGKILL, whole_group=True)


@dataclass
class Run:
    dir: Path
    result: Result | None = None

    @property
    def record(self):
        return json.loads((self.dir / "run.json").read_text())

    @property
    def events(self):
        path = self.dir / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line, parse_constant=_not_json) for line in lines]

    def series(self, name):
        return {event["step"]: event[name] for event in self.events if name in event}

    @property
    def step(self):
        return max((event["step"] for event in self.events), default=-1)

    @property
    def weights(self):
        return load_file(self.dir / "model.safetensors")

    @property
    def saved_steps(self):
        return sorted(int(path.name[5:]) for path in self.dir.glob("checkpoints/step-*"))

    def checkpoint(self, step=None):
        return self.dir / "checkpoints" / f"step-{self.saved_steps[-1] if step is None else step}"

    def rows(self, step=None):
        """The head's whole tables."""
        files = self.checkpoint(step).glob("head-*")
        parts = [load_file(f) for f in sorted(files, key=lambda f: int(f.name.split("-")[1]))]
        return {key: torch.cat([part[key] for part in parts]) for key in (parts or [{}])[0]}

    def snapshot(self):
        return {path: path.is_file() and path.read_bytes() for path in self.dir.rglob("*")}


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def assert_same_run(actual, expected):
    """Bit for bit, in everything but timings."""

    def results(run):
        timed = ("time/", "samples_per_second", "tokens_per_second")
        return [{k: v for k, v in event.items() if not k.startswith(timed)} for event in run.events]

    assert results(actual) == results(expected)
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
    torch.testing.assert_close(actual.rows(), expected.rows(), rtol=0, atol=0)
    assert actual.record["objective"] == expected.record["objective"]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while True:
        started = time.thread_time()
        if condition():
            return
        assert time.monotonic() < deadline, "timed out"
        # Looking takes at most a tenth of a core, which the awaited processes need.
        time.sleep(max(0.001, 9 * (time.thread_time() - started)))


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))
