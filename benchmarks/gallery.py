"""Measures the memory and the time of identification against a large gallery.

It scores generated images as `launcher eval` does, through the loader, the model and the search.
The images are tiny and the model is one layer, so that nearly all of the time is the search's.
"""

import argparse
import resource
import time

import numpy as np
import torch
from torch import nn

from trainers.data.loader import Loader
from trainers.data.protocols import Indices
from trainers.domains.images.dataset import LabelledImages, Selection
from trainers.domains.recognition.gallery import Gallery, ProbeSet
from trainers.domains.recognition.task import Recognition
from trainers.evaluation import Evaluator
from trainers.optim.precision import fp32
from trainers.seeds import derive, signed_uniform
from trainers.world import World

_SIDE, _IMAGES_OF_AN_IDENTITY = 8, 2


class _People(LabelledImages):
    """Each image is its identity's random pattern, with noise of its own."""

    input_shape = (1, _SIDE, _SIDE)

    def __init__(self, labels: Indices, seed: int) -> None:
        self.labels, self.num_classes, self._seed = labels, int(labels.max()) + 1, seed

    def read_images(self, indices: Indices) -> torch.Tensor:
        look = signed_uniform(derive(self.labels[indices]), _SIDE**2)
        noise = signed_uniform(derive(self._seed, indices), _SIDE**2)
        return (128 + 70 * look + 55 * noise).byte().view(-1, *self.input_shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probes", type=int, default=100_000)
    parser.add_argument("--gallery", type=int, default=1_000_000)
    parser.add_argument("--dimensions", type=int, default=512)
    args = parser.parse_args()

    enrolled = _People(np.arange(args.gallery) // _IMAGES_OF_AN_IDENTITY, seed=1)
    known = enrolled.num_classes
    # Half of the probes are strangers.
    probes = _People(np.random.default_rng(0).integers(2 * known, size=args.probes), seed=2)
    truth = np.where(probes.labels < known, probes.labels, -1)
    images = Selection(enrolled, np.arange(args.gallery), enrolled.labels)
    gallery = Gallery(images, [str(number) for number in range(known)])
    probe_set = ProbeSet("probes", Selection(probes, np.arange(args.probes), truth), gallery, None)

    model = nn.Sequential(nn.Flatten(), nn.Linear(_SIDE**2, args.dimensions, bias=False))
    task, world = Recognition(model, enrolled, None, [], None, False), World(torch.device("cpu"))
    task.evaluate = lambda split, infer: probe_set.scores(infer)  # type: ignore[method-assign]
    evaluator = Evaluator(task, Loader(world, task.collate, 0, 512, 1, 0), fp32(world.device))
    began = time.process_time()
    scores = evaluator.scores("val")
    seconds = time.process_time() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    print(f"{args.probes:,} probes, {args.gallery:,} images, {args.dimensions} dimensions")
    print(f"rank 1: {scores['val/gallery/rank1']:.3f}; peak memory: {peak / 1e9:.2f} GB")
    print(f"{seconds:.0f} CPU seconds, {seconds / _products(args):.2f} times the bare products")


def _products(args: argparse.Namespace) -> float:
    """Return the CPU seconds that the cosines alone would take, from a sample of them."""
    left, right = (np.ones((rows, args.dimensions), np.float32) for rows in (1024, 16384))
    repeats, began = 10, time.process_time()
    for _ in range(repeats):
        left @ right.T
    each = (time.process_time() - began) / (repeats * len(left) * len(right))
    return each * args.probes * args.gallery


if __name__ == "__main__":
    main()
