"""Copies on a side stream, with streams that only note what they are asked."""

from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from tests.fake_cuda import FakeCuda
from trainers.data import prefetch
from trainers.data.prefetch import copied_ahead, to_device


@pytest.fixture
def gpu():
    """Its `operations` also list what happens to streams."""
    with FakeCuda() as gpu, pytest.MonkeyPatch.context() as patch:
        note, events = gpu.operations.append, count()
        side = SimpleNamespace(record_event=lambda: next(events))
        main = SimpleNamespace(wait_event=lambda event: note(f"wait for {event}"))

        @contextmanager
        def on(stream):
            assert stream is side
            note("(")
            yield
            note(")")

        patch.setattr(prefetch, "_side_stream", lambda device: side)
        patch.setattr(torch.cuda, "stream", on)
        patch.setattr(torch.cuda, "current_stream", lambda device: main)
        patch.setattr(torch.Tensor, "record_stream", lambda _, s: note("keep" * (s is main)))
        yield gpu


def test_each_copy_begins_before_the_last_batch_is_used_and_is_waited_for_alone(gpu):
    batches = [{"x": torch.zeros(size), "name": "a"} for size in (1, 2, 3)]
    for given, batch in zip(batches, copied_ahead(batches, gpu.device), strict=True):
        assert batch is given
        moved = to_device(batch, gpu.device)
        assert (moved["x"].is_meta, moved["x"].shape, moved["name"]) == (
            True,
            given["x"].shape,
            "a",
        )
    copy = ["(", "_to_copy", ")"]
    uses = [[f"wait for {number}", "keep"] for number in range(3)]
    assert gpu.operations == [*copy, *copy, *uses[0], *copy, *uses[1], *uses[2]]
    assert not gpu.waits


def test_a_batch_that_was_changed_meanwhile_is_copied_again(gpu):
    (batch,) = copied_ahead([torch.zeros(2)], gpu.device)
    batch += 1
    to_device(batch, gpu.device)
    assert gpu.operations == ["(", "_to_copy", ")", "_to_copy"]


def test_a_copy_that_is_never_used_goes_with_its_batch(gpu):
    before = len(prefetch._copies)
    batches = copied_ahead((torch.zeros(2) for _ in range(9)), gpu.device)
    next(batches)
    batches.close()
    assert len(prefetch._copies) <= before


@pytest.mark.cuda
def test_batches_arrive_whole_while_the_gpu_is_busy():
    device, busy = torch.device("cuda", 0), torch.randn(4096, 4096, device="cuda")
    batches = (torch.full((2**22,), number).pin_memory() for number in range(30))
    sums = []
    for batch in copied_ahead(batches, device):
        moved = to_device(batch, device)
        busy @ busy
        sums.append(moved.sum())
    assert torch.stack(sums).tolist() == [number * 2**22 for number in range(30)]
