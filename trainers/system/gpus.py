"""What the system says of its GPUs, and why torch can't use one that it was meant to have."""

import os
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_SET_BY_SLURM = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")


def sign_of_a_gpu() -> str | None:
    """Return evidence that a GPU is present or reserved, found without torch, or else None."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        # An empty or invalid first entry hides all GPUs, which is a way to ask for the CPU.
        named = listed.strip()[:1].isdecimal() or listed.startswith(("GPU-", "MIG-"))
        return f"CUDA_VISIBLE_DEVICES={listed} reserves a GPU" if named else None
    for variable in _SET_BY_SLURM:
        if value := os.environ.get(variable):
            return f"{variable}={value} reserves a GPU"
    if "SLURM_JOB_ID" in os.environ:
        return None  # the node's GPUs are other jobs'
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10)
        if listing.stdout.startswith("GPU "):
            return f"nvidia-smi lists {listing.stdout.splitlines()[0].partition(' (UUID')[0]}"
    for device in Path("/dev").glob("nvidia[0-9]*"):
        with suppress(OSError):  # a container may see the file, and be denied the device
            os.close(os.open(device, os.O_RDONLY))
            return f"this machine has the GPU {device}"
    return None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@cache
def driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        return subprocess.check_output(query, text=True, timeout=30).split()[0]
    return "unknown"


def why_no_gpu() -> str:
    """Return why `torch.cuda.is_available()` is false, and the fix."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA. Install a build that has it"
    try:
        torch.cuda.init()
        cause = "it finds none"
    except (RuntimeError, AssertionError) as error:
        cause = " ".join(str(error).split()).split(". ")[0].rstrip(".")
    return f"{cause}. Check the driver, which must support CUDA {torch.version.cuda}"
