"""A user's tasks with unusual batches, scores and heads."""

import os
from dataclasses import dataclass

import torch
from layers import Fit, Rows
from torch import nn
from torch.nn import functional as F

from trainers import Margin, PartialFC, Task


@dataclass
class Clips:
    inputs: list
    targets: torch.Tensor


class OfClips(Task):
    """Its batch is a dataclass, whose first tensor is as long as a clip and not as the batch."""

    def collate(self, samples):
        clips = [x.expand(1 + int(abs(x[0]) * 9), 4) for x, _ in samples]
        return Clips(clips, torch.stack([y for _, y in samples]))

    def forward(self, batch):
        inputs = torch.stack([clip.mean(0) for clip in batch.inputs])
        return F.mse_loss(self.model(inputs), batch.targets)


class FewTargets(Task):
    """Only some samples count, and the loss of a batch with none has NaN gradients too."""

    def count(self, batch):
        return int((batch[1] > 0.7).sum())

    def forward(self, batch):
        counted = batch[1] > 0.7
        return ((self.model(batch[0]) - batch[1]).square() * counted).sum() / counted.sum()


class Counting(Fit):
    """Counts samples with torchmetrics in each of the places where a user may do so."""

    def __init__(self, model, dataset):
        import torchmetrics

        super().__init__(model, dataset)
        self.trained, self.predicted, self.joined = (torchmetrics.SumMetric() for _ in range(3))

    def forward(self, batch):
        self.trained.update(len(batch[0]))
        return super().forward(batch)

    def predict(self, batch):
        self.predicted.update(len(batch[0]))
        return torch.ones(len(batch[0]), 1 + int(batch[0].abs().sum() * 100) % 50)

    def evaluate(self, split, infer):
        self.predicted.reset()
        rows, local = infer(Rows(13)), type(self.joined)()
        self.joined.reset()
        for metric in (self.joined, local):
            metric.update(sum(row[0] for row in rows))
        metrics = {name: getattr(self, name) for name in ("trained", "predicted", "joined")}
        return {name: each.compute() for name, each in {**metrics, "local": local}.items()}


class Nearest(nn.Module):
    def __init__(self, model, head):
        super().__init__()
        self.model, self.head = model, head

    def forward(self, inputs):
        return F.normalize(self.model(inputs)) @ F.normalize(self.head.centers).T


class Identify(Task):
    """Scores with its centers. SCORES replaces the objective with one value for each step."""

    objective = ("val/score", "max")

    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        self.head = PartialFC(5, 4, margin=Margin(scale=8), backend="torch")

    def forward(self, batch):
        return self.head(self.model(batch[0]), batch[0].argmax(1))

    def evaluate(self, split, infer):
        total = self.head.centers.sum()
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(total)
        scores = os.environ["SCORES"].split()
        return {"centers": total, "score": float(scores[self.head.steps])}

    def predict_file(self, path, stream):
        return ({"center": center} for center in self.head.centers)

    def inference_model(self):
        return Nearest(self.model, self.head)


class Classifier(nn.Linear):
    """A model that holds its head."""

    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.head = PartialFC(5, out_features, backend="torch")


class IdentifyByModel(Identify):
    def __init__(self, model, dataset):
        Task.__init__(self, model, dataset)

    @property
    def head(self):
        return self.model.head


class IdentifyByConfig(Identify):
    def __init__(self, model, dataset, head):
        Task.__init__(self, model, dataset)
        self.head = head(num_classes=5, embedding_size=4)


class Counts(nn.Module):
    """Holds sharded state, and is no head. Each row counts up by its own number."""

    sharded, total_rows = True, 6

    def __init__(self):
        super().__init__()
        rank, ranks = (int(os.environ.get(*x)) for x in (("RANK", 0), ("WORLD_SIZE", 1)))
        self.numbers = torch.arange(self.total_rows).chunk(ranks)[rank]
        self.first_row, self.counts = int(self.numbers[0]), torch.zeros(len(self.numbers))

    def rows(self):
        return {"counts": self.counts}


class KeepsCounts(Fit):
    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        self.table = Counts()

    def begin_step(self, batches):
        self.table.counts += self.table.numbers
