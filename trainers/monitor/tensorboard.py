"""The TensorBoard tracker."""

from collections.abc import Mapping

import numpy as np
from PIL.Image import Image
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from trainers.monitor.tracker import RunInfo


class TensorBoard:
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

    def log(self, step: int, values: Mapping[str, float | Image]) -> None:
        for name, value in values.items():
            if isinstance(value, Image):
                pixels = np.array(value.convert("RGB"))
                self._writer.add_image(name, pixels, step, dataformats="HWC")
            else:
                self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
