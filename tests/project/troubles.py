"""A job in which things go wrong, or are slow, where and when the environment says."""

import ctypes
import os
import signal
import sys
import time

import torch
from filelock import FileLock
from mine import Line, Regression
from torch import nn

from trainers import Callback


def strike(place):
    """TROUBLE="kind@place …" strikes the rank TROUBLE_RANK, each entry once in a folder."""
    if os.environ.get("RANK", "0") != os.environ.get("TROUBLE_RANK", "0"):
        return
    for number, entry in enumerate(os.environ.get("TROUBLE", "").split()):
        kind, _, where = entry.partition("@")
        if where == place and not os.path.exists(f"struck-{number}"):
            open(f"struck-{number}", "w").close()
            globals()[kind]()


def sleeps():
    time.sleep(3600)


def holds_the_gil():
    while True:  # a signal ends only one sleep
        ctypes.PyDLL(None).sleep(3600)


def spins():
    while True:
        pass


def suspends_its_rank():
    time.sleep(0.5)  # until the rank waits for this loader worker
    os.kill(os.getppid(), signal.SIGSTOP)
    sleeps()


def dies():
    os.kill(os.getpid(), signal.SIGKILL)


def exits():
    os._exit(0)


def raises():
    raise KeyError("planted")


def _for_a_while():
    end = time.monotonic() + float(os.environ["SECONDS"])
    while time.monotonic() < end:
        yield


def computes():
    for _ in _for_a_while():
        sum(range(10**5))
        time.sleep(0.001)


def prints():
    for _ in _for_a_while():
        print("still at it")
        time.sleep(0.1)


def writes():
    with open(os.devnull, "wb") as file:
        for _ in _for_a_while():
            file.write(bytes(2**16))
            time.sleep(0.05)


def dozes():
    time.sleep(float(os.environ["SECONDS"]))


def locks():
    with FileLock("shared.lock"):
        pass


def debugs():
    import pdb

    with open("commands") as commands:
        pdb.Pdb(stdin=commands, stdout=sys.stdout, nosigint=True).set_trace()


class Data(Line):
    def __getitem__(self, index):
        strike(f"sample{index}")
        return super().__getitem__(index)


class Model(nn.Linear):
    """It runs out of memory on more than FITS samples."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        strike("build")

    def forward(self, x):
        if len(x) > int(os.environ.get("FITS" if self.training else "FITS_IN_EVAL", 999)):
            torch.empty(2**60, dtype=torch.uint8)
        return nn.functional.dropout(super().forward(x), 0.1, self.training)


class Task(Regression):
    step = 0

    def forward(self, batch):
        strike(f"step{self.step + 1}")
        return super().forward(batch)

    def predict(self, batch):
        strike(f"eval{self.step}")
        return super().predict(batch)


class Steps(Callback):
    """Tells the task which step has just ended."""

    step = 0

    def on_step(self, context):
        self.step = context.task.step = context.step

    def state_dict(self):
        strike(f"save{self.step}")
        return {}

    def load_state_dict(self, state):
        pass
