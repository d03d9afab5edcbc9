"""The settings of the recognition task, and of the networks for faces."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainers.domains.images.schema import ImageTask, OwnImageModel
from trainers.errors import InputError
from trainers.schema.base import Section, option, rule, setting
from trainers.schema.components import PLOTTING, Checkpointing, TaskEval
from trainers.schema.field_types import FilePath


@option(*(f"model/iresnet{depth}" for depth in (18, 34, 50, 100)), "model/mobilefacenet")
class FaceNetwork(OwnImageModel, Checkpointing):
    pass


@option("task/recognition")
class Recognition(ImageTask):
    keeps_classes = False  # they are people, whose names don't belong in an export
    preloaded = ("trainers.domains.recognition.task", "trainers.partial_fc.building", *PLOTTING)


class Verification(TaskEval):
    example = "'eval.targets=[FILE]'"
    exported_score = "threshold"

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

    gallery: FilePath | None = setting(
        "Labelled images of known identities: a folder, a list or a .rec file. The validation "
        "images, or those given to predict, are identified against them.",
        resume="data",
        inference="predict",
        exists="either",
    )
    gallery_threshold: float | None = setting(
        "The cosine above which a probe gets the name of its nearest identity in eval.gallery. "
        "Default for predict: the val/gallery/threshold_at_fpir_1e-2 of the run's validation data.",
        ge=-1,
        le=1,
        inference="predict",
    )

    @rule
    def threshold_has_gallery(self, config: Section) -> Iterator[str]:
        if self.gallery_threshold is not None and not self.gallery:
            yield "eval.gallery_threshold: also give the known identities, as eval.gallery=PATH."

    @rule
    def pairs_have_images(self, config: Section) -> Iterator[str]:
        lists = _pair_lists(self.targets)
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

    @classmethod
    def kept_with(cls, given: Mapping[str, list[str]]) -> Collection[str]:
        if given.keys() == {"eval.images"}:  # the images have only moved
            return ("eval.targets", "dataset.val_path")
        return ("eval.images",) if _pair_lists(given.get("eval.targets", [])) else ()

    @classmethod
    def cleared_by(cls, command: str, given: Collection[str]) -> Collection[str]:
        loses_probes = "eval.targets" in given and "dataset.val_path" not in given
        if command not in ("eval", "predict") or loses_probes:
            return ("eval.gallery", "eval.gallery_threshold")
        # A threshold holds only for the gallery and the embeddings that it was measured with.
        return ("eval.gallery_threshold",) if {"eval.gallery", "eval.flip"} & {*given} else ()

    @classmethod
    def settings_for_file(cls, metadata: Mapping[str, Any], is_onnx: bool) -> dict[str, Any]:
        if metadata.get("flip") is not True:
            return {}
        if is_onnx:  # the graph adds the mirror image by itself
            return {"eval.flip": None, "dataset.augment.flip": False}
        return {"eval.flip": True}

    @classmethod
    def fit_to_onnx(cls, values: dict[str, Any], path: Path, metadata: Mapping[str, Any]) -> None:
        if metadata.get("flip") is not True:
            return
        if values.get("flip") is False:
            raise InputError(
                f"eval.flip: {path} adds the mirror image by itself. "
                "Export the run again, with eval.flip=false."
            )
        values["flip"] = None


def _pair_lists(targets: list[str]) -> list[str]:
    """Return the verification sets that name their images, and don't hold them."""
    return [x for x in targets if not x.lower().endswith(".bin") and not os.path.isdir(x)]
