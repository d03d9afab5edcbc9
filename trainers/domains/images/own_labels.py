"""Moved; this file goes once its importers follow."""

from trainers.domains.images.dataset import label_lists, label_of, listed_labels, own_labels  # noqa: F401
