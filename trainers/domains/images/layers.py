"""Layers that several image models use."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class EmbeddingNorm(nn.BatchNorm1d):
    """A batch of one has no spread of its own, so it takes the running statistics."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training or input.shape[0] > 1:
            return super().forward(input)
        statistics = self.running_mean, self.running_var
        return F.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)


def run_blocks(blocks: nn.Sequential, x: torch.Tensor, checkpointing: bool) -> torch.Tensor:
    """With `checkpointing`, only each block's input is kept for the backward pass."""
    if not (checkpointing and torch.is_grad_enabled()):
        return blocks(x)
    for block in blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def halved(side: int, times: int) -> int:
    """After that many padded convolutions of stride 2."""
    return -(-side // 2**times)
