"""The estimates against torch's own record of allocations, and the benchmark's contenders."""

import itertools
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks.head.contenders import CONTENDERS, Case, predicted_bytes
from tests.partial_fc.reference import make_batch
from trainers import PartialFC
from trainers.partial_fc.memory import head_bytes
from trainers.system import huge_pages


def peak_bytes(action):
    # The profiler doesn't see huge pages.
    with (
        patch.object(huge_pages, "_HUGE_PAGE_BYTES", 2**60),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        action()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("contender", ["torch", "bf16", "adam", "dense"])
@pytest.mark.parametrize(
    ("batch", "rate", "workspace_mb"), [(16, 0.1, 256), (128, 1.0, 256), (128, 1.0, 4)]
)
def test_the_estimate_is_within_a_tenth(contender, batch, rate, workspace_mb):
    case = Case(20_000, batch, rate, 128, "cpu", "fp32", workspace_mb)

    def train():
        step = CONTENDERS[contender](case)
        for _ in range(2):
            embeddings, labels = make_batch(batch, case.classes, case.dimensions)
            step(embeddings.requires_grad_(), labels)

    assert predicted_bytes(contender, case) == pytest.approx(peak_bytes(train), rel=0.1)


@pytest.mark.parametrize(("batch", "accumulate"), [(512, 1), (64, 12)])
def test_the_estimate_holds_where_batches_outweigh_the_tables(batch, accumulate):
    settings = {"num_classes": 500, "embedding_size": 256, "sample_rate": 0.1, "backend": "torch"}
    settings |= {"rule": "sgd", "momentum": 0.9, "dtype": "fp32", "workspace_mb": 256}
    labels = torch.arange(batch * accumulate) % 500

    def train():
        head = PartialFC(**settings)
        for _ in range(2):
            head.sample(labels)
            for part in labels.split(batch):
                head(torch.randn(batch, 256, requires_grad=True), part).backward()
            head.step(0.1)

    job = {"batch_size": batch, "accumulate": accumulate, "ranks": 1, "device": "cpu"}
    estimate = head_bytes(**settings, **job)
    assert estimate == pytest.approx(peak_bytes(train), rel=0.1)


def test_accumulated_steps_stay_within_the_workspace():
    head = PartialFC(20_000, 32, workspace_mb=4)
    embeddings, labels = make_batch(32, 20_000, 32)

    def train():
        head.sample(labels.repeat(4))
        for _ in range(4):
            head(embeddings, labels).backward()
        head.step(0.1)

    # All the probabilities would take 8 MB or more.
    assert 2 * 2**20 < peak_bytes(train) < 4 * 2**20


def resident_bytes(batch):
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_tables_can_be_withheld_from_loader_workers():
    head = PartialFC(40_000, 128)
    loader = DataLoader(
        [0], num_workers=1, collate_fn=resident_bytes, multiprocessing_context="fork"
    )
    with huge_pages.withheld_from_forks():
        (lean,) = loader
    (full,) = loader
    assert full - lean > 0.9 * sum(table.nbytes for table in head.rows().values())


def test_the_estimates_need_no_torch():
    code = "import sys, trainers.partial_fc.memory; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
