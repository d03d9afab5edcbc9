"""A call in a process of its own: whatever it does, the caller goes on and nothing is left."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.command import all_gone, wait_until
from trainers.system.isolation import CallFailed, call_isolated

LINGERING = """
import os, subprocess, time
open({file!r}, "w").write(f"{{os.getpid()}} {{subprocess.Popen(['sleep', '600']).pid}} .")
time.sleep(600)
"""


def is_written(file):
    return file.exists() and file.read_text().endswith(".")


def are_gone(file):
    pids = map(int, file.read_text().split()[:2])
    try:
        return all_gone([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)])
    except psutil.NoSuchProcess:
        return False


def test_the_result_comes_back_whatever_is_printed_or_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "trainers").mkdir()
    for name in ("json.py", "trainers/__init__.py"):
        (tmp_path / name).write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*filter(None, sys.path), str(tmp_path)])
    assert call_isolated("builtins:eval", "print('noise') or {'a': [1]}", timeout=60) == {"a": [1]}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("raise SystemExit('no driver')", "exited with code 1: no driver"),
        ("import os; os._exit(0)", "exited with code 0"),
        ("import os; os.kill(os.getpid(), 9)", "died: Killed"),
    ],
)
def test_each_ending_is_told_in_a_line(code, message):
    with pytest.raises(CallFailed, match=message):
        call_isolated("builtins:exec", code, timeout=60)


def test_a_hang_is_ended_with_all_that_it_started(tmp_path, monkeypatch):
    file, wait = tmp_path / "pids", subprocess.Popen.wait

    def wait_once_it_hangs(process, timeout):
        wait_until(lambda: is_written(file))
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_once_it_hangs)
    with pytest.raises(CallFailed, match="no answer within"):
        call_isolated("builtins:exec", LINGERING.format(file=str(file)), timeout=0.01)
    wait_until(lambda: are_gone(file))


def test_it_ends_when_its_caller_is_killed(tmp_path):
    file = tmp_path / "pids"
    call = f"call_isolated('builtins:exec', {LINGERING.format(file=str(file))!r}, timeout=600)"
    code = f"from trainers.system.isolation import call_isolated; {call}"
    caller = subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent.parent)
    wait_until(lambda: is_written(file))
    caller.kill()
    caller.wait()
    wait_until(lambda: are_gone(file))
