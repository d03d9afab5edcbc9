"""A user's optimizers and tasks, with state wherever a user may keep it."""

import os
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torchmetrics
from mine import Regression
from torch.optim import SGD, Adam, Optimizer
from torch.optim.lr_scheduler import MultiStepLR

from trainers.domains.recognition.task import Recognition


class Lookahead(Optimizer):
    """Has a `state_dict` of its own layout."""

    def __init__(self, params, lr):
        self.inner = Adam(params, lr)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.param_groups, self.steps = self.inner.param_groups, 0
        self.slow = [fast.detach().clone() for fast in self.fast()]

    def fast(self):
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        for slow, fast in zip(self.slow, self.fast(), strict=True) if self.steps % 4 == 0 else ():
            fast.copy_(slow.lerp_(fast, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow, "steps": self.steps}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.param_groups, self.slow, self.steps = (
            self.inner.param_groups,
            state["slow"],
            state["steps"],
        )


class Wrapper(Optimizer):
    """Leaves the optimizer that it wraps out of its `state_dict`, and counts among its settings."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})
        self.base = SGD(self.param_groups, lr, momentum=0.9)

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            group["lr"] *= 1 + 1 / group["count"]
        self.base.step()
        if os.environ.get("UNSTORABLE") == "optimizer":
            self.state["last"] = self.step


class Averaging(SGD):
    """As the schedule-free optimizers do, it shows other weights in eval mode."""

    training = False

    def train(self):
        if not self.training:
            self.swap()

    def eval(self):
        if self.training:
            self.swap()

    def swap(self):
        self.training = not self.training
        for parameter, state in self.state.items():
            state["mean"], value = parameter.detach().clone(), state["mean"]
            parameter.detach().copy_(value)

    def step(self):
        assert self.training
        super().step()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("mean", parameter.detach().clone()).lerp_(
                parameter.detach(), 0.5
            )


class Recent:
    def __init__(self):
        self.losses, self.total = deque(maxlen=5), np.zeros(1)

    def state_dict(self):
        extra = {"hook": print} if os.environ.get("UNSTORABLE") == "object" else {}
        return {"losses": self.losses, "total": self.total, **extra}

    def load_state_dict(self, state):
        self.losses, self.total = state["losses"], state["total"]


class Keeps:
    """Learns a weight for the loss under a second optimizer, and logs running means."""

    def keep(self):
        self.weight, self.calls = torch.zeros((), requires_grad=True), 0.0
        second = Adam([self.weight], lr=0.05)
        self.helpers = {"schedule": MultiStepLR(second, [2, 5], 0.5), "recent": [Recent()]}
        self.mean = torchmetrics.MeanMetric(sync_on_compute=False)
        self.seen = torchmetrics.CatMetric(sync_on_compute=False)

    def weighted(self, loss):
        schedule, (recent,) = self.helpers.values()
        value = loss.detach().nan_to_num(1, 1)
        schedule.optimizer.zero_grad()
        (self.weight - 1 / (1 + value)).square().backward()
        schedule.optimizer.step()
        schedule.step()
        self.mean.update(value)
        self.seen.update(value)
        recent.losses.append(float(value))
        recent.total += float(value)
        self.calls += float(value)
        if os.environ.get("UNSTORABLE") == "late":
            self.late = Recent()
        return {
            "loss": loss * (1 + self.weight.detach()),
            "mean": self.mean.compute(),
            "spread": self.seen.compute().max() - self.seen.compute().min(),
            "recent": sum(recent.losses) + recent.total.item() + self.calls,
        }

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


class KeepingRegression(Keeps, Regression):
    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        self.keep()

    def forward(self, batch):
        return self.weighted(super().forward(batch)["loss"])


@dataclass(slots=True)
class Slotted:
    recent: Recent


class KeepingDeeply(Regression):
    """Logs a running total from each of several places that are hard to find."""

    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        deep, late, slotted, keyed, in_module, in_data = (Recent() for _ in range(6))
        self.deep = deep
        for _ in range(10):
            self.deep = SimpleNamespace(inner=[self.deep])
        self.long = [*range(5000), late]
        self.slotted = deque([Slotted(slotted)])
        self.keyed = {("a", 0.5): keyed}
        self.unregistered = [torch.nn.Sequential(torch.nn.Identity())]
        self.unregistered[0][0].recent = in_module
        dataset.transforms = [SimpleNamespace(curriculum=in_data)]
        # A closure, so that this is no shorter way to them.
        self.all_recent = lambda: (deep, late, slotted, keyed, in_module, in_data)

    def forward(self, batch):
        loss = super().forward(batch)["loss"]
        for recent in self.all_recent():
            recent.total += float(loss.detach())
        totals = {f"total_{i}": x.total.item() for i, x in enumerate(self.all_recent())}
        return {"loss": loss, **totals}


class KeepingRecognition(Keeps, Recognition):
    def __init__(self, model, dataset, head, targets, images, flip):
        super().__init__(model, dataset, head, targets, images, flip)
        self.keep()

    def forward(self, batch):
        return self.weighted(super().forward(batch))
