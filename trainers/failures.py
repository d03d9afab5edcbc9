"""What a run does about a step whose loss or gradients weren't finite."""

import logging
import math
import shlex
from pathlib import Path

from trainers.duration import Timeline
from trainers.errors import TrainingError
from trainers.optim.loss_scale import LossScale
from trainers.progress import Progress

log = logging.getLogger(__name__)

_MAX_FAILURES = 20


def count_failure(
    progress: Progress, loss: float, scale: LossScale | None, timeline: Timeline, run: Path
) -> None:
    """For a step that was skipped. Too many in a row end the run."""
    bad_loss = not math.isfinite(loss)
    if scale and scale.can_fall and not bad_loss:
        log.info("step %d skipped: overflow; loss scale now %g", progress.step, scale.value)
        return
    progress.failures += 1
    cause = f"the loss is {loss}" if bad_loss else "gradients are not finite"
    first = progress.step - progress.failures + 1
    replay = f"To find the cause, run: launcher replay {shlex.quote(str(run))} --step {first}"
    log.warning("step %d skipped: %s. %s", progress.step, cause, replay * (first == progress.step))
    if progress.failures >= min(_MAX_FAILURES, max(1, timeline.total_steps // 2)):
        remedy = "Lower optimizer.lr, set trainer.clip_norm, or check the data for NaN"
        if scale and bad_loss:
            remedy += "; if fp16's range is the cause, use amp=bf16 or amp.force_fp32"
        elif scale and not scale.dynamic:
            remedy = "Lower amp.init_scale, or set amp.dynamic=true"
        raise TrainingError(
            f"Stopped at step {progress.step}, after {progress.failures} non-finite step(s) "
            f"in a row: {cause}. {remedy}.\n{replay}"
        )
