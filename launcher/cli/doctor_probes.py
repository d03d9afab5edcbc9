"""The checks of `launcher doctor`. Each public function is called in a new process.

A check has "failed" if a job with default settings would meet the fault. Otherwise a fault is a
"warning".
"""

import copy
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from importlib import metadata

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from launcher.config.built_in import option_defaults
from launcher.job.build import loader_workers
from launcher.runs.provenance import cores, provenance
from trainers.optim import precision as modes
from trainers.partial_fc import trial
from trainers.partial_fc.backends import triton_verdict
from trainers.system.gpus import driver_version
from trainers.world import World, choose_device

Check = dict[str, str]

#: The gradients' largest error, relative to their norm. TF32 sets the one for fp32.
_TOLERANCES = {"fp32": 0.01, "bf16": 0.1, "fp16": 0.02}
_RANKS_WAIT = timedelta(seconds=60)


def machine() -> list[Check]:
    """Check the versions, the devices, the cores and each precision."""
    checks = [_check("versions", _versions), _check("devices", _devices)]
    device = _device()
    checks.append(_check("cores", partial(_cores, device)))
    default = _precision("auto", device).name
    for name in _TOLERANCES:
        action = partial(_try_precision, name, device)
        checks.append(_check(f"amp={name}", action, needed=name in ("fp32", default)))
        if name == default:
            checks[-1]["detail"] += " This is amp=auto."
    return checks


def head() -> list[Check]:
    """Check each backend of the head."""
    device = _device()
    # Triton is tried in another process. That must come first, since a GPU in exclusive-process
    # mode admits only one process at a time.
    verdict = triton_verdict(device, anew=True) if device.type == "cuda" else None
    checks = [_check("head torch", partial(_try_head, device))]
    if verdict:
        detail = f"{verdict.reason} head.backend=auto takes {verdict.backend}."
        checks.append(_result("head triton", "warning" if verdict.failed else "ok", detail))
    return checks


def ranks() -> list[Check]:
    """Check that several ranks can exchange tensors."""
    # device_count() doesn't initialize CUDA. If it did, the forked ranks could not use CUDA.
    gpus = torch.cuda.device_count()
    kind, size = ("cuda", gpus) if gpus > 1 else ("cpu", 2)
    return [_check("ranks", partial(_try_ranks, kind, size), needed=gpus > 1)]


def _check(name: str, action: Callable[[], str], needed: bool = True) -> Check:
    try:
        return _result(name, "ok", action())
    except Exception as error:
        detail = str(error).strip().splitlines() or [type(error).__name__]
        return _result(name, "failed" if needed else "warning", detail[-1].rstrip(".") + ".")


def _result(name: str, status: str, detail: str) -> Check:
    return {"name": name, "status": status, "detail": detail}


def _device() -> torch.device:
    """Return the first GPU, or the CPU if torch can use none. `_devices` reports why."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _versions() -> str:
    versions = provenance()["versions"]
    with suppress(metadata.PackageNotFoundError):
        versions["triton"] = metadata.version("triton")
    if torch.cuda.is_available():
        versions |= {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
        versions["driver"] = driver_version()
    return ", ".join(f"{name} {version}" for name, version in versions.items()) + "."


def _devices() -> str:
    if choose_device("auto", 0).type == "cpu":
        return f"No GPU. The CPU has {torch.backends.cpu.get_cpu_capability()}."
    cards = []
    for index in range(torch.cuda.device_count()):
        # A build of torch that lacks this card's architecture fails only in its first kernel.
        torch.ones(1, device=torch.device("cuda", index)).sum().item()
        card = torch.cuda.get_device_properties(index)
        free, total = torch.cuda.mem_get_info(index)
        memory = f"{free / 2**30:.0f} of {total / 2**30:.0f} GiB free"
        cards.append(f"{index}: {card.name}, sm_{card.major}{card.minor}, {memory}")
    return "; ".join(cards) + "."


def _cores(device: torch.device) -> str:
    settings = {"workers": "auto", "devices": max(1, torch.cuda.device_count())}
    workers = loader_workers(settings, device)
    return f"{cores()} usable. trainer.workers=auto is {workers} for each device."


def _precision(name: str, device: torch.device) -> modes.Precision:
    settings = {k: v for k, v in option_defaults("amp", name).items() if not k.startswith("_")}
    return getattr(modes, name)(device, **settings)


class _Layers(nn.Module):
    """A network with one layer of each kind that a GPU runs through a library of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(3, 32, 3), nn.Linear(32, 32)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.linear(self.convolution(images).flatten(2).mT)[:, None]
        return F.scaled_dot_product_attention(tokens, tokens, tokens)


def _try_precision(name: str, device: torch.device) -> str:
    precision = _precision(name, device)
    torch.manual_seed(0)
    exact, images = _Layers().double(), torch.randn(4, 3, 10, 10)
    model = copy.deepcopy(exact).to(device, torch.float32)
    exact(images.double()).square().sum().backward()
    with precision.autocast():
        output = model(images.to(device))
    output.float().square().sum().backward()
    expected, actual = (
        torch.cat([p.grad.flatten().cpu() for p in each.parameters() if p.grad is not None])
        for each in (exact, model)
    )
    error = float((actual - expected).norm() / expected.norm())
    if not error <= _TOLERANCES[name]:
        raise ArithmeticError(f"The gradients of a small network are off by {error:.1%}.")
    speed = _product_speed(precision.dtype, device)
    return f"Gradients match fp64 within {error:.0e}. Matrix products do {speed:,.1f} GFLOP/s."


def _product_speed(dtype: torch.dtype, device: torch.device) -> float:
    size = 4096 if device.type == "cuda" else 256
    matrix, seconds = torch.randn(size, size, device=device).to(dtype), []
    for _ in range(5):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds) / 1e9


def _try_head(device: torch.device) -> str:
    trial.compare_with_autograd(device)
    seconds = trial.step_seconds(["torch"], device)["torch"]
    return f"It matches plain autograd, and takes {seconds * 1e3:.2f} ms for a step."


def _try_ranks(kind: str, size: int) -> str:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # only to choose an interface
    with tempfile.TemporaryDirectory() as folder:
        speeds = torch.multiprocessing.get_context("fork").SimpleQueue()
        arguments = (kind, size, os.path.join(folder, "store"), speeds.put)
        torch.multiprocessing.start_processes(_rank, arguments, size, start_method="fork")
    where = "GPUs over NCCL" if kind == "cuda" else "CPU processes over gloo"
    return f"{size} {where} agree, and sum a tensor at {speeds.get():.1f} GB/s."


def _rank(rank: int, kind: str, size: int, file: str, report: Callable[[float], None]) -> None:
    store = dist.FileStore(file, size)
    world = World.meet(choose_device(kind, rank), store, rank, size, _RANKS_WAIT)
    if world.gather(rank) != list(range(size)):
        raise ArithmeticError("The ranks' values arrived out of order.")
    seconds = []
    for _ in range(3):  # the first also connects them
        values = torch.full((2**24 if kind == "cuda" else 2**20,), rank + 1.0, device=world.device)
        started = time.perf_counter()
        dist.all_reduce(values)
        if not (values == size * (size + 1) / 2).all():
            raise ArithmeticError("A sum over the ranks is wrong.")
        seconds.append(time.perf_counter() - started)
    if world.is_main:
        report(values.nbytes / min(seconds) / 1e9)
    dist.destroy_process_group()
