"""Memory and speed of the audit's comparison, after embedding, with many classes.

Only the images of the first classes are judged, since the others are alone in theirs. The time for
a whole data set grows with the number of its images.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from trainers.domains.images.audit import compare_with_classes

_BATCH = 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--judged", type=int, default=2048)
    parser.add_argument("--width", type=int, default=512)
    args = parser.parse_args()
    pairs = args.judged // 2
    labels = np.append(np.arange(pairs).repeat(2), np.arange(pairs, args.classes))
    sizes = (min(_BATCH, len(labels) - start) for start in range(0, len(labels), _BATCH))
    batches = (torch.rand(size, args.width) - 0.5 for size in sizes)

    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        compare_with_classes(batches, labels, torch.device("cpu"), Path(folder))
    used = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    means = 4 * args.classes * args.width
    print(f"{args.judged:,} images against {args.classes:,} classes of {args.width} numbers")
    print(f"  memory  {used / 1e9:.2f} GB, or {used / means:.2f} times the classes' means")
    print(f"  time    {time.process_time() - began:.1f} s of CPU")


if __name__ == "__main__":
    main()
