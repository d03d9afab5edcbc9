"""Which code makes a step's passes: torch's operations, or Triton kernels that fuse them."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from trainers.errors import InputError
from trainers.heads.checks import check_choice
from trainers.heads.sampler import SampledClasses, sample_classes
from trainers.heads.softmax import Softmax
from trainers.heads.tables import Tables

BACKENDS = ("auto", "torch", "triton")


class Backend(NamedTuple):
    sample_classes: Callable[[Tensor, range, float, int], SampledClasses]
    tables: type[Tables]
    softmax: type[Softmax]


def check_backend(name: str, device: torch.device) -> None:
    """Refuse a backend that can't run on this device."""
    check_choice("backend", name, BACKENDS)
    if name == "triton":
        if not find_spec("triton"):
            raise InputError("backend='triton' needs Triton. Install it, or use backend='torch'.")
        from trainers.heads.triton import launch

        launch.check_device(device)


def load_backend(name: str, device: torch.device) -> Backend:
    """Return the code of the "torch" or the "triton" backend."""
    check_backend(name, device)
    if name == "torch":
        return Backend(sample_classes, Tables, Softmax)
    from trainers.heads.triton import sampler, softmax, tables

    return Backend(sampler.sample_classes, tables.TritonTables, softmax.TritonSoftmax)
