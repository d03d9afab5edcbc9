"""Results as a Markdown table, and as a plot."""

import math
from dataclasses import replace
from pathlib import Path

from benchmarks.head.measure import Result

HEADER = (
    "| Classes | Batch | Rate | Precision | Contender | s/step | Speed-up on baseline "
    "| On fp32 baseline | Time over floor | Over ours "
    "| Peak MiB | fp32 tables | Predicted/peak |\n" + "|---" * 13 + "|"
)
_LABELS = {
    "ours": "Partial FC, fp32",
    "bf16": "Partial FC, bf16 storage",
    "int8": "Partial FC, int8 without momentum",
    "baseline": "dense parameter and torch.optim",
    "floor": "three bare matrix products",
}


def table_rows(results: list[Result]) -> str:
    seconds = {(result.contender, result.case): result.seconds for result in results}
    lines = []
    for result in results:
        case, in_fp32 = result.case, replace(result.case, precision="fp32")
        cells = [
            f"{case.classes:,}",
            str(case.batch),
            f"{case.rate:g}",
            case.precision,
            result.contender,
            f"{result.seconds:.4g}",
            _ratio(seconds.get(("baseline", case), math.nan), result.seconds),
            _ratio(seconds.get(("baseline", in_fp32), math.nan), result.seconds),
            _ratio(result.seconds, seconds.get(("floor", case), math.nan)),
            _ratio(result.seconds, seconds.get(("ours", case), math.nan)),
            f"{result.peak_bytes / 2**20:,.0f}",
            _ratio(result.peak_bytes, 4 * case.classes * case.dimensions, digits=3),
            _ratio(result.predicted_bytes, result.peak_bytes),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _ratio(top: float, bottom: float, digits: int = 2) -> str:
    return f"{top / bottom:.{digits}f}" if bottom and math.isfinite(top / bottom) else ""


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    times, memories = figure.subplots(1, 2)
    for contender in dict.fromkeys(result.contender for result in results):
        series = [result for result in results if result.contender == contender]
        classes = [result.case.classes for result in series]
        label = _LABELS.get(contender, contender)
        (line,) = times.loglog(classes, [result.seconds for result in series], "o-", label=label)
        if contender != "floor":
            gibibytes = [result.peak_bytes / 2**30 for result in series]
            memories.loglog(classes, gibibytes, "o-", color=line.get_color())
    counts = sorted({result.case.classes for result in results})
    for axes, label in ((times, "seconds per step"), (memories, "peak memory, GiB")):
        axes.set(xlabel="classes", ylabel=label)
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.set_xticks([], minor=True)
        axes.set_yticks([], minor=True)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)
