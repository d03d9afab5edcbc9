"""Keeps the ranks' copies of a task alike: their gradients, buffers and extra state."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from trainers.module_state import EXTRA_STATE, FlatCopy, State, is_dense, state_of, state_replaced
from trainers.optim.freezing import requiring_grad
from trainers.world import World

T = TypeVar("T")


class DataParallel:
    """Averages the gradients of the `trained` parameters over the ranks, with DDP.

    DDP alone leaves a bad choice. Without `find_unused_parameters`, every step must use every
    parameter, and the buckets are regrouped after a process's first step, so that a resumed run
    sums in another order than an unbroken one. With it, DDP searches the loss's graph, which lacks
    the parameters inside a reentrant checkpoint. So DDP is shown a graph that holds all of them,
    and `finish` tells it of those that the backward pass turned out not to reach.
    """

    def __init__(self, task: nn.Module, trained: Sequence[nn.Parameter], world: World) -> None:
        self._task, self._world = task, world
        tables = (m for m in task.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        sparse = dict.fromkeys(p for table in tables if table.sparse for p in table.parameters())
        self._sparse = [parameter for parameter in trained if parameter in sparse]
        self._dense = [parameter for parameter in trained if parameter not in sparse]
        _broadcast(list(sparse), world)

        shown = {name: p for name, p in task.named_parameters() if p not in sparse}
        self._reached: set[int] = set()
        self._hooks = ExitStack()
        with requiring_grad(trained, True):
            replica = _Replica(shown, world.device)
            self._ddp = DistributedDataParallel(replica, find_unused_parameters=True)
            for place, parameter in enumerate(self._dense):
                accumulator = get_gradient_edge(parameter).node  # where DDP has its own hook
                self._hooks.enter_context(accumulator.register_hook(partial(self._note, place)))

    def begin_step(self, count: float) -> float:
        """Give every rank the buffers of rank 0, and return the sum of `count` over the ranks."""
        return broadcast_buffers(self._task, self._world, count)

    def forward(self, run: Callable[[], T], last: bool) -> T:
        """Run a forward pass. If it is the step's `last`, its backward pass averages gradients."""
        outputs: list[T] = []
        self._reached.clear()

        def run_and_list_parameters() -> list[nn.Parameter]:
            outputs.append(run())
            self._expected = [i for i, p in enumerate(self._dense) if last and p.requires_grad]
            return [self._dense[place] for place in self._expected]

        with nullcontext() if last else self._ddp.no_sync():
            self._ddp(run_and_list_parameters)
        return outputs[0]

    def finish(self) -> None:
        """Complete the exchange of gradients, after the step's last backward pass."""
        if unused := [self._dense[i] for i in self._expected if i not in self._reached]:
            _Reach.apply(*unused).backward()
        for parameter in self._sparse:
            # NCCL takes only dense tensors, so these travel over gloo.
            own = None if parameter.grad is None else parameter.grad.cpu()
            if parts := [part for part in self._world.gather(own) if part is not None]:
                parameter.grad = (sum(parts[1:], parts[0]) / self._world.size).to(parameter.device)

    def close(self) -> None:
        self._hooks.close()
        del self._ddp
        gc.collect()  # DDP's hooks go only with it

    def _note(self, place: int, *_: Any) -> None:
        self._reached.add(place)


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
    if world.size * int(squares) != int(digests) ** 2:  # the digests have a variance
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
