"""The class centers and their optimizer state: first values, reading by tiles, and the update.

A *table* is a tensor with a row for each of this rank's classes. `triton/tables.py` fuses the
reading and the update.

Centers in int8 have a scale each, which maps their largest number to ±127. A cosine needs only
their direction, so only the update reads the scales.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from trainers.errors import InputError
from trainers.partial_fc import hardware
from trainers.partial_fc.checks import check_choice, check_number
from trainers.partial_fc.hardware import Scratch
from trainers.rows import INT8_LIMIT, MIN_SCALE, scale_key, write_floats
from trainers.seeds import derive_seed
from trainers.system.huge_pages import allocate

#: The table that counts each row's updates. It has a number for each class, not a vector.
UPDATES = "updates"
SCALES = scale_key("centers")
MIN_NORM = 1e-12
#: Stochastic rounding draws one of this many values for each number.
NOISE_LEVELS = 1 << 16

_INIT_STD = 0.01
_INIT_BLOCK_ROWS = 1024
_NOISE_ROWS = 61


@dataclass(frozen=True)
class SGD:
    """The rule of `torch.optim.SGD`, for the rows of a table."""

    weight_decay: float
    momentum: float = 0.9
    dampening: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        check_number("momentum", self.momentum, "[0, 1)")
        check_number("dampening", self.dampening, "[0, 1]")
        if self.nesterov and (self.dampening or not self.momentum):
            raise InputError("nesterov needs momentum above 0, and dampening=0.")
        if self.dampening and not self.momentum:
            raise InputError(f"dampening={self.dampening} needs momentum above 0.")

    @property
    def state(self) -> tuple[str, ...]:
        """The names of the tables that this rule needs beside the centers."""
        if self.dampening:
            return "momentum", UPDATES  # A row's first update is not dampened.
        return ("momentum",) if self.momentum else ()

    def with_momentum(self, momentum: float) -> Self:
        """Return the rule with another momentum. A change from or to 0 is ignored."""
        return replace(self, momentum=momentum) if self.momentum and momentum else self

    def apply(self, values: dict[str, Tensor], gradient: Tensor, lr: float) -> None:
        """Update some rows of each table in place. The gradient is overwritten."""
        centers, decay = values["centers"], self.weight_decay
        if self.dampening:
            is_dampened = (values[UPDATES].add_(1) > 1)[:, None]
            gradient.add_(centers, alpha=decay).mul_(1 - self.dampening * is_dampened)
            decay = 0.0
        # The single pass behind torch.optim.SGD(fused=True).
        torch._fused_sgd_(
            [centers],
            [gradient],
            [values["momentum"]] if self.momentum else [],
            weight_decay=decay,
            momentum=self.momentum,
            lr=lr,
            dampening=0.0,
            nesterov=self.nesterov,
            maximize=False,
            is_first_step=False,
        )


@dataclass(frozen=True)
class Adam:
    """The rule of `torch.optim.Adam` or `AdamW`. Each row counts its own steps."""

    weight_decay: float
    decoupled: bool
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    state = ("exp_avg", "exp_avg_sq", UPDATES)

    def __post_init__(self) -> None:
        if len(self.betas) != 2:
            raise InputError(f"betas must be two numbers, not {self.betas!r}.")
        for beta in self.betas:
            check_number("Each of betas", beta, "[0, 1)")
        check_number("eps", self.eps, "(0, inf)")

    def with_momentum(self, momentum: float) -> Self:
        """Return the rule with another first beta."""
        return replace(self, betas=(momentum, self.betas[1]))

    def apply(self, values: dict[str, Tensor], gradient: Tensor, lr: float) -> None:
        """Update some rows of each table in place. The gradient is overwritten."""
        centers, (beta1, beta2) = values["centers"], self.betas
        if self.decoupled:
            centers.mul_(1 - lr * self.weight_decay)
        else:
            gradient.add_(centers, alpha=self.weight_decay)
        mean = values["exp_avg"].lerp_(gradient, 1 - beta1)
        square = values["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        count = values[UPDATES].add_(1)[:, None].double()
        correction1, correction2 = ((1 - beta**count).float() for beta in self.betas)
        divisor = torch.sqrt(square, out=gradient).mul_(correction1 * correction2.rsqrt())
        centers.addcdiv_(mean, divisor.add_(correction1 * self.eps), value=-lr)


Rule = SGD | Adam


def make_rule(
    name: str,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    betas: tuple[float, float],
    eps: float,
) -> Rule:
    """Return the named rule, and refuse the settings that belong to another."""
    check_choice("rule", name, ("sgd", "adam", "adamw"))
    check_number("weight_decay", weight_decay, "[0, inf)")
    sgd = SGD(weight_decay, momentum, dampening, nesterov)
    adam = Adam(weight_decay, name == "adamw", tuple(betas), eps)  # type: ignore[arg-type]
    if name == "sgd":
        if adam != Adam(weight_decay, decoupled=False):
            raise InputError("betas and eps have no effect under rule='sgd'. Leave them out.")
        return sgd
    if sgd != SGD(weight_decay):
        raise InputError(
            f"momentum, dampening and nesterov have no effect under rule={name!r}. Use betas."
        )
    return adam


def initial_centers(
    classes: range, shape: tuple[int, ...], seed: int, dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """Return the table of random centers, with that of their scales if they are int8.

    They depend on the seed and the class, but not on the sharding. `shape` is that of one row.
    """
    tables = {"centers": allocate((len(classes), *shape), dtype, device)}
    if dtype == torch.int8:
        tables[SCALES] = allocate((len(classes), *shape[:-1], 1), torch.float32, device)
    if device.type == "meta":
        return tables
    generator = torch.Generator(device)
    block = torch.empty(_INIT_BLOCK_ROWS, *shape, dtype=torch.float32, device=device)
    # Consecutive seeds can't collide in the 32 bits that the CPU generator keeps.
    base = derive_seed(seed, "centers")
    for start in range(classes.start - classes.start % len(block), classes.stop, len(block)):
        block.normal_(std=_INIT_STD, generator=generator.manual_seed(base + start // len(block)))
        low, high = max(start, classes.start), min(start + len(block), classes.stop)
        rows = slice(low - classes.start, high - classes.start)
        write_floats(tables, "centers", rows, block[low - start : high - start])
    return tables


def initial_state(centers: Tensor, rule: Rule) -> dict[str, Tensor]:
    """Return the rule's tables for these centers, filled with zeros."""
    # With one scale for a row, a byte would round most of Adam's squares to zero.
    dtype = torch.bfloat16 if centers.dtype == torch.int8 else centers.dtype
    state = {}
    for name in rule.state:
        if name == UPDATES:
            state[name] = allocate(centers.shape[:1], torch.int32, centers.device).zero_()
        else:
            state[name] = allocate(centers.shape, dtype, centers.device).zero_()
    return state


