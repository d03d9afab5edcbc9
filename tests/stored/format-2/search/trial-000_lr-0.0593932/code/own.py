import numpy as np
import torch
from torch import nn

from trainers import Margin, PartialFC, Task


class Rows(torch.utils.data.TensorDataset):
    def __init__(self, path):
        super().__init__(torch.from_numpy(np.load(path)), torch.arange(32) % 5)


class Center(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.calls = 0

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.mean(0), 0.3)
            self.calls += 1
        return x - self.mean

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def net(note=None):
    return nn.Sequential(Center(), nn.Linear(4, 8), nn.BatchNorm1d(8))


class Fit(Task):
    objective = ("val/cosine", "max")

    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        self.head = PartialFC(num_classes=5, embedding_size=8, margin=Margin(scale=8))

    def forward(self, batch):
        return self.head(self.model(batch[0]), batch[1])

    def predict(self, batch):
        return torch.cosine_similarity(self.model(batch[0]), self.head.centers[batch[1]])

    def evaluate(self, split, infer):
        return {"cosine": infer(self.dataset).mean(), "calls": self.model[0].calls}
