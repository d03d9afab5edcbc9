"""Margins: how the cosine to a sample's own class becomes a logit."""

import math

import torch
from torch import Tensor, nn

from trainers.partial_fc.checks import check_number
from trainers.partial_fc.ranks import Ranks


def _clamp_for_acos(cosine: Tensor) -> Tensor:
    """Keep a cosine away from ±1, where the slope of acos is infinite."""
    limit = 1 - torch.finfo(cosine.dtype).eps
    return cosine.clamp(-limit, limit)


class Margin(nn.Module):
    """The true class gets scale·(cos(m1·θ + m2) − m3), and the others scale·cos θ.

    Args:
        scale: The factor from cosines to logits.
        m1: The multiplicative angular margin, as in SphereFace.
        m2: The additive angular margin in radians, as in ArcFace.
        m3: The additive cosine margin, as in CosFace.

    Example::

        arcface = Margin(scale=64, m2=0.5)
    """

    #: Which samples of the batch are padding, or None if none are. The head sets this before it
    #: calls `forward`, for a margin that keeps statistics.
    is_padding: Tensor | None = None

    def __init__(
        self, scale: float = 64.0, m1: float = 1.0, m2: float = 0.0, m3: float = 0.0
    ) -> None:
        super().__init__()
        check_number("scale", scale, "(0, inf)")
        check_number("m1", m1, "(0, inf)")
        check_number("m2", m2, "[0, inf)")
        check_number("m3", m3, "[0, inf)")
        self.scale, self.m1, self.m2, self.m3 = scale, m1, m2, m3

    def forward(self, cosine: Tensor, embeddings: Tensor) -> Tensor:
        """Apply the margin.

        Args:
            cosine: Each sample's cosine to its own class's center, of shape (batch,).
            embeddings: The embeddings before normalisation, for a margin that adapts to them.

        Returns:
            The true class's logit for each sample.
        """
        target, _ = self.target_and_slope(cosine)
        return self.scale * target

    @property
    def angular(self) -> bool:
        """Whether the margin changes the angle."""
        return self.m1 != 1 or self.m2 != 0

    def target_and_slope(self, cosine: Tensor) -> tuple[Tensor, Tensor]:
        """Return cos(m1·θ + m2) − m3 and its derivative, which takes autograd more operations.

        Args:
            cosine: The values of cos θ.
        """
        if not self.angular:
            return cosine - self.m3, torch.ones_like(cosine)
        clamped = _clamp_for_acos(cosine)
        angle = clamped.acos()
        # Each operation is a launch on a GPU, so those that would change nothing are skipped.
        widened = (angle if self.m1 == 1 else angle * self.m1) + self.m2
        target = widened.cos()
        if self.m3 != 0:
            target = target - self.m3
        with torch.no_grad():
            slope = widened.sin().div_(angle.sin()).mul_(clamped == cosine)
            if self.m1 != 1:
                slope.mul_(self.m1)
        return target, slope

    def commit(self, ranks: Ranks, finite: Tensor | None = None) -> None:
        """Fold the step's samples into running statistics. A fixed margin has none.

        Args:
            ranks: The processes to sum the statistics over.
            finite: Whether the step's gradients were finite. If not, nothing may change.
        """

    def discard(self) -> None:
        """Forget the step's samples."""

    def extra_repr(self) -> str:
        return f"scale={self.scale}, m1={self.m1}, m2={self.m2}, m3={self.m3}"


def arcface(scale: float = 64.0, margin: float = 0.5) -> Margin:
    return Margin(scale, m2=margin)


def cosface(scale: float = 64.0, margin: float = 0.4) -> Margin:
    return Margin(scale, m3=margin)


def sphereface(scale: float = 64.0, margin: float = 1.35) -> Margin:
    return Margin(scale, m1=margin)


class AdaFace(Margin):
    """A margin that follows the embedding's norm, a proxy for image quality (Kim et al., 2022).

    Norms are judged against the statistics of earlier steps only, so the result doesn't depend
    on how a step is split among micro-batches and ranks.

    Args:
        scale: The factor from cosines to logits.
        margin: The size of the margin.
        h: How strongly the standardised norm moves the margin.
        momentum: The share of the old statistics that each step keeps.
    """

    norm_mean: Tensor
    norm_std: Tensor

    def __init__(
        self, scale: float = 64.0, margin: float = 0.4, h: float = 0.333, momentum: float = 0.99
    ) -> None:
        super().__init__(scale)
        check_number("margin", margin, "[0, inf)")
        check_number("h", h, "[0, inf)")
        check_number("momentum", momentum, "[0, 1)")
        self.margin, self.h, self.momentum = margin, h, momentum
        # The authors' starting values. The wide spread makes the first steps almost CosFace.
        self.register_buffer("norm_mean", torch.tensor(20.0))
        self.register_buffer("norm_std", torch.tensor(100.0))
        # For each micro-batch, (2, batch): the norms, and 1 for each sample that is no padding.
        self._step_norms: list[Tensor] = []

    def forward(self, cosine: Tensor, embeddings: Tensor) -> Tensor:
        norms = embeddings.detach().norm(dim=1).clamp(1e-3, 100)
        quality = (self.h * (norms - self.norm_mean) / (self.norm_std + 1e-3)).clamp(-1, 1)
        angle = (_clamp_for_acos(cosine).acos() - self.margin * quality).clamp(1e-3, math.pi - 1e-3)
        logit = self.scale * (angle.cos() - self.margin * (1 + quality))
        if self.training and logit.requires_grad:
            counts = torch.ones_like(norms) if self.is_padding is None else ~self.is_padding
            seen = torch.stack([norms, counts])
            # Adding 0·gradient makes the norms NaN if the step overflows, and commit drops them.
            logit.register_hook(lambda gradient: self._step_norms.append(seen + 0 * gradient))
        return logit

    def commit(self, ranks: Ranks, finite: Tensor | None = None) -> None:
        if not self._step_norms:
            return
        norms, counts = torch.cat(self._step_norms, dim=1).double()
        self.discard()
        powers = torch.stack([torch.ones_like(norms), norms, norms.square()]) * counts
        count, total, squares = ranks.sum(powers.sum(1))
        mean = total / count
        std = ((squares - total * mean).clamp(min=0) / (count - 1)).sqrt()
        # One sample has no spread.
        std = std.where(count > 1, self.norm_std)
        usable = mean.isfinite() if finite is None else mean.isfinite() & finite
        for running, batch in ((self.norm_mean, mean), (self.norm_std, std)):
            running.lerp_(batch.float().where(usable, running), 1 - self.momentum)

    def discard(self) -> None:
        self._step_norms.clear()

    def extra_repr(self) -> str:
        return f"scale={self.scale}, margin={self.margin}, h={self.h}, momentum={self.momentum}"
