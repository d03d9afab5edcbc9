"""The TensorBoard tracker."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from trainers.monitor.tracker import RunInfo, Tracker

if TYPE_CHECKING:
    from PIL.Image import Image


class TensorBoard(Tracker):
    is_local = True

    def __init__(self) -> None:
        """Take no settings. `inspect.signature` is slow on a class without a constructor."""

    def start(self, run: RunInfo) -> None:
        self._writer = SummaryWriter(str(run.directory / "tensorboard"), purge_step=run.first_step)
        if run.first_step == 0:
            settings = {
                key: value if isinstance(value, bool | int | float) else str(value)
                for key, value in run.settings.items()
            }
            # add_hparams would put them in a run of their own, apart from the curves.
            for summary in hparams(settings, dict.fromkeys([run.objective, "train/loss"])):
                self._writer._get_file_writer().add_summary(summary)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def log_text(self, step: int, name: str, text: str) -> None:
        # TensorBoard reads Markdown, in which only a code block stays as it is.
        self._writer.add_text(name, textwrap.indent(text, "    "), step)

    def log_image(self, step: int, name: str, image: "Image") -> None:
        self._writer.add_image(name, np.array(image), step, dataformats="HWC")

    def log_histogram(
        self, step: int, name: str, counts: Sequence[int], edges: Sequence[float]
    ) -> None:
        middles = np.add(edges[:-1], edges[1:]) / 2
        moments = (float(np.dot(counts, middles**power)) for power in range(3))
        self._writer.add_histogram_raw(
            name,
            edges[0],
            edges[-1],
            *moments,
            edges[1:],
            counts,
            step,  # type: ignore[call-arg]
        )

    def flush(self) -> None:
        self._writer.flush()

    def close(self, status: str) -> None:
        self._writer.close()
