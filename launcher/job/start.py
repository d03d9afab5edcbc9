"""Starts a trainer anew, from another run, or from its own last checkpoint.

It also adapts the config of a resumed run to this launch, and checks that the nodes agree on it.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path

from launcher.config.built_in import schema_of
from launcher.config.hidden import comparable
from launcher.config.tree import Tree, leaves, show
from launcher.errors import ConfigError
from launcher.job.record import launch_provenance
from launcher.job.tasks import read_center_names
from launcher.runs.differences import (
    DATA_PATHS,
    INEXACT,
    Differences,
    describe,
    differences,
    global_batch,
)
from launcher.runs.folder import Record, RunFolder
from launcher.runs.inputs import STARTING_POINTS
from launcher.runs.remote import is_remote
from launcher.runs.sources import checkpoints_of, fetch_source
from trainers.checkpoint.centers import EmbedsClasses, MatchesCenters, SavedNames, start_from_means
from trainers.checkpoint.sources import Origin, fork, load_weights
from trainers.checkpoint.store import load_newest
from trainers.duration import Interval
from trainers.loop import Trainer
from trainers.protocols import offers, sharded_modules
from trainers.schema.components import Dataset
from trainers.system.gpus import device_name
from trainers.task import Task
from trainers.world import World

log = logging.getLogger(__name__)

#: The settings that may differ between the nodes of a job.
_PER_NODE_KEYS = (*DATA_PATHS, "output_dir", "name", "trainer.workers", "trainer.rendezvous")
#: The entries of a launch's provenance that can change a result's last bits.
_AFFECT_ROUNDING = ("versions.", "hardware.device", "hardware.threads", "hardware.instructions")


def start_run(trainer: Trainer, config: Tree, dry_run: bool = False) -> None:
    """Bring a trainer to the start of a new run, with any `weights` or `fork_from`.

    A `dry_run` leaves out the pass over the data that starts new class centers.
    """
    trainer.state.fingerprint  # noqa: B018 (reads the data, and so may refuse it)
    config = fetch_starting_point(config, trainer.world)
    if config["weights"]:
        origin = _origin_of_weights(config)
        origin = replace(origin, center_names=_center_names(config, trainer.task))
        new_rows = load_weights(trainer.state, origin, config["weights_skip"])
        heads = sharded_modules(trainer.task)
        if offers(trainer.task, EmbedsClasses) and not dry_run:
            for name, new in new_rows.items():
                start = partial(start_from_means, trainer.task, heads[name], new)
                trainer.evaluator.infer_all(start)
    if config["fork_from"]:
        _fork(trainer, config, Path(config["fork_from"]))
    trainer.begin()


def fetch_starting_point(config: Tree, world: World) -> Tree:
    """Return the config with a local copy in place of an fsspec URL in `weights` or `fork_from`."""
    key = next((key for key in STARTING_POINTS if is_remote(config[key])), None)
    if key is None:
        return config
    whole_state = key == "fork_from"
    try:
        # Rank 0 chooses, since a run that is still training has a new checkpoint at any time.
        _, url = world.on_main(lambda: fetch_source(config[key], whole_state))
        paths = world.together(lambda: fetch_source(url, whole_state)[0])
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from error
    return config | {key: str(paths[world.rank])}


def keep_global_batch(config: Tree, planned: int) -> Tree:
    """Return the config with the accumulation that gives these devices the run's global batch."""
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
    """Return the config with the head's `auto` settings as they were, to keep the same bits.

    `was` is the provenance of an earlier launch. On other hardware, or under another torch, they
    are chosen afresh. The run can't stay exact there, and the old choice may not fit or work.
    """
    if not was or "head" not in config:
        return config
    from trainers.partial_fc.building import with_earlier_choices

    before = was["hardware"]["device"], was["hardware"]["ranks"], was["versions"].get("torch")
    is_alike = before == (device_name(world.device), world.size, metadata.version("torch"))
    earlier = was["auto"] if is_alike else {}
    return config | {"head": with_earlier_choices(config["head"], earlier, world)}


def check_nodes_agree(config: Tree, world: World) -> None:
    """Refuse a job whose nodes were given different settings."""
    first, *others = world.gather(config)
    for other in others:
        changes = differences(first, other)
        if changes := {k: v for k, v in changes.items() if k not in _PER_NODE_KEYS}:
            raise ConfigError(f"The nodes were given different settings:\n{describe(changes)}")


