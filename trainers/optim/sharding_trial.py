"""Tries an optimizer on sharded tensors, to refuse one that needs them whole."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.experimental import implicit_replication

from trainers.dtensors import split, split_like, whole
from trainers.errors import InputError
from trainers.optim.optimizers import HasModes, OptimizerFactory
from trainers.protocols import offers

_STEPS = 3
_WIDTH = 130  # some optimizers treat only a matrix of over 128 rows and columns as a large one
#: Muon computes in bf16, whose rounding depends on the order of a sum.
_TOLERANCE = 0.1


def check_optimizers_shard(factory: OptimizerFactory, mesh: Any) -> None:
    """Refuse any of a run's optimizers that fails on sharded tensors, or then steps otherwise."""
    own = (group["optimizer"] for group in factory.groups.values() if "optimizer" in group)
    for each in dict.fromkeys([factory, factory.rest, *own]):
        with torch.random.fork_rng(devices=[]):
            problem = _problem_with(each, mesh)
        if problem:
            raise InputError(
                f"{each.key}: {each.name} needs whole tensors, and trainer.strategy=fsdp splits "
                f"them. In a trial, {problem} Choose another optimizer, or trainer.strategy=ddp."
            )


def _problem_with(factory: OptimizerFactory, mesh: Any) -> str | None:
    try:
        expected = _updates(factory, mesh, sharded=False)
    except Exception:  # it takes only special gradients, such as sparse ones, which stay whole
        return None
    try:
        with implicit_replication():
            actual = _updates(factory, mesh, sharded=True)
    except Exception as error:
        cause = (str(error).strip() or "no message").splitlines()[0].partition(". ")[0].rstrip(".")
        return f"it raised {type(error).__name__}: {cause}."
    for got, wanted in zip(actual, expected, strict=True):
        if not (got - wanted).norm() <= _TOLERANCE * wanted.norm() + 1e-6:
            return "it gave other weights than on whole ones."
    return None


def _updates(factory: OptimizerFactory, mesh: Any, sharded: bool) -> list[Tensor]:
    """Return how a few steps change some weights."""
    generator = torch.Generator().manual_seed(0)
    rows = _WIDTH + mesh.size() + 1

    def draw(ndim: int) -> Tensor:
        # The ranks' rows differ in size, which shows an optimizer that sees only its own.
        values = (
            torch.randn(rows, _WIDTH, generator=generator) * torch.logspace(-3, -1, rows)[:, None]
        )
        return (values if ndim == 2 else values[:, 0].clone()).to(mesh.device_type)

    kinds = [p.ndim for group in factory.example.param_groups for p in group["params"]]
    first = [draw(ndim) for ndim in (*kinds, 2)]
    weights = [nn.Parameter(split(x, mesh) if sharded else x.clone()) for x in first[:-1]]
    weights.append(nn.Parameter(first[-1].clone()))  # a run may have whole ones too
    optimizer = factory([{"params": weights}])
    if offers(optimizer, HasModes):
        optimizer.train()
    for _ in range(_STEPS):
        for weight in weights:
            weight.grad = split_like(weight, draw(weight.ndim))
        optimizer.step()
    if offers(optimizer, HasModes):
        optimizer.eval()
    return [whole(weight).detach() - x for weight, x in zip(weights, first, strict=True)]
