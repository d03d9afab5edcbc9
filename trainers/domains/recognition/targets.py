"""Moved; this file goes once its importers follow."""

from trainers.domains.recognition.verification_sets import read_target  # noqa: F401
