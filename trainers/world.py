"""The processes that train one model: the device of each, how they connect, and how they agree."""

import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from trainers.duration import Duration
from trainers.errors import InputError, TrainingError
from trainers.system import heartbeat
from trainers.system.gpus import sign_of_a_gpu, why_no_gpu

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process's device and rank, and its exchanges with the other ranks."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None  # None is the default group

    @classmethod
    def join(cls, device: str, size: int, timeout: str = "30min") -> "World":
        """Take a device, and meet the other ranks that the elastic launcher has started."""
        local_rank = int(os.environ["LOCAL_RANK"]) if size > 1 else 0
        chosen = choose_device(device, local_rank)
        if size == 1:
            return cls(chosen)
        wait = timedelta(seconds=float(Duration.parse(timeout).amount))
        store, rank, size = next(dist.rendezvous("env://", timeout=wait))
        # The agent's store outlives a restart, with the addresses of the ranks that are gone.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        world = cls.meet(chosen, store, rank, size, wait)
        assert dist.group.WORLD is not None
        for each in {torch.device("cpu"), chosen}:
            heartbeat.count_collectives(dist.group.WORLD._get_backend(each))
        return world

    @classmethod
    def meet(
        cls, device: torch.device, store: dist.Store, rank: int, size: int, wait: timedelta
    ) -> "World":
        """Form the default process group with the other ranks that use this store."""
        choose_gloo_interface(store, rank, size)
        # Python objects and counts travel over gloo, so that they never wait for the GPU.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=wait)
        return cls(device, dist.get_rank(), dist.get_world_size())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def for_another_thread(self) -> "World":
        """Return these ranks in a group of their own, for objects. All ranks call this together."""
        if self.size == 1:
            return self
        # Nearly the longest that torch allows. The main thread has the job's own time limit.
        group = dist.new_group(backend="gloo", timeout=timedelta(hours=500))
        assert isinstance(group, dist.ProcessGroup)
        heartbeat.count_collectives(group._get_backend(torch.device("cpu")))
        return replace(self, group=group)

    def sum(self, values: list[float]) -> list[float]:
        """Return each value's sum over the ranks."""
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, group=self.group)
        return tensor.tolist()

    def broadcast_(self, tensor: torch.Tensor) -> None:
        """Overwrite the tensor with that of rank 0."""
        if self.size > 1:
            dist.broadcast(tensor, src=0, group=self.group)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def together(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank. If it fails on one, it raises that error on all."""
        outcome: T | Exception
        try:
            outcome = action()
        except (InputError, TrainingError, OSError) as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, Exception):
                raise result
            results.append(result)
        return results

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give its result or its error to all."""
        results: list[Any] = self.together(action if self.is_main else lambda: None)
        return results[0]


def choose_device(wanted: str, local_rank: int) -> torch.device:
    """Return the device for "auto", "cpu" or "cuda", and make a GPU the current one."""
    if wanted == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        sign = sign_of_a_gpu()
        if wanted == "auto" and not sign:
            return torch.device("cpu")
        raise InputError(
            f"trainer.device={wanted}: {f'{sign}, but ' if sign else ''}torch sees no GPU: "
            f"{why_no_gpu()}, or set trainer.device=cpu."
        )
    visible = torch.cuda.device_count()
    if local_rank >= visible:
        raise InputError(
            f"trainer.devices: torch sees only {visible} GPU(s) on this node. "
            f"Use trainer.devices={visible}, or trainer.device=cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Have gloo use the interface that leads to the other nodes, unless the user has named one.

    gloo's own choice is the address of the hostname, which is often on loopback, or on a network
    that the other nodes aren't on.
    """
    address = _own_address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", address)
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if _is_loopback(address):
        # The first node may know its own name only as 127.0.1.1, so it looks towards another.
        others = map(bytes.decode, store.multi_get([f"address/{n}" for n in range(size)]))
        remote = next((other for other in others if not _is_loopback(other)), None)
        if remote:
            address = _own_address_towards(remote)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def _own_address_towards(host: str) -> str:
    """Return the address from which this machine would reach the host."""
    # Connecting a UDP socket only consults the routing table, and sends nothing.
    targets = socket.getaddrinfo(host, os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM)
    for family, kind, _, _, target in targets:
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    raise OSError(f"There is no route to {host}.")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