def continue_run(trainer: Trainer, config: Tree, folder: RunFolder, earlier: Record) -> bool:
    """Load the run's newest checkpoint, and return whether it had one."""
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
    past = Interval(stop_after, trainer.settings.timeline).past(step, trainer.progress.tokens)
    if "trainer.stop_after" in changes and past:
        log.warning("trainer.stop_after=%s is already past, so the run won't pause.", stop_after)
    return True


def why_inexact(config: Tree, changes: Differences, was: Tree, now: Tree) -> list[str]:
    """Return a line for each reason why a resumed run won't equal an unbroken one bit for bit.

    `was` and `now` are the provenance of the earlier launch and of this one.
    """
    machine = _changed(dict(leaves(was)), dict(leaves(now)))
    inexact = {key: x for key, x in changes.items() if key in (*INEXACT, "amp")}
    inexact |= {key: x for key, x in machine.items() if key.startswith(_AFFECT_ROUNDING)}
    causes = describe(inexact).splitlines()
    if now["auto"]["trainer.device"] == "cuda" and not config["trainer"]["deterministic"]:
        causes.append("  trainer.deterministic is false, and some CUDA kernels add up in any order")
    return causes


def _changed(was: Tree, now: Tree) -> Differences:
    """Return the entries that differ, of those that both launches have recorded."""
    return {key: (was[key], now[key]) for key in was if key in now and was[key] != now[key]}


def _ways_to_split(planned: int, size: int, ranks: int) -> str:
    """Return a sentence with settings that give the planned global batch."""
    usable = max(count for count in range(1, ranks + 1) if planned % count == 0)
    share = planned // usable
    smaller = max(each for each in range(1, size + 1) if share % each == 0)
    batch = f"trainer.batch_size={smaller} trainer.accumulate={share // smaller}"
    return f"Add {batch}." if usable == ranks else f"Use {usable} device(s) in all, with {batch}."


def _fork(trainer: Trainer, config: Tree, source: Path) -> None:
    _check_last_checkpoint_is_there(RunFolder(source))
    fork(trainer.state, str(source))
    step, total = trainer.progress.step, trainer.settings.timeline.total_steps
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


def _check_last_checkpoint_is_there(run: RunFolder) -> None:
    """Refuse to fork a finished run from an earlier step, which `launcher clean` may have left."""
    record = run.read_record() if run.holds_run else {}
    saved = checkpoints_of(run.path)
    if record.get("status") == "finished" and record["step"] not in saved:
        earlier = f", or fork from {saved[max(saved)]}" if saved else ""
        raise ConfigError(
            f"fork_from: {run.path} has no checkpoint of its last step, {record['step']}. launcher "
            "clean removes that, and the optimizer's state with it. Use weights= to start a new "
            f"schedule from the run's weights{earlier}."
        )


def _origin_of_weights(config: Tree) -> Origin:
    """Return what is known of the run that `weights=` names, or in which the named file lies."""
    origin, path = Origin(config["weights"]), Path(config["weights"])
    if "://" in origin.source or not (run := _run_at(path)):
        return origin
    was, now = comparable(run.read_config()), comparable(config)
    changed = [
        key
        for key in was
        if key.partition(".")[0] in ("model", "dataset") and was[key] != now.get(key, was[key])
    ]
    shape_keys = schema_of(config, "dataset", Dataset).shape_keys
    if causes := [key for key in changed if key.startswith("model") or key in shape_keys]:
        settings = " ".join(f"{key}={show(was[key])}" for key in causes)
        advice = f"Unlike this run, that one had {settings}. Use its model and input size."
        origin = replace(origin, advice=advice)
    classes = run.read_record()["fingerprint"].get("classes", "")
    return replace(origin, same_model=not changed, classes=classes)


def _center_names(config: Tree, task: Task) -> Mapping[str, SavedNames]:
    """Return the names of the centers of the run that `weights=` names, by head."""
    run = RunFolder.around(Path(config["weights"])) if sharded_modules(task) else None
    if run is None or run.holds_program():
        return {}
    names = (run.read_metadata() or {}).get("class_names")
    # Without a list of their own, the centers are those of all classes, if they are as many.
    by_head = dict.fromkeys(sharded_modules(task), names or ()) | read_center_names(run)
    if not offers(task, MatchesCenters):
        return by_head
    fingerprint = run.read_record()["fingerprint"]
    settings = run.recorded_config()["dataset"], config["dataset"]
    return {head: task.rename_centers(x, fingerprint, settings) for head, x in by_head.items()}


def _run_at(path: Path) -> RunFolder | None:
    """Return the run in this folder, or the run that wrote this weights file, or None."""
    return RunFolder(path) if RunFolder(path).holds_run else RunFolder.of_weights(path)
