"""A user's own classes. Some misbehave on request, as the environment says."""

import os
import random
import signal
import sys
import threading
import time

import numpy as np
import torch
from torch import nn

from trainers import Task
from trainers.domains.images.models import ConvNet


class Faulty(ConvNet):
    """FAULT=kind strikes the training passes FAULT_AT=first-last of the rank FAULT_RANK."""

    passes = 0

    def forward(self, images):
        self.passes += self.training
        first, last = map(int, os.environ.get("FAULT_AT", "3-3").split("-"))
        mine = os.environ.get("RANK", "0") == os.environ.get("FAULT_RANK", "0")
        due = self.training and mine and first <= self.passes <= last
        match os.environ.get("FAULT") if due else None:
            case "raise":
                raise KeyError("planted")
            case "exit":
                sys.exit(0)
            case "memory":
                torch.empty(2**60, dtype=torch.uint8)
            case "hang":
                time.sleep(3600)
            case "infinite":
                images = images * torch.inf
            case str(name):
                for thread in threading.enumerate():
                    if thread.name.startswith("checkpoint"):
                        thread.join()  # so that a test knows which checkpoints are whole
                os.kill(os.getpid(), signal.Signals[name])
        return super().forward(images)


class Points(torch.utils.data.Dataset):
    """Noisy points around one center per class, drawn from all three global generators."""

    num_classes = 6

    def __init__(self, size=96, bad_label=None, fail_at=None):
        self.size, self.bad_label, self.fail_at = size, bad_label, fail_at

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.fail_at:
            raise LookupError("planted in the loader")
        label = index % self.num_classes
        noise = torch.randn(6) + random.random() + np.random.rand()
        point = 10 * nn.functional.one_hot(torch.tensor(label), 6) + noise
        return point, label if self.bad_label is None else self.bad_label


class Line(torch.utils.data.Dataset):
    def __init__(self, size=64):
        self.x = torch.linspace(-1, 1, size)[:, None]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "y": 3 * self.x[index] + 1, "id": index}


class Regression(Task):
    """SCORES replaces the validation error with a list of values, one per evaluation."""

    objective = ("val/mse", "min")
    evaluations = 0

    def forward(self, batch):
        error = self.model(batch["x"]) - batch["y"]
        return {"loss": error.square().mean(), "mae": error.abs().mean()}

    def predict(self, batch):
        return {"error": self.model(batch["x"]) - batch["y"], "id": batch["id"].tolist()}

    def evaluate(self, split, infer):
        output = infer(Line(23))
        assert output["id"] == list(range(23))
        scores = {"mse": output["error"].square().mean(), "count": len(output["error"])}
        if "SCORES" in os.environ and split == "val":
            scores["mse"] = float(os.environ["SCORES"].split()[self.evaluations])
            self.evaluations += 1
        return scores


class Named(Regression):
    """Has a classifier of its own, for the classes that CLASSES names."""

    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        self.classifier = nn.Linear(1, 2)

    def fingerprint(self):
        return super().fingerprint() | {"classes": os.environ["CLASSES"]}


class Moody(nn.Linear):
    """Its `mood` may end the job. Each process that builds it leaves a line in built.txt."""

    def __init__(self, mood="calm", delay=0.0):
        super().__init__(1, 1)
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            assert not torch.cuda._is_in_bad_fork()
        self.mood, self.delay = ("calm", 0) if os.environ.get("MOODS") == "off" else (mood, delay)
        place = os.environ.get("CUDA_VISIBLE_DEVICES"), *sorted(os.sched_getaffinity(0))
        with open("built.txt", "a") as file:
            print(mood, *place, file=file)

    def forward(self, x):
        if self.training:
            time.sleep(self.delay)
            if self.mood == "raise":
                raise KeyError("planted")
            if self.mood == "exit":
                os._exit(0)
            if self.mood.startswith("SIG"):
                os.kill(os.getpid(), signal.Signals[self.mood])
        return super().forward(x)
