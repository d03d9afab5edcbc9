"""`trainer.strategy=fsdp`: each rank holds a share of the weights, on torch's `fully_shard`.

A *unit* is a set of parameters that are gathered together: those of a block, or those of the root,
which has all the rest. `fully_shard` alone needs every rank to call the same blocks in the same
order, and to use a block's weights only within its `forward`. Otherwise it hangs, or mixes up the
weights of two blocks. Three things lift these limits:

- Before a unit is gathered, the ranks tell each other which one they need. If they differ, each
  helps to gather the others' units, and a rank that has finished helps until all have.
- Weights that are used outside their block are gathered at that moment.
- In training, a unit of either kind is *kept*: it stays gathered until the backward pass has ended,
  and its gradients are exchanged only then.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from trainers.checkpoint.objects import stateful_in
from trainers.dtensors import is_dtensor, local, own_rows
from trainers.errors import InputError, TrainingError
from trainers.module_state import FlatCopy
from trainers.optim.freezing import requiring_grad
from trainers.parallel import (
    Parallel,
    average_sparse_gradients,
    broadcast_buffers,
    sparse_parameters,
)
from trainers.protocols import self_updating_modules, sharded_modules
from trainers.world import World

log = logging.getLogger(__name__)

_NOTHING = -1  # what a rank needs once it has finished

F = TypeVar("F")
_never_compiled: Callable[[F], F] = torch.compiler.disable


@dataclass(eq=False)
class _Unit:
    """Parameters that are gathered together.

    Attributes:
        module: What `fully_shard` was applied to.
        shards: The DTensors that the optimizers update.
        wholes: The parameters that take their places while the unit is gathered.
        memory: The tensors that FSDP gathers into, even if a whole's `data` has been replaced.
    """

    number: int
    name: str
    module: Any
    dtype: torch.dtype | None  # of its trained parameters
    shards: list[nn.Parameter] = field(default_factory=list)
    wholes: list[nn.Parameter] = field(default_factory=list)
    memory: list[Tensor] = field(default_factory=list)

    @property
    def is_gathered(self) -> bool:
        return bool(self.memory) and self.memory[0].untyped_storage().size() > 0


class FSDP(Parallel):
    """Splits the weights, their gradients and the optimizers' state over the ranks, by rows.

    Args:
        world: The job's ranks, of which there are several.
        blocks: The modules that are gathered one at a time. None lies within another.
    """

    def __init__(self, world: World, blocks: Sequence[nn.Module]) -> None:
        if torch.__version__ < "2.14":
            raise InputError("trainer.strategy=fsdp needs torch 2.14. Upgrade it, or use ddp.")
        super().__init__(world)
        self.mesh = DeviceMesh.from_group(dist.group.WORLD, world.device.type)  # type: ignore[arg-type]
        self._blocks = blocks
        self._units: list[_Unit] = []  # the root comes last
        self._place_of: dict[Tensor, tuple[_Unit, nn.Parameter]] = {}  # by shard
        self._trained: Sequence[nn.Parameter] = ()
        self._used: set[Tensor] = set()  # the shards whose wholes got a gradient in this step
        self._requires_grad: dict[Tensor, bool] = {}  # of each shard, before the task's code ran
        self._kept: list[_Unit] = []
        self._has_reported = False
        self._pass: str | None = None  # in training, "forward" or "backward"
        self._on_demand = False

    def apply(self, task: nn.Module) -> None:
        """Shard the task, and move it to the device one unit at a time."""
        self.task, self._sparse = task, set(sparse_parameters(task))
        names = {module: name for name, module in task.named_modules()}
        owners = _owners(task, self._blocks)
        unsharded = _never_sharded(task) | self._sparse
        members: dict[nn.Module | None, list[nn.Parameter]] = {x: [] for x in (*self._blocks, None)}
        for parameter in task.parameters():
            if parameter not in unsharded:
                members[owners[parameter]].append(parameter)
        del owners  # or the whole parameters would outlive their sharding
        for block in self._blocks:
            if members[block]:
                self._add_block(block, names[block], members.pop(block))
        in_blocks = {parameter for block in self._blocks for parameter in block.parameters()}
        tied = [parameter for parameter in members[None] if parameter in in_blocks]
        self._root = self._add_unit(_Root(task, tied), "the rest", members.pop(None))
        for module in task.modules():
            # Where transformers sees this mark, it tries to keep the ranks in step itself. Its
            # `generate` then waits for ranks that never call it, and LayerDrop drops nothing.
            vars(module).pop("_is_fsdp_managed_module", None)
        task.to(self.world.device)
        for parameter in task.parameters():
            if not is_dtensor(parameter):
                self._take_from_main_rank(parameter)

        root = self._root.module
        root.set_reduce_scatter_unused_params(True)
        root.set_requires_gradient_sync(False)
        root.set_reshard_after_backward(False, recurse=False)
        with torch.no_grad():
            root(lambda: None)  # the first module that is called becomes FSDP's root
        root.reset_iter_state()
        for unit in self._units:
            self._find_wholes(unit)
        for head in sharded_modules(task):
            # A head has exchanges of its own, during which this rank could help no other.
            task.get_submodule(head).register_forward_pre_hook(self._before_head)

    def set_trained(self, parameters: Sequence[nn.Parameter]) -> None:
        for parameter in parameters[len(self._trained) :]:
            if parameter in self._place_of:
                self._watch_gradient(parameter)
        self._trained = parameters

    def gradient_hook(self, parameter: nn.Parameter, hook: Callable[..., Any]) -> RemovableHandle:
        if parameter in self._place_of:
            _, parameter = self._place_of[parameter]
        with requiring_grad([parameter], True):
            return parameter.register_hook(hook)

    def begin_step(self, count: float) -> float:
        self._used.clear()
        return broadcast_buffers(self.task, self.world, count)

    @contextmanager
    def sync_gradients(self, enabled: bool) -> Iterator[None]:
        # Sharded gradients are exchanged after every micro-batch, or they would pile up whole.
        yield
        if enabled:
            self._finish_gradients()

    def forward(self, batch: Any) -> Any:
        output = None

        def run_task() -> Tensor:
            nonlocal output
            with self._gathering_on_demand():
                # A logged value may be a view of weights, whose memory is about to be freed.
                output = tree_map_only(Tensor, torch.clone, self.task(batch))
            self._write_back(self._root)
            end = self._end_of_pass()
            # Queued before FSDP's own callback, which exchanges the last gradients.
            end.register_hook(
                lambda _: Variable._execution_engine.queue_callback(self._help_others)
            )
            return end

        self._pass = "forward"
        self._end = self._root.module(run_task)
        self._help_others()
        for unit in self._kept:
            self._write_back(unit)
        return output

    def backward(self, loss: Tensor) -> None:
        self._pass = "backward"
        self._exchange_gradients_of([unit for unit in self._units if unit not in self._kept])
        torch.autograd.backward([self._end, loss] if loss.requires_grad else [self._end])
        if self._kept:
            # At the end of any backward pass, FSDP exchanges the gradients that are still due.
            self._exchange_gradients_of(self._kept)
            self._root.module(self._end_of_pass).backward()
        self._exchange_gradients_of([])
        self._pass = None
        self._release()

    def gradient_norm(self, parameters: Sequence[Tensor], norms: Sequence[float]) -> float:
        pairs = zip((p for p in parameters if p.grad is not None), norms, strict=True)
        own = math.hypot(*(norm for p, norm in pairs if is_dtensor(p) or self.world.is_main))
        return math.sqrt(self.world.sum([own * own])[0])

    @contextmanager
    def updating(self) -> Iterator[None]:
        with implicit_replication():  # an optimizer may hold whole tensors beside sharded ones
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self._on_demand:
            with self._helping_at_end():
                yield
            return
        with self._gathering_on_demand(), self._helping_at_end():
            self._gather(self._root, keep=True)
            yield
        self._release(write_back=True)

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        self._note_requires_grad()
        with ExitStack() as hooks, self._helping_at_end():
            for module in self._users_of_root:
                hooks.enter_context(module.register_forward_pre_hook(self._need_root, prepend=True))
            yield
        self._release(write_back=True)

    # Sharding

    def _add_block(self, block: nn.Module, name: str, parameters: list[nn.Parameter]) -> None:
        number = len(self._units)
        # These hooks must run before those of FSDP.
        block.register_forward_hook(partial(self._after_block, number))
        self._add_unit(block, name, parameters)
        block.register_forward_pre_hook(partial(self._before_block, number), prepend=True)

    def _add_unit(self, module: nn.Module, name: str, parameters: list[nn.Parameter]) -> _Unit:
        """Shard these parameters, as far as their dtypes allow."""
        sizes = Counter[torch.dtype]()
        for parameter in [each for each in parameters if each.requires_grad] or parameters:
            sizes[parameter.dtype] += parameter.numel()
        dtype = max(sizes, key=sizes.__getitem__, default=None)
        # FSDP trains one dtype in a unit. Vectors of another stay whole, and so may be unfrozen.
        sharded = [
            p for p in parameters if p.dtype == dtype or (not p.requires_grad and p.ndim > 1)
        ]
        for parameter in sharded:
            parameter.data = parameter.data.to(self.world.device).contiguous()
            self._take_from_main_rank(parameter)
        ignored = set(module.parameters()) - set(sharded)
        before, class_name = dict(module.named_parameters()), type(module).__name__
        fully_shard(module, mesh=self.mesh, ignored_params=ignored)
        type(module).__name__ = class_name  # it is of a subclass now, whose name nobody would know
        unit = _Unit(len(self._units), name, module, dtype)
        for key, parameter in module.named_parameters():
            if parameter is not before[key]:
                unit.shards.append(parameter)
                before[key].data = before[key].new_empty(0)  # even if something still refers to it
        self._units.append(unit)
        return unit

    def _take_from_main_rank(self, parameter: nn.Parameter) -> None:
        values = parameter.detach().contiguous()
        self.world.broadcast_(values.view(-1).view(torch.uint8))
        if values.data_ptr() != parameter.data_ptr():
            parameter.detach().copy_(values)

    def _find_wholes(self, unit: _Unit) -> None:
        """Gather a unit once, to learn which parameters FSDP puts in the places of its shards."""
        names = {parameter: name for name, parameter in unit.module.named_parameters()}
        unit.module.unshard()
        unit.wholes = [unit.module.get_parameter(names[shard]) for shard in unit.shards]
        unit.memory = [parameter.data for parameter in unit.wholes]
        unit.module.reshard()
        self._place_of |= {s: (unit, w) for s, w in zip(unit.shards, unit.wholes, strict=True)}
        if unit is self._root:
            own = set(unit.shards)
            modules = self.task.modules()
            self._users_of_root = [m for m in modules if not own.isdisjoint(m.parameters())]

    # Gathering

    def _agree_on(self, unit: _Unit | None, keep: bool = False) -> None:
        """Return once the other ranks will take part in what this one does next with the unit.

        Args:
            unit: None, to wait until no rank needs any unit.
            keep: Whether it must be gathered now, and stay so.
        """
        own = _NOTHING if unit is None else 2 * unit.number + keep
        while True:
            every = torch.empty(self.world.size, dtype=torch.int64)
            dist.all_gather(list(every.split(1)), torch.tensor([own]))
            needs = set(every.tolist())
            if needs == {own} and not keep:
                return
            # The ranks that are furthest behind go first, so that they catch up.
            first = (max if self._pass == "backward" else min)(needs - {_NOTHING})
            self._serve(self._units[first // 2], keep=bool(first % 2), is_needed=first == own)
            if first == own or (unit is not None and unit in self._kept and unit.is_gathered):
                return

    def _serve(self, unit: _Unit, keep: bool, is_needed: bool) -> None:
        """Gather a unit together with all other ranks."""
        keep = keep or self._pass is not None
        if keep and unit not in self._kept:
            self._keep(unit)
        was_gathered = unit.is_gathered
        if was_gathered:  # or this rank would take no part
            self._write_back(unit)
            unit.module.reshard()
        unit.module.unshard()
        if not (keep or is_needed or was_gathered):
            unit.module.reshard()

    def _gather(self, unit: _Unit, keep: bool) -> None:
        if not unit.is_gathered and unit.shards:
            self._agree_on(unit, keep)

    def _keep(self, unit: _Unit) -> None:
        """Have FSDP leave a unit gathered, and exchange nothing for it."""
        if not self._kept:
            for each in self._units:  # the ranks would fetch different units ahead
                each.module.set_modules_to_backward_prefetch([each.module])
        self._kept.append(unit)
        if unit is self._root:
            return
        unit.module.set_reshard_after_forward(False, recurse=False)
        unit.module.set_reshard_after_backward(False, recurse=False)
        unit.module.set_requires_gradient_sync(False, recurse=False)
        if self._pass and not self._has_reported:
            self._has_reported = True
            log.info(
                "FSDP keeps %s whole during a pass, which costs memory. Either some ranks skip it, "
                "or its weights are used outside its forward. Other blocks may follow.",
                unit.name,
            )

    def _release(self, write_back: bool = False) -> None:
        """Shard all units again. The ranks' calls so far then have no bearing on the next pass."""
        for unit in self._kept:
            if write_back:
                self._write_back(unit)
            if unit is not self._root:
                unit.module.set_reshard_after_forward(True, recurse=False)
                unit.module.set_reshard_after_backward(True, recurse=False)
        for unit in self._units if self._kept else ():
            unit.module.set_modules_to_backward_prefetch([])
        self._kept = []
        self._root.module.reset_iter_state()

    def _help_others(self) -> None:
        self._agree_on(None)

    @contextmanager
    def _helping_at_end(self) -> Iterator[None]:
        try:
            yield
        except (InputError, TrainingError, OSError):  # the ranks go on to share these errors
            self._help_others()
            raise
        self._help_others()

    def _note_requires_grad(self) -> None:
        self._requires_grad = {shard: shard.requires_grad for shard in self._place_of}

    @torch.no_grad()
    def _write_back(self, unit: _Unit) -> None:
        """Keep what the model has done to its gathered weights, such as clamping or freezing."""
        if not unit.is_gathered:
            return
        rows = []
        for shard, parameter, memory in zip(unit.shards, unit.wholes, unit.memory, strict=True):
            if parameter.requires_grad != self._requires_grad[shard]:
                shard.requires_grad = self._requires_grad[shard] = parameter.requires_grad
            if parameter.data_ptr() != memory.data_ptr():
                memory.copy_(parameter)
                parameter.data = memory
            own = own_rows(len(memory), self.world.rank, self.world.size)
            rows.append(memory[own.start : own.stop])
        torch._foreach_copy_([local(shard) for shard in unit.shards], rows)

    @contextmanager
    def _gathering_on_demand(self) -> Iterator[None]:
        """Within this, any use of a shard's values gathers its unit, and takes the whole."""
        _GatheredOnUse.whole_of = self._whole_of
        self._on_demand = True
        self._note_requires_grad()
        for shard in self._place_of:
            shard.__class__ = _GatheredOnUse
        try:
            yield
        finally:
            self._on_demand = False
            for shard in self._place_of:
                shard.__class__ = DTensor

    def _whole_of(self, shard: Tensor) -> Tensor:
        unit, parameter = self._place_of[shard]
        if unit not in self._kept or not unit.is_gathered:
            self._agree_on(unit, keep=True)
        return parameter

    # Hooks

    @_never_compiled
    def _before_block(self, number: int, *_: Any) -> None:
        # Outside training, a rank may go on to a backward pass that the others know nothing of.
        self._gather(self._units[number], keep=not self._pass and torch.is_grad_enabled())

    @_never_compiled
    def _after_block(self, number: int, _block: nn.Module, _inputs: Any, output: Any) -> Any:
        unit = self._units[number]
        self._write_back(unit)
        torch.clear_autocast_cache()  # it holds the block's whole weights in half precision
        if not torch.is_grad_enabled():
            return None
        # FSDP's hook on a view is lost if the next layer works in place.
        if any(map(_is_tracked_view, tree_leaves(output))):
            output = tree_map_only(
                Tensor, lambda x: x.clone() if _is_tracked_view(x) else x, output
            )
        tracked = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
        if tracked:
            register_multi_grad_hook(tracked, partial(self._before_backward, unit), mode="any")
        return output

    @_never_compiled
    def _before_backward(self, unit: _Unit, *_: Any) -> None:
        if unit not in self._kept:
            # A gradient that is taken within the forward pass needs the weights again later.
            self._agree_on(unit, keep=self._pass != "backward")

    @_never_compiled
    def _before_head(self, *_: Any) -> None:
        if self._pass:
            self._help_others()

    @_never_compiled
    def _need_root(self, *_: Any) -> None:
        self._gather(self._root, keep=True)

    # Gradients

    def _end_of_pass(self) -> Tensor:
        """Return a number whose backward pass tells FSDP that the task's has begun."""
        return torch.zeros((), device=self.world.device, requires_grad=True).clone()

    def _exchange_gradients_of(self, units: Iterable[_Unit]) -> None:
        chosen = set(units)
        for unit in self._units:
            unit.module.set_requires_gradient_sync(unit in chosen, recurse=False)

    def _watch_gradient(self, shard: nn.Parameter) -> None:
        unit, _ = self._place_of[shard]
        if shard.dtype != unit.dtype:
            raise InputError(
                f"trainer.strategy=fsdp: a parameter of {shard.dtype} has been unfrozen in "
                f"{unit.name}, which trains {unit.dtype}. Give them one dtype, or use amp.level=O1."
            )

        def note_use(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._used.add(shard)

        self.gradient_hook(shard, note_use)

    def _finish_gradients(self) -> None:
        """Average the gradients of whole parameters, and drop those that no rank has computed."""
        dense = [parameter for parameter in self._trained if parameter not in self._sparse]
        own = [p in self._used if is_dtensor(p) else p.grad is not None for p in dense]
        gradients = []
        for parameter, users in zip(dense, self.world.sum([*map(float, own)]), strict=True):
            if not users:
                parameter.grad = None  # so that it gets no weight decay or momentum
            elif not is_dtensor(parameter):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
        joined = FlatCopy(gradients)
        for flat in joined.flat:
            dist.all_reduce(flat.div_(self.world.size))
        joined.copy_to(gradients)
        average_sparse_gradients([p for p in self._trained if p in self._sparse], self.world)


class _Root(nn.Module):
    """What FSDP sees as the root. It calls a function, so the task keeps its class and methods.

    Args:
        tied: The parameters that blocks share. FSDP doesn't look for the root's within a block.
    """

    def __init__(self, task: nn.Module, tied: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.task, self.tied = task, nn.ParameterList(tied)

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class _GatheredOnUse(DTensor):
    """The class that each shard has while the task runs."""

    __slots__ = ()
    whole_of: ClassVar[Callable[[Tensor], Tensor]]
    #: The methods that read no values, and the attributes that do.
    _BLIND = frozenset(
        (
            *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size"),
            *("is_floating_point", "is_complex", "is_contiguous", "requires_grad_", "__len__"),
        )
    )
    _VIEWS = frozenset(("data", "T", "mT", "H", "mH", "real", "imag"))

    @classmethod
    @_never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_attribute = name in ("__get__", "__set__")
        if name in cls._BLIND or (is_attribute and _attribute_name(func) not in cls._VIEWS):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(cls, cls.whole_of, (args, kwargs or {}))
        result = func(*args, **kwargs)
        # A state dict is made of these, and outlives the memory of the gathered weights.
        return result.clone() if name == "detach" else result


def _attribute_name(accessor: Any) -> str:
    return getattr(accessor.__self__, "__name__", "")


def _is_tracked_view(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value._base is not None


def _owners(task: nn.Module, blocks: Sequence[nn.Module]) -> dict[Tensor, nn.Module | None]:
    """Map each parameter to its block, or to None if it is in no block, or is also outside it."""
    chosen, owners = set(blocks), dict[Tensor, nn.Module | None]()

    def visit(module: nn.Module, block: nn.Module | None) -> None:
        block = module if module in chosen else block
        for parameter in module.parameters(recurse=False):
            owners[parameter] = block if owners.get(parameter, block) is block else None
        for part in module.children():
            visit(part, block)

    visit(task, None)
    return owners


def _never_sharded(task: nn.Module) -> set[Tensor]:
    """Return the parameters that every rank keeps whole, as under DDP."""
    heads = [*sharded_modules(task), *self_updating_modules(task)]
    modules = [task.get_submodule(name) for name in heads]
    modules += [part for part in task.modules() if isinstance(part, torch.jit.ScriptModule)]
    found: set[Tensor] = {parameter for module in modules for parameter in module.parameters()}
    # Sharding replaces a parameter, so an optimizer of the task's own, or a hook, would lose it.
    optimizers = (each for each in stateful_in(task).values() if isinstance(each, Optimizer))
    found |= {p for each in optimizers for group in each.param_groups for p in group["params"]}
    for parameter in task.parameters():
        has_hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
        has_rows = parameter.ndim and parameter.numel() and parameter.layout == torch.strided
        is_plain = type(parameter) is nn.Parameter and not parameter.is_complex()
        if has_hooks or not has_rows or not is_plain:
            found.add(parameter)
    return found
