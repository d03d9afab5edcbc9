"""The `eval` section."""

import os
from collections.abc import Iterator

from trainers.schema.base import Section, rule, setting
from trainers.schema.field_types import FilePath, Interval


class Eval(Section):
    every: Interval | None = setting(
        "How often to validate, besides at the start and the end. null turns validation off."
    )
    max_samples: int | None = setting(
        "Score only about this many samples of each validation and test set during training, for "
        "a quick check. launcher eval always scores all.",
        ge=8,
    )
    targets: list[FilePath] = setting(
        "Verification sets: .bin files, pairs.txt files, or IJB-B and IJB-C folders. "
        "With none, identities are held out.",
        resume="data",
        inference="eval",
        exists="either",
    )
    images: FilePath | None = setting(
        "Folder of the images that a pairs.txt names.",
        resume="data",
        inference="eval",
        exists="folder",
    )
    flip: bool | None = setting(
        "Add the mirror image's embedding. Default: if training mirrors images, and on IJB.",
        inference="export",
    )

    @rule
    def pairs_have_images(self, config: Section) -> Iterator[str]:
        lists = pair_lists(self.targets)
        # A target that has gone may have been a folder, and export must work without it.
        files = [x for x in lists if os.path.isfile(x) or x.lower().endswith((".txt", ".csv"))]
        if files and not self.images:
            yield f"eval.images: give the folder of the images that {files[0]} names."
        elif self.images and not self.targets:
            yield "eval.targets: give the pairs.txt that goes with eval.images."
        elif self.images and not lists:
            yield (
                "eval.images: .bin files and IJB folders hold their own images. "
                "Set eval.images=null."
            )


def pair_lists(targets: list[str]) -> list[str]:
    """The verification targets that only name their images."""
    return [x for x in targets if not x.lower().endswith(".bin") and not os.path.isdir(x)]
