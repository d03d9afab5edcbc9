"""The Triton kernels against plain autograd. `test_triton.py` runs this in the interpreter.

Any arguments are then run as a `launcher` command, which saves starting another Python.
"""

import itertools
import mmap
import os
import sys
import tempfile
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist

from launcher.__main__ import main
from tests.partial_fc.reference import (
    MARGINS,
    RULES,
    assert_near,
    assert_same,
    float_centers,
    make_batch,
    margin_loss,
    optimizer_for,
    snapshot,
    spread,
    train_step,
)
from tests.partial_fc.test_ranks import PADDED, assert_padded_step_matches_autograd, padded_step
from trainers import Margin, PartialFC
from trainers.partial_fc import hardware, sampler
from trainers.partial_fc.margin import AdaFace
from trainers.partial_fc.ranks import Ranks
from trainers.partial_fc.softmax import MicroBatch, Softmax, Sums
from trainers.partial_fc.tables import SGD, Tile, Update
from trainers.partial_fc.triton import sampler as fused_sampler
from trainers.partial_fc.triton.softmax import TritonSoftmax
from trainers.partial_fc.triton.tables import TritonTables

# The interpreter truncates to bf16, where torch and a GPU round.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.02, torch.bfloat16: 0.3}


def compare(rule, margin, storage, products, rate, classes=40, width=13, batch=7, **settings):
    """The first step against autograd, and the second, which has state, against the torch path."""
    settings = {"dtype": storage, "workspace_mb": 0.009, "seed": 0, **RULES[rule], **settings}
    fused, plain = (
        spread(PartialFC(classes, width, rate, make_margin(margin), backend=backend, **settings))
        for backend in ("triton", "torch")
    )
    tolerance, rounding = TOLERANCES[products], (storage == "bf16") * 2**-7
    with patch.object(hardware, "product_dtype", lambda device: products):
        before, (embeddings, labels) = snapshot(fused), make_batch(batch, classes // 4, width)
        loss, gradient = train_step(fused, embeddings, labels)
        if margin != "adaface":
            sampled = torch.arange(classes)
            if rate < 1:
                moment = fused.rows().get("momentum", fused.rows().get("exp_avg"))
                sampled = sampled[moment.flatten(1).any(1)]
            centers = before["centers"][sampled].double().requires_grad_()
            inputs = embeddings.requires_grad_(), centers, torch.searchsorted(sampled, labels)
            expected = margin_loss(*inputs, **MARGINS[margin], threshold=fused.filter_threshold)
            expected.backward()
            optimizer_for(centers, 0.01, **RULES[rule]).step()
            assert_near(loss, expected, tolerance)
            assert_near(gradient, embeddings.grad, tolerance)
            assert_near(fused.centers[sampled], centers, tolerance / 10 + rounding)

        plain.load_state_dict(fused.state_dict())
        inputs = make_batch(batch, classes, width, seed=1)
        inputs[1][-1] = inputs[1][0]  # So that a sample has padding.
        for pair in zip(train_step(fused, *inputs), train_step(plain, *inputs), strict=True):
            assert_near(*pair, tolerance)
        for name, table in plain.rows().items():
            if storage == "bf16" and products == torch.float32:
                # With the same noise, only a value on the very edge rounds the other way.
                assert (fused.rows()[name] != table).float().mean() < 0.03
            assert_near(fused.rows()[name], table, tolerance + rounding)


def compare_int8(rule, rate, **settings):
    """Two steps against the torch path, each from the same rows."""
    settings = {"dtype": "int8", "workspace_mb": 0.02, "seed": 0, **RULES[rule], **settings}
    fused, plain = (
        spread(PartialFC(40, 13, rate, backend=name, **settings)) for name in ("triton", "torch")
    )
    for seed in range(2):
        plain.load_state_dict(fused.state_dict())
        before, inputs = snapshot(fused), make_batch(7, 10, 13, seed)
        for pair in zip(train_step(fused, *inputs), train_step(plain, *inputs), strict=True):
            assert_near(*pair, 2e-4)
        assert (fused.centers != before["centers"]).float().mean() > 0.05
        # With the same noise, only a value on the very edge rounds the other way.
        assert (fused.centers != plain.centers).float().mean() < 0.005
        assert_near(float_centers(fused.rows()), float_centers(plain.rows()), 1 / 127)
        assert_near(fused.rows()["centers_scale"], plain.rows()["centers_scale"], 1e-4)


def pad_and_weigh():
    """On one rank, and then on two, of which a forked process is the second."""
    for case in PADDED:
        assert_padded_step_matches_autograd(case, [padded_step(case, backend="triton")])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        child, outputs = os.fork(), [None, None]
        address, wait = f"file://{folder}/store", timedelta(seconds=120)
        try:
            dist.init_process_group("gloo", address, wait, world_size=2, rank=int(child == 0))
            dist.all_gather_object(outputs, {x: padded_step(x, backend="triton") for x in PADDED})
            dist.destroy_process_group()
        finally:
            if child == 0:
                os._exit(0)
        os.waitpid(child, 0)
    for case in PADDED:
        assert_padded_step_matches_autograd(case, [output[case] for output in outputs])


def make_margin(name):
    return AdaFace() if name == "adaface" else Margin(**MARGINS[name])


def accumulate_evaluate_and_skip():
    fused, plain = (
        PartialFC(50, 8, 0.5, sub_centers=2, backend=name, seed=0) for name in ("triton", "torch")
    )
    embeddings, labels = make_batch(6, 50)
    for head in (fused, plain):
        head.sample(labels)
        for part in zip(embeddings.split([5, 1]), labels.split([5, 1]), strict=True):
            head(*part).backward()
        head.step(0.01)
    assert_near(fused.rows()["momentum"], plain.rows()["momentum"], 1e-4)
    with torch.no_grad():
        assert_near(fused(embeddings, labels), plain(embeddings, labels), 1e-4)
    before = snapshot(fused)
    embeddings[2, 3] = torch.inf
    assert train_step(fused, embeddings, labels)[0].isnan()
    assert_same(snapshot(fused), before)


def draw_the_same_classes():
    for size, rate, count in ((8193, 0.01, 1), (9001, 0.1, 300), (8200, 0.999, 64)):
        shard = range(100, 100 + size)
        # They repeat, and some belong to the shards on either side.
        labels = (make_batch(count, 100)[1] * 93).clamp(min=101 * (count == 1))
        fused, plain = (m.sample_classes(labels, shard, rate, 5) for m in (fused_sampler, sampler))
        assert_same((fused.rows, fused.live, fused.slots), (plain.rows, plain.live, plain.slots))


def combine_ranks_and_apply_margins():
    """The kernels that know of ranks, as the second of three, and at every angle."""
    ranks = Ranks()
    ranks.size, ranks.rank = 3, 1
    fused, plain = (kind.__new__(kind) for kind in (TritonSoftmax, Softmax))
    statistics, results = torch.randn(3, 2, 9) * 20, []
    statistics[:, 0, 0] = statistics[0, 0, 1] = -1e30  # Shards with no other class.
    for softmax in (fused, plain):
        softmax.ranks, softmax.logit_scale = ranks, 30.0
        batch = MicroBatch(torch.empty(9, 5), None)
        sums = Sums(statistics[1, 0] - 14, None, torch.ones(9, 5))
        scores = softmax._combine_shards(batch, statistics, sums)
        results.append((scores[:, 1:], batch.log_sum[1:], sums.weighted[1:]))
        assert sums.weighted.isfinite().all()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)

    cosines = torch.linspace(0, torch.pi, 151).cos().repeat(3)
    scores = torch.stack([torch.full_like(cosines, 0.3), cosines])
    for name, shares in zip(MARGINS, itertools.cycle([None, torch.rand(len(cosines))])):
        results = [each.apply_margin(scores, make_margin(name), shares) for each in (fused, plain)]
        torch.testing.assert_close(*results, rtol=2e-4, atol=2e-5)


