"""Moved: import from launcher.config.schema.root."""

from launcher.config.schema.root import *  # noqa: F403
