"""The Triton kernels against the torch path. `test_triton.py` runs this in the interpreter."""

import itertools
import mmap
from unittest.mock import patch

import torch

from tests.heads.reference import RULES, assert_near, assert_same, make_batch, spread, train_step
from trainers import PartialFC
from trainers.heads import base, checks
from trainers.heads.kernels import Tile, Update
from trainers.heads.rules import SGD
from trainers.heads.scratch import Scratch
from trainers.heads.triton_kernels import TritonKernels


def compare(rule, storage, products, rate, on_host, classes=75, width=13, batch=7):
    settings = {"dtype": storage, "workspace_mb": 0.03, "seed": 0, **RULES[rule]}
    plain = spread(PartialFC(classes, width, rate, **settings))
    fused = PartialFC(classes, width, rate, backend="triton", **settings)
    # The interpreter truncates to bf16, where torch and a GPU round.
    tolerance = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.3}[products]
    with (
        patch.object(checks, "on_host", lambda tensor: on_host),
        patch.object(base, "_product_dtype", lambda device: products),
    ):
        for step in range(2):
            fused.load_state_dict(plain.state_dict())
            inputs = make_batch(batch, classes // 4, width, seed=step)
            for pair in zip(train_step(fused, *inputs), train_step(plain, *inputs), strict=True):
                assert_near(*pair, tolerance)
            for name, table in plain.rows().items():
                if storage == "bf16" and products == torch.float32:
                    # With the same noise, only a value on the very edge rounds the other way.
                    assert (fused.rows()[name] != table).float().mean() < 0.02
                assert_near(fused.rows()[name], table, tolerance + (storage == "bf16") * 2**-7)

        if not on_host:
            before = {name: table.clone() for name, table in fused.rows().items()}
            train_step(fused, inputs[0] * torch.inf, inputs[1])
            assert_same(fused.rows(), before)


def reach_past_two_billion_elements():
    width = 64
    count = 2**31 // width + 2
    # Pages that are never touched take no memory.
    pages = mmap.mmap(-1, 2 * count * width, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    centers = torch.frombuffer(pages, dtype=torch.bfloat16).view(count, width)
    kernels = TritonKernels({"centers": centers}, Scratch(centers.device))
    for start, rows in ((count - 1, None), (0, torch.tensor([count - 1]))):
        centers[-1] = 2
        tile = Tile(start, 1, rows, torch.empty(1, 1))
        assert_near(kernels.unit_centers(tile, torch.float32), torch.full((1, width), 1 / 8))
        update = Update(SGD(weight_decay=1, momentum=0), 0.5, torch.ones(()), None, None)
        kernels.update(tile, torch.zeros(1, width), update)
        assert (centers[-1] == 1).all()


if __name__ == "__main__":
    torch.set_num_threads(1)
    paths = itertools.cycle([(0.6, False), (1.0, True), (0.6, True), (1.0, False), (0.3, False)])
    for rule, storage in itertools.product(RULES, ["fp32", "bf16"]):
        compare(rule, storage, torch.float32, *next(paths))
    for products, storage in itertools.product([torch.float16, torch.bfloat16], ["fp32", "bf16"]):
        compare("sgd", storage, products, *next(paths))
    compare("sgd", "fp32", torch.float32, 1.0, True, classes=150, width=2, batch=9)
    compare("adam", "fp32", torch.float32, 0.5, False, classes=40, width=300, batch=70)
    compare("sgd", "fp32", torch.float32, 0.5, False, batch=1)
    reach_past_two_billion_elements()
    print("all match")
