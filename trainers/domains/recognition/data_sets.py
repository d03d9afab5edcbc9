"""Matches a run's identities with those of an earlier run, which may have had other data sets.

An identity is called LABEL in a run on one data set, and NAME/LABEL in a run on a list of them. So
the data sets are matched first, and their labels after that. Here a data set goes by the prefix of
its identities' names, which is "NAME/" or empty.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainers.domains.images.files import EncodedImages
from trainers.domains.images.joined import JoinedImages, data_set_name
from trainers.task import CenterNames, fingerprint_of

_WHOLE, _PART = "training data", "training data in "


def data_sets_in(images: EncodedImages) -> dict[str, EncodedImages]:
    """Return the data sets whose identities are kept apart, by their prefixes."""
    parts = images.parts_kept_apart() if isinstance(images, JoinedImages) else {}
    return {f"{name}/": part for name, part in parts.items()} or {"": images}


def fingerprints_of_parts(images: EncodedImages) -> dict[str, str]:
    """Describe each of several data sets, so that a later run can tell which are unchanged."""
    return {
        _PART + prefix: fingerprint_of(x) for prefix, x in data_sets_in(images).items() if prefix
    }


def rename_identities(
    names: CenterNames,
    fingerprint: Mapping[str, str],
    settings: tuple[Mapping[str, Any], Mapping[str, Any]],
    images: EncodedImages,
) -> list[str | None]:
    """Return what `images` calls each of an earlier run's identities, or None if that is unknown.

    Args:
        names: What that run called them. It is empty if they were the numbers of all its classes.
        fingerprint: That run's fingerprint.
        settings: The config's section `dataset`, of that run and of this one.
        images: This run's training data.
    """
    before = {k.removeprefix(_PART): x for k, x in fingerprint.items() if k.startswith(_PART)}
    before = before or {"": fingerprint.get(_WHOLE, "")}
    was_alone, is_alone = map(_prefix_in_a_list, settings)
    renamed: dict[str | int, str] = {}
    for prefix, part in data_sets_in(images).items():
        content = fingerprint_of(part)
        unchanged = [old for old in before if before[old] == content]
        # A number is no name, since in other data it stands for another identity.
        namesakes = [
            old
            for old in before
            if not part.is_numbered
            and (old == prefix or (old or was_alone) == (prefix or is_alone))
        ]
        for old in (unchanged or namesakes)[:1]:
            renamed |= {old + label: prefix + label for label in part.written_classes()}
        if unchanged == [""] and part.class_names is None:
            renamed |= {number: f"{prefix}{number}" for number in range(part.num_classes)}
            names = names or range(part.num_classes)
    return [renamed.get(name) for name in names]


def _prefix_in_a_list(settings: Mapping[str, Any]) -> str | None:
    """Return the prefix that a run's only data set would have as one of several."""
    path = settings.get("label_file") or settings.get("path")
    return f"{data_set_name(Path(path))}/" if isinstance(path, str) else None
