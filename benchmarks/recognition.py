"""Time and memory of scoring embeddings: IJB-C's pairs, retrieval, and a validation's pairs.

Each case runs in a process of its own, whose peak memory includes Python, torch and the inputs.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainers.domains.recognition.plots import worst_of
from trainers.domains.recognition.scores import Roc, ScoredPairs, compare_all, pair_cosines

_TEMPLATES, _GALLERY, _PAIRS, _WIDTH = 23_000, 3_500, 15_700_000, 512


def embeddings_of(labels: NDArray[np.int64]) -> torch.Tensor:
    torch.manual_seed(0)
    rows = torch.randn(labels.max() + 1, _WIDTH)[labels]
    return torch.nn.functional.normalize(rows.add_(torch.randn_like(rows), alpha=2))


def template_pairs(layout: str) -> tuple[torch.Tensor, NDArray[np.uint16], NDArray[np.bool_]]:
    """IJB-C pairs a gallery with probes. Pairs of any two templates are our worst case."""
    draw, people = np.random.default_rng(0), np.arange(_TEMPLATES) % _GALLERY
    members = draw.integers(_TEMPLATES, size=(_PAIRS, 2), dtype=np.uint16)
    if layout == "gallery":
        members[:, 0] = np.sort(members[:, 0] % _GALLERY)
        members[:, 1] = draw.integers(_GALLERY, _TEMPLATES, _PAIRS, np.uint16)
    same = members[:, 0] % _GALLERY == members[:, 1] % _GALLERY
    return embeddings_of(people), members, same


def ours(layout: str) -> Callable[[], object]:
    units, members, same = template_pairs(layout)

    def score() -> object:
        cosines = pair_cosines(units, members)
        worst_of(ScoredPairs(members, cosines, same))
        return f"TAR {Roc.of(cosines, same).tar_at(1e-4):.5f}"

    return score


def gathering(layout: str) -> Callable[[], object]:
    """As eval_ijbc.py does it: in float64, 100,000 pairs at a time, then scikit-learn's ROC."""
    from sklearn.metrics import roc_curve  # type: ignore[import-untyped]

    units, members, same = template_pairs(layout)
    rows = units.double().numpy()

    def score() -> object:
        began = time.process_time()
        parts = np.split(members, range(100_000, _PAIRS, 100_000))
        cosines = np.concatenate([(rows[x[:, 0]] * rows[x[:, 1]]).sum(axis=1) for x in parts])
        gathered = time.process_time() - began
        far, tar, _ = roc_curve(same, cosines)
        return f"TAR {tar[far <= 1e-4].max():.5f}; gathering alone took {gathered:.1f} s of CPU"

    return score


def labelled(count: int, roc: bool) -> Callable[[], object]:
    units = embeddings_of(labels := np.arange(count) // 20)
    return lambda: compare_all(units, labels, roc).retrieval


def measure(case: Callable[..., Callable[[], object]], *settings: Any) -> tuple[float, str]:
    action = case(*settings)
    wall, cpu = time.perf_counter(), time.process_time()
    result = action()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return wall, f"{wall:6.1f} s ({cpu:.1f} of CPU), peak {peak:.2f} GB, {result}"


def report(title: str, *case: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        seconds, line = process.submit(measure, *case).result()
    print(f"{title:44}{line}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["ijb", "retrieval"])
    if parser.parse_args().part == "retrieval":
        report("10,000 images, ROC and retrieval", labelled, 10_000, True)
        report("20,000 images, ROC and retrieval", labelled, 20_000, True)
        report("100,000 images, retrieval", labelled, 100_000, False)
        return
    for layout in ("gallery", "random"):
        quick = report(f"15.7M pairs ({layout}), ours", ours, layout)
        slow = report(f"15.7M pairs ({layout}), gathered in NumPy", gathering, layout)
        print(f"  ours is {slow / quick:.1f} times as fast")


if __name__ == "__main__":
    main()
