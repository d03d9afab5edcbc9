"""Recognition and classification."""

import os
from collections.abc import Iterable, Iterator

from launcher.config.families.family import Family, Fit, Settings
from launcher.config.kinds import BELOW_ONE, COUNT, DEGREES, FLAG, PATH, SHARE, Key, list_of, one_of

_FIT = Fit(
    datasets=("glyphs", "synthetic", "image_folder", "image_list", "recordio"),
    models=(
        *("convnet", "mlp", "iresnet18", "iresnet34", "iresnet50", "iresnet100"),
        *("mobilefacenet", "timm"),
    ),
)
_KEYS = {
    "eval.targets": Key(
        list_of(PATH), ".bin or pairs.txt files. With none, identities are held out."
    ),
    "eval.images": Key(PATH.or_(None), "The folder of the images that a pairs.txt names."),
    "eval.flip": Key(
        FLAG.or_(None), "Add the mirror image's embedding. Null: if training mirrors."
    ),
    "dataset.samples_per_class": Key(COUNT, "Images of each identity."),
    "dataset.image_size": Key(COUNT, "Side of the square that images are resized to."),
    "dataset.channels": Key(one_of(1, 3), "1 for grey, 3 for colour."),
    "dataset.label_file": Key(PATH.or_(None), "The list of the images in dataset.path."),
    "dataset.packed": Key(FLAG, "The listed files are in PLSC's packed format (is_bin)."),
    "dataset.center_crop": Key(
        SHARE.or_(None), "Keep a middle square, this share of the shorter side. Null: stretch."
    ),
    "dataset.augment.crop": Key(SHARE, "Smallest share of the area in a random crop. 1 is off."),
    "dataset.augment.flip": Key(FLAG, "Mirror half of the images."),
    "dataset.augment.rotate": Key(DEGREES, "Largest rotation, in degrees."),
    "dataset.augment.shift": Key(BELOW_ONE, "Largest shift, as a share of the side."),
    "dataset.augment.zoom": Key(BELOW_ONE, "Largest relative change of width and of height."),
    "dataset.augment.shear": Key(DEGREES, "Largest shear, in degrees."),
    "dataset.augment.brightness": Key(BELOW_ONE, "Largest relative change of brightness."),
}


def pair_lists(targets: Iterable[str]) -> list[str]:
    """The verification targets that only name their images."""
    return [target for target in targets if not target.lower().endswith(".bin")]


def _pairs_have_images(c: Settings) -> Iterator[str]:
    lists = pair_lists(c["eval.targets"])
    if lists and not c["eval.images"]:
        yield f"eval.images: give the folder of the images that {lists[0]} names."
    elif c["eval.images"] and not c["eval.targets"]:
        yield "eval.targets: give the pairs.txt that goes with eval.images."
    elif c["eval.images"] and not lists:
        yield "eval.images: .bin files hold their own images. Set eval.images=null."


def _one_list_of_images(c: Settings) -> Iterator[str]:
    if c["dataset.label_file"] and os.path.isfile(c["dataset.path"]):
        yield "dataset.path: with dataset.label_file, give the folder that holds the images."


def _generated_data_has_a_size(c: Settings) -> Iterator[str]:
    if c.option("dataset") in ("glyphs", "synthetic") and c["dataset.num_classes"] is None:
        yield "dataset.num_classes: give the number of classes to generate."


FAMILY = Family(
    tasks={"recognition": _FIT, "classification": _FIT},
    keys=_KEYS,
    synthetic="synthetic",
    extras={"model=timm": "timm"},
    rules=(_pairs_have_images, _one_list_of_images, _generated_data_has_a_size),
)
