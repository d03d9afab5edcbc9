"""Fits torch, the model and the loader to the job's device."""

import logging
import os
import shutil

import torch

from launcher.config.tree import Tree
from launcher.job.targets import Target
from launcher.runs.provenance import cores
from trainers.optim.precision import Precision
from trainers.seeds import Purpose, derive, seed_globals

log = logging.getLogger(__name__)

_MAX_AUTO_WORKERS = 16
#: Workers pass their batches through it, and each may have three there.
_SHARED_MEMORY, _SHARED_BYTES_PER_WORKER = "/dev/shm", 2**27


def set_up(config: Tree, device: torch.device) -> Precision:
    """Apply torch's global settings, and seed the initial weights. Build the task right after."""
    _set_up_torch(config["trainer"], device)
    precision = Target.of(config, "amp").build(device=device)
    seed_globals(derive(Purpose.WEIGHTS, config["seed"])[0], device)
    return precision


def _set_up_torch(settings: Tree, device: torch.device) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores() // settings["devices"])))
    torch.backends.cudnn.benchmark = not settings["deterministic"]
    torch.autograd.set_detect_anomaly(settings["detect_anomaly"])
    if settings["tf32"] is not None:
        # After torch's newer fp32_precision is set, any library that reads these flags raises.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings["tf32"]
    if settings["deterministic"]:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if settings["memory_fraction"] and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(settings["memory_fraction"], device)


def choose_memory_format(model: torch.nn.Module, settings: Tree, device: torch.device) -> None:
    if not settings["channels_last"] or device.type != "cuda":
        return
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.to(memory_format=torch.channels_last)


def compile_model(model: torch.nn.Module) -> None:
    # Under torch 2.11, model.compile() skips a forward that is torch's own, as a Sequential's is.
    model.forward = torch.compile(model.forward)


def loader_workers(settings: Tree, device: torch.device) -> int:
    """Return the number of workers for each rank. `auto` takes the cores that ranks leave free."""
    if settings["workers"] != "auto":
        return settings["workers"]
    if device.type != "cuda":
        return 0
    # One worker pays even without a core of its own, since a rank mostly waits for its GPU.
    wanted = max(1, min(_MAX_AUTO_WORKERS, cores() // settings["devices"] - 1))
    if not os.path.isdir(_SHARED_MEMORY):
        return wanted
    shared = shutil.disk_usage(_SHARED_MEMORY).total
    room = max(1, shared // settings["devices"] // _SHARED_BYTES_PER_WORKER)
    if room < wanted:
        log.warning(
            "%s has only %d MiB, so trainer.workers=auto is %d instead of %d. "
            "In Docker, enlarge it with --shm-size or --ipc=host.",
            *(_SHARED_MEMORY, shared >> 20, room, wanted),
        )
    return min(wanted, room)