def rounding_noise(seed: int, first_class: int, width: int, device: torch.device) -> Tensor:
    """Return 16 random bits for each element of a few rows, which the classes take in turn.

    Rounding is unbiased as long as each step draws anew. That classes share noise does no harm,
    and saves drawing a number for every element.
    """
    make = partial(torch.randint, NOISE_LEVELS, (_NOISE_ROWS, width), dtype=torch.int32)
    return hardware.draw(lambda **source: make(**source).roll(-first_class, 0), seed, device)


@dataclass(frozen=True)
class Tile:
    """A run of the step's sampled classes, which is read, scored and updated at once."""

    start: int  # The slot of its first class.
    size: int  # In classes.
    rows: Tensor | None  # Its rows in the tables; None if they equal its slots.
    norms: Tensor  # (size × sub-centers, 1): `unit_centers` writes them, and `update` reads them.

    @cached_property
    def slots(self) -> Tensor:
        return torch.arange(self.start, self.start + self.size, device=self.norms.device)


@dataclass(frozen=True)
class Update:
    """What a step applies to each of its tiles."""

    rule: Rule
    lr: float
    gradient_scale: Tensor  # What to multiply each tile's gradient by.
    live: Tensor | None  # Only this many slots are updated; None for all.
    noise: Tensor | None  # Unless all is fp32: row r of table t rounds with noise[(r + t) % len].

    @cached_property
    def uniform_noise(self) -> Tensor:
        """The noise as numbers between 0 and 1, whose mean is exactly a half."""
        assert self.noise is not None
        return self.noise.float().add_(0.5).div_(NOISE_LEVELS)


