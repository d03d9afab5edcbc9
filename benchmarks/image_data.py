"""What the data benchmarks share: writing RecordIO quickly, and opening data as a run does."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from launcher.config.compose import Composer
from launcher.job.tasks import build_dataset
from trainers.data.protocols import Indices
from trainers.domains.images.recordio import MAGIC
from trainers.domains.images.splits import ImageSplits


def dataset(option: str, path: Path, *overrides: str) -> ImageSplits:
    config = Composer().compose([f"dataset={option}", f"dataset.path={path}", *overrides])
    return build_dataset(config)


def headers(keys: Indices, labels: Indices, image_bytes: int | Indices) -> NDArray[np.uint32]:
    """The first eight words of each record."""
    words = np.zeros((len(keys), 8), np.uint32)
    words[:, 0], words[:, 1], words[:, 4] = MAGIC, 24 + image_bytes, keys
    words[:, 3] = labels.astype(np.float32).view(np.uint32)
    return words


def write_idx(path: Path, keys: Indices, sizes: Indices) -> None:
    offsets = np.cumsum(sizes) - sizes
    with path.open("w") as file:
        file.writelines(map("{}\t{}\n".format, keys.tolist(), offsets.tolist()))
