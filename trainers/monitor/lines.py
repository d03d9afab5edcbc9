"""Moved: import from trainers.monitor.console."""

from trainers.monitor.console import *  # noqa: F403
