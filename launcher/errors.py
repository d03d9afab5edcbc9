"""The error for bad input to a command, such as a mistake in a config."""

from launcher.secrets import redact
from trainers.errors import InputError


class ConfigError(InputError):
    """Holds every problem that was found, each as one message."""

    def __init__(self, *problems: str) -> None:
        self.problems = list(dict.fromkeys(map(redact, problems)))
        super().__init__(*self.problems)

    def __str__(self) -> str:
        return "\n".join(self.problems)
