"""What `backend="auto"` means on a GPU: Triton, on a card where it has proved right and faster."""

import hashlib
import json
import logging
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock
from platformdirs import user_cache_path

from trainers.atomic_write import replace_file
from trainers.gpus import driver_version
from trainers.isolation import CallFailed, call_isolated

log = logging.getLogger(__name__)

_TRIAL = "trainers.heads.trial:try_backend"
_TRIAL_SECONDS = 240
# A trial may also fail for a passing reason, such as a full card or a missing compiler.
_FAILURE_KEPT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Verdict:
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


def cuda_backend(device: torch.device) -> str:
    """The backend for this card: "triton" or "torch"."""
    verdict = triton_verdict(device)
    if verdict.failed:
        log.warning("The head uses its torch backend. %s Run launcher doctor.", verdict.reason)
    return verdict.backend


def agreed(backend: str, device: torch.device, group: "dist.ProcessGroup | None" = None) -> str:
    """The backend for all ranks, which must all call this: Triton only if each has chosen it."""
    if not (dist.is_available() and dist.is_initialized()):
        return backend
    passed = torch.tensor([int(backend == "triton")], device=device)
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
    """All that a verdict depends on."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    code = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    # Read, not imported, since even that may crash. Nightly builds of torch bring another package.
    packages = (metadata.distributions(name=name) for name in ("triton", "pytorch-triton"))
    triton = [package.version for found in packages for package in found]
    versions = [driver_version(), torch.version.cuda, torch.__version__, *triton]
    return [torch.cuda.get_device_name(device), *versions, code]
