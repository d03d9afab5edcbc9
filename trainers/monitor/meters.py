"""Measurements of time and memory."""

import resource
import sys
from dataclasses import dataclass

import torch


@dataclass
class Timings:
    """Time in the training steps since the last log line, without evaluation and saving."""

    steps: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    tokens: float = 0.0

    def add(self, seconds: float, data_seconds: float, tokens: float) -> None:
        """Add a step. `tokens` is its sum of `Task.count` over all ranks."""
        self.steps += 1
        self.tokens += tokens
        self.seconds += seconds
        self.data_seconds += data_seconds

    def take(self, global_batch: int, counts_tokens: bool) -> dict[str, float]:
        """Return the mean timings, and start counting again."""
        values = {
            "time/step": self.seconds / self.steps,
            "time/data": self.data_seconds / self.steps,
            "samples_per_second": global_batch * self.steps / self.seconds,
        }
        if counts_tokens:
            values["tokens_per_second"] = self.tokens / self.seconds
        self.steps, self.seconds, self.data_seconds, self.tokens = 0, 0.0, 0.0, 0.0
        return values


def peak_memory(device: torch.device) -> dict[str, float]:
    """Return this process's peak memory so far, in MiB."""
    if device.type == "cuda":
        return {
            "memory/allocated_mb": torch.cuda.max_memory_allocated(device) / 2**20,
            "memory/reserved_mb": torch.cuda.max_memory_reserved(device) / 2**20,
        }
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return {"memory/resident_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit}
