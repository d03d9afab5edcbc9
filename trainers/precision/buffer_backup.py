"""Undoes a skipped step's effect on running statistics, which may now be infinite."""

import torch
from torch import nn


class BufferBackup:
    def __init__(self, model: nn.Module) -> None:
        persistent = model.state_dict().keys()
        self._slots = [
            (module._buffers, name)
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if f"{prefix}.{name}".lstrip(".") in persistent
        ]
        self._copies = [buffer.clone() for buffer in self._buffers()]

    def save(self) -> None:
        if self._slots:
            torch._foreach_copy_(self._copies, self._buffers())

    def restore(self) -> None:
        if self._slots:
            torch._foreach_copy_(self._buffers(), self._copies)

    def _buffers(self) -> list[torch.Tensor]:
        return [buffers[name] for buffers, name in self._slots]