class Tables:
    """Reads and updates the tables tile by tile, in fp32 whatever they are stored in."""

    def __init__(self, tensors: dict[str, Tensor], scratch: Scratch) -> None:
        self.embedding_size = tensors["centers"].shape[-1]
        # Here a class's sub-centers lie side by side, in one row.
        self.tensors = {
            name: table.view(len(table), -1) if table.ndim > 2 else table
            for name, table in tensors.items()
        }
        self.sub_centers = self.tensors["centers"].shape[1] // self.embedding_size
        self.scratch = scratch

    def centers_at(self, rows: Tensor) -> Tensor:
        """Return a copy of these rows' unscaled centers, as (rows, sub-centers, width)."""
        centers = self.tensors["centers"].index_select(0, rows)
        return centers.float().view(len(rows), self.sub_centers, -1)

    def unit_centers(self, tile: Tile, dtype: torch.dtype) -> Tensor:
        """Return the tile's centers at unit length, with a row for each sub-center."""
        centers = self._read("centers", tile).reshape(len(tile.norms), -1)
        torch.linalg.vector_norm(centers, dim=1, keepdim=True, out=tile.norms).clamp_(min=MIN_NORM)
        out = self.scratch.take("centers", *centers.shape, dtype=dtype)
        if centers.is_cpu:
            # A CPU divides slowly. On a GPU, the reciprocal would only be one more launch.
            return torch.mul(centers, tile.norms.reciprocal(), out=out)
        return torch.div(centers, tile.norms, out=out)

    def update(self, tile: Tile, gradient: Tensor, update: Update) -> None:
        """Apply the rule to the tile's rows, given the gradient of their unit centers."""
        # If some rows may have to keep their values, the rule must work on a copy.
        copy = update.live is not None
        values = {name: self._read(name, tile, copy) for name in self.tensors}
        centers, norms = values["centers"].view(gradient.shape), tile.norms
        scales = values[SCALES].view(norms.shape) if SCALES in values else None
        if scales is not None and not update.rule.state:
            _scale_and_apply_plain_sgd(centers, scales, norms, gradient, update)
        else:
            if scales is not None:
                centers, norms = centers.mul_(scales), norms * scales
            gradient = _through_normalization(gradient, centers, norms, update.gradient_scale)
            update.rule.apply(values, gradient.view(tile.size, -1), update.lr)

        spare = gradient.view(tile.size, -1)
        is_live = None if update.live is None else tile.slots < update.live
        if scales is not None:
            _round_to_int8(centers, scales, tile, update.uniform_noise, spare)
        for number, name in enumerate(("centers", *update.rule.state)):
            if update.noise is not None and self.tensors[name].dtype == torch.bfloat16:
                _round_to_bf16(values[name], tile, update.noise, number, spare)
        for name, rows in values.items():
            self._write(name, tile, rows, is_live)

    def _gather(self, table: Tensor, tile: Tile, buffer: str) -> Tensor:
        """Return the tile's rows as they are stored: as a view, or else in the named buffer."""
        if tile.rows is None:
            return table[tile.start : tile.start + tile.size]
        out = self.scratch.take(buffer, tile.size, *table.shape[1:], dtype=table.dtype)
        return torch.index_select(table, 0, tile.rows, out=out)

    def _read(self, name: str, tile: Tile, copy: bool = False) -> Tensor:
        """Return the tile's rows, with bf16 and int8 in fp32. Without `copy`, it may be a view."""
        table = self.tensors[name]
        if table.dtype in (torch.bfloat16, torch.int8):
            stored = self._gather(table, tile, "narrow")
            return self.scratch.take(name, *stored.shape).copy_(stored)
        stored = self._gather(table, tile, name)
        if copy and tile.rows is None:
            return self.scratch.take(name, *stored.shape, dtype=table.dtype).copy_(stored)
        return stored

    def _write(self, name: str, tile: Tile, values: Tensor, is_live: Tensor | None) -> None:
        """Store the tile's rows, except those for which `is_live` is false."""
        table = self.tensors[name]
        if table.dtype != values.dtype:
            values = self.scratch.take("narrow", *values.shape, dtype=table.dtype).copy_(values)
        if is_live is not None:
            mask = is_live if table.ndim == 1 else is_live[:, None]
            torch.where(mask, values, self._gather(table, tile, "old"), out=values)
        if tile.rows is None:
            # This costs nothing if the values are a view of these very rows.
            table[tile.start : tile.start + tile.size].copy_(values)
        else:
            _as_wide_elements(table).index_copy_(0, tile.rows, _as_wide_elements(values))