def reach_past_two_billion_elements():
    width = 64
    count = 2**31 // width + 2
    # Pages that are never touched take no memory.
    pages = mmap.mmap(-1, 2 * count * width, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    centers = torch.frombuffer(pages, dtype=torch.bfloat16).view(count, width)
    tables = TritonTables({"centers": centers}, hardware.Scratch(centers.device))
    for start, rows in ((count - 1, None), (0, torch.tensor([count - 1]))):
        centers[-1] = 2
        tile = Tile(start, 1, rows, torch.empty(1, 1))
        assert_near(tables.unit_centers(tile, torch.float32), torch.full((1, width), 1 / 8))
        update = Update(SGD(weight_decay=1, momentum=0), 0.5, torch.ones(()), None, None)
        tables.update(tile, torch.zeros(1, width), update)
        assert (centers[-1] == 1).all()


if __name__ == "__main__":
    torch.set_num_threads(1)
    compare("adamw", "arcface", "fp32", torch.float32, 0.002, classes=8200)
    on_host, hardware.on_host = hardware.on_host, lambda tensor: False
    margins, rates = itertools.cycle([*MARGINS, "adaface"]), itertools.cycle([0.6, 1.0, 0.3])
    for storage, rule in itertools.product(["fp32", "bf16"], RULES):
        rate = 1.0 if rule == "plain" else next(rates)  # No state shows its sample.
        compare(rule, next(margins), storage, torch.float32, rate, workspace_mb=1)
        if rule == "adamw":
            next(margins)
    for products, storage in itertools.product([torch.float16, torch.bfloat16], ["fp32", "bf16"]):
        compare("sgd", "none", storage, products, 1.0 if storage == "bf16" else 0.6)
    noisy = {"sub_centers": 3, "filter_threshold": 0.5}
    compare("adam", "arcface", "bf16", torch.float32, 1.0, workspace_mb=0.03, **noisy)
    compare("dampened", "cosface", "fp32", torch.float32, 0.5, **noisy)
    compare("sgd", "combined", "fp32", torch.float32, 1.0, 150, 3, 9, workspace_mb=1)
    compare("adam", "sphereface", "fp32", torch.float32, 0.5, 20, 130, 66, workspace_mb=1)
    compare("sgd", "arcface", "fp32", torch.float32, 0.5, batch=1)
    compare_int8("plain", 0.5, logq=True)
    compare_int8("adamw", 1.0, sub_centers=2)
    compare_int8("sgd", 0.3, sub_centers=2, logq=True, filter_threshold=0.5)
    pad_and_weigh()
    accumulate_evaluate_and_skip()
    draw_the_same_classes()
    combine_ranks_and_apply_margins()
    reach_past_two_billion_elements()
    print("all match", flush=True)
    if sys.argv[1:]:
        hardware.on_host = on_host
        main()
