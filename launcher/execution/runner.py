"""What runs a sweep's jobs: this machine, or a cluster."""

from collections.abc import Sequence
from typing import Protocol

from launcher.job.job import Job, Outcome

NEVER_STARTED = Outcome("pending")


class Runner(Protocol):
    def submit(self, jobs: Sequence[Job]) -> None: ...

    def poll(self) -> list[tuple[Job, Outcome]]:
        """The jobs that have ended since the last call. Waits briefly if there are none."""

    def stop(self, job: Job, number: int) -> None:
        """Ask a job to save and stop, with this signal. It still comes back from `poll`."""