def _through_normalization(
    gradient: Tensor, centers: Tensor, norms: Tensor, scale: Tensor
) -> Tensor:
    """Return `scale` times the gradient of the centers, given that of their unit vectors."""
    if hardware.on_host(gradient):
        # In place, since the page faults of a new result can cost a CPU a quarter of the step.
        along = _row_products(gradient, centers)
        return gradient.addcmul_(centers, along.div_(norms.square()), value=-1).mul_(scale / norms)
    scales = scale.expand_as(norms).contiguous()
    return torch.ops.aten._weight_norm_interface_backward(gradient, centers, scales, norms, 0)[0]


def _scale_and_apply_plain_sgd(
    centers: Tensor, scales: Tensor, norms: Tensor, gradient: Tensor, update: Update
) -> None:
    """Multiply int8 centers by their scales, and apply SGD without momentum.

    The new center is a sum of multiples of the old one and of its unit vector's gradient. That
    takes two passes, where the scaling, `_through_normalization` and `SGD.apply` take four.
    """
    step = update.gradient_scale / (norms * scales)
    of_center = _row_products(gradient, centers).div_(norms.square()).mul_(step)
    of_center.mul_(update.lr).add_(scales, alpha=1 - update.lr * update.rule.weight_decay)
    centers.mul_(of_center).addcmul_(gradient, step, value=-update.lr)


def _row_products(left: Tensor, right: Tensor) -> Tensor:
    """Return the dot product of each pair of rows, as a column."""
    products = left.new_empty(len(left), 1)  # Autocast leaves alone a product that is given `out`.
    torch.bmm(left[:, None], right[:, None].mT, out=products[:, None])
    return products


def _round_to_bf16(
    values: Tensor, tile: Tile, noise: Tensor, table_number: int, spare: Tensor
) -> None:
    """Round to bf16 values, away from zero with a chance equal to the share that is cut off."""
    bits = _noise_for(tile, noise, table_number, out=spare.view(torch.int32))
    values.view(torch.int32).add_(bits).bitwise_and_(-NOISE_LEVELS)


def _round_to_int8(
    centers: Tensor, scales: Tensor, tile: Tile, noise: Tensor, spare: Tensor
) -> None:
    """Set the scales, and divide by them. Round up with a chance equal to the fractional part.

    Weight decay thus changes only the scales, and a small step changes only a few numbers.
    """
    largest = torch.abs(centers, out=spare.view(centers.shape)).amax(1, keepdim=True)
    # A little more than it takes, so that the division's own rounding can't pass the limit.
    torch.mul(largest, (1 + 2**-22) / INT8_LIMIT, out=scales).clamp_(min=MIN_SCALE)
    uniform = _noise_for(tile, noise, 0, out=spare).view(centers.shape)
    torch.addcdiv(uniform, centers, scales, out=centers).floor_()


def _noise_for(tile: Tile, noise: Tensor, table_number: int, out: Tensor) -> Tensor:
    """Write to `out` the noise of each of the tile's rows, and return it."""
    rows = tile.slots if tile.rows is None else tile.rows
    return torch.index_select(noise, 0, (rows + table_number).remainder_(len(noise)), out=out)


def _as_wide_elements(matrix: Tensor) -> Tensor:
    """View the rows as fewer, wider elements, since `index_copy_` moves one element at a time."""
    wide = torch.complex128
    fits = matrix.ndim == 2 and matrix.shape[1] * matrix.itemsize % wide.itemsize == 0
    return matrix.view(wide) if fits else matrix
