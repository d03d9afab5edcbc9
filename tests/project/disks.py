"""A model whose job has a bad disk. DISK=kind strikes the checkpoint DISK_STEP on DISK_RANK."""

import errno
import os
import time
from pathlib import Path

from mine import Faulty

from launcher.job import build
from trainers.checkpoint import store

_write = store.write_synced


def _write_badly(path, chunks):
    step = os.environ.get("DISK_STEP", "*")
    mine = os.environ.get("RANK", "0") == os.environ.get("DISK_RANK", "0")
    match os.environ.get("DISK") if mine and path.parent.match(f".step-{step}.partial") else None:
        case "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        case "slow":
            time.sleep(0.1)
        case "stuck":
            while not Path("unstuck").exists():
                time.sleep(0.01)
    return _write(path, chunks)


def _note_processes(processes, fraction):
    Path("processes").write_text(str(processes))
    return 0


class OnBadDisk(Faulty):
    def train(self, mode=True):
        store.write_synced = _write_badly
        if os.environ.get("DISK") == "counted":
            build.spare_memory = _note_processes
        return super().train(mode)
