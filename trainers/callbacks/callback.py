"""What a user subclasses to watch a run, or to change its weights between steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trainers.task import Task


@dataclass
class Context:
    """What a callback sees of the run.

    Attributes:
        task: The task, with the network as `task.model`.
        optimizer: The main optimizer. Its `register_step_pre_hook` shows each step's gradients.
        parameters: The trained parameters by their names in the task. These are fp32 even where
            `amp.level=O2` keeps the model in half precision.
        output_dir: The run's folder.
        rank: The number of this process. Callbacks run on every rank.
        total_steps: The planned length of the run.
        step: The number of steps taken so far.
        loss: The last step's loss, as a mean over all ranks.
        skipped: Whether the last step changed nothing, since its gradients weren't finite.
        metrics: The last logged value of each metric.
    """

    task: Task
    optimizer: torch.optim.Optimizer
    parameters: Mapping[str, torch.Tensor]
    output_dir: Path
    rank: int
    total_steps: int
    step: int = 0
    loss: float = float("nan")
    skipped: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    _logged: dict[str, Any] = field(default_factory=dict, init=False)
    _stop: bool = field(default=False, init=False)

    def log(self, values: Mapping[str, Any]) -> None:
        """Record values at this step. Only those of rank 0 are kept.

        Args:
            values: By name: numbers, text, PIL images, matplotlib figures, and tensors or arrays,
                which become histograms.
        """
        self._logged.update(values)

    def stop(self) -> None:
        """Finish the run at this step, with its last validation and save. Any rank may ask."""
        self._stop = True


class Callback:
    """Watches a run, logs, changes weights between steps, or asks to stop.

    Name a subclass as the `_target_` of `callbacks.NAME`, and write the methods that you need.
    They run on every rank, without gradients, and with the global random generators seeded from
    the run's seed and the step. A resume is exact if `state_dict` holds all that they remember.

    Attributes:
        replicated: Set this if the state is the same on every rank, so that it is saved once.

    Example::

        class StopWhenGood(Callback):
            def on_evaluate(self, context):
                if context.metrics["val/accuracy"] > 0.99:
                    context.stop()
    """

    replicated: bool = False

    def on_start(self, context: Context) -> None:
        """Set up. This runs in each launch, before a checkpoint's weights and state are loaded.

        Args:
            context: The run, as it stands at step 0.
        """

    def on_step(self, context: Context) -> None:
        """Act after each step, before the run logs, validates or saves.

        Args:
            context: The run.
        """

    def on_evaluate(self, context: Context) -> None:
        """Act after each validation, while the model is in eval mode and has the scored weights.

        Args:
            context: The run, with the new scores in `metrics`. A number that is logged here with
                the prefix "val/" can be the objective.
        """

    def on_end(self, context: Context) -> None:
        """Act once the run has finished, while the model has the weights that it keeps.

        Args:
            context: The run.
        """

    def scored_weights(self) -> Mapping[str, torch.Tensor]:
        """Offer other weights to score and to keep than those that are being trained.

        Returns:
            Tensors by their names in `task.state_dict()`. By default there are none.
        """
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Give what a checkpoint must hold.

        Returns:
            Tensors, arrays, numbers and text, and lists and dicts of those.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint.

        Args:
            state: What `state_dict` gave, with its tensors on the CPU.
        """
