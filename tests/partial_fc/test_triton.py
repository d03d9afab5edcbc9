"""The Triton kernels without a GPU: run in the interpreter, and compiled for three GPUs."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.command import TINY, Run
from tests.fake_cuda import FakeCuda
from tests.partial_fc.reference import RULES, make_batch, train_step
from trainers import Margin, PartialFC
from trainers.errors import InputError

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from trainers.partial_fc.triton import launch  # noqa: E402

needs_compiler = pytest.mark.skipif(
    triton.knobs.runtime.interpret, reason="TRITON_INTERPRET is set"
)


@pytest.mark.slow
def test_in_the_interpreter_the_kernels_match_the_reference_and_train_a_run(launcher, request):
    brief = ("trainer.duration=2steps", "eval.every=null", "log.every=1", "tracker=none")
    plain, fused = launcher.train(*brief), Run(launcher.cwd / "fused")
    command = [*TINY, *brief, "head.backend=triton", f"output_dir={fused.dir}"]
    # A new process, since Triton chooses between interpreting and compiling when it is imported.
    result = subprocess.run(
        [sys.executable, "-m", "tests.partial_fc.interpreted", *command],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.stdout.startswith("all match\n"), result.stderr
    assert result.returncode == 0, result.stderr
    assert fused.record["provenance"]["auto"]["head.backend"] == "triton"
    torch.testing.assert_close(fused.rows(), plain.rows(), atol=1e-4, rtol=1e-4)
    assert not torch.equal(fused.rows()["momentum"], plain.rows()["momentum"])


NOISY = {"sub_centers": 3, "filter_threshold": 0.4, "dtype": "bf16", **RULES["adamw"]}


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("architecture", "dtype", "ranks", "batch", "settings"),
    [
        (80, torch.float16, 1, 1, RULES["dampened"] | {"margin": Margin(m3=0.4)}),
        (90, torch.bfloat16, 8, 128, {}),
        (100, torch.float32, 2, 7, NOISY),
        (90, torch.bfloat16, 1, 128, {"dtype": "int8", "momentum": 0, "logq": True}),
    ],
)
def test_every_launch_of_a_step_compiles_without_spills(
    architecture, dtype, ranks, batch, settings, monkeypatch, tmp_path, capsys
):
    # Triton asks its driver only for these, as long as nothing is run.
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    launches = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "check_device", lambda device: None)
    monkeypatch.setattr(launch, "launch", lambda *both, **named: launches.append((*both, named)))
    with FakeCuda(ranks) as gpu:
        settings = {"sample_rate": 0.1, "backend": "triton", "seed": 0, **settings}
        head = PartialFC(100_000, 512, device=gpu.device, **settings)
        embeddings, labels = make_batch(batch, 100, 512)
        with torch.autocast(gpu.device.type, dtype, enabled=dtype != torch.float32):
            train_step(head, embeddings.to(gpu.device), labels)

    for kernel, _, _ in launches:
        kernel.device_caches.clear()  # An earlier case may have compiled it for this GPU.
    built = [kernel.warmup(grid=grid, **arguments) for kernel, grid, arguments in launches]
    assert len({kernel.name for kernel in built}) == 10
    assert all(kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in built)
    assert max(kernel.metadata.shared for kernel in built) <= 48 * 1024
    spills = re.findall(r"(\d+) bytes spill stores", capsys.readouterr().out)
    assert len(spills) >= len(set(built))
    assert set(spills) == {"0"}


@needs_compiler
def test_triton_on_the_cpu_is_refused():
    with pytest.raises(InputError, match="needs a CUDA device, not cpu"):
        PartialFC(10, 8, backend="triton")(*make_batch(2, 10))
