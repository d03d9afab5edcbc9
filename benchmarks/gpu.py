"""Everything that only a GPU can show, most important first, in one table within ten minutes."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import fsdp
from benchmarks.checkpoints import time_model
from benchmarks.head.contenders import Case
from benchmarks.head.measure import measure
from launcher.config.compose import Composer
from launcher.job.build import build_trainer
from trainers import PartialFC
from trainers.loop import Trainer
from trainers.system.gpus import why_no_gpu
from trainers.system.isolation import CallFailed, call_isolated
from trainers.world import World

RunRow = tuple[str, str]  # "ok", "missed", "failed", "skipped" or "not run", and what was found

_ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Sizes:
    device: str
    main_job: str
    head_classes: int
    head_batch: int
    most_classes: int
    faces: str
    steps: int
    saved_parameters: int


SIZES = {
    "full": Sizes(
        device="cuda",
        main_job="",
        head_classes=2_000_000,
        head_batch=1024,
        most_classes=120_000_000,
        faces="model=iresnet50 dataset.image_size=112 trainer.batch_size=128",
        steps=40,
        saved_parameters=100_000_000,
    ),
    "tiny": Sizes(
        device="cpu",
        main_job="trainer.duration=2steps dataset.num_classes=40 dataset.image_size=8 "
        "dataset.samples_per_class=4 trainer.batch_size=4 eval.every=2",
        head_classes=2000,
        head_batch=16,
        most_classes=3000,
        faces="model=convnet dataset.image_size=8 trainer.batch_size=4",
        steps=2,
        saved_parameters=10_000,
    ),
}


def doctor(sizes: Sizes) -> RunRow:
    checks = _launcher("doctor", "--json")["checks"]
    faults = [check for check in checks if check["status"] != "ok"]
    shown = faults or [c for c in checks if c["name"] in ("versions", "head triton", "ranks")]
    return "failed" if faults else "ok", " ".join(f"{c['name']}: {c['detail']}" for c in shown)


def main_job(sizes: Sizes, amp: str) -> RunRow:
    if amp == "bf16" and sizes.device == "cuda" and _half(sizes) != "bf16":
        return "skipped", "This GPU has no bf16."
    with tempfile.TemporaryDirectory() as folder:
        result = _train(sizes, Path(folder), f"amp={amp}", *sizes.main_job.split())
    accuracy = result["objective"]["value"]
    return _verdict(accuracy > 0.9), f"Accuracy {accuracy:.3f}."


def head_speed(sizes: Sizes) -> RunRow:
    case = Case(sizes.head_classes, sizes.head_batch, 0.1, 512, sizes.device, _half(sizes), "auto")
    ours, usual = (r.seconds for r in measure([("ours", case), ("baseline", case)], sizes.steps))
    times = f"{ours * 1e3:.2f} ms against {usual * 1e3:.2f} ms, in {case.precision}"
    return _verdict(usual >= 5 * ours), f"{usual / ours:.1f} times as fast: {times}."


def tests(sizes: Sizes) -> RunRow:
    # By name, since importing every test would need every extra and half a minute.
    files = [f for f in sorted(_ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in f.read_text()]
    workers = 4 * (sizes.device == "cuda")
    done = _python("pytest", "-q", "-m", "cuda", f"-n{workers}", "--tb=line", *map(str, files))
    lines = (done.stdout or done.stderr).strip().splitlines()
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    return "failed" if done.returncode else "ok", "; ".join([lines[-1], *failures[:5]])


def most_classes(sizes: Sizes) -> RunRow:
    on_gpu = sizes.device == "cuda"
    if on_gpu and (total := torch.cuda.mem_get_info()[1]) < 78 * 2**30:
        return "skipped", f"This GPU has {total / 2**30:.0f} GiB."
    classes = f"dataset.num_classes={sizes.most_classes}"
    head = "head.dtype=int8", "head.momentum=0", "head.lr_scale=10", "head.sample_rate=0.1"
    # Not through the command, which would end by writing a checkpoint of 58 GiB.
    trainer, seconds = _build(sizes, classes, *head), []
    for number, batches in enumerate(trainer.loader.steps(trainer.task.train_data, 0, 8)):
        started = time.perf_counter()
        result = trainer.stepper.step(number, batches)
        seconds.append(time.perf_counter() - started)
    peak = f", and {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB at most" if on_gpu else ""
    found = f"Loss {result.means['loss']:.1f}, {statistics.median(seconds):.3f} s a step{peak}."
    return "ok" if result.applied else "failed", found


def loop_speed(sizes: Sizes) -> RunRow:
    """The real command against a loop that loads nothing, logs nothing and never waits."""
    # The last stretch of the three is timed, so that cuDNN has chosen its algorithms.
    lengths = f"trainer.duration={3 * sizes.steps}steps", f"log.every={sizes.steps}"
    with tempfile.TemporaryDirectory() as folder:
        result = _train(sizes, Path(folder), *_faces(sizes), *lengths)
    ours, bare = result["metrics"]["samples_per_second"], _bare_samples_per_second(sizes)
    speeds = f"{ours:,.0f} images a second against {bare:,.0f}"
    return _verdict(bare <= 1.03 * ours), f"{bare / ours:.3f} times its time: {speeds}."


def background_save(sizes: Sizes) -> RunRow:
    with tempfile.TemporaryDirectory() as folder:
        times = time_model(sizes.saved_parameters, sizes.device, Path(folder), rounds=3)
    return _verdict(max(times.ratios) <= 1 / 3), str(times)


def _bare_samples_per_second(sizes: Sizes) -> float:
    trainer = _build(sizes, "trainer.workers=0")
    model, head, device = trainer.task.model, trainer.task.head, trainer.world.device
    assert isinstance(head, PartialFC)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, fused=True)
    size, synchronize = trainer.loader.batch_size, torch.get_device_module(device).synchronize
    images = torch.randn(size, *trainer.task.dataset.input_shape, device=device)
    labels = torch.randint(head.num_classes, (size,), device=device)
    for _ in range(2):  # the first round warms up
        synchronize()
        started = time.perf_counter()
        for _ in range(sizes.steps):
            with trainer.stepper.precision.autocast():
                loss = head(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            head.step(0.01)
        synchronize()
    return size * sizes.steps / (time.perf_counter() - started)


def fsdp_against_ddp(sizes: Sizes) -> RunRow:
    on_gpu = sizes.device == "cuda"
    ranks = min(4, torch.cuda.device_count()) if on_gpu else 2
    if ranks < 2:
        return "skipped", "This needs two GPUs."
    width, depth = (512, 16) if on_gpu else (8, 2)
    runs = (fsdp.measure(each, ranks, width, depth, sizes.device) for each in ("ddp", "fsdp"))
    share, difference = fsdp.compare(*runs)
    found = f"On {ranks} ranks, {share:.2f} of DDP's memory. The losses differ by {difference:.0e}."
    return _verdict(difference < 1e-3 and share <= 2 / ranks), found


#: By name: the target, the seconds that it may take, and the function that measures it.
STAGES: dict[str, tuple[str, int, Callable[[Sizes], RunRow]]] = {
    "doctor": ("launcher doctor finds no fault", 240, doctor),
    "bf16": ("The main job's accuracy is above 0.9 in bf16", 90, partial(main_job, amp="bf16")),
    "head": ("At 2M classes, 5 times as fast as the usual design", 120, head_speed),
    "fp16": ("The main job's accuracy is above 0.9 in fp16", 90, partial(main_job, amp="fp16")),
    "fp32": ("The main job's accuracy is above 0.9 in fp32", 90, partial(main_job, amp="fp32")),
    "tests": ("The tests marked cuda pass", 240, tests),
    "120m": ("120M classes train on one 80 GB card", 120, most_classes),
    "save": ("A checkpoint holds up training a third as long as torch.save", 90, background_save),
    "loop": ("IResNet-50 is within 3% of a bare loop", 120, loop_speed),
    "fsdp": ("FSDP has DDP's losses, in half its memory on 4 GPUs", 240, fsdp_against_ddp),
}


def run_stage(name: str, size: str) -> RunRow:
    return STAGES[name][2](SIZES[size])


def _verdict(met: bool) -> str:
    return "ok" if met else "missed"


def _half(sizes: Sizes) -> str:
    native = sizes.device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if native else "fp16" if sizes.device == "cuda" else "fp32"


def _faces(sizes: Sizes) -> list[str]:
    return ["dataset=synthetic", "dataset.num_classes=93431", *sizes.faces.split()]


def _build(sizes: Sizes, *overrides: str) -> Trainer:
    config = Composer().compose([*_faces(sizes), "tracker=none", *overrides])
    with tempfile.TemporaryDirectory() as folder:
        return build_trainer(config, World.join(sizes.device, 1), Path(folder))


def _train(sizes: Sizes, folder: Path, *overrides: str) -> Any:
    return _launcher(f"trainer.device={sizes.device}", f"output_dir={folder / 'run'}", *overrides)


def _launcher(*arguments: str) -> Any:
    """What the command prints as JSON."""
    done = _python("launcher", *arguments)
    if done.returncode and (arguments[0] != "doctor" or not done.stdout):
        raise RuntimeError(" ".join(done.stderr.strip().splitlines()[-2:]))
    return json.loads(done.stdout)


def _python(module: str, *arguments: str) -> "subprocess.CompletedProcess[str]":
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=_ROOT)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=STAGES, default=list(STAGES), help="run only these rows")
    add("--minutes", type=float, default=10, help="rows that don't fit in this time are skipped")
    add("--tiny", action="store_true", help="try this script on the CPU; the figures mean nothing")
    add("--out", type=Path, default=Path("outputs/gpu.md"), metavar="FILE", help="for the table")
    args = parser.parse_args(arguments)
    if not (args.tiny or torch.cuda.is_available()):
        parser.error(f"this needs a GPU, and torch sees none: {why_no_gpu()}.")
    size, end, statuses = "tiny" if args.tiny else "full", time.monotonic() + 60 * args.minutes, []
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", encoding="utf-8") as file:

        def write(line: str) -> None:
            for stream in (sys.stdout, file):
                print(line, file=stream, flush=True)

        write(f"torch {torch.__version__}, {size} sizes\n")
        write("| Name | Target | Result | Found | Seconds |\n|---|---|---|---|---|")
        for name in args.only:
            started = time.monotonic()
            status, found = _row(name, size, end - started)
            statuses.append(status)
            cells = name, STAGES[name][0], status, found, f"{time.monotonic() - started:.0f}"
            write("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return 0 if {*statuses} <= {"ok", "skipped"} else 1


def _row(name: str, size: str, seconds_left: float) -> RunRow:
    """Each stage has its own process, so it finds the card empty and can't stop the others."""
    out_of_time = "not run", f"The time was up. Run it with --only {name}."
    if seconds_left <= 0:
        return out_of_time
    limit = min(STAGES[name][1], seconds_left)
    started = time.monotonic()
    try:
        return call_isolated("benchmarks.gpu:run_stage", name, size, timeout=limit)
    except CallFailed as error:
        return out_of_time if time.monotonic() - started >= seconds_left else ("failed", str(error))


if __name__ == "__main__":
    sys.exit(main())
