"""Writes a head's class centers with their names, as NumPy's .npz."""

import zipfile
from pathlib import Path

import numpy as np
import torch.nn.functional as F

from trainers.checkpoint.centers import SavedCenters
from trainers.rows import read_floats
from trainers.system.atomic_write import replacing


def write_centers(path: Path, saved: SavedCenters, key: str) -> dict[str, int]:
    """Write the arrays `names` and `centers`, and return figures to report.

    The centers have unit length. They pass through memory a block at a time.
    """
    names = np.arange(saved.shape[0]) if saved.names is None else np.array(saved.names)
    header = {"descr": "<f4", "fortran_order": False, "shape": tuple(saved.shape)}
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        with archive.open("names.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array(file, names, allow_pickle=False)
        with archive.open("centers.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, header)
            for _, block in saved.blocks():
                centers = F.normalize(read_floats(block, key, slice(None)), dim=-1)
                file.write(centers.numpy().data)
    return {"centers": len(names)}
