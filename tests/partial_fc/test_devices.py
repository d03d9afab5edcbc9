"""Matrix products on each kind of device, and the tests that need a GPU."""

import pytest
import torch

from tests.partial_fc.reference import (
    RULES,
    assert_near,
    assert_same,
    changed_rows,
    make_batch,
    margin_loss,
    snapshot,
    spread,
    train_step,
)
from trainers import Margin, PartialFC
from trainers.partial_fc import hardware
from trainers.partial_fc.dense import DenseHead
from trainers.partial_fc.margin import cosface

TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss_scale", [2.0**-24, 2.0**24])
@pytest.mark.parametrize("workspace_mb", [64, 0.03])
def test_half_products_neither_overflow_nor_underflow(dtype, loss_scale, workspace_mb, monkeypatch):
    exact, half = (PartialFC(900, 32, 0.5, workspace_mb=workspace_mb, seed=0) for _ in range(2))
    batch = make_batch(16, 900, 32)
    expected = train_step(exact, *batch)
    monkeypatch.setattr(hardware, "product_dtype", lambda device: dtype)
    for pair in zip(train_step(half, *batch, loss_scale=loss_scale), expected, strict=True):
        assert_near(*pair, TOLERANCES[dtype])
    assert_near(half.rows()["momentum"], exact.rows()["momentum"], TOLERANCES[dtype])


def step_under_autocast(kind, dtype):
    head, (embeddings, labels) = kind(50, 8, margin=Margin(16, m2=0.5), seed=0), make_batch(6, 50)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = head(embeddings.requires_grad_(), labels)
    loss.backward()
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        head.step(0.001)
    return loss.detach(), embeddings.grad, head.centers.detach()


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("kind", [PartialFC, DenseHead])
def test_a_cpu_leaves_fp32_only_for_bf16_and_only_with_units_for_it(kind, monkeypatch):
    exact = step_under_autocast(kind, torch.float32)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        patch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
        assert_same(step_under_autocast(kind, torch.bfloat16), exact)
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        assert_same(step_under_autocast(kind, torch.bfloat16), exact)

    monkeypatch.setattr(hardware, "cpu_has_bf16_units", lambda: True)
    assert_same(step_under_autocast(kind, torch.float16), exact)
    half = step_under_autocast(kind, torch.bfloat16)
    assert not torch.equal(half[1], exact[1])
    for pair in zip(half, exact, strict=True):
        assert_near(*pair, 0.03)


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize(("rate", "workspace_mb"), [(1.0, 256), (0.8, 6)])
def test_large_products_match_autograd_and_repeat(rate, workspace_mb, onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    embeddings, labels = make_batch(600, 1701, 250)
    settings = {"weight_decay": 0.1, "workspace_mb": workspace_mb, "seed": 0}
    head, again = (spread(PartialFC(1701, 250, rate, **settings)) for _ in range(2))
    before = snapshot(head)
    for each in (again, head):
        each.sample(labels)
        given = embeddings.clone().requires_grad_()
        for part in zip(given.chunk(2), labels.chunk(2), strict=True):
            (each(*part) / 2).backward()
        each.step(0.1)
    assert_same(head.rows(), again.rows())

    sampled = changed_rows(head, before)
    centers = before["centers"][sampled].requires_grad_()
    margin_loss(
        embeddings.requires_grad_(), centers, torch.searchsorted(sampled, labels)
    ).backward()
    assert_near(given.grad, embeddings.grad, 1e-4)
    assert_near(head.rows()["momentum"][sampled], centers.grad + 0.1 * centers, 1e-4)


def test_fp16_products_keep_a_probability_of_a_hundred_millionth(monkeypatch):
    monkeypatch.setattr(hardware, "product_dtype", lambda device: torch.float16)
    head = PartialFC(3, 2, margin=cosface(18.4, 0), weight_decay=0)
    head.centers.copy_(torch.tensor([[-1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]))
    train_step(head, torch.tensor([[1.0, 0.0]]), torch.tensor([0]))
    expected = 18.4 * torch.tensor(-18.4).exp()
    assert_near(head.rows()["momentum"][2, 0], expected, 0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("rate", [0.3, 1.0])
@pytest.mark.parametrize("rule", RULES)
def test_cuda_matches_the_cpu_without_waiting_for_it(rule, rate, dtype, backend):
    settings = {"workspace_mb": 4, "seed": 0, **RULES[rule]}
    cpu = spread(PartialFC(9001, 72, rate, **settings))
    gpu = spread(PartialFC(9001, 72, rate, backend=backend, **settings)).cuda()
    embeddings, labels = make_batch(33, 9001, 72)
    on_gpu = embeddings.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        gpu.sample(labels)
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            actual = train_step(gpu, on_gpu, labels, loss_scale=2.0**16)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for pair in zip(actual, train_step(cpu, embeddings, labels), strict=True):
        assert_near(*pair, TOLERANCES[dtype])
    for name, table in cpu.rows().items():
        assert_near(gpu.rows()[name], table, 2 * TOLERANCES[dtype])


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_cuda_updates_rows_past_two_billion_elements(backend):
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of GPU memory")
    classes = 2**31 // 512 + 100
    head = PartialFC(classes, 512, 1e-3, momentum=0, dtype="bf16", backend=backend, device="cuda")
    embedding, label = torch.randn(1, 512, device="cuda"), torch.tensor([classes - 1])
    train_step(head, embedding, label, lr=1.0)
    assert torch.cosine_similarity(head.centers[-1:].float(), embedding) > 0.9


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_cuda_skips_a_non_finite_step(backend):
    head = PartialFC(100, 16, 0.5, backend=backend, device="cuda")
    before = head.centers.clone()
    train_step(head, torch.full((2, 16), torch.inf, device="cuda"), torch.tensor([0, 1]))
    assert_same(head.centers, before)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("workspace_mb", [4, "auto"])
def test_cuda_matches_the_cpu_with_sub_centers_and_filtering(workspace_mb, backend):
    settings = {"sub_centers": 3, "filter_threshold": 0.3, "workspace_mb": workspace_mb, "seed": 0}
    cpu = spread(PartialFC(9001, 72, 0.3, **settings))
    gpu = spread(PartialFC(9001, 72, 0.3, backend=backend, **settings)).cuda()
    embeddings, labels = make_batch(33, 9001, 72)
    actual, expected = (
        train_step(gpu, embeddings.cuda(), labels),
        train_step(cpu, embeddings, labels),
    )
    for pair in zip((*actual, gpu.centers), (*expected, cpu.centers), strict=True):
        assert_near(*pair, 2e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_cuda_replays_a_captured_step_on_new_negatives(backend):
    head = PartialFC(20_000, 64, 0.1, weight_decay=0.1, backend=backend, seed=0, device="cuda")
    batch = [part.cuda() for part in make_batch(16, 20_000, 64)]
    train_step(head, *batch)
    graph, samples = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        loss, _ = train_step(head, *batch)
    for _ in range(2):
        before = snapshot(head)
        graph.replay()
        samples.append(changed_rows(head, before).tolist())
    assert loss.isfinite()
    assert len(samples[0]) == len(samples[1]) == 2000 + len(batch[1].unique())
    assert samples[0] != samples[1]


@pytest.mark.cuda
def test_the_dense_head_on_cuda_matches_the_cpu():
    head, (embeddings, labels) = DenseHead(100, 16), make_batch(8, 100, 16)
    expected = head(embeddings, labels).detach()
    with torch.autocast("cuda", torch.float16):
        assert_near(head.cuda()(embeddings.cuda(), labels), expected, 0.01)
