"""Chooses the network interface over which the ranks talk."""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil
from torch.distributed import Store


def choose_gloo_interface(store: Store, rank: int, size: int) -> None:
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
