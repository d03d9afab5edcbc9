"""Refuses to start more processes than this machine's memory can hold."""

from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.job.memory import in_units
from launcher.runs.provenance import host_memory

#: Lower bounds on the memory of a process that has imported torch and built a small model.
_RANK_BYTES, _WORKER_BYTES = 256 * 2**20, 32 * 2**20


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
