"""Moved; this file goes once its importers follow."""

from trainers.domains.images.generated import Glyphs  # noqa: F401
