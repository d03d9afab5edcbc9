"""A user's own data sets and streams, with the habits that such code has."""

import os
import random
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

from trainers import Task

SHARED = np.random.default_rng(1)


class Transform:
    inherited = np.random.RandomState(2)  # as in MONAI

    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)

    def __call__(self):
        own = torch.rand((), dtype=torch.float64, generator=self.generator).item()
        return [self.inherited.randn(), own]


class Noisy(Dataset):
    """Each sample has a draw from a generator in each place where people keep one."""

    def __init__(self, lazy=None):
        enclosed = random.Random(4)
        self.seeded, self.unseeded = np.random.default_rng(5), np.random.default_rng()
        self.transforms = [Transform(), lambda: [enclosed.gauss(0, 1)]]
        self.bound, self.lazy = partial(random.Random(6).uniform, 0, 1), lazy

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.lazy = self.lazy or random.Random(7)
        draws = [each.random() for each in (self.seeded, self.unseeded, self.lazy, SHARED)]
        return [*draws, self.bound(), *(x for transform in self.transforms for x in transform())]


class Notes(Task):
    """Writes the numbers of its batches to the file SEEN, and adds a draw of its own to each."""

    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        self.masks = nn.Module()
        self.masks.generator = random.Random(8)

    def collate(self, samples):
        return torch.tensor([[*x, self.draw()] for x in samples], dtype=torch.float64)

    def draw(self):
        return self.masks.generator.random()

    def forward(self, batch):
        with open(os.environ["SEEN"], "a") as file:
            file.write("".join(f"{number}\n" for number in batch.flatten().tolist()))
        return self.model(batch.float().sum(1, keepdim=True)).square().mean()


class Shuffled(IterableDataset):
    """0 to 47. Its generator is made "anew" in each pass, or held: "unseeded" or "seeded".

    With "at_first", only its constructor shuffles, unseeded.
    """

    def __init__(self, generator, splits=False, declares=False, padding=0):
        self.anew, self.splits, self.padding = generator == "anew", splits, padding
        self.generator = np.random.default_rng(0 if generator == "seeded" else None)
        self.is_sharded, self.split = declares, ""
        self.order = None
        if generator == "at_first":
            self.order, self.generator = self.generator.permutation(48).tolist(), None

    def __iter__(self):
        if self.order:
            yield from map(self.sample, self.order)
            return
        generator = np.random.default_rng() if self.anew else self.generator
        numbers = list(range(48))
        if self.splits and dist.is_initialized():
            numbers = numbers[dist.get_rank() :: dist.get_world_size()]
        if self.splits and (worker := get_worker_info()):
            numbers = numbers[worker.id :: worker.num_workers]
        yield from [self.sample(48)] * self.padding
        while numbers:
            yield self.sample(numbers.pop(generator.integers(len(numbers))))

    def sample(self, number):
        return {"x": torch.ones(1), "y": torch.ones(1), "id": number}


class ScoresShuffled(Task):
    def forward(self, batch):
        return self.model(batch["x"]).mean()

    def predict(self, batch):
        return batch["id"]

    def evaluate(self, split, infer):
        declared = "DECLARED" in os.environ
        return {"ids": len(infer(Shuffled("anew", declared, declared)).unique())}


class Corners(Dataset):
    """An input is the one-hot code of its label. Any keyword becomes an attribute."""

    def __init__(self, classes=(0, 1, 2, 3), each=6, form="pair", **attributes):
        self.own, self.form = np.repeat(classes, each).tolist(), form
        vars(self).update(attributes)

    def __len__(self):
        return len(self.own)

    def __getitem__(self, index):
        label = self.own[index]
        point = 5 * torch.eye(4)[label]
        if self.form == "dict":
            return {"point": point, "label": label}
        return {"point": point} if self.form == "dict_input" else point, label


def corners(listing):
    """With `targets` that are wrong in the way that `listing` names."""
    data, val = Corners(), Corners((1, 2, 3))
    if listing == "renumbered":  # as by a target_transform
        data.targets, val.targets = [label // 2 for label in data.own], [x - 1 for x in val.own]
        data.val = val
    elif listing == "subset":
        data.targets = data.own
        data = Subset(data, [*range(0, 24, 2), *range(1, 24, 2)])
        data.targets, data.holdout = data.dataset.targets, 0.5
    elif listing == "one_of_many":
        data = Corners(each=100)
        data.targets, data.holdout = [0, 1, *data.own[2:]], 0.5
    return data


class Identity(nn.Module):
    def __init__(self, returns="tensor"):
        super().__init__()
        self.scale, self.returns = nn.Parameter(torch.ones(())), returns

    def forward(self, inputs):
        out = self.scale * (inputs["point"] if isinstance(inputs, dict) else inputs)
        if self.returns == "tuple_in_training" and self.training:  # as Inception does
            return out, out
        return {"logits": out} if self.returns == "dict" else out


class Module:
    """Has what a LightningDataModule has."""

    def train_dataloader(self):
        return DataLoader(Corners())


def loader():
    return DataLoader(Corners())


def generator():
    return (sample for sample in Corners())


def splits():
    return {"train": Corners(), "test": Corners()}


class Batched(Dataset):
    """Can be read only by whole batches, as from a database."""

    def __len__(self):
        return 8

    def __getitems__(self, indices):
        return [[index, len(indices)] for index in indices]


class Speckle:
    """An image transform with a generator of its own, which writes its draws to the file SEEN."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, image):
        with open(os.environ["SEEN"], "a") as file:
            file.write(f"{self.generator.random()}\n")
        return image
