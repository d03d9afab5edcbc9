import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, default_collate

from trainers.data.loader import Loader
from trainers.domains.images.dataset import Selection
from trainers.domains.images.generated import Glyphs
from trainers.errors import InputError
from trainers.seeds import Purpose, derive
from trainers.world import World

STILL = dict.fromkeys(("flip", "rotate", "shift", "zoom", "shear", "brightness"), 0)


def steps(data, start, stop, seed=0, batch=4, accumulate=1, workers=0, rank=0, size=1):
    world = World(torch.device("cpu"), rank, size)
    return list(
        Loader(world, default_collate, seed, batch, accumulate, workers).steps(data, start, stop)
    )


def test_an_epoch_takes_each_sample_once_in_an_order_of_its_own():
    def epoch(number, seed=0):
        batches = steps(range(22), 5 * number, 5 * number + 5, seed)
        return torch.cat([micro for (micro,) in batches]).tolist()

    assert len(set(epoch(0))) == len(set(epoch(1))) == 20
    assert epoch(0) != epoch(1) != epoch(1, seed=1)


def test_batches_depend_on_the_step_alone():
    data = Glyphs(10, 5, 8, 0, STILL | {"rotate": 20, "flip": True})
    whole = [images for ((images, _),) in steps(data, 0, 14, batch=8)]
    later = [images for ((images, _),) in steps(data, 9, 14, batch=8, workers=2)]
    torch.testing.assert_close(later, whole[9:], rtol=0, atol=0)
    shares = [steps(data, 9, 10, batch=2, accumulate=2, rank=r, size=2)[0] for r in (0, 1)]
    joined = torch.cat([shares[rank][micro][0] for micro in (0, 1) for rank in (0, 1)])
    assert torch.equal(joined, whole[9])


class Counted:
    """Counts its reads, and fails from the one numbered `breaks_at`."""

    def __init__(self, may_read_early, breaks_at=100):
        self.may_read_early, self.breaks_at, self.reads = may_read_early, breaks_at, 0

    def __getitem__(self, index):
        self.reads += 1
        if self.reads >= self.breaks_at:
            raise InputError("gone")
        return index, 0


def single_samples(source, monkeypatch, seconds_per_read):
    clock = SimpleNamespace(perf_counter=itertools.count(0, seconds_per_read).__next__)
    monkeypatch.setattr("trainers.data.loader.time", clock)
    data = Selection(source, np.arange(20), np.zeros(20, dtype=np.int64))
    return Loader(World(torch.device("cpu")), default_collate, 0, 1, 1, 0).steps(data, 0, 20)


@pytest.mark.parametrize(
    ("may_read_early", "seconds", "reads"), [(True, 0, 8), (True, 1, 1), (False, 0, 1)]
)
def test_only_quick_reads_that_allow_it_are_made_early(monkeypatch, may_read_early, seconds, reads):
    source = Counted(may_read_early)
    batches = single_samples(source, monkeypatch, seconds)
    first = next(batches)
    assert source.reads == reads
    assert sorted(int(inputs) for ((inputs, _),) in [first, *batches]) == list(range(20))


def test_an_early_read_fails_in_its_own_step(monkeypatch):
    batches = single_samples(Counted(True, breaks_at=4), monkeypatch, 0)
    assert len(list(itertools.islice(batches, 3))) == 3
    with pytest.raises(InputError, match="gone"):
        next(batches)


DRAWS = {
    "none": lambda: 0,
    "python": lambda: random.gauss(),
    "numpy": lambda: np.random.rand(),
    "torch": lambda: torch.rand(1).item(),
    "seed": lambda: torch.initial_seed(),
}


@pytest.mark.parametrize("every", [1, 13])
@pytest.mark.parametrize("kind", DRAWS)
def test_a_sample_draws_from_its_own_seed_however_rarely_samples_draw(kind, every):
    draw = DRAWS[kind]

    class Rare:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return index, draw() if index % every == 0 else None

    def collate(samples):
        return samples, random.random(), np.random.rand(), torch.rand(1).item()

    loader = Loader(World(torch.device("cpu")), collate, 3, 4, 1, 0)
    for (batch,) in loader.steps(Rare(), 0, 10):
        expected = []
        for index, _ in batch[0]:
            key = int(derive(Purpose.SAMPLE, 3, 0, index)[0])
            random.seed(key), np.random.seed(key >> 32), torch.manual_seed(key)
            expected.append(Rare()[index])
        assert batch == collate(expected)


def test_samples_that_draw_nothing_are_read_once_and_not_seeded_one_by_one(monkeypatch):
    seeds, data = [], Subset(Counted(False, breaks_at=1000), range(640))
    monkeypatch.setattr(np.random, "seed", lambda x, seed=np.random.seed: seeds.append(seed(x)))
    steps(data, 0, 10, batch=64)
    assert data.dataset.reads == 640
    assert len(seeds) < 2 * 64
