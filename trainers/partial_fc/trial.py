"""Tries a backend of Partial FC on this machine: whether it is right, and how long a step takes."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trainers.partial_fc import PADDING
from trainers.partial_fc.dense import DenseHead
from trainers.partial_fc.head import PartialFC
from trainers.rows import read_floats, write_floats

# These are no multiples of a kernel's block size, so that its masks are tried too.
_BATCH, _WIDTH = 33, 72
_LR, _MOMENTUM, _DECAY = 0.05, 0.9, 0.05
_SHARED: dict[str, Any] = {"embedding_size": _WIDTH, "weight_decay": _DECAY, "seed": 0}
#: Whether the products are in half precision, and the head's settings.
_CASES: list[tuple[bool, dict[str, Any]]] = [
    (False, {"num_classes": 9001, "sample_rate": 0.3, "nesterov": True, "workspace_mb": 0.5}),
    (True, {"num_classes": 9001, "sample_rate": 0.3}),
    (True, {"num_classes": 1001, "rule": "adamw", "eps": 1e-2, "dtype": "bf16"}),
    (False, {"num_classes": 9001, "sample_rate": 0.3, "dtype": "int8", "logq": True}),
    (False, {"num_classes": 301, "sub_centers": 3, "filter_threshold": 0.2}),
]
#: Of a result's error, relative to its norm.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
#: Classes, batch size and timed steps. On a GPU this takes about 1.5 GiB.
_TIMED = {"cuda": (250_000, 512, 20), "cpu": (20_000, 64, 3)}

Results = dict[str, Tensor]


class Mismatch(Exception):
    """A backend's result is wrong."""


def try_backend(backend: str, device_name: str) -> dict[str, float] | None:
    """Return the seconds of a step with torch and with this backend, or raise if they differ.

    Return None if this process can't get the card, which says nothing about the backend.
    """
    device = torch.device(device_name)
    if device.type == "cuda":
        try:
            torch.cuda.set_device(device)
            torch.cuda.synchronize(device)
        except RuntimeError:
            return None
    compare_with_torch(backend, device)
    return step_seconds(["torch", backend], device)


def compare_with_torch(backend: str, device: torch.device) -> None:
    """Raise if the backend's results differ from those of the torch backend."""
    for half, settings in _CASES:
        products = _half(device) if half else torch.float32
        actual, expected = (
            _train(PartialFC(**_SHARED, **settings, backend=name, device=device), products)
            for name in (backend, "torch")
        )
        coarsest = torch.bfloat16 if "dtype" in settings else products
        _compare(actual, expected, _TOLERANCES[coarsest], str(settings))


def compare_with_autograd(device: torch.device) -> None:
    """Raise if the torch backend differs from a dense parameter under `torch.optim.SGD`."""
    actual = _train(PartialFC(1001, **_SHARED, backend="torch", device=device), torch.float32)
    expected = _train(DenseHead(1001, _WIDTH, seed=0, device="cpu"), torch.float32)
    _compare(actual, expected, _TOLERANCES[torch.float32], "every class sampled")


def step_seconds(backends: list[str], device: torch.device) -> dict[str, float]:
    return {name: statistics.median(list(_timed_steps(name, device))[2:]) for name in backends}


def _timed_steps(backend: str, device: torch.device) -> Iterator[float]:
    """Yield each step's seconds. The first two steps also compile and allocate."""
    classes, batch, steps = _TIMED[device.type]
    head = PartialFC(classes, 512, 0.2, backend=backend, seed=0, device=device)
    embeddings, labels = _batch(0, batch, head)
    synchronize = torch.get_device_module(device).synchronize
    for _ in range(2 + steps):
        synchronize(device)
        started = time.perf_counter()
        _step(head, embeddings, labels, _half(device))
        synchronize(device)
        yield time.perf_counter() - started


def _train(head: PartialFC | DenseHead, products: torch.dtype) -> Results:
    """Take two steps, so that the second uses the first one's momentum."""
    # Drawn here, since a GPU's generator gives a head other centers than the CPU's.
    tables, every_row = head.rows(), slice(None)
    drawn = torch.randn(head.centers.shape, generator=torch.Generator().manual_seed(0))
    write_floats(tables, "centers", every_row, F.normalize(drawn, dim=-1))
    before = read_floats(tables, "centers", every_row)
    dense = isinstance(head, DenseHead)
    optimizer = torch.optim.SGD([head.centers], _LR, _MOMENTUM, 0, _DECAY) if dense else None
    results = {}
    for number in (1, 2):
        embeddings, labels = _batch(number, _BATCH, head)
        results[f"loss {number}"] = _step(head, embeddings, labels, products)
        assert embeddings.grad is not None
        results[f"gradient {number}"] = embeddings.grad
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
    return results | tables | {"centers": read_floats(tables, "centers", every_row) - before}


def _step(
    head: PartialFC | DenseHead, embeddings: Tensor, labels: Tensor, products: torch.dtype
) -> Tensor:
    with torch.autocast(embeddings.device.type, products, enabled=products != torch.float32):
        loss = head(embeddings, labels)
    loss.backward()
    head.step(_LR)
    return loss.detach()


def _batch(seed: int, size: int, head: PartialFC | DenseHead) -> tuple[Tensor, Tensor]:
    generator, device = torch.Generator().manual_seed(seed), head.centers.device
    embeddings = torch.randn(size, head.embedding_size, generator=generator)
    labels = torch.randint(head.num_classes, (size,), generator=generator)
    labels[-1], labels[1] = labels[0], PADDING
    return embeddings.to(device).requires_grad_(), labels.to(device)


def _half(device: torch.device) -> torch.dtype:
    """Return the dtype that `amp=auto` takes."""
    if device.type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def _compare(actual: Results, expected: Results, tolerance: float, case: str) -> None:
    for name, value in expected.items():
        reference = value.cpu().double()
        error = float((actual[name].cpu() - reference).norm() / reference.norm())
        if not error <= tolerance:
            raise Mismatch(f"the error in {name} is {error:.1%}, with {case}")
