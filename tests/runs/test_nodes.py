"""Several nodes, as commands on this machine that meet on loopback."""

import signal
import socket

import pytest

from tests.command import TINY, Run, wait_until
from tests.composing import COMPOSER
from tests.runs.test_ranks import ENDLESS, free_address

FAULTY = ("-cd", "conf", "model=faulty", "tracker=none")
TELLS_ITS_INTERFACE = """
import os
from trainers.domains.images.models import ConvNet

class Model(ConvNet):
    def forward(self, images):
        print("interface:", os.environ.get("GLOO_SOCKET_IFNAME"), flush=True)
        return super().forward(images)
"""


def start_nodes(launcher, *overrides, **environment):
    """The first node, and then the second."""
    address = free_address()
    command = (*overrides, "trainer.nodes=2", f"trainer.rendezvous={address}")
    first = launcher.start(*command, **environment)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0

    wait_until(lambda: is_listening() or not first.running)
    return first, launcher.start(*command, **environment)


def test_the_first_node_knows_an_alias_and_gloo_takes_the_interface_towards_it(launcher):
    (launcher.cwd / "tells.py").write_text(TELLS_ITS_INTERFACE)
    # Like an alias in DNS, 127.2 resolves to an address of ours that isn't the hostname's.
    alias = free_address().replace("127.0.0.1", "127.2")
    command = (*TINY, *FAULTY, "model._target_=tells.Model", "trainer.nodes=2")
    nodes = [launcher.start(*command, f"trainer.rendezvous={alias}") for _ in range(2)]
    for result in (node.wait(50) for node in nodes):
        assert result.code == 0, result.err
        assert "interface: lo" in result.out


@pytest.mark.parametrize(
    ("fault", "rank", "cause"),
    [
        ("raise", "1", "Rank 1: KeyError: 'planted'"),
        ("SIGKILL", "1", "Rank 1 was killed by SIGKILL"),
        ("raise", "0", "Rank 0: KeyError: 'planted'"),
    ],
)
def test_every_node_reports_the_error_of_the_one_that_failed(launcher, fault, rank, cause):
    nodes = start_nodes(launcher, *ENDLESS, *FAULTY, FAULT=fault, FAULT_RANK=rank)
    cause = f"{socket.gethostname()}: {cause}"
    for result in (node.wait() for node in nodes):
        assert (result.code, f"error: {cause}" in result.err) == (1, True), result.err
        assert "Connection" not in result.err
    assert Run(launcher.cwd / "run").record["error"].startswith(cause)


def test_the_loss_of_the_first_node_ends_one_that_is_stuck(launcher):
    first, second = start_nodes(launcher, *ENDLESS, *FAULTY, FAULT="hang", FAULT_RANK="1")
    wait_until(lambda: Run(launcher.cwd / "run").step >= 2)
    first.signal(signal.SIGKILL)
    result = second.wait(20)
    assert (result.code, "The first node, at 127.0.0.1" in result.err) == (1, True), result.err


def test_a_node_waits_for_the_first_as_long_as_the_timeout(launcher):
    with socket.socket() as taken:  # so that the node can't be the first itself
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        nodes = ("trainer.nodes=2", f"trainer.rendezvous={address}", "trainer.timeout=1s")
        result = launcher(*TINY, *nodes, code=1, timeout=20)
    assert f"trainer.timeout: waited 1s for the first node at {address}" in result.err


def test_the_first_node_waits_for_the_others_as_long_as_the_timeout(launcher):
    nodes = ("trainer.nodes=2", f"trainer.rendezvous={free_address()}", "trainer.timeout=1s")
    result = launcher(*TINY, *nodes, code=1, timeout=20)
    assert "trainer.timeout: waited 1s for the other nodes" in result.err


@pytest.mark.parametrize("value", ["0.5s", "9999h", "60"])
def test_a_timeout_that_torch_cannot_count_is_refused(value):
    with pytest.raises(ValueError, match=r"trainer\.timeout: expected a time"):
        COMPOSER.compose([f"trainer.timeout={value}"])
