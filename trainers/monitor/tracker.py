"""What a dashboard implements to be a `tracker` option."""

# The empty methods are optional.
# ruff: noqa: B027

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class RunInfo:
    """What `Tracker.start` is told about the run.

    Attributes:
        name: The config's `name`.
        directory: The run's folder. To continue a tracked run on a resume, keep its id here.
        first_step: 0 for a new run. After a crash, the events from this step on come again.
        settings: The config, by dotted keys. A secret appears as the name of its variable.
        objective: The name of the metric by which the run is judged.
    """

    name: str
    directory: Path
    first_step: int
    settings: Mapping[str, object]
    objective: str


class Tracker(ABC):
    """Sends a run's metrics, text and pictures to a dashboard.

    A subclass needs only `log_metrics`. Every rank builds the tracker, but only rank 0 calls it,
    so connect in `start`. A call that raises is made again later, and the run goes on. A value
    that keeps failing doesn't hold up later ones. The end of the run says what was not delivered.

    Attributes:
        is_local: Set it to True if the tracker only writes files on this machine. It is then called
            in the training process, and gets pictures of your data under `log.images=local`. Any
            other tracker is called in a forked process, so that no step waits for it.
    """

    is_local: bool = False

    def start(self, run: RunInfo) -> None:
        """Called in each launch until it succeeds, before anything is logged.

        Args:
            run: Its `name`, `directory`, `settings`, `objective` and `first_step`.
        """

    @abstractmethod
    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Log the numbers of one line of metrics.jsonl.

        Args:
            step: The number of optimizer steps so far. It may be the same in several calls.
            metrics: By name, such as "train/loss". A value may be NaN or infinite.
        """

    def log_text(self, step: int, name: str, text: str) -> None:
        """Log text, such as a sample from a language model.

        Args:
            step: The number of optimizer steps so far.
            name: The name under which it was logged.
            text: Plain text, without the run's secrets.
        """

    def log_image(self, step: int, name: str, image: "Image") -> None:
        """Log a picture. Figures arrive here too. `log.images` says which a tracker gets.

        Args:
            step: The number of optimizer steps so far.
            name: The name under which it was logged.
            image: A PIL image in RGB mode.
        """

    def log_histogram(
        self, step: int, name: str, counts: Sequence[int], edges: Sequence[float]
    ) -> None:
        """Log the distribution of a tensor's finite values.

        Args:
            step: The number of optimizer steps so far.
            name: The name under which it was logged.
            counts: The number of values in each bin.
            edges: The bins' edges, in rising order. There is one more than there are counts.
        """

    def flush(self) -> None:
        """Called for each checkpoint. What was logged until then is not logged again."""

    def close(self, status: str) -> None:
        """Called at the end of the launch. If the job is killed, a local tracker misses this.

        Args:
            status: "finished", "paused", "interrupted" or "failed".
        """
