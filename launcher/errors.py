"""Mistakes in a config, and hints for mending them."""

import difflib
from collections.abc import Iterable

from trainers.errors import InputError


class ConfigError(InputError):
    """Holds every problem that was found, each as one message."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(dict.fromkeys(problems))

    def __str__(self) -> str:
        return "\n".join(self.problems)


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in valid}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[close[0]] if close else None


def suggest(name: str, valid: Iterable[str]) -> str:
    valid = list(valid)
    close = nearest(name, valid)
    return f"Did you mean {close}?" if close else f"Choose from: {', '.join(valid)}."


def missing_extra(feature: str, extra: str) -> ConfigError:
    return ConfigError(f'{feature} needs an extra. In the checkout, run: pip install ".[{extra}]"')
