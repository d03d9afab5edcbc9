import os

import torch

from trainers import Task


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
