"""Where a built trainer starts: anew, from another run, or from its own last checkpoint."""

import logging
from pathlib import Path

from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.runs.differences import INEXACT, describe, differences
from launcher.runs.folder import Record, RunFolder
from trainers.checkpoint.sources import fork, load_weights
from trainers.checkpoint.store import load_newest
from trainers.loop import Trainer

log = logging.getLogger(__name__)


def start_run(trainer: Trainer, config: Tree) -> None:
    trainer.state.fingerprint  # noqa: B018 (reads the data, and so may refuse it)
    if config["weights"]:
        load_weights(trainer.state, config["weights"])
    if config["fork_from"]:
        _fork(trainer, config, Path(config["fork_from"]))
    trainer.score_baseline()


def continue_run(trainer: Trainer, config: Tree, folder: RunFolder, earlier: Record) -> bool:
    """Returns whether there was a checkpoint to continue from."""
    if changes := differences(earlier["fingerprint"], trainer.state.fingerprint):
        raise folder.refusal("its data has changed", changes)
    if load_newest(trainer.store.directory, trainer.world, trainer.state.resume) is None:
        return False
    log.info("Continuing from step %d.", trainer.progress.step)
    changes = differences(trainer.world.on_main(folder.read_config), config)
    if inexact := {key: change for key, change in changes.items() if key in INEXACT}:
        log.warning("The run won't equal an unbroken one bit for bit:\n%s", describe(inexact))
    planned, actual = trainer.plan.timeline.global_batch, trainer.loader.global_batch
    if planned != actual:
        log.warning(
            "The global batch was %d and is now %d. The schedule keeps its steps, but the data "
            "order changes. To avoid that, adjust trainer.batch_size or trainer.accumulate.",
            planned,
            actual,
        )
    return True


def _fork(trainer: Trainer, config: Tree, source: Path) -> None:
    fork(trainer.state, str(source))
    step, total = trainer.progress.step, trainer.plan.timeline.total_steps
    if step >= total:
        raise ConfigError(
            f"trainer.duration: {source} is at step {step}, and this run ends at step {total}. "
            "Lengthen it, or use weights= to start a new schedule."
        )
    log.info("Forked from step %d of %s.", step, source)
    for folder in map(RunFolder, (source, *source.parents[:2])):
        if folder.holds_run:
            changes = differences(folder.read_config(), config | {"output_dir": None})
            changes |= differences(folder.read_record()["fingerprint"], trainer.state.fingerprint)
            changes.pop("fork_from", None)
            log.info("%s", f"Changed:\n{describe(changes)}" if changes else "Nothing changed.")
            return
