"""Calls a function in a new Python process, so that its crash or hang is only a result."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

# The caller's import path comes first, since the working folder may have its own `trainers/`.
_CHILD = (
    "import json, sys; sys.path[:], *call = json.loads(sys.argv[1]); "
    "from trainers.system.isolation import _serve; _serve(*call)"
)


class CallFailed(Exception):
    """An isolated call has raised, crashed or timed out. The message says how, in one line."""


def call_isolated(function: str, *arguments: Any, timeout: float) -> Any:
    """Call a function, and end every process that it has started.

    Args:
        function: Its name, as "package.module:function".
        arguments: Its arguments. These and its result must fit JSON.
        timeout: The seconds that it may take, with the start of Python.

    Raises:
        CallFailed: If it raised, crashed or took too long.
    """
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        answer = Path(folder, "answer.json")
        call = json.dumps([[*map(str, sys.path)], str(answer), function, arguments])
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD, call],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            code = child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise CallFailed(f"it gave no answer within {timeout:.0f} s") from None
        finally:
            _end(child)
        if code or not answer.exists():
            output.seek(0)
            last_words = output.read().decode(errors="replace").strip().splitlines()[-1:]
            how = f"exited with code {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
            raise CallFailed(": ".join([f"its process {how}", *last_words]))
        outcome = json.loads(answer.read_text())
    if "error" in outcome:
        raise CallFailed(outcome["error"])
    return outcome["result"]


def _end(child: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    assert child.stdin is not None
    child.stdin.close()
    with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver can't die
        child.wait(5)


def _serve(answer: str, function: str, arguments: list[Any]) -> None:
    def end_with_the_caller() -> None:
        os.read(0, 1)  # nothing is ever written, so this returns when the caller is gone
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_caller, daemon=True).start()
    try:
        outcome = {"result": pkgutil.resolve_name(function)(*arguments)}
    except Exception as error:
        outcome = {"error": " ".join(f"{type(error).__name__}: {error}".split())[:500]}
    Path(answer).write_text(json.dumps(outcome))
    os._exit(0)  # after a CUDA error, even the interpreter's shutdown can hang
