"""Moved; this file goes once its importers follow."""

from trainers.domains.images.models import ConvNet  # noqa: F401
