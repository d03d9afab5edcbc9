"""How a task runs on its ranks: alone, or as copies whose gradients and buffers are kept alike.

The third way, with sharded weights, is in `fsdp.py`.
"""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from trainers.module_state import EXTRA_STATE, FlatCopy, State, is_dense, state_of, state_replaced
from trainers.optim.freezing import requiring_grad
from trainers.world import World


class Parallel:
    """What a step asks of a parallel strategy. This base class runs a task on one device."""

    #: The `DeviceMesh` over which the weights are sharded, if they are.
    mesh: Any = None

    def __init__(self, world: World) -> None:
        self.world = world

    def apply(self, task: nn.Module) -> None:
        """Move the task to the device, after its freezing and before it gets optimizers."""
        self.task = task.to(self.world.device)

    def set_trained(self, parameters: Sequence[nn.Parameter]) -> None:
        """Take note of the parameters that have an optimizer. More join when they are unfrozen."""

    def gradient_hook(self, parameter: nn.Parameter, hook: Callable[..., Any]) -> RemovableHandle:
        """Have the hook see, or replace, this rank's gradient before the ranks exchange it."""
        return parameter.register_hook(hook)

    def begin_step(self, count: float) -> float:
        """Make the ranks' buffers alike, and return the sum of `count` over the ranks."""
        return count

    def sync_gradients(self, enabled: bool) -> AbstractContextManager[None]:
        """Enclose a forward and a backward pass, which averages the gradients if `enabled`."""
        return nullcontext()

    def forward(self, batch: Any) -> Any:
        return self.task(batch)

    def backward(self, loss: Tensor) -> None:
        if loss.requires_grad:
            loss.backward()

    def gradient_norm(self, parameters: Sequence[Tensor], norms: Sequence[float]) -> float:
        """Return the whole gradient's norm, given that of this rank's part of each gradient."""
        return math.hypot(*norms)

    def updating(self) -> AbstractContextManager[None]:
        """Enclose the optimizers' step."""
        return nullcontext()

    def evaluating(self) -> AbstractContextManager[None]:
        """Enclose code in which each rank may use the model as it likes. All ranks enter this."""
        return nullcontext()

    def between_steps(self) -> AbstractContextManager[None]:
        """Enclose code that may call the model, or change the weights that its rank holds."""
        return nullcontext()


class DDP(Parallel):
    """Keeps a whole copy of the task on each rank, and averages the gradients with torch's DDP.

    DDP alone leaves a bad choice. Without `find_unused_parameters`, every step must use every
    parameter, and the buckets are regrouped after a process's first step, so that a resumed run
    sums in another order than an unbroken one. With it, DDP searches the loss's graph, which lacks
    the parameters inside a reentrant checkpoint. So DDP is shown a graph that holds all of them,
    and is told afterwards of those that the backward pass did not reach.
    """

    def apply(self, task: nn.Module) -> None:
        super().apply(task)
        self._wrap([parameter for parameter in task.parameters() if parameter.requires_grad])

    def set_trained(self, parameters: Sequence[nn.Parameter]) -> None:
        if len(parameters) != len(self._dense) + len(self._sparse):
            self._hooks.close()
            del self._ddp
            gc.collect()  # DDP's own hooks stay until it is collected
            self._wrap(parameters)

    def begin_step(self, count: float) -> float:
        return broadcast_buffers(self.task, self.world, count)

    @contextmanager
    def sync_gradients(self, enabled: bool) -> Iterator[None]:
        self._reached.clear()
        with nullcontext() if enabled else self._ddp.no_sync():
            yield
        if enabled:
            self._report_unused()
            average_sparse_gradients(self._sparse, self.world)

    def forward(self, batch: Any) -> Any:
        output = None

        def run_and_list_parameters() -> list[nn.Parameter]:
            nonlocal output
            output = self.task(batch)
            syncs = self._ddp.require_backward_grad_sync
            self._expected = [i for i, p in enumerate(self._dense) if syncs and p.requires_grad]
            return [self._dense[index] for index in self._expected]

        self._ddp(run_and_list_parameters)
        return output

    def _wrap(self, trained: Sequence[nn.Parameter]) -> None:
        sparse = dict.fromkeys(sparse_parameters(self.task))
        self._sparse = [parameter for parameter in trained if parameter in sparse]
        self._dense = [parameter for parameter in trained if parameter not in sparse]
        _broadcast(list(sparse), self.world)

        shown = {name: p for name, p in self.task.named_parameters() if p not in sparse}
        self._reached: set[int] = set()
        self._hooks = ExitStack()
        with requiring_grad(trained, True):
            replica = _Replica(shown, self.world.device)
            self._ddp = DistributedDataParallel(replica, find_unused_parameters=True)
            for index, parameter in enumerate(self._dense):
                accumulator = get_gradient_edge(parameter).node  # where DDP has its own hook
                hook = partial(_note_reached, self._reached, index)
                self._hooks.enter_context(accumulator.register_hook(hook))

    def _report_unused(self) -> None:
        if unused := [self._dense[i] for i in self._expected if i not in self._reached]:
            _Reach.apply(*unused).backward()


