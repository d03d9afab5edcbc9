"""The rendezvous, at which a job's nodes meet, and share their progress and any failure."""

import errno
import json
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from torch.distributed import DistError, TCPStore
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from launcher.errors import ConfigError
from launcher.execution.watchdog import NodeState
from launcher.job.job import Outcome
from trainers.duration import Duration
from trainers.errors import TrainingError

_SECONDS_BEFORE_NOTICE = 10
_SECONDS_TO_CONNECT = 60
_SECONDS_TO_LEAVE = 10
#: For a restart, a node only has to kill its ranks. One that takes longer is taken for lost.
_SECONDS_TO_COME_BACK = 60


class Rendezvous:
    """Waits for all nodes. The first one serves the store, which torch's agents then share.

    Without a `rank`, the first node is the one that has the endpoint's address and gets its port,
    and the others are numbered as they arrive.
    """

    def __init__(self, endpoint: str, nodes: int, rank: int | None, timeout: str) -> None:
        self._endpoint, self._nodes, self._timeout = endpoint, nodes, timeout
        self._seconds = float(Duration.parse(timeout).amount)
        try:
            host, port = parse_rendezvous_endpoint(endpoint, 0)
        except ValueError as error:
            raise ConfigError(f"trainer.rendezvous: expected HOST:PORT, got {endpoint}.") from error
        self.host, self.port = host, port
        self._attempt = 0
        listener = None
        if rank == 0 or (rank is None and _is_this_machine(host)):
            listener = _listen(host, port, may_be_taken=rank is None)
        if not listener:
            self._wait_for("the first node", lambda: _accepts_connections(host, port))
        try:
            self._store = TCPStore(
                host,
                port,
                is_master=bool(listener),
                timeout=timedelta(seconds=min(self._seconds, _SECONDS_TO_CONNECT)),
                multi_tenant=True,
                master_listen_fd=listener.detach() if listener else None,
            )
        except RuntimeError as error:
            raise ConfigError(
                f"trainer.rendezvous: what listens at {endpoint} doesn't answer as a node. "
                "Choose another port."
            ) from error
        self._store.set_timeout(timedelta(seconds=self._seconds))
        try:
            arrival = 0 if listener else self._store.add("arrived", 1)
            if arrival >= nodes:
                raise ConfigError(
                    f"trainer.rendezvous: {nodes} nodes have already come to {endpoint}. "
                    "Give each job its own port, and every node the same trainer.nodes."
                )
            self.rank = arrival if rank is None else rank
            self._store.set(f"state/{self.rank}", json.dumps(NodeState()))
            self._wait_for("the other nodes", lambda: self._store.add("arrived", 0) >= nodes - 1)
        except DistError as error:
            raise TrainingError(self._first_node_gone()) from error

    def first_node_has_started(self) -> bool:
        """Return whether the first node's ranks have started. Call this once this node's have."""
        with suppress(DistError):
            if self.rank == 0:
                self._store.set(self._key("started"), "")
            return self._store.check([self._key("started")])
        return False

    def exchange(self, own: NodeState) -> list[NodeState]:
        """Share what this node's watchdog sees, and return the latest state of each node."""
        try:
            self._store.set(f"state/{self.rank}", json.dumps(own))
            states = self._store.multi_get([f"state/{node}" for node in range(self._nodes)])
        except DistError:  # `failure` reports this
            return [own] * self._nodes
        return [NodeState(*json.loads(state)) for state in states]

    def failure(self) -> Outcome | None:
        """Return the failure that has ended the job on any node, if there is one."""
        try:
            if not self._store.check([self._key("failure")]):
                return None
            *fields, directory, kind = json.loads(self._store.get(self._key("failure")))
            return replace(Outcome(*fields), directory=directory and Path(directory), failure=kind)
        except DistError:
            return Outcome("failed", 1, self._first_node_gone())

    def share(self, own: Outcome, delay: float) -> Outcome:
        """Share this node's failure after a delay, and return the first that any node shared."""
        if not _wait_until(delay, self.failure):
            error = own.error and f"{socket.gethostname()}: {own.error}"
            fields = [own.status, own.exit_code, error, own.traceback, own.directory, own.failure]
            try:
                self._store.compare_set(self._key("failure"), "", json.dumps(fields, default=str))
            except DistError:
                return own
        return self.failure() or own

    def refuse_restarts(self) -> None:
        with suppress(DistError):
            self._store.set("no restart", "")

    def meet_again(self, agrees: bool) -> bool:
        """Return whether all nodes have come back after a failure, and agree to a restart."""
        if not agrees:
            self.refuse_restarts()
            return False
        self._attempt += 1
        store, back = self._store, self._key("back")
        with suppress(DistError):
            store.add(back, 1)
            if not _wait_until(
                _SECONDS_TO_COME_BACK,
                lambda: store.check(["no restart"]) or store.add(back, 0) >= self._nodes,
            ):
                print("A node is lost, so the job can't restart.", file=sys.stderr)
                self.refuse_restarts()
            return not store.check(["no restart"])
        return False

    def leave(self) -> None:
        """Leave the rendezvous. The first node serves the store, and so waits for the others."""
        with suppress(DistError):
            self._store.add("left", 1)
            if self.rank == 0:
                _wait_until(_SECONDS_TO_LEAVE, lambda: self._store.add("left", 0) >= self._nodes)

    def _key(self, name: str) -> str:
        """Return a key that holds only until the next restart."""
        return f"{name}/{self._attempt}"

    def _wait_for(self, whom: str, is_there: Callable[[], bool]) -> None:
        if _wait_until(min(self._seconds, _SECONDS_BEFORE_NOTICE), is_there):
            return
        print(f"Waiting up to {self._timeout} for {whom} at {self._endpoint}.", file=sys.stderr)
        if not _wait_until(self._seconds - _SECONDS_BEFORE_NOTICE, is_there):
            raise TrainingError(
                f"trainer.timeout: waited {self._timeout} for {whom} at {self._endpoint}. "
                f"Check that all {self._nodes} nodes have started and can reach that address, "
                "or raise trainer.timeout."
            )

    def _first_node_gone(self) -> str:
        return f"The first node, at {self._endpoint}, is gone. See its output for the cause."


def loopback_store() -> TCPStore:
    """Return a store on a free port, for a job on one node. Keep it while the agent runs."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _wait_until(seconds: float, condition: Callable[[], object]) -> bool:
    """Wait up to this long for the condition, and return whether it came true."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.1)
    return True


def _is_this_machine(host: str) -> bool:
    """Return whether the host is this machine.

    torch's own test misses aliases, and the addresses of further network interfaces.
    """
    with suppress(socket.gaierror):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return False


def _listen(host: str, port: int, may_be_taken: bool) -> socket.socket | None:
    """Listen on the port. A name means every interface, as nodes may resolve it differently."""
    try:
        numeric = "127.0.0.1" if host == "localhost" else host
        family, *_, address = socket.getaddrinfo(numeric, port, flags=socket.AI_NUMERICHOST)[0]
        both = False
    except socket.gaierror:
        both = socket.has_dualstack_ipv6()
        family, address = socket.AF_INET6 if both else socket.AF_INET, ("", port)
    try:
        return socket.create_server(address, family=family, dualstack_ipv6=both)
    except OSError as error:
        if may_be_taken and error.errno == errno.EADDRINUSE:  # by another node on this machine
            return None
        raise ConfigError(
            f"trainer.rendezvous: can't listen on port {port} of {host}: {error.strerror}."
        ) from error


def _accepts_connections(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=5):
        return True
    return False
