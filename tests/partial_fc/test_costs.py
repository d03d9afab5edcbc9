"""What a step asks of a GPU's host, counted on a stand-in: launches, collectives and waits."""

import pytest
import torch

from tests.fake_cuda import FakeCuda
from tests.partial_fc.reference import RULES
from trainers import Margin, PartialFC
from trainers.partial_fc import hardware
from trainers.partial_fc.margin import AdaFace
from trainers.partial_fc.memory import auto_workspace_mb, head_bytes

LAUNCHES = {"triton": 60, "torch": 150}


@pytest.fixture(params=LAUNCHES)
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


def count_step(
    monkeypatch, backend, ranks=1, dtype=torch.bfloat16, accumulate=1, storage="fp32", **settings
):
    """The stand-in after a head's second step, at 2M classes, batch 1024 and rate 0.1."""
    is_weighted = settings.pop("weighted", False)
    settings = {"num_classes": 2_000_000, "sample_rate": 0.1, "dtype": storage, **settings}
    with FakeCuda(ranks) as gpu:
        if backend == "triton":
            from trainers.partial_fc.triton import launch

            monkeypatch.setattr(launch, "check_device", lambda device: None)
            monkeypatch.setattr(launch, "launch", lambda k, grid, **_: gpu.operations.append(k))
        head = PartialFC(embedding_size=512, backend=backend, seed=0, device=gpu.device, **settings)
        embeddings = torch.empty(1024 // ranks, 512, dtype=dtype, device=gpu.device)
        labels = torch.zeros(len(embeddings), dtype=torch.long)
        all_labels, labels = labels.repeat(accumulate), labels.to(gpu.device)
        weights = torch.ones(len(labels), device=gpu.device) if is_weighted else None
        for _ in range(2):
            gpu.reset()
            if accumulate > 1:
                head.sample(all_labels)
            for _ in range(accumulate):
                with torch.autocast(gpu.device.type, dtype, enabled=dtype != torch.float32):
                    loss = head(embeddings.detach().requires_grad_(), labels, weights)
                loss.backward()
            head.step(0.1)
    return gpu


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_step_keeps_to_its_budget(monkeypatch, backend, dtype, ranks):
    gpu = count_step(monkeypatch, backend, ranks, dtype)
    assert len(gpu.operations) <= LAUNCHES[backend], gpu.operations
    assert len(gpu.collectives) == (3 if ranks > 1 else 0)
    assert gpu.waits == []


def test_accumulating_adds_one_collective_for_the_labels(monkeypatch, backend):
    gpu = count_step(monkeypatch, backend, 8, accumulate=2)
    assert (len(gpu.collectives), gpu.waits) == (1 + 2 * 3, [])


@pytest.mark.parametrize(
    "settings",
    [
        {"margin": AdaFace(), "sub_centers": 3, "filter_threshold": 0.4, **RULES["adam"]},
        {"margin": Margin(m1=1.2), "sample_rate": 1.0, "workspace_mb": 2000, **RULES["dampened"]},
        {"num_classes": 1000, "storage": "bf16", **RULES["adam"]},
        {"sample_rate": 1.0, "storage": "bf16", "margin": AdaFace(), **RULES["dampened"]},
        {"storage": "int8", "momentum": 0, "logq": True, "weighted": True},
    ],
    ids=["adaface", "tiles", "small", "unsampled", "int8"],
)
def test_other_settings_add_no_collective_and_no_wait(monkeypatch, backend, settings):
    gpu = count_step(monkeypatch, backend, 8, **settings)
    assert (len(gpu.collectives), gpu.waits) == (3, [])


@pytest.mark.parametrize("classes", [1000, 2_000_000])
def test_under_graph_capture_the_device_draws_the_random_numbers(monkeypatch, backend, classes):
    # A replay runs no Python, so it would reuse whatever the host had drawn.
    monkeypatch.setattr(hardware, "_capturing", lambda device: True)
    gpu = count_step(monkeypatch, backend, num_classes=classes, storage="bf16")
    assert sum(name in ("randint", "randperm") for name in gpu.operations) == 2


@pytest.mark.parametrize(("backend", "card_gb"), [("triton", 24), ("torch", 40), ("torch", 80)])
def test_a_cards_own_workspace_holds_the_step_in_one_tile(monkeypatch, backend, card_gb):
    pytest.importorskip(backend)
    # The tables take 8.2 GB, and CUDA itself about 1.
    size = auto_workspace_mb("cuda", (card_gb - 1) * 2**30 - 8.2e9)
    assert len(count_step(monkeypatch, backend, workspace_mb=size).operations) <= LAUNCHES[backend]


def test_120_million_classes_in_int8_leave_a_model_room_on_one_card():
    job = {"batch_size": 1024, "accumulate": 1, "ranks": 1, "device": "cuda"}
    head = {"num_classes": 120_000_000, "embedding_size": 512, "sample_rate": 0.1, "dtype": "int8"}
    size = auto_workspace_mb("cuda", 79 * 2**30 - 120e6 * 516)
    needed = head_bytes(**job, **head, rule="sgd", momentum=0, backend="auto", workspace_mb=size)
    assert needed < 64 * 2**30
