"""Layers that use PyTorch's protocols as users' models do. Each maps 4 features to 4."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from trainers import Task


class Merging(nn.Linear):
    """Adds a low-rank update to its weight in `eval`, and takes it out again in `train`."""

    def __init__(self):
        super().__init__(4, 4)
        self.weight.requires_grad_(False)
        self.left, self.right = nn.Parameter(torch.zeros(4, 1)), nn.Parameter(torch.randn(1, 4))
        self.merged = False

    @torch.no_grad()
    def train(self, mode=True):
        if self.merged == mode:
            self.merged = not mode
            self.weight.add_(self.left @ self.right, alpha=1 if self.merged else -1)
        return super().train(mode)

    def forward(self, x):
        weight = self.weight if self.merged else self.weight + self.left @ self.right
        return F.linear(x, weight, self.bias)


class AlwaysInEvalMode(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.4)
        return x - self.mean


class ExtraState(nn.Module):
    """Keeps a running scale in Python, and a tensor inside its extra state."""

    def __init__(self):
        super().__init__()
        self.state = {"scale": 1.0, "shift": torch.zeros(4)}

    def forward(self, x):
        if self.training:
            scale = (self.state["scale"] + 1 + x.detach().abs().mean().item()) / 2
            self.state = {"scale": scale, "shift": x.detach().mean(0) / 2}
        return x / self.state["scale"] - self.state["shift"]

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Growing(nn.Module):
    """Has a buffer that begins as None and grows with each step, and one that is not saved."""

    def __init__(self):
        super().__init__()
        self.register_buffer("history", None)
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def forward(self, x):
        length = 4 + int(x.detach().nan_to_num().abs().sum() * 100) % 7  # another on each rank
        self.cache = torch.arange(length) / 10
        if self.training:
            entry = x.detach().mean()[None]
            self.history = entry if self.history is None else torch.cat([self.history, entry])
        return x + self.cache[:4] - (0 if self.history is None else self.history.mean())


class Constants(nn.Module):
    """Has buffers of indices, of infinities, of complex128, sparse, and transposed."""

    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.tensor([7, 14, 21, 28]))
        self.register_buffer("floor", torch.tensor([-torch.inf, -1, -torch.inf, -2]))
        self.register_buffer("phase", torch.randn(4, dtype=torch.complex128))
        self.register_buffer("mix", (torch.eye(4) + torch.randn(4, 4) / 5).T)
        self.register_buffer("graph", torch.eye(4).flip(0).to_sparse())

    def forward(self, x):
        x = x[:, self.order % 4].maximum(self.floor) @ self.mix + self.phase.imag.float()
        return (self.graph @ x.T).T


class Renamed(nn.Linear):
    """Saves its weight doubled and under another name, by hooks that need the whole state."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_state_dict_post_hook(_save_doubled)
        self.register_load_state_dict_pre_hook(_load_halved)


def _save_doubled(module, state, prefix, metadata):
    state[f"{prefix}doubled"] = 2 * state.pop(f"{prefix}weight").detach()


def _load_halved(module, state, prefix, *rest):
    state[f"{prefix}weight"] = state.pop(f"{prefix}doubled") / 2


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self[2].weight = self[0].weight


class Reentrant(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4))

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        return checkpoint(self[1], self[0](x), use_reentrant=True)


class Sometimes(nn.Linear):
    """Is left out of some batches, and so of some ranks' passes and of some whole steps."""

    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return x + super().forward(x) if not self.training or x.sum() > 0 else x


class SparseTable(nn.Embedding):
    def __init__(self):
        super().__init__(4, 4, sparse=True)

    def forward(self, x):
        return x + super().forward(x.argmax(1)) / 4


class LazyConstant(nn.LazyLinear):
    """Its first weights don't depend on the random state in which it meets its first input."""

    def reset_parameters(self):
        if self.in_features:
            with torch.no_grad():
                self.weight.copy_(torch.eye(4) + 0.1)
                self.bias.zero_()


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda module, inputs, output: output + inputs[0])
    return layer


LAYERS = {
    "merging": Merging,
    "always_eval": lambda: AlwaysInEvalMode(4),
    "batch_norm": lambda: nn.BatchNorm1d(4),
    "running_mean": RunningMean,
    "extra_state": ExtraState,
    "growing": Growing,
    "constants": Constants,
    "renamed": Renamed,
    "hooked": hooked,
    "tied": Tied,
    "reentrant": Reentrant,
    "sometimes": Sometimes,
    "sparse": SparseTable,
    "lazy": lambda: nn.Sequential(LazyConstant(4), nn.LazyBatchNorm1d()),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
}


def network(layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *(LAYERS[name]() for name in layers), nn.Linear(4, 1))


class ActNorm(nn.Module):
    """Takes its shift from the first batch that it sees, in any mode."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))
        self.register_buffer("initialised", torch.tensor(False))

    def forward(self, x):
        if not self.initialised:
            self.shift.data.copy_(x.mean(0))
            self.initialised.fill_(True)
        return x - self.shift


class Unusual(nn.Sequential):
    """Has its own `eval`, an expanded buffer, and a buffer of integers that becomes a float."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(ActNorm(), LazyConstant(4), nn.Linear(4, 1))
        self.register_buffer("mask", torch.ones(1).expand(4))
        self.register_buffer("drift", torch.tensor(0))
        self.gain = 1

    def train(self, mode=True):
        if mode:
            self.gain = 1
        return super().train(mode)

    def eval(self):
        self.gain = 2
        return super().eval()

    def forward(self, x):
        if self.training:
            self.drift = self.drift + 0.1
        return self.gain * super().forward(x * self.mask) + self.drift


class Rows(torch.utils.data.TensorDataset):
    def __init__(self, size=32):
        inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        super().__init__(inputs, inputs[:, :1] * inputs[:, 1:2])


class Fit(Task):
    objective = ("val/mse", "min")

    def forward(self, batch):
        return F.mse_loss(self.model(batch[0]), batch[1])

    def predict(self, batch):
        return (self.model(batch[0]) - batch[1]).square()

    def evaluate(self, split, infer):
        return {"mse": infer(Rows(13)).mean()} if split == "val" else {}
