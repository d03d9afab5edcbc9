"""Time the head against the usual design and against its bare matrix products."""

import argparse
import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.head.contenders import CONTENDERS, PRECISIONS, Case
from benchmarks.head.measure import measure
from benchmarks.head.report import HEADER, plot, table_rows
from trainers.partial_fc.hardware import cpu_has_bf16_units

Shape = tuple[int, int, float]  # Classes, batch, rate.

SPEED: list[Shape] = [(1_000_000, 128, 0.1), (1_000_000, 1024, 0.1), (93_431, 128, 1.0)]
SPEED_ON_GPU: list[Shape] = [*SPEED, (2_000_000, 1024, 0.1)]
FIXED_SAMPLE: list[Shape] = [(200_000, 128, 0.1), (2_000_000, 128, 0.01)]
CLASS_COUNTS: list[Shape] = [(62_500 * 2**power, 128, 0.1) for power in range(5)]
SUITES = {
    "speed": ["ours", "int8", "baseline", "floor"],
    "memory": ["ours", "bf16", "int8", "adam"],
    "fixed-sample": ["ours"],
    "classes": ["ours", "bf16", "baseline", "floor"],
}


def parse_shape(text: str) -> Shape:
    classes, batch, rate = text.split(",")
    return int(float(classes)), int(batch), float(rate)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.head", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", choices=SUITES, default="speed")
    add("--case", nargs="+", type=parse_shape, metavar="CLASSES,BATCH,RATE", help="other cases")
    add("--only", nargs="+", choices=CONTENDERS, help="other contenders")
    add("--steps", type=int, default=7, help="timed steps of each contender")
    add("--dimensions", type=int, default=512)
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add(
        "--precision",
        choices=PRECISIONS,
        help="of autocast; default: as amp=auto, and then bf16 on a CPU that has units for it",
    )
    add("--workspace-mb", type=float, help="default: sized from the device")
    add("--plot", type=Path, metavar="FILE", help="draw time and memory against class count")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, not {arguments.steps}")
    in_fp32_on_cpu = arguments.device == "cpu" and arguments.precision in (None, "fp32")
    for name in ("numpy-floor", "onednn-floor"):
        if name in (arguments.only or ()) and not in_fp32_on_cpu:
            parser.error(f"{name} needs --device cpu and --precision fp32")
    return arguments


def groups_to_run(arguments: argparse.Namespace) -> list[list[tuple[str, Case]]]:
    """Whatever is compared runs side by side, in one group."""
    suite, on_gpu = arguments.suite, arguments.device == "cuda"
    half = "bf16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    precisions = [arguments.precision or (half if on_gpu else "fp32")]
    is_default = suite == "speed" and not (arguments.precision or arguments.only)
    if is_default and not on_gpu and cpu_has_bf16_units():
        precisions.append("bf16")
    usual = {"fixed-sample": FIXED_SAMPLE, "classes": CLASS_COUNTS}
    shapes = arguments.case or usual.get(suite, SPEED_ON_GPU if on_gpu else SPEED)
    case = partial(
        Case,
        dimensions=arguments.dimensions,
        device=arguments.device,
        workspace_mb=arguments.workspace_mb or "auto",
    )
    groups = []
    for precision, shape in itertools.product(precisions, shapes):
        contenders = arguments.only or SUITES[suite]
        if on_gpu and not arguments.only:
            contenders = [*contenders, "triton", "torch"]  # `auto` picks only one of them.
        group = [(contender, case(*shape, precision=precision)) for contender in contenders]
        if "baseline" in contenders and precision != "fp32" and not on_gpu:
            # On a CPU, the usual design is usually run without autocast.
            group.append(("baseline", replace(group[0][1], precision="fp32")))
        groups.append(group)
    return [[entry for group in groups for entry in group]] if suite == "fixed-sample" else groups


def describe_hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    units = "yes" if cpu_has_bf16_units() else "none, so the head's products are always fp32"
    return f"{torch.get_num_threads()} CPU threads (bf16 units: {units})"


def main() -> None:
    arguments = parse_arguments()
    hardware = describe_hardware(arguments.device)
    print(f"torch {torch.__version__}, {hardware}, {arguments.dimensions} dimensions")
    print(f"\n{HEADER}", flush=True)
    results = []
    for group in groups_to_run(arguments):
        results += measure(group, arguments.steps)
        print(table_rows(results[-len(group) :]), flush=True)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
