"""What a job's process does for `replay`. It never writes to the run."""

import logging
import math
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.config.tree import Tree
from launcher.errors import ConfigError
from launcher.job.build import build_trainer
from launcher.job.hydra_job import HydraJob
from launcher.job.inputs import JobInputs
from launcher.job.job import Job, Outcome
from launcher.job.start import keep_autos, keep_global_batch, start_run
from launcher.runs.folder import RunFolder
from trainers.checkpoint.store import Checkpoint, DamagedCheckpoint, saved_steps
from trainers.duration import Timeline
from trainers.loop import Trainer
from trainers.replay import replay
from trainers.world import World

log = logging.getLogger(__name__)


def run_replay(job: Job, step: int, world: World) -> Outcome:
    """Train up to a step of the run again, and return what is found in that step."""
    folder = RunFolder(job.directory)
    record = folder.read_record()
    timeline = Timeline(**record["timeline"])
    config = keep_global_batch(job.config, timeline.global_batch)
    launches = record["launches"]
    # The launch that took the step.
    launch = next((x for x in reversed(launches) if x.get("step", 0) < step), None)
    # ${output_dir} points to a scratch folder, since the user's own code may write there.
    with tempfile.TemporaryDirectory() as scratch:
        config = keep_autos(
            HydraJob(config, Path(scratch), job.overrides).resolved(), launch, world
        )
        inputs = JobInputs(config, folder, record, world)
        trainer = build_trainer(config, world, folder.path, timeline, Path(scratch))
        inputs.check(trainer)
        _restore_state_before(trainer, config, step, launches[0].get("step"))
        log.info("Training from step %d, to reach step %d.", trainer.progress.step, step)
        found = replay(trainer, step)
    if differing := _differing_metric(trainer.progress.metrics, folder, step):
        log.warning(
            "This is not quite the run's own step, since %s differs from its log on the way there. "
            "Other devices or other starting weights would cause that.",
            differing,
        )
    return Outcome("finished", result=found)


def _differing_metric(metrics: dict[str, float], folder: RunFolder, step: int) -> str | None:
    """Return a loss or score that differs from what the run last logged before the step."""
    logged: dict[str, Any] = {}
    for event in folder.read_events():
        if event["step"] < step:
            logged |= event
    for name in (name for name in metrics if name.startswith(("train/loss", "val/"))):
        if logged.get(name) and not math.isclose(metrics[name], logged[name], rel_tol=1e-3):
            return name
    return None


def _restore_state_before(
    trainer: Trainer, config: Tree, step: int, first_step: int | None
) -> None:
    """Load the last whole checkpoint before the step, or else start from the run's beginning."""
    store, world = trainer.store, trainer.world
    for saved in world.on_main(lambda: saved_steps(store.directory)):
        with suppress(DamagedCheckpoint):
            if saved < step:
                world.together(lambda: trainer.state.resume(Checkpoint(store.path(saved))))  # noqa: B023
                return
            if stream := Checkpoint(store.path(saved)).read_state().get("stream"):
                # The stream must be split between the ranks as it was in the run.
                trainer.loader.stream.groups = stream["groups"]
    if first_step and step <= first_step:
        raise ConfigError(f"--step: this run was forked at step {first_step}.")
    start_run(trainer, config)
    if first_step not in (None, trainer.progress.step) or trainer.progress.step >= step:
        raise ConfigError(
            f"replay: this run has no checkpoint before step {step}, and {config['fork_from']} no "
            "longer stands where it was forked. Choose a later step."
        )
