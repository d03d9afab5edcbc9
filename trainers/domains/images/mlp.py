"""Moved; this file goes once its importers follow."""

from trainers.domains.images.models import MLP  # noqa: F401
