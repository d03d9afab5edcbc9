"""One loader worker on 112×112 RecordIO, in this checkout and in another one.

The two take turns, each in a process of its own. Half of the images are mirrored.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import default_collate

from benchmarks.image_data import dataset
from benchmarks.loaders import seconds, write_images
from trainers.data.loader import Loader
from trainers.domains.images.task import scaled
from trainers.world import World

_BATCH, _STEPS = 128, 64


def serve(rec: Path) -> None:
    """Prints a hash of some batches, and then a round's times for each seed that it is sent."""
    torch.set_num_threads(1)
    data = dataset("recordio", rec, "dataset.augment.flip=true").train

    def loader(seed: int) -> Loader:
        return Loader(World(torch.device("cpu")), default_collate, seed, _BATCH, 1, 1)

    pixels = b"".join(scaled(step[0][0]).numpy().tobytes() for step in loader(0).steps(data, 0, 2))
    print(hashlib.sha256(pixels).hexdigest(), flush=True)
    for seed in sys.stdin:
        print(json.dumps(seconds(loader(int(seed)).steps(data, 0, _STEPS))), flush=True)


def answer(side: "subprocess.Popen[str]", question: object = None) -> str:
    assert side.stdout
    if question is not None:
        print(question, file=side.stdin, flush=True)
    return side.stdout.readline()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--rec", type=Path, help="4,096 faces or more. Default: generated images")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.rec)
        return
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not args.rec:
            write_images(root, (112, 112))
        command = [sys.executable, "-P", __file__, ".", "--serve", f"--rec={args.rec or root}"]
        sides = []
        for checkout in (args.other, Path(__file__).parent.parent):
            env = os.environ | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": str(root)}
            pipe = subprocess.PIPE
            side = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True)
            sides.append(stack.enter_context(side))
        print("The pixels", "are equal." if len(set(map(answer, sides))) == 1 else "differ.")
        times = np.array([[json.loads(answer(s, n)) for s in sides] for n in range(args.rounds)])
    rates, ratios = _BATCH * _STEPS / np.median(times, 0), np.median(times[:, 0] / times[:, 1], 0)
    for name, (other, ours), ratio in zip(("clock", "CPU"), rates.T, ratios, strict=True):
        print(f"By {name} time: {ours:,.0f} images/s against {other:,.0f}, or {ratio:.2f}×")


if __name__ == "__main__":
    main()
