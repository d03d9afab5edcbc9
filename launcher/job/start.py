"""Where a built trainer starts: anew, from another run, or from its own last checkpoint."""

import logging
from importlib import metadata
from pathlib import Path

from launcher.config.tree import Tree, leaves
from launcher.errors import ConfigError
from launcher.job.record import launch_provenance
from launcher.job.weights import origin_of_weights
from launcher.runs.differences import (
    DATA_PATHS,
    INEXACT,
    Differences,
    describe,
    differences,
    global_batch,
)
from launcher.runs.folder import Record, RunFolder
from trainers.checkpoint.sources import fork, load_weights
from trainers.checkpoint.store import load_newest
from trainers.duration import Interval
from trainers.errors import InputError
from trainers.gpus import device_name
from trainers.loop import Trainer
from trainers.partial_fc.backends import check_backend
from trainers.world import World

log = logging.getLogger(__name__)

_OWN_TO_A_NODE = (*DATA_PATHS, "output_dir", "name", "trainer.workers", "trainer.rendezvous")
#: Entries of a launch's provenance.
_AFFECT_ROUNDING = ("versions.", "hardware.device", "hardware.threads", "hardware.instructions")


def start_run(trainer: Trainer, config: Tree) -> None:
    trainer.state.fingerprint  # noqa: B018 (reads the data, and so may refuse it)
    if config["weights"]:
        load_weights(trainer.state, origin_of_weights(config), config["weights_skip"])
    if config["fork_from"]:
        _fork(trainer, config, Path(config["fork_from"]))
    trainer.begin()


def keep_global_batch(config: Tree, planned: int) -> Tree:
    """The config with the accumulation that gives these devices the run's global batch."""
    if global_batch(config) == planned:
        return config
    settings = config["trainer"]
    size, ranks = settings["batch_size"], settings["devices"] * settings["nodes"]
    if planned % (size * ranks):
        raise ConfigError(
            f"trainer.devices: this run's global batch is {planned}, which is no multiple of "
            f"{ranks} device(s) × trainer.batch_size={size}. {_ways_to_split(planned, size, ranks)}"
        )
    accumulate = planned // (size * ranks)
    log.info("To keep the global batch of %d, trainer.accumulate is now %d.", planned, accumulate)
    return config | {"trainer": settings | {"accumulate": accumulate}}


def keep_autos(config: Tree, was: Tree | None, world: World) -> Tree:
    """The config with the head's `auto` settings as they were, since they affect the last bits.

    `was` is the provenance of an earlier launch. On other hardware, or under another torch, they
    are chosen afresh. The run can't stay exact there, and the old choice may not fit or work.
    """
    if not was or "head" not in config:
        return config
    head = config["head"]
    kept = {
        name: was["auto"][f"head.{name}"]
        for name, value in head.items()
        if value == "auto" and f"head.{name}" in was["auto"]
    }
    before = was["hardware"]["device"], was["hardware"]["ranks"], was["versions"].get("torch")
    alike = before == (device_name(world.device), world.size, metadata.version("torch"))
    if alike and "backend" in kept:
        try:
            check_backend(str(kept["backend"]), world.device)
        except InputError:  # such as without its compiler
            del kept["backend"]
    usable = world.gather(kept if alike else {})
    return config | {"head": head | {k: v for k, v in kept.items() if all(k in x for x in usable)}}


def check_nodes_agree(config: Tree, world: World) -> None:
    first, *others = world.gather(config)
    for other in others:
        changes = differences(first, other)
        if changes := {k: v for k, v in changes.items() if k not in _OWN_TO_A_NODE}:
            raise ConfigError(f"The nodes were given different settings:\n{describe(changes)}")


def continue_run(trainer: Trainer, config: Tree, folder: RunFolder, earlier: Record) -> bool:
    """Returns whether there was a checkpoint to continue from."""
    if load_newest(trainer.store.directory, trainer.world, trainer.state.resume) is None:
        if earlier["status"] == "paused":
            raise ConfigError(
                f"{folder.path} was paused at step {earlier['step']}, but its checkpoints are "
                "gone. Restore them, or choose a new output_dir."
            )
        log.warning("The run has no checkpoint, and starts again from its beginning.")
        return False
    changes = differences(trainer.world.on_main(folder.recorded_config), config)
    was, now = earlier["provenance"], launch_provenance(trainer)
    autos = _changed(was["auto"], now["auto"])
    if autos.get("trainer.device") == ("cuda", "cpu") and config["trainer"]["device"] == "auto":
        raise ConfigError(
            "trainer.device: this run was on a GPU, and torch sees none here. "
            "To continue on the CPU, set trainer.device=cpu."
        )
    step, stop_after = trainer.progress.step, config["trainer"]["stop_after"]
    log.info("Continuing from step %d.", step)
    if causes := why_inexact(config, changes | autos, was, now):
        log.warning("The run won't equal an unbroken one bit for bit:\n%s", "\n".join(causes))
    past = Interval(stop_after, trainer.plan.timeline).past(step, trainer.progress.tokens)
    if "trainer.stop_after" in changes and past:
        log.warning("trainer.stop_after=%s is already past, so the run won't pause.", stop_after)
    return True


def why_inexact(config: Tree, changes: Differences, was: Tree, now: Tree) -> list[str]:
    """Return a line for each cause. `was` and `now` are the provenance of the two launches."""
    machine = _changed(dict(leaves(was)), dict(leaves(now)))
    inexact = {key: x for key, x in changes.items() if key in (*INEXACT, "amp")}
    inexact |= {key: x for key, x in machine.items() if key.startswith(_AFFECT_ROUNDING)}
    causes = describe(inexact).splitlines()
    if now["auto"]["trainer.device"] == "cuda" and not config["trainer"]["deterministic"]:
        causes.append("  trainer.deterministic is false, and some CUDA kernels add up in any order")
    return causes


def _changed(was: Tree, now: Tree) -> Differences:
    """What only one of the two launches has recorded is unknown, and not a change."""
    return {key: (was[key], now[key]) for key in was if key in now and was[key] != now[key]}


def _ways_to_split(planned: int, size: int, ranks: int) -> str:
    usable = max(count for count in range(1, ranks + 1) if planned % count == 0)
    share = planned // usable
    smaller = max(each for each in range(1, size + 1) if share % each == 0)
    batch = f"trainer.batch_size={smaller} trainer.accumulate={share // smaller}"
    return f"Add {batch}." if usable == ranks else f"Use {usable} device(s) in all, with {batch}."


def _fork(trainer: Trainer, config: Tree, source: Path) -> None:
    fork(trainer.state, str(source))
    step, total = trainer.progress.step, trainer.plan.timeline.total_steps
    if trainer.done:
        raise ConfigError(
            f"trainer.duration: {source} is at step {step}, and this run ends at step {total}. "
            "Lengthen it, or use weights= to start a new schedule."
        )
    log.info("Forked from step %d of %s.", step, source)
    if folder := RunFolder.around(source):
        changes = differences(folder.recorded_config(), config | {"output_dir": None})
        changes |= differences(folder.read_record()["fingerprint"], trainer.state.fingerprint)
        changes.pop("fork_from", None)
        log.info("%s", f"Changed:\n{describe(changes)}" if changes else "Nothing changed.")
