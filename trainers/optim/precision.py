"""The `amp` options."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from trainers.errors import InputError
from trainers.optim.forcing import ForcedDtypes
from trainers.optim.loss_scale import LossScale
from trainers.optim.masters import MasterWeights

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Precision:
    def __init__(
        self,
        name: str,
        device: torch.device,
        level: str = "O1",
        force_half: Sequence[str] = (),
        force_fp32: Sequence[str] = (),
        **scaling: Any,
    ) -> None:
        self.name, self.level, self.device, self.dtype = name, level, device, _DTYPES[name]
        self.loss_scale = LossScale(**scaling) if name == "fp16" else None
        self._lists = force_half, force_fp32
        # Under fp32 the lists are still checked, and need a second dtype to conflict in.
        self.forced = ForcedDtypes(device, self.dtype if self.mixed else torch.float16)

    @property
    def mixed(self) -> bool:
        return self.name != "fp32"

    @property
    def scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def prepare(self, model: nn.Module) -> MasterWeights:
        """Apply the force lists and the level to a model whose weights are fp32."""
        self.forced.resolve(model, *self._lists)
        if self.mixed:
            self.forced.install()
        halved = self._halved_parameters(model) if self.mixed and self.level == "O2" else []
        return MasterWeights(model, halved, self.dtype)

    def autocast(self) -> AbstractContextManager[None]:
        return self._autocast() if self.mixed else nullcontext()

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        forced = self.forced if any(self._lists) else nullcontext()
        with torch.autocast(self.device.type, self.dtype), forced:
            yield

    def _halved_parameters(self, model: nn.Module) -> list[nn.Parameter]:
        kept = [m for m, dtype in self.forced.modules.items() if dtype == torch.float32]
        full = {parameter for module in kept for parameter in module.parameters()}
        # By name, to cover other libraries' RMSNorm and BatchNormAct2d too.
        norms = (module for module in model.modules() if "Norm" in type(module).__name__)
        full |= {parameter for norm in norms for parameter in norm.parameters(recurse=False)}
        # A master copy of a frozen weight would cost memory, and undo what its owner does to it.
        full |= {parameter for parameter in model.parameters() if not parameter.requires_grad}
        return [p for p in model.parameters() if p not in full and p.dtype == torch.float32]


def fp32(device: torch.device) -> Precision:
    return Precision("fp32", device)


def fp16(device: torch.device, **settings: Any) -> Precision:
    return Precision("fp16", device, **settings)


def bf16(device: torch.device, **settings: Any) -> Precision:
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise InputError("amp=bf16: this GPU has no bf16. Use amp=fp16.")
    return Precision("bf16", device, **settings)


def auto(device: torch.device, **settings: Any) -> Precision:
    if device.type != "cuda":
        return Precision("fp32", device, **settings)
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return Precision("bf16" if native else "fp16", device, **settings)
