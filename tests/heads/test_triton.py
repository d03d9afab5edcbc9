"""The Triton kernels without a GPU: run in the interpreter, and compiled for two GPUs."""

import os
import subprocess
import sys

import pytest
import torch

from tests.command import TINY, Run
from tests.heads.reference import RULES, make_batch, train_step
from trainers import PartialFC
from trainers.errors import InputError
from trainers.heads import base

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.jit import mangle_type  # noqa: E402

from trainers.heads import triton_kernels  # noqa: E402

needs_compiler = pytest.mark.skipif(
    triton.knobs.runtime.interpret, reason="TRITON_INTERPRET is set"
)


def test_the_kernels_match_the_torch_path_in_the_interpreter(request):
    # Triton chooses between interpreting and compiling when it is imported.
    result = subprocess.run(
        [sys.executable, "-m", "tests.heads.interpreted"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.stdout == "all match\n", result.stderr


@needs_compiler
@pytest.mark.parametrize(
    ("architecture", "rule", "storage", "products", "rate"),
    [
        (80, "nesterov", "fp32", torch.float16, 0.5),
        (80, "adam", "bf16", torch.float32, 1.0),
        (90, "adamw", "fp32", torch.bfloat16, 0.5),
        (90, "dampened", "bf16", torch.float16, 1.0),
    ],
)
def test_every_launch_of_a_step_compiles(
    architecture, rule, storage, products, rate, monkeypatch, tmp_path
):
    binaries = {}

    def compile_launch(self, kernel, grid, **arguments):
        fixed = {p.name for p in kernel.params if p.is_constexpr or arguments[p.name] is None}
        signature = {
            name: "constexpr" if name in fixed else mangle_type(arguments[name])
            for name in kernel.arg_names
        }
        source = ASTSource(kernel, signature, {name: arguments[name] for name in fixed})
        target = GPUTarget("cuda", architecture, 32)
        binaries[kernel.__name__] = triton.compile(source, target).asm["cubin"]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton_kernels, "check_device", lambda device: None)
    monkeypatch.setattr(triton_kernels.TritonKernels, "_launch", compile_launch)
    monkeypatch.setattr(base, "_product_dtype", lambda device: products)
    head = PartialFC(100, 512, rate, dtype=storage, backend="triton", device="meta", **RULES[rule])
    embeddings, labels = make_batch(4, 100, 512)
    train_step(head, embeddings.to("meta"), labels)
    assert set(binaries) == {"gather_kernel", "softmax_kernel", "update_kernel"}
    assert all(binary.startswith(b"\x7fELF") for binary in binaries.values())


@needs_compiler
def test_triton_on_the_cpu_is_refused():
    with pytest.raises(InputError, match="needs a CUDA device, not cpu"):
        PartialFC(10, 8, backend="triton")(*make_batch(2, 10))


def test_the_command_trains_with_the_kernels(launcher):
    brief = ("trainer.duration=2steps", "eval.every=null", "log.every=1")
    plain, fused = launcher.train(*brief), Run(launcher.cwd / "fused")
    # A new interpreter, since Triton reads this variable when it is imported.
    command = [sys.executable, "-m", "launcher", *TINY, *brief, f"output_dir={fused.dir}"]
    interpreted = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([*command, "head.backend=triton"], env=interpreted, check=True)
    assert fused.record["provenance"]["auto"]["head.backend"] == "triton"
    torch.testing.assert_close(fused.rows(), plain.rows(), atol=1e-4, rtol=1e-4)
    assert not torch.equal(fused.rows()["momentum"], plain.rows()["momentum"])
