"""The stand-in for a GPU catches what is planted for it, and lets through what CUDA does."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from tests.fake_cuda import DEVICE, FakeCuda

X, INDEX = torch.ones(4, 4, device=DEVICE), torch.zeros(4, dtype=torch.int64, device=DEVICE)
ON_CPU, CPU_INDEX = torch.ones(4, 4), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: X + ON_CPU,
        lambda: X @ ON_CPU,
        lambda: F.linear(ON_CPU, X),
        lambda: F.cross_entropy(X, CPU_INDEX),
        lambda: X.index_select(0, CPU_INDEX),
        lambda: X.gather(0, CPU_INDEX[None]),
        lambda: ON_CPU[INDEX],
        lambda: torch.stack([X.sum(), ON_CPU.sum()]),
        lambda: torch.zeros(()).add_(X.sum()),
    ],
)
def test_a_planted_cpu_tensor_is_refused(mistake):
    with FakeCuda(), pytest.raises(RuntimeError, match="on the same device"):
        mistake()


def test_it_is_refused_in_the_backward_pass_too():
    weight = X.clone().requires_grad_()
    weight.register_hook(lambda gradient: gradient @ ON_CPU)
    with FakeCuda(), pytest.raises(RuntimeError, match="on the same device"):
        weight.sum().backward()


@pytest.mark.parametrize(
    ("action", "reads", "waits"),
    [
        (lambda: X * torch.tensor(2.0), 0, 0),
        (lambda: ON_CPU.pin_memory().to(DEVICE, non_blocking=True), 0, 0),
        (lambda: X[INDEX], 0, 0),
        (lambda: X.clone().__setitem__(X > 0, 0), 0, 0),
        (lambda: ON_CPU.to(DEVICE), 0, 1),
        (lambda: torch.tensor([1, 2], device=DEVICE), 0, 1),
        (lambda: X[CPU_INDEX], 0, 1),
        (lambda: X.clone().__setitem__(INDEX, 0), 0, 1),
        (lambda: X.sum().item(), 1, 1),
        (lambda: bool(X.any()), 1, 1),
        (lambda: X.tolist(), 1, 1),
        (lambda: X.cpu(), 1, 1),
        (lambda: X[X > 0], 1, 1),
        (lambda: INDEX.unique(), 1, 1),
        (lambda: X.nonzero(), 1, 1),
    ],
)
def test_each_wait_for_the_device_is_counted(action, reads, waits):
    with FakeCuda() as gpu:
        action()
    assert (len(gpu.reads), len(gpu.waits)) == (reads, waits)


def test_operations_and_collectives_are_counted_but_not_views():
    with FakeCuda(ranks=8) as gpu:
        whole = X.new_empty(32, 4)
        dist.all_gather(list(whole.chunk(8)), X)
        dist.reduce_scatter(X.new_empty(4, 4), list(whole.chunk(8)))
        dist.all_reduce(whole[:2].exp().view(4, -1) + 1)
        dist.all_reduce(ON_CPU.clone())
        assert dist.get_world_size() == 8
    assert gpu.operations == ["exp", "add"]
    assert gpu.collectives == ["allgather_", "reduce_scatter_", "allreduce_"]
    assert not dist.is_initialized()


def test_a_collective_takes_only_the_layouts_that_nccl_does():
    with FakeCuda(ranks=2):
        dist.broadcast(X.new_empty(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), 0)
        with pytest.raises(ValueError, match="must be contiguous"):
            dist.broadcast(X.T, 0)


def test_autocast_follows_the_rules_of_cuda():
    with FakeCuda():
        with torch.autocast("meta", torch.bfloat16):
            product = X @ X
            assert (product.dtype, product.softmax(0).dtype) == (torch.bfloat16, torch.float32)
            with torch.autocast("meta", enabled=False):
                assert (X @ X).dtype == torch.float32
        with pytest.raises(RuntimeError, match="same dtype"):
            product @ X