def sparse_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters whose gradients are sparse."""
    tables = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return [parameter for table in tables if table.sparse for parameter in table.parameters()]


def average_sparse_gradients(parameters: Sequence[nn.Parameter], world: World) -> None:
    for parameter in parameters:
        # NCCL takes only dense tensors, so these travel over gloo.
        own = None if parameter.grad is None else parameter.grad.cpu()
        if parts := [part for part in world.gather(own) if part is not None]:
            parameter.grad = (sum(parts[1:], parts[0]) / world.size).to(parameter.device)


def _note_reached(reached: set[int], index: int, *_: Any) -> None:
    reached.add(index)


class _Replica(nn.Module):
    """What DDP sees of a task: its parameters, and an output that depends on them."""

    def __init__(self, parameters: dict[str, nn.Parameter], device: torch.device) -> None:
        super().__init__()
        # DDP tells users to turn its search off, unless some parameter really is unused.
        self.unused = nn.Parameter(torch.zeros(1, device=device))
        for name, parameter in parameters.items():
            self.register_parameter(f"task/{name}".replace(".", "/"), parameter)

    def forward(self, run: Callable[[], list[nn.Parameter]]) -> Tensor:
        return _Reach.apply(*run())


class _Reach(torch.autograd.Function):
    """A number whose backward pass reaches the parameters, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_empty((), dtype=torch.float32) if parameters else torch.empty(())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def broadcast_buffers(module: nn.Module, world: World, count: float = 0) -> float:
    """Give every rank the buffers of rank 0, as DDP does before a step.

    A buffer that has another shape on some rank, as a cache may, stays each rank's own.

    Returns:
        The sum of `count` over the ranks. It travels with the check of the shapes, to spare a step
        one exchange.
    """
    buffers = {name: x for name, x in module.named_buffers() if is_dense(x)}
    digest = hash(tuple((x.shape, x.element_size()) for x in buffers.values())) % 2**20
    total, digests, squares = world.sum([count, digest, digest**2])
    if world.size * int(squares) != int(digests) ** 2:  # true only if the digests differ
        buffers = {name: buffers[name] for name in _alike_on_all_ranks(buffers, world)}
    _broadcast(list(buffers.values()), world)
    return total


def state_of_rank(module: nn.Module, world: World) -> State:
    """Return the state that no broadcast makes alike, such as extra state. All ranks call this."""
    state = state_of(module)
    tensors = {k: x for k, x in state.items() if is_dense(x) and not k.endswith(EXTRA_STATE)}
    alike = set(_alike_on_all_ranks(tensors, world))
    return {name: value for name, value in state.items() if name not in alike}


@contextmanager
def state_of_main_rank(module: nn.Module, world: World) -> Iterator[None]:
    """Within this, every rank has the state of rank 0, which is the state that a run keeps."""
    replaced: State = {}
    if world.size > 1:
        broadcast_buffers(module, world)
        own = state_of_rank(module, world)
        replaced = world.on_main(lambda: tree_map_only(Tensor, lambda x: x.detach().cpu(), own))
    with state_replaced(module, replaced) if replaced and not world.is_main else nullcontext():
        yield


def _alike_on_all_ranks(tensors: dict[str, Tensor], world: World) -> list[str]:
    """Return the names of the tensors that have the same shape and dtype on every rank."""
    first, *others = world.gather({name: (x.shape, str(x.dtype)) for name, x in tensors.items()})
    return [name for name, layout in first.items() if all(x.get(name) == layout for x in others)]


def _broadcast(tensors: Sequence[Tensor], world: World) -> None:
    joined = FlatCopy(tensors)
    for flat in joined.flat:
        if flat.numel():
            world.broadcast_(flat.view(torch.uint8))  # as bytes, since backends lack some dtypes
    if not world.is_main:
        joined.copy_to(tensors)
