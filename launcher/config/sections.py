"""Moved: import from launcher.config.keys."""

from launcher.config.keys import *  # noqa: F403
