"""A user's Hydra program. Its key `do` names what the job does."""

import enum
import functools
import json
import logging
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from helper import loss
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf

import launcher

HERE = Path(__file__).parent


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclass
class Schema:
    x: float = 0
    do: str = "curve"
    colour: Colour = Colour.RED
    token: str | None = None
    model: Any = None
    seed: Any = None
    trainer: Any = None
    sweep: Any = None
    output_dir: Any = None
    name: Any = None
    doubled: Any = None
    never_read: Any = None


ConfigStore.instance().store("schema", Schema)
OmegaConf.register_new_resolver("double", lambda x: 2 * x)


def note(file, text):
    with (HERE / file).open("a") as lines:
        lines.write(f"{text}\n")


class Noting(Callback):
    def on_multirun_start(self, config, **_):
        note("events", "multirun_start")

    def on_job_start(self, config, **_):
        note("events", f"job_start {config.x}")

    def on_job_end(self, config, job_return, **_):
        note("events", f"job_end {job_return.return_value}")

    def on_multirun_end(self, config, **_):
        note("events", "multirun_end")


def curve(cfg):
    for step in range(1, 4):
        launcher.log(step, {"val/loss": loss(cfg.x) + 3 - step})
        while step == 2 and (HERE / f"hold-{cfg.x}").exists():
            (HERE / "held").touch()
            time.sleep(0.01)
    return loss(cfg.x)


def graceful(cfg):
    """Returns when it is told to stop, as many programs do, and leaves a process behind."""
    note("children", subprocess.Popen(["sleep", "100"]).pid)
    signal.signal(signal.SIGTERM, lambda *_: (HERE / f"hold-{cfg.x}").unlink())
    return curve(cfg)


def falls_behind(cfg):
    """The sixth trial has no score. The seventh is poor, and waits to be pruned."""
    number = HydraConfig.get().job.num
    is_late = number > 5
    for step in range(1, 4) if number != 5 else ():
        launcher.log(step, {"val/loss": 100 if is_late else cfg.x})
        time.sleep(60 * is_late)


def look(cfg):
    logging.getLogger("mine").info("The token is %s", cfg.token)
    print("Printed:", cfg.token)
    seen = {
        "is_blue": cfg.colour is Colour.BLUE,
        "schema": OmegaConf.get_type(cfg) is Schema,
        "token_length": len(cfg.token or ""),
        "cwd": os.getcwd(),
        "original_cwd": hydra.utils.get_original_cwd(),
        "number": HydraConfig.get().job.num,
        "variable": os.environ.get("MINE"),
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "torch": "torch" in sys.modules,
        **{key: cfg[key] for key in ("doubled", "output_dir", "name", "seed", "sweep")},
    }
    global never_closed
    never_closed = open(Path(cfg.output_dir).parent / "seen.json", "w")  # noqa: SIM115
    json.dump(seen, never_closed)


def numpy_number(cfg):
    import numpy as np

    return np.float32(2.5)


ACTIONS = {
    **{each.__name__: each for each in (curve, graceful, falls_behind, look, numpy_number)},
    "none": lambda _: None,
    "nan": lambda _: float("nan"),
    "pair": lambda _: (1.5, 7),
    "mapping": lambda cfg: {"val": {"loss": cfg.x, "accuracy": 1 / (1 + cfg.x)}, "text": "a"},
    "raises": lambda _: 1 / 0,
    "exit0": lambda _: sys.exit(0),
    "exit3": lambda _: sys.exit(3),
    "segfault": lambda _: os.kill(os.getpid(), signal.SIGSEGV),
}


def noted(function):
    @functools.wraps(function)
    def call(cfg):
        note("calls", cfg.x)
        return function(cfg)

    return call


@hydra.main("conf", "config", version_base="1.3")
@noted
def main(cfg):
    return ACTIONS[cfg.do](cfg)


if __name__ == "__main__":
    main()
    note("events", "after main")
