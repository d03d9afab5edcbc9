"""Starts one job: here, under torchrun or on Slurm."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from launcher.config.schema.conditions import refuse_unknown_metrics
from launcher.config.tree import Tree, unescape
from launcher.errors import ConfigError
from launcher.execution.mirror import with_remote_copy
from launcher.execution.process import run_here, run_in_process
from launcher.job.job import Job, Outcome
from launcher.runs.folder import Record, RunFolder, new_run_path
from launcher.runs.inputs import is_done
from launcher.runs.lock import lock_folder
from launcher.runs.provenance import host_memory
from launcher.runs.remote import remote_of
from launcher.runs.remote_copy import default_folder, prepare_run
from trainers.errors import in_units

#: Lower bounds on the memory of a process that has imported torch and built a small model.
_RANK_BYTES, _WORKER_BYTES = 256 * 2**20, 32 * 2**20


def torchrun_sizes() -> dict[str, int]:
    """Return torchrun's numbers of devices and nodes, or nothing if it didn't start us."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return {}
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes, uneven = divmod(int(os.environ["WORLD_SIZE"]), devices)
    if uneven:
        raise ConfigError("torchrun: give every node the same --nproc-per-node.")
    return {"devices": devices, "nodes": nodes}


def prepare(config: Tree, overrides: Sequence[str]) -> tuple[Job, Record | None]:
    """Return the job and the record of any run that it continues, or refuse its folder."""
    folder = RunFolder(_folder_for(config))
    earlier = folder.admit(config)
    return Job(config, folder.path, list(overrides), code=folder.code_for(config)), earlier


def _folder_for(config: Tree) -> Path:
    if config["output_dir"]:
        return Path(unescape(config["output_dir"]))
    remote = remote_of(config)
    return default_folder(remote) if remote else new_run_path(config["name"])


def launch(config: Tree, overrides: Sequence[str], from_server: bool = False) -> Outcome:
    """Run one job where its config says, and wait for it. A finished run is not run again."""
    if remote := remote_of(config):
        prepare_run(remote, _folder_for(config), config)
    job, earlier = prepare(config, overrides)
    trainer = config["trainer"]
    if earlier and is_done(RunFolder(job.directory), earlier, config):
        refuse_unknown_metrics(config["expect"], earlier["metrics"])
        outcome = replace(Outcome.of_metrics(earlier["metrics"], config), directory=job.directory)
        return with_remote_copy(job, lambda: outcome, from_server)
    if sizes := torchrun_sizes():
        for name, size in sizes.items():
            if trainer[name] != size:
                raise ConfigError(f"trainer.{name}: torchrun has started {size}. Leave this out.")
        if trainer["restarts"]:
            raise ConfigError(
                "trainer.restarts: under torchrun, set this to 0. Use --max-restarts."
            )
        if os.environ["RANK"] != "0":
            return run_here(job)
        return with_remote_copy(job, lambda: run_here(job))
    if "cluster" in config:
        from launcher.execution.slurm import run_on_slurm

        return run_on_slurm(job)
    if earlier and trainer["nodes"] == 1:
        with lock_folder(job.directory):
            pass  # to refuse a busy folder before torch is imported
    if from_server and trainer["pdb"]:
        raise ConfigError("trainer.pdb: only the launcher command opens a debugger. Leave it out.")
    require_rendezvous(config)
    check_process_count(config)
    return with_remote_copy(job, lambda: run_in_process(job, from_server), from_server)


def require_rendezvous(config: Tree) -> None:
    """Refuse a job on several nodes that has neither `trainer.rendezvous` nor a cluster."""
    trainer = config["trainer"]
    if trainer["nodes"] > 1 and not trainer["rendezvous"] and "cluster" not in config:
        raise ConfigError(
            "trainer.rendezvous: give the first node's HOST:PORT, for the nodes to meet at."
        )


def check_process_count(config: Tree, parallel: int = 1) -> None:
    """Refuse to start more processes than this machine's memory can hold."""
    trainer = config["trainer"]
    workers = 0 if trainer["workers"] == "auto" else trainer["workers"]
    counts = {
        "trainer.devices": trainer["devices"],
        "trainer.workers": workers,
        "sweep.parallel": parallel,
    }
    ranks = parallel * trainer["devices"]
    needed = ranks * (_RANK_BYTES + workers * _WORKER_BYTES)
    if "cluster" not in config and needed > host_memory():
        raise ConfigError(
            f"{max(counts, key=counts.__getitem__)}: {ranks * (1 + workers):,} processes need "
            f"{in_units(needed)} or more, and this machine has {in_units(host_memory())}. Lower it."
        )
