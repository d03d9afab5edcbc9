"""Moved: import from trainers.monitor.recorder."""

from trainers.monitor.recorder import *  # noqa: F403
