"""What is timed. Each contender sets itself up for a case, and returns one training step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.partial_fc.dense import DenseHead
from trainers.partial_fc.hardware import multiply_in_onednn
from trainers.partial_fc.head import PartialFC
from trainers.partial_fc.memory import dense_head_bytes, head_bytes, negative_count

Step = Callable[[Tensor, Tensor], None]

LR, MOMENTUM, WEIGHT_DECAY = 0.1, 0.9, 5e-4
SCALE, MARGIN = 64.0, 0.5
PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
#: The variants of Partial FC, with the settings in which each differs from `_DEFAULTS`.
HEADS: dict[str, dict[str, Any]] = {
    "ours": {},
    "bf16": {"dtype": "bf16"},
    "int8": {"dtype": "int8", "momentum": 0.0},
    "no-momentum": {"momentum": 0.0},
    "adam": {"rule": "adam"},
    "torch": {"backend": "torch"},
    "triton": {"backend": "triton"},
}
_DEFAULTS: dict[str, Any] = {
    "dtype": "fp32",
    "rule": "sgd",
    "momentum": MOMENTUM,
    "backend": "auto",
}


@dataclass(frozen=True)
class Case:
    classes: int
    batch: int
    rate: float
    dimensions: int
    device: str
    precision: str
    workspace_mb: float | Literal["auto"]

    def autocast(self) -> torch.autocast:
        dtype = PRECISIONS[self.precision]
        return torch.autocast(self.device, dtype, enabled=dtype != torch.float32)


def ours(case: Case, name: str) -> Step:
    sizes, settings = (case.classes, case.dimensions, case.rate), _DEFAULTS | HEADS[name]
    head = PartialFC(*sizes, **settings, workspace_mb=case.workspace_mb, device=case.device)

    def step(embeddings: Tensor, labels: Tensor) -> None:
        with case.autocast():
            loss = head(embeddings, labels)
        loss.backward()
        head.step(LR)

    return step


def dense(case: Case) -> Step:
    head = DenseHead(case.classes, case.dimensions, device=case.device)
    return _with_sgd(case, head.centers, head)


def baseline(case: Case) -> Step:
    """The usual design: index a dense parameter, then step `torch.optim`."""
    centers = torch.empty(case.classes, case.dimensions, device=case.device).normal_(std=0.01)
    centers.requires_grad_()

    def loss(embeddings: Tensor, labels: Tensor) -> Tensor:
        sampled = centers
        if case.rate < 1:
            priority = torch.rand(case.classes, device=case.device).index_fill_(0, labels, 2.0)
            count = max(case.batch, int(case.rate * case.classes))
            classes = priority.topk(count, sorted=False).indices.sort().values
            sampled, labels = centers.index_select(0, classes), torch.searchsorted(classes, labels)
        cosines = F.linear(F.normalize(embeddings), F.normalize(sampled)).float()
        own = torch.arange(case.batch, device=case.device), labels
        cosines[own] = (cosines[own].clamp(-0.999, 0.999).acos() + MARGIN).cos()
        return F.cross_entropy(cosines.mul_(SCALE), labels)

    return _with_sgd(case, centers, loss)


def floor(case: Case, multiply: Callable[..., object] = torch.mm) -> Step:
    """The three matrix products of a step, on ready operands and into ready results."""
    count = min(case.classes, negative_count(case.classes, case.rate) + case.batch)
    centers = torch.randn(count, case.dimensions, device=case.device).to(PRECISIONS[case.precision])
    queries = torch.randn_like(centers[: case.batch])
    columns = queries.T.contiguous()
    logits = centers.new_empty(count, len(queries))
    for_centers, for_queries = torch.empty_like(centers), torch.empty_like(queries)

    def step(embeddings: Tensor, labels: Tensor) -> None:
        multiply(centers, columns, out=logits)
        multiply(logits.T, centers, out=for_queries)
        multiply(logits, queries, out=for_centers)

    return step


def onednn_floor(case: Case) -> Step:
    """The same products by the library that the head uses on a CPU, on one tile again and again.

    That library allocates its results, so whole products would mostly time page faults.
    """
    count = min(case.classes, negative_count(case.classes, case.rate) + case.batch)
    centers, queries = torch.randn(1024, case.dimensions), torch.randn(case.batch, case.dimensions)

    def step(embeddings: Tensor, labels: Tensor) -> None:
        for start in range(0, count, len(centers)):
            tile = centers[: count - start]
            logits = multiply_in_onednn(tile, queries.T)
            multiply_in_onednn(logits.T, tile)
            multiply_in_onednn(logits, queries)

    return step


def _multiply_in_numpy(left: Tensor, right: Tensor, out: Tensor) -> None:
    np.matmul(left.numpy(), right.numpy(), out=out.numpy())


def _with_sgd(case: Case, centers: Tensor, loss: Callable[[Tensor, Tensor], Tensor]) -> Step:
    optimizer = torch.optim.SGD([centers], LR, MOMENTUM, weight_decay=WEIGHT_DECAY)

    def step(embeddings: Tensor, labels: Tensor) -> None:
        with case.autocast():
            value = loss(embeddings, labels)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


CONTENDERS: dict[str, Callable[[Case], Step]] = {
    **{name: partial(ours, name=name) for name in HEADS},
    "dense": dense,
    "baseline": baseline,
    "floor": floor,
    # Second opinions, since the MKL behind torch.mm doesn't get the most out of every CPU.
    "numpy-floor": lambda case: floor(case, _multiply_in_numpy),
    "onednn-floor": onednn_floor,
}


def predicted_bytes(contender: str, case: Case) -> float:
    """What `launcher check` would print, or NaN for a contender that isn't one of our heads."""
    if contender in ("baseline", "floor", "numpy-floor", "onednn-floor"):
        return math.nan
    if contender == "dense":
        return dense_head_bytes(
            num_classes=case.classes,
            embedding_size=case.dimensions,
            batch_size=case.batch,
            rule="sgd",
            momentum=MOMENTUM,
        )
    return head_bytes(
        num_classes=case.classes,
        embedding_size=case.dimensions,
        sample_rate=case.rate,
        batch_size=case.batch,
        accumulate=1,
        ranks=1,
        **_DEFAULTS | HEADS[contender],
        workspace_mb=case.workspace_mb,
        device=case.device,
    )
