import os

import pytest

from launcher.cli import run_command
from tests.results.folders import WANDB_OFFLINE, RunWriter

os.environ.update(WANDB_OFFLINE)  # before a test module imports the client


@pytest.fixture
def write_run(tmp_path):
    return RunWriter(tmp_path / "sweep")


@pytest.fixture
def command(capsys):
    """The command line, in this process. Gives stdout, or stderr if it should fail."""

    def run(*arguments, code=0):
        assert run_command([str(argument) for argument in arguments]) == code
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return run
