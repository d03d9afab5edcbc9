"""What runs a sweep's jobs: this machine, or a cluster."""

from collections.abc import Sequence
from typing import Protocol

from launcher.job.job import Job, Outcome

#: The outcome of a job that was stopped while it still waited.
NEVER_STARTED = Outcome("pending")


class Runner(Protocol):
    """What runs a sweep's jobs: this machine, or a cluster."""

    def submit(self, jobs: Sequence[Job]) -> None: ...

    def poll(self) -> list[tuple[Job, Outcome]]:
        """Return the jobs that have ended since the last call. This may wait briefly."""

    def stop(self, job: Job, number: int) -> None:
        """Ask a job to save and stop, with this signal. It still comes back from `poll`."""
