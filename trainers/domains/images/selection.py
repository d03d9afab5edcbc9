"""Moved; this file goes once its importers follow."""

from trainers.domains.images.dataset import Selection  # noqa: F401
