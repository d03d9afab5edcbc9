"""A model that has changed since its weights were saved, and converts them as it loads."""

import torch
from torch import nn


class Scale(nn.Module):
    """Version 1 saved the logarithm of its gain."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x * self.gain

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2 and f"{prefix}gain" in state:
            state[f"{prefix}gain"] = state[f"{prefix}gain"].exp()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class OldScale(Scale):
    _version = 1


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings = {"by": 0.0, "times": [torch.ones(1)]}

    def forward(self, x):
        return x * self.settings["times"][0] + self.settings["by"]

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings = state


class Table(nn.Module):
    """Its buffer takes the size that was saved, as those of torch's observers do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(1))

    def forward(self, x):
        return x + self.rows.sum()

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}rows" in state:
            self.rows = self.rows.new_empty(state[f"{prefix}rows"].shape)
        super()._load_from_state_dict(state, prefix, *rest)


def _rename(model, state, prefix, *_):
    for name in [name for name in state if name.startswith(f"{prefix}features.")]:
        state[name.replace("features.", "body.", 1)] = state.pop(name)


def _network(name, weight_norm, scale):
    square, tied = nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = square.weight
    spectral = nn.utils.spectral_norm(nn.Linear(4, 4))
    body = weight_norm(nn.Linear(1, 4)), Scale(), scale(), Shift(), Table(), spectral, square, tied
    model = nn.Sequential()
    model.add_module(name, nn.Sequential(*body))
    model.add_module("out", nn.Linear(4, 1))
    return model


def new():
    model = _network("body", nn.utils.parametrizations.weight_norm, Scale)
    model.register_load_state_dict_pre_hook(_rename)
    return model


def old():
    model = _network("features", nn.utils.weight_norm, OldScale)
    model.features[3].settings = {"by": 0.5, "times": [torch.full([1], 2.0)]}
    model.features[4].rows = torch.rand(3)
    return model
