"""Settings that follow the machine: cores, loader workers, TF32, and what a resume keeps."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from launcher.job import build
from launcher.job.start import keep_autos
from launcher.runs import provenance
from tests.composing import COMPOSER
from trainers.world import World

CUDA = torch.device("cuda", 0)
V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


def write_cgroups(own, files, folder, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.setattr(provenance, "_CGROUPS", folder)
    monkeypatch.setattr(provenance, "_OWN_CGROUPS", folder / "own")


@pytest.mark.parametrize(
    ("own", "files", "slurm", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, "", 64),
        ("0::/", {"cpu.max": "250000 100000\n"}, "", 3),
        ("0::/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "max 100000"}, "", 8),
        ("3:cpuset:/\n2:cpu,cpuacct:/a", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n"}, "", 4),
        ("2:cpu,cpuacct:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, "", 64),
        ("0::/", {}, "12", 12),
        ("0::/", {}, "128", 64),
    ],
)
def test_cores_are_the_fewest_that_anything_allows(
    own, files, slurm, expected, tmp_path, monkeypatch
):
    write_cgroups(own, files, tmp_path, monkeypatch)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", slurm)
    assert provenance.cores() == expected


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": "4096\n"}),
        ("0::/job/step", {"job/memory.max": "4096\n", "job/step/memory.max": "max\n"}),
        ("2:cpu:/\n1:memory:/job", {"memory/job/memory.limit_in_bytes": "4096\n"}),
    ],
)
def test_memory_is_what_a_container_or_slurm_allows(own, files, tmp_path, monkeypatch):
    write_cgroups(own, files, tmp_path, monkeypatch)
    assert provenance.host_memory() == 4096


@pytest.mark.parametrize(
    ("cores", "ranks", "shared_mb", "expected"),
    [(96, 8, 1e5, 11), (32, 8, 1e5, 3), (8, 8, 1e5, 1), (96, 1, 1e5, 16), (96, 1, 64, 1)],
)
def test_workers_take_the_spare_cores(cores, ranks, shared_mb, expected, monkeypatch, caplog):
    monkeypatch.setattr(build, "cores", lambda: cores)
    monkeypatch.setattr(build, "_SHARED_MEMORY", ".")
    size = SimpleNamespace(total=int(shared_mb) << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: size)
    assert build.loader_workers({"workers": "auto", "devices": ranks}, CUDA) == expected
    assert ("--shm-size" in caplog.text) == (shared_mb == 64)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", (False, True)),
        ("trainer.tf32=true", (True, True)),
        ("trainer.tf32=false", (False,) * 2),
    ],
)
def test_tf32_is_as_in_torch_unless_it_is_set(given, expected):
    products, convolutions = torch.backends.cuda.matmul, torch.backends.cudnn
    before = products.allow_tf32, convolutions.allow_tf32
    try:
        build.set_up(COMPOSER.compose(given.split()), torch.device("cpu"))
        assert (products.allow_tf32, convolutions.allow_tf32) == expected
    finally:
        products.allow_tf32, convolutions.allow_tf32 = before


def test_a_resume_and_a_replay_keep_what_auto_stood_for(launcher):
    (launcher.cwd / "spy.py").write_text(
        "import trainers\nclass Spy(trainers.Callback):\n  def on_start(self, context):\n"
        "    print('workspace', context.task.head.workspace_mb)"
    )
    run = launcher.train("trainer.stop_after=2", "+callbacks.spy._target_=spy.Spy")
    record, chosen = run.record, {"head.workspace_mb": 3.5}
    assert all(record["provenance"]["auto"][key] != value for key, value in chosen.items())
    record["provenance"]["auto"] |= chosen
    (run.dir / "run.json").write_text(json.dumps(record))
    assert "won't equal" not in launcher("resume", "run").err
    assert run.record["provenance"]["auto"].items() >= chosen.items()
    assert "backend: auto" in (run.dir / "config.yaml").read_text()
    assert "workspace 3.5" in launcher("replay", "run", "--step", "3").out

    def kept(head):
        return keep_autos({"head": head}, record["provenance"], World(torch.device("cpu")))["head"]

    autos = {"backend": "auto", "workspace_mb": "auto"}
    assert kept(autos | {"backend": "torch"}) == {"backend": "torch", "workspace_mb": 3.5}
    record["provenance"]["auto"]["head.backend"] = "triton"  # which can't run here
    assert kept(autos) == {"backend": "auto", "workspace_mb": 3.5}
    record["provenance"]["hardware"]["device"] = "Another card"
    assert kept(autos) == autos
