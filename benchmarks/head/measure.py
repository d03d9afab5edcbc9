"""Run contenders in processes of their own, taking turns, so that noise hits them alike."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.head.contenders import CONTENDERS, Case, Step, predicted_bytes

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Result:
    contender: str
    case: Case
    seconds: float
    peak_bytes: int
    predicted_bytes: float


def measure(entries: Sequence[tuple[str, Case]], steps: int) -> list[Result]:
    """The median step and the peak memory of each (contender, case)."""
    context = multiprocessing.get_context("spawn")
    connections, processes = [], []
    for entry in entries:
        near, far = context.Pipe()
        processes.append(context.Process(target=_serve, args=(far, *entry), daemon=True))
        processes[-1].start()
        far.close()
        connections.append(near)
    try:
        rounds = [[_ask(each) for each in connections] for _ in range(WARM_UP_STEPS + steps)]
    except (EOFError, ConnectionError):
        raise SystemExit("A contender died. If memory ran out, name fewer with --only.") from None
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [
        Result(
            contender,
            case,
            seconds=statistics.median(seconds for seconds, _ in readings),
            peak_bytes=readings[-1][1],
            predicted_bytes=predicted_bytes(contender, case),
        )
        for (contender, case), *readings in zip(entries, *rounds[WARM_UP_STEPS:], strict=True)
    ]


def _ask(connection: Connection) -> tuple[float, int]:
    connection.send("step")
    return connection.recv()


def _serve(connection: Connection, contender: str, case: Case) -> None:
    torch.manual_seed(0)
    # A miniature loads the libraries' code, which is not the head's memory.
    miniature = replace(case, classes=256, batch=16)
    _time(CONTENDERS[contender](miniature), miniature)
    idle = _memory(case.device, peak=False)
    step = CONTENDERS[contender](case)
    while connection.recv():
        connection.send((_time(step, case), _memory(case.device, peak=True) - idle))


def _time(step: Step, case: Case) -> float:
    embeddings = torch.randn(case.batch, case.dimensions, device=case.device, requires_grad=True)
    labels = torch.randint(case.classes, (case.batch,), device=case.device)
    synchronize = torch.get_device_module(case.device).synchronize
    synchronize()
    start = time.perf_counter()
    step(embeddings, labels)
    synchronize()
    return time.perf_counter() - start


def _memory(device: str, peak: bool) -> int:
    """Bytes that torch has allocated on a GPU, or that this Linux process has resident."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[0])
