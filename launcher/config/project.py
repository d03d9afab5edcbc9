"""Moved: import from launcher.config.search_path."""

from launcher.config.search_path import *  # noqa: F403
