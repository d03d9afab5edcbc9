"""Partial FC: class centers sharded over ranks, sampled each step, and updated row by row.

In a step, the ranks exchange their batches (`ranks.py`), and each draws its classes (`sampler.py`).
Every rank scores all samples against those (`softmax.py`), and applies the margin (`margin.py`).
`step` then updates the sampled rows (`tables.py`).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainers.errors import InputError
from trainers.partial_fc import MAX_SUB_CENTERS, PADDING, backends, checks, hardware
from trainers.partial_fc.base import Head
from trainers.partial_fc.margin import Margin
from trainers.partial_fc.memory import auto_workspace_mb, plan_workspace
from trainers.partial_fc.ranks import Batch, BatchExchange, Ranks
from trainers.partial_fc.sampler import SampledClasses, logq_correction
from trainers.partial_fc.softmax import MicroBatch, Softmax, normalize_score_grads
from trainers.partial_fc.tables import (
    Update,
    initial_centers,
    initial_state,
    make_rule,
    rounding_noise,
)
from trainers.seeds import derive_seed

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}
_TO_ACCUMULATE = "To accumulate, call head.sample() first, with the labels of all micro-batches."


@dataclass
class _Step:
    """A step in progress."""

    sampled: SampledClasses
    accumulates: bool  # Whether `head.sample` began it, so that it takes several micro-batches.
    softmax: Softmax | None = None  # None before the first forward pass, and after the step.
    batches: list[MicroBatch] = field(default_factory=list)  # Those whose backward pass has run.


class PartialFC(Head):
    """A margin softmax that touches only the sampled classes, and is its own optimizer.

    `centers` is this rank's shard. It is neither a parameter nor a buffer, so optimizers and DDP
    leave it alone.

    Args:
        num_classes: The number of classes on all ranks together.
        embedding_size: The length of an embedding, and of a class center.
        sample_rate: The share of each shard that a step draws as negatives, in (0, 1].
        margin: How the true class's logit is formed. Default: ArcFace, at scale 64 and 0.5 radians.
        sub_centers: The number of centers for each class. A sample's cosine to a class is that to
            its nearest center, as in sub-center ArcFace.
        filter_threshold: Other classes whose cosine to a sample is above this are left out of that
            sample's softmax. Default: none are.
        logq: Whether to correct the logits for the sampling, so that the softmax estimates that
            of all classes. Without it, frequent classes get too low a probability.
        rule: How the sampled rows are updated: "sgd", "adam" or "adamw".
        momentum: SGD's momentum factor.
        dampening: SGD's dampening for momentum.
        nesterov: Whether SGD uses Nesterov momentum.
        weight_decay: The weight decay of the sampled rows. Other rows don't decay.
        betas: Adam's coefficients for its running averages.
        eps: The term that Adam adds to its denominator.
        dtype: How the centers and their state are stored: "fp32", "bf16" or "int8". With "int8",
            each center has an fp32 scale, and the state is bf16.
        backend: "auto", "torch", or "triton" on a GPU.
        workspace_mb: The most memory for tile buffers and kept probabilities, in MiB. "auto" is
            256 on a CPU, and on a GPU a quarter of the memory that the tables leave free.
        seed: Fixes the first centers, the negatives and the rounding. Default: drawn from torch's
            generator on the first rank.
        device: Where the centers are made. Default: torch's default device.
        group: The ranks that share the classes. Default: the default process group, if any.

    Example::

        head = PartialFC(num_classes=1_000_000, embedding_size=512, sample_rate=0.1)
        loss = head(embeddings, labels)
        loss.backward()
        head.step(lr=0.1)
    """

    sharded = True
    workspace_mb: float
    #: For the training loop: whether a scheduler that cycles the momentum also sets the centers'.
    follows_momentum = True

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        sample_rate: float = 1.0,
        margin: Margin | None = None,
        *,
        sub_centers: int = 1,
        filter_threshold: float | None = None,
        logq: bool = False,
        rule: str = "sgd",
        momentum: float = 0.9,
        dampening: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 5e-4,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        dtype: str = "fp32",
        backend: str = "auto",
        workspace_mb: float | Literal["auto"] = "auto",
        seed: int | None = None,
        device: torch.device | str | None = None,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        device, ranks = hardware.resolve_device(device), Ranks(group)
        super().__init__(num_classes, embedding_size, margin, seed, device, ranks)
        checks.check_number("sample_rate", sample_rate, "(0, 1]")
        checks.check_count("sub_centers", sub_centers)
        checks.check_number("sub_centers", sub_centers, f"[1, {MAX_SUB_CENTERS}]")
        if filter_threshold is not None:
            checks.check_number("filter_threshold", filter_threshold, "(0, 1]")
        if workspace_mb != "auto":
            checks.check_number("workspace_mb", workspace_mb, "(0, inf)")
        checks.check_choice("dtype", dtype, _DTYPES)
        checks.check_choice("backend", backend, backends.BACKENDS)
        if num_classes < ranks.size:
            raise InputError(
                f"Can't shard {num_classes} classes over {ranks.size} ranks. "
                "Use fewer ranks, or the dense head."
            )
        self.sample_rate = sample_rate
        self.sub_centers = int(sub_centers)
        self.filter_threshold = filter_threshold
        self.logq = logq
        self.rule = rule
        self._rule = make_rule(rule, weight_decay, momentum, dampening, nesterov, betas, eps)
        name = "sgd without momentum" if rule == "sgd" and not momentum else rule
        self._summary = f"{name}, {dtype}"
        self._shard = ranks.shard(self.num_classes)
        self.first_class = self._shard.start
        self._step: _Step | None = None
        # Each remembers the batch size that the ranks agreed on.
        self._exchange_batch = BatchExchange(ranks, self.num_classes)
        self._exchange_labels = BatchExchange(ranks, self.num_classes)
        self._asked_backend, self._asked_workspace_mb = backend, workspace_mb
        if not torch.cuda.is_available():
            # No later move to a GPU can put a wrong backend right, so refuse it now.
            backends.check_backend(backend, device)

        # Before the tables, so that a trial of the kernels finds room on the GPU.
        self._choose_backend(device)
        if backend == "auto" and device.type == "cuda":
            self.backend = backends.agree_on_backend(self.backend, device, group)

        shape: tuple[int, ...] = (self.embedding_size,)
        if self.sub_centers > 1:
            shape = (self.sub_centers, *shape)
        self._tables = initial_centers(self._shard, shape, self.seed, _DTYPES[dtype], device)
        self._tables |= initial_state(self.centers, self._rule)
        self._make_workspace()

    @property
    def centers(self) -> Tensor:  # type: ignore[override]
        """This rank's class centers, of shape (its classes, embedding_size).

        With sub-centers, the shape is (its classes, sub_centers, embedding_size). In int8, each
        center has the right direction, and `rows()["centers_scale"]` has its scale.
        """
        return self._tables["centers"]

    def forward(self, embeddings: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """Compute the loss. Every rank must call this, in training mode with the same batch size.

        In eval mode the softmax spans all classes, and not a sample of them.

        Args:
            embeddings: A tensor of shape (batch, embedding_size). The head normalises it.
            labels: Each sample's class, from 0 to `num_classes` − 1, or −100 for padding.
            weights: Each sample's weight in the mean, 0 or more. Default: 1.

        Returns:
            The weighted mean of the cross-entropy over all ranks, in fp32. Padding counts for
            nothing, and the loss is 0 if nothing counts.
        """
        if torch.compiler.is_compiling():
            # Not as a decorator, which would import the compiler for everyone.
            return torch.compiler.disable(self.forward)(embeddings, labels, weights)
        return super().forward(embeddings, labels, weights)

    def sample(self, labels: Tensor) -> None:
        """Draw the classes of a step. This is needed only to accumulate over micro-batches.

        Args:
            labels: This rank's labels for all the micro-batches of the step.
        """
        checks.check_label_type(labels)
        if self._step and self._step.batches:
            raise RuntimeError(
                "head.sample() came mid-step. Call head.step() or zero_grad() first."
            )
        no_embeddings = self.centers.new_empty(len(labels), 0, dtype=torch.float32)
        labels = self._exchange_labels(no_embeddings, labels, None).labels
        self._replace_step(_Step(self._sample_classes(labels), accumulates=True))

    @torch.no_grad()
    def step(self, lr: float, grad_scale: float = 1.0) -> None:
        """Update the sampled rows, unless any gradient on any rank was not finite.

        Args:
            lr: The learning rate for this step.
            grad_scale: The factor by which the loss was multiplied, under loss scaling.
        """
        checks.check_number("lr", lr, "[0, inf)")
        checks.check_number("grad_scale", grad_scale, "(0, inf)")
        step = self._step
        if not (step and step.softmax and step.batches):
            raise RuntimeError("head.step() has no gradient to apply. Call loss.backward() first.")
        # Every rank has the gradient of every sample's scores, so all agree on an overflow.
        divisor = grad_scale * self._ranks.size * step.softmax.logit_scale
        scale = normalize_score_grads(step.batches).div_(divisor)
        finite = scale < math.inf
        if not hardware.on_host(finite):
            # Reading `finite` would wait for the GPU, so an overflow updates zero slots instead.
            live = step.sampled.size if step.sampled.live is None else step.sampled.live
            step.softmax.update(step.batches, self._make_update(lr, scale, finite * live))
        elif finite:
            step.softmax.update(step.batches, self._make_update(lr, scale, step.sampled.live))
        # The margin has seen every rank's samples already.
        self.margin.commit(Ranks(alone=True), finite)
        self._replace_step(None)
        self.steps += 1

    def set_momentum(self, momentum: float) -> None:
        """Change the momentum for the steps to come, as OneCycleLR does.

        Args:
            momentum: SGD's momentum, unless that was 0, or the first of Adam's betas.
        """
        if self.follows_momentum:
            self._rule = self._rule.with_momentum(momentum)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the step in progress, as when the model's own step is skipped.

        Args:
            set_to_none: As in `torch.nn.Module.zero_grad`, for a margin that has parameters.
        """
        super().zero_grad(set_to_none)
        self._replace_step(None)

    def rows(self) -> dict[str, Tensor]:
        """Return the live centers and their optimizer state by name. Row 0 is `first_class`."""
        return dict(self._tables)

    def describe(self) -> str:
        """Return the head's settings in one line."""
        parts = ["Partial FC", f"{self.num_classes:,} classes", f"rate {self.sample_rate:g}"]
        if self.sub_centers > 1:
            parts.append(f"{self.sub_centers} sub-centers")
        if self.filter_threshold is not None:
            parts.append(f"filter threshold {self.filter_threshold:g}")
        if self.logq:
            parts.append("logq")
        return ", ".join([*parts, self._summary, f"{self.backend} backend"])

    def extra_repr(self) -> str:
        return self.describe()

    def _loss(
        self, embeddings: Tensor, labels: Tensor, weights: Tensor | None, product_dtype: torch.dtype
    ) -> Tensor:
        step, training = self._step, torch.is_grad_enabled()
        if training and step and step.batches and not step.accumulates:
            raise RuntimeError(f"The last backward pass awaits head.step(). {_TO_ACCUMULATE}")
        if not self.training:
            embeddings, labels, weights = self._pad_to_largest(embeddings, labels, weights)
        batch = self._exchange_batch(embeddings.detach(), labels, weights)
        if step and step.accumulates and (training or self.training):
            slots = step.sampled.slots_of(batch.labels)
            if not training:
                step = _Step(step.sampled, accumulates=False)  # Leave the open step as it is.
        else:
            step = _Step(self._sample_classes(batch.labels), accumulates=False)
            slots = step.sampled.slots_of(batch.labels, check=False)
        if step.softmax is None:
            step.softmax = self._make_softmax(step.sampled, len(slots), product_dtype)
        if training:
            self._replace_step(step)
            if not embeddings.requires_grad:
                # The centers must learn all the same, so the backward pass has to reach the head.
                embeddings = embeddings.detach().requires_grad_()
        # Every rank gets every sample's scores, so the mean needs no collective.
        scores, all_embeddings = _Score.apply(embeddings, batch.embeddings, slots, step, training)
        if type(self.margin) is Margin:
            return _PlainMarginLoss.apply(scores, step.softmax, self.margin, batch)
        return self._mean_loss(self.margin.scale * scores[0], scores[1], all_embeddings, batch)

    def _pad_to_largest(
        self, embeddings: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Pad the batch to the largest of any rank, since evaluation keeps a short last batch."""
        missing = self._ranks.largest(len(labels), embeddings.device) - len(labels)
        if not missing:
            return embeddings, labels, weights
        return (
            F.pad(embeddings, (0, 0, 0, missing)),
            F.pad(labels.long(), (0, missing), value=PADDING),
            None if weights is None else F.pad(weights, (0, missing)),
        )

    def _replace_step(self, step: _Step | None) -> None:
        if self._step and self._step is not step:
            # A loss that the caller still holds refers to the old step, so free its tensors.
            self._step.softmax, self._step.batches = None, []
        self._step = step

    def _sample_classes(self, labels: Tensor) -> SampledClasses:
        seed = derive_seed(self.seed, "negatives", self.steps, self.first_class)
        backend = backends.load_backend(self.backend, labels.device)
        rate = self.sample_rate if self.training else 1.0
        return backend.sample_classes(labels, self._shard, rate, seed)

    def _make_softmax(
        self, sampled: SampledClasses, batch_size: int, product_dtype: torch.dtype
    ) -> Softmax:
        tiling = plan_workspace(
            sampled.capacity,
            self.sub_centers,
            self.embedding_size,
            batch_size,
            self.workspace_mb,
            self.centers.device.type,
            self.backend,
        )
        backend = backends.load_backend(self.backend, self.centers.device)
        correction = logq_correction(sampled, self._shard, self.sample_rate) if self.logq else None
        return backend.softmax(
            backend.tables(self._tables, self._scratch),
            sampled,
            tiling,
            self._ranks,
            scale=self.margin.scale,
            filter_threshold=self.filter_threshold,
            correction=correction,
            dtype=product_dtype,
        )

    def _make_update(self, lr: float, scale: Tensor, live: Tensor | None) -> Update:
        noise = None
        if self.centers.dtype != torch.float32:
            seed = derive_seed(self.seed, "rounding", self.steps)
            width = self.sub_centers * self.embedding_size
            noise = rounding_noise(seed, self.first_class, width, scale.device)
        return Update(self._rule, lr, scale, live, noise)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may be loaded on another machine, where `auto` means something else.
        super().__setstate__(state)
        self._choose_backend(self.centers.device)
        self._make_workspace()

    def _choose_backend(self, device: torch.device) -> None:
        self.backend = self._asked_backend
        if self.backend == "auto":
            self.backend = backends.cuda_backend(device) if device.type == "cuda" else "torch"

    def _make_workspace(self) -> None:
        device, workspace_mb = self.centers.device, self._asked_workspace_mb
        self._scratch = hardware.Scratch(device)
        if workspace_mb == "auto":
            free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
            workspace_mb = auto_workspace_mb(device.type, free)
        self.workspace_mb = workspace_mb

    def _plain_state(self) -> dict[str, Tensor]:
        return super()._plain_state() | self._tables

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = self._destination(fn)
        if device != self.centers.device:
            self._replace_step(None)
            self._choose_backend(device)
            for name in self._tables:
                self._tables[name] = self._tables[name].to(device)
            self._make_workspace()
        return super()._apply(fn, recurse)


class _Score(torch.autograd.Function):
    """`Softmax.score` for autograd. The backward pass also records the batch for `head.step`.

    Every rank's loss is the mean over all ranks' samples, and the backward pass sums the gradients
    of those losses. DDP then averages them, even if each rank has multiplied its loss otherwise.
    """

    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        all_embeddings: Tensor,
        slots: Tensor,
        step: _Step,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the scores, and all ranks' embeddings for a margin that depends on them."""
        assert step.softmax is not None
        all_embeddings, own_part = all_embeddings.contiguous(), step.softmax.ranks.own_part
        scores = step.softmax.score(all_embeddings, slots, training)
        own = own_part(all_embeddings), own_part(scores.embedding_norms)
        ctx.save_for_backward(*own, scores.mean_centers, scores.own_centers)
        ctx.step, ctx.batch = step, scores.batch
        ctx.set_materialize_grads(False)
        return scores.values, all_embeddings.detach()

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, score_grads: Tensor, from_margin: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        step, batch = ctx.step, ctx.batch
        if step.softmax is None:
            raise RuntimeError(f"This loss belongs to a step that has ended. {_TO_ACCUMULATE}")
        ranks = step.softmax.ranks
        embeddings, norms, *wholes = ctx.saved_tensors
        if from_margin is not None:
            wholes.append(from_margin)
        parts, score_grads = ranks.sum_and_scatter(wholes, score_grads)
        if any(batch is recorded for recorded in step.batches):
            batch.score_grads = batch.score_grads + score_grads
        else:
            batch.score_grads = score_grads
            step.batches.append(batch)
        mean_centers, own_centers = parts[:2]
        for_others, for_own = ranks.own_part(score_grads, dim=1)[:, :, None]
        for_units = (own_centers * for_own).addcmul_(mean_centers, for_others)
        # The backward pass of a normalisation, in one operation.
        gradient, _ = torch.ops.aten._weight_norm_interface_backward(
            for_units, embeddings, torch.ones_like(norms), norms, 0
        )
        if from_margin is not None:
            gradient += parts[2]
        return gradient, None, None, None, None


class _PlainMarginLoss(torch.autograd.Function):
    """The mean loss under a `Margin` that is no subclass, in far fewer operations than autograd."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, softmax: Softmax, margin: Margin, batch: Batch) -> Tensor:
        losses, gradient = softmax.apply_margin(scores, margin, batch.shares)
        ctx.save_for_backward(gradient)
        return batch.mean(losses)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * loss_grad, None, None, None
