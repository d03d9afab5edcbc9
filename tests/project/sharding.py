"""Models, tasks and callbacks that torch's `fully_shard` alone gets wrong, or can't run."""

import copy
import random

import torch
from layers import Fit, Rows
from torch import nn
from torch.nn import functional as F

from trainers import Callback


class Block(nn.Module):
    """Has rows that no number of ranks divides, a scalar, and an expert that some batches skip."""

    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Linear(7, 4)
        self.expert, self.unused = nn.Linear(4, 4), nn.Linear(1, 1)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        x = x + self.gain * self.down(F.dropout(self.norm(self.up(x)).tanh(), 0.1, self.training))
        return x + self.expert(x) / 4 if random.random() < 0.4 and self.training else x

    def inverse(self, x):
        return x - self.expert(x) / 4


class Net(nn.Module):
    def __init__(self, skip=0.0):
        super().__init__()
        self.skip, self.first, self.last = skip, nn.Linear(4, 4), nn.Linear(4, 1)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[1].expert.weight = self.first.weight

    def encode(self, x):
        x = self.first(x)
        for block in self.blocks:
            if not self.training or torch.rand(()) >= self.skip:
                x = block(x)
        return x

    def forward(self, x):
        return self.last(self.encode(x))


class Unruly(Fit):
    """Calls other methods than forward, reads and changes weights, and takes a gradient."""

    def __init__(self, model, dataset):
        super().__init__(model, dataset)
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval()

    def forward(self, batch):
        model, inputs = self.model, batch[0].clone().requires_grad_()
        model.last.weight.data = model.last.weight.data.clamp(-0.3, 0.3)
        model.blocks[0].down.bias.data.clamp_(-0.1, 0.1)
        features = model.blocks[1].inverse(model.encode(inputs))
        (slope,) = torch.autograd.grad(features.sum(), inputs, create_graph=True)
        with torch.no_grad():
            target = (batch[1] + self.teacher(inputs)) / 2
        loss = F.mse_loss(model.last(features), target) + slope.square().mean() / 100
        loss = loss + model.blocks[2].down.weight.abs().sum() / 100
        return {"loss": loss, "bias": model.last.bias[0]}

    def evaluate(self, split, infer):
        if split != "val":
            return {}
        one_batch = infer(Rows(2)).mean()
        direct = self.model.blocks[1].inverse(self.model.encode(Rows(3).tensors[0])).mean()
        return super().evaluate(split, infer) | {"one_batch": one_batch, "direct": direct}


class Meddles(Callback):
    """Moves the teacher, and uses the model on rank 0 alone."""

    def on_step(self, context):
        task = context.task
        for old, new in zip(task.teacher.parameters(), task.model.parameters(), strict=True):
            old.lerp_(new, 0.3)
        if context.rank == 0:
            context.log({"teacher": task.teacher(torch.ones(1, 4)).item()})

    def on_evaluate(self, context):
        if context.rank == 0:
            model = context.task.model
            state = model.state_dict()
            context.log({"sample": model(torch.ones(1, 4)).item()})
            context.log({"first": model.first.weight, "block": model.blocks[1].up.weight})
            context.log({"size": sum(x.abs().sum().item() for x in state.values())})


class Generates(Callback):
    """Calls transformers' `generate` on rank 0 alone."""

    def on_evaluate(self, context):
        if context.rank == 0:
            prompt = torch.tensor([[2, 3]])
            tokens = context.task.model.generate(prompt, max_new_tokens=2, pad_token_id=0)
            context.log({"tokens_generated": float(tokens.sum())})


class Unfreezes(Callback):
    def on_evaluate(self, context):
        if context.step == 2:
            context.task.model.requires_grad_(True)


class Whitening(torch.optim.SGD):
    """Needs each gradient as a NumPy array."""

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad /= parameter.grad.numpy().std()
        super().step()


class OwnRows(torch.optim.SGD):
    """Runs on sharded tensors, but scales each rank's rows by their own norm."""

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                rows = getattr(parameter.grad, "_local_tensor", parameter.grad)
                rows /= rows.norm()
        super().step()


def sharded_by_hand():
    from torch.distributed.fsdp import fully_shard

    return fully_shard(Net())
