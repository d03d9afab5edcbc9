"""Which code makes a step's passes: torch's operations, or Triton kernels that fuse them.

`backend="auto"` takes Triton on a card where it has proved right and faster, in `trial.py`.
"""

import hashlib
import json
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor

from trainers.errors import InputError
from trainers.partial_fc.checks import check_choice
from trainers.partial_fc.sampler import SampledClasses, sample_classes
from trainers.partial_fc.softmax import Softmax
from trainers.partial_fc.tables import Tables
from trainers.system.atomic_write import replace_file
from trainers.system.gpus import driver_version
from trainers.system.isolation import CallFailed, call_isolated

log = logging.getLogger(__name__)

BACKENDS = ("auto", "torch", "triton")

_TRIAL = "trainers.partial_fc.trial:try_backend"
_TRIAL_SECONDS = 240
# A trial may also fail for a passing reason, such as a full card or a missing compiler.
_FAILURE_KEPT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Verdict:
    """The outcome of a trial of the Triton kernels."""

    backend: str
    reason: str
    failed: bool = False


_CARD_IS_BUSY = Verdict(
    "torch",
    "The trial of the Triton kernels could not get the card, which is full, or in "
    "exclusive-process mode and held by another process or by this job.",
    failed=True,
)
#: The verdicts that could not be written, by the file that should have held each.
_unsaved: dict[Path, Verdict] = {}


class Backend(NamedTuple):
    """The three parts of a step that Triton can replace."""

    sample_classes: Callable[[Tensor, range, float, int], SampledClasses]
    tables: type[Tables]
    softmax: type[Softmax]


def check_backend(name: str, device: torch.device) -> None:
    """Refuse a backend that can't run on this device."""
    check_choice("backend", name, BACKENDS)
    if name == "triton":
        if not find_spec("triton"):
            raise InputError("backend='triton' needs Triton. Install it, or use backend='torch'.")
        from trainers.partial_fc.triton import launch

        launch.check_device(device)


def load_backend(name: str, device: torch.device) -> Backend:
    """Return the code of the "torch" or the "triton" backend."""
    check_backend(name, device)
    if name == "torch":
        return Backend(sample_classes, Tables, Softmax)
    from trainers.partial_fc.triton import sampler, softmax, tables

    return Backend(sampler.sample_classes, tables.TritonTables, softmax.TritonSoftmax)


def cuda_backend(device: torch.device) -> str:
    """Return the backend for this card: "triton" or "torch"."""
    verdict = triton_verdict(device)
    if verdict.failed:
        log.warning("The head uses its torch backend. %s Run launcher doctor.", verdict.reason)
    return verdict.backend


def agree_on_backend(
    backend: str, device: torch.device, group: "dist.ProcessGroup | None" = None
) -> str:
    """Return "triton" if every rank has chosen it, and else "torch". All ranks must call this."""
    if not (dist.is_available() and dist.is_initialized()):
        return backend
    passed = torch.tensor([1 if backend == "triton" else 0], device=device)
    dist.all_reduce(passed, dist.ReduceOp.MIN, group)
    return "triton" if passed.item() else "torch"


def triton_verdict(device: torch.device, anew: bool = False) -> Verdict:
    """Try the kernels on this card, unless an earlier process has.

    The trial runs in a process of its own, and a card in exclusive-process mode admits only one.
    So call this before the card is first used. The call itself makes no CUDA context.

    Args:
        device: The card.
        anew: Try them in any case, and replace what was kept.
    """
    if not find_spec("triton"):
        return Verdict("torch", "Triton is not installed.")
    key = hashlib.sha256(repr(_circumstances(device)).encode()).hexdigest()[:16]
    file = user_cache_path("launcher") / "backends" / f"{key}.json"
    with ExitStack() as stack:
        # One of a node's ranks, or of a sweep's jobs, makes the trial while the others wait.
        with suppress(OSError, NotImplementedError):
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock"), 2 * _TRIAL_SECONDS))
        if not anew and (verdict := _unsaved.get(file) or _read(file)):
            return verdict
        verdict = _try_triton(device)
        if verdict is not _CARD_IS_BUSY:
            try:
                replace_file(file, json.dumps(asdict(verdict)).encode())
            except OSError:
                _unsaved[file] = verdict
    return verdict


def _try_triton(device: torch.device) -> Verdict:
    log.info("Trying the head's Triton kernels, which is done once for each kind of GPU.")
    try:
        seconds = call_isolated(_TRIAL, "triton", str(device), timeout=_TRIAL_SECONDS)
    except CallFailed as error:
        return Verdict("torch", f"The trial of the Triton kernels failed: {error}.", failed=True)
    if seconds is None:
        return _CARD_IS_BUSY
    times = f"{seconds['triton'] * 1e3:.2f} ms for a step, and torch {seconds['torch'] * 1e3:.2f}"
    return Verdict(min(seconds, key=seconds.get), f"Triton matches torch. It takes {times} ms.")


def _read(file: Path) -> Verdict | None:
    with suppress(OSError, ValueError, TypeError):
        verdict = Verdict(**json.loads(file.read_text()))
        if not verdict.failed or time.time() - file.stat().st_mtime < _FAILURE_KEPT_SECONDS:
            return verdict
    return None


def _circumstances(device: torch.device) -> list[object]:
    """Return all that a verdict depends on."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    code = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    # Read, not imported, since even that may crash. Nightly builds of torch bring another package.
    packages = (metadata.distributions(name=name) for name in ("triton", "pytorch-triton"))
    triton = [package.version for found in packages for package in found]
    versions = [driver_version(), torch.version.cuda, torch.__version__, *triton]
    return [torch.cuda.get_device_name(device), *versions, code]
