import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.command import Command
from tests.huge_pages import move_to_huge_pages
from tests.references import reference_cases

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Test workers run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Under nohup, every launch would inherit its deafness to a closed terminal.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
# Indexes are cached in a folder of the tests' own. Downloaded models stay where they are.
_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
os.environ["XDG_CACHE_HOME"] = _cache.name
# For tests/preloaded.py. The workers inherit it from pytest's main process, and so share it.
_compositions = tempfile.TemporaryDirectory()
os.environ.setdefault("TESTS_COMPOSITIONS", _compositions.name)


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, help="run every kill-and-resume case, so often")
    parser.addoption("--reference", type=Path, default=Path(__file__).parent / "reference")
    parser.addoption("--data", type=Path, help="real data sets, for tests/acceptance")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "acceptance" and not config.getoption("data")) or None


def pytest_collection_finish():
    # Or the many small objects of each composition would have the collector walk all of torch.
    gc.freeze()
    gc.set_threshold(20_000)
    move_to_huge_pages()


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("reference"):
        cases = reference_cases(metafunc.config.getoption("reference"), *marker.args)
        metafunc.parametrize("case", cases, ids=[case["name"] for case in cases])


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def data(pytestconfig):
    return pytestconfig.getoption("data").resolve()


@pytest.fixture
def launcher(tmp_path):
    """The real command, in a working folder that holds a user's own modules and `conf/`."""
    shutil.copytree(Path(__file__).parent / "project", tmp_path, dirs_exist_ok=True)
    command = Command(tmp_path)
    yield command
    command.kill_all()


@pytest.fixture
def own_modules(monkeypatch):
    """Lets this process import the modules of the user's project."""
    monkeypatch.syspath_prepend(Path(__file__).parent / "project")
