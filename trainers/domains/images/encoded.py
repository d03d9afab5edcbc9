"""Moved; this file goes once its importers follow."""

from trainers.domains.images.files import EncodedImages  # noqa: F401
