"""`hydra/sweeper=launcher`, which runs the sweep of any Hydra program with launcher's scheduler.

Hydra imports this module at every start of every program, so it imports launcher only in `sweep`.
"""

import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

_DEFAULTS: dict[str, Any] = {
    "_target_": "hydra_plugins.launcher_sweeper.LauncherSweeper",
    "params": None,
    "parallel": None,
    "gpus": 1,
    "paired": [],
    "trials": None,
    "seed": 0,
    "objective": None,
    "mode": None,
    "expect": [],
    "code": None,
    "cluster": None,
}
# The node is open, so that hydra.sweeper.cluster.time=1h needs no +. The sweep checks all keys.
ConfigStore.instance().store(
    "launcher",
    OmegaConf.create(_DEFAULTS, flags={"struct": False}),
    group="hydra/sweeper",
    provider="launcher",
)


class LauncherSweeper(Sweeper):
    def __init__(self, **_settings: Any) -> None:
        """Accept any settings, since the sweep reads and checks them in the config."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context, self._function, self._config = hydra_context, task_function, config

    def sweep(self, arguments: list[str]) -> None:
        # A job runs the program again, up to here, and then calls its function once.
        if job := getattr(sys.modules.get("launcher.job.program"), "waiting_job", None):
            job.call(self._context, self._function)

        path, modules = sys.path[:], dict(sys.modules)
        set_aside = _prefer_our_packages()
        try:
            from launcher.sweeps.program import sweep_program

            exit_code = sweep_program(
                self._context, self._function, self._config, arguments, path, modules
            )
        finally:
            sys.path[:] = path
            sys.modules.update(set_aside)
        if exit_code:
            sys.exit(exit_code)


def _prefer_our_packages() -> dict[str, Any]:
    """Keep a program's own `trainers` or `launcher` from hiding ours, and return its modules."""
    root = Path(__file__).parent.parent
    hidden = [
        name
        for name in ("launcher", "trainers")
        if (spec := PathFinder.find_spec(name)) and spec.origin
        if Path(spec.origin).resolve() != (root / name / "__init__.py").resolve()
    ]
    if hidden:
        sys.path.insert(0, str(root))
    theirs = [name for name in sys.modules if name.partition(".")[0] in hidden]
    return {name: sys.modules.pop(name) for name in theirs}
