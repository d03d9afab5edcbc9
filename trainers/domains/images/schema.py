"""The settings of image classification, and of the data sets and models for images."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from trainers.schema.base import Section, option, rule, setting
from trainers.schema.components import (
    PLOTTING,
    Balances,
    Dataset,
    Dropout,
    Files,
    Generated,
    HoldsOut,
    Layers,
    Model,
    NamesClasses,
    Pretrained,
    SkipsDamage,
    SmoothsLabels,
    Task,
)
from trainers.schema.field_types import FilePath, Instance


class Augment(Section):
    training_only = True
    flip: bool = setting("Mirror half of the training images.")
    rotate: float = setting("Largest random rotation, in degrees.", ge=0, le=180)
    shift: float = setting("Largest random shift, as a share of the side.", ge=0, lt=1)
    zoom: float = setting("Largest relative change of the width and of the height.", ge=0, lt=1)
    shear: float = setting("Largest random shear, in degrees.", ge=0, le=180)
    brightness: float = setting("Largest relative change of the brightness.", ge=0, lt=1)


class AugmentAndCrop(Augment):
    crop: float = setting("Smallest share of the area that a random crop keeps.", gt=0, le=1)


class Images(Dataset):
    shape_keys = ("dataset.image_size", "dataset.channels")
    image_size: int | tuple[int, int] = setting(
        "The size that images are resized to: a square's side, or [height,width].", ge=1
    )
    transform: Instance | None = setting(
        "A _target_ that changes each training image, such as a torchvision Compose. It takes a "
        "PIL image. Its result is resized and scaled as validation images are.",
        training_only=True,
    )


class Colors(Images):
    channels: Literal[1, 3] = setting("Use 1 for grayscale images and 3 for color.")

    @classmethod
    def settings_for_file(cls, metadata: Mapping[str, Any], is_onnx: bool) -> dict[str, Any]:
        preprocessing = metadata.get("preprocessing")
        if not isinstance(preprocessing, dict) or "colours" not in preprocessing:
            return {}
        return {"dataset.channels": 3 if preprocessing["colours"] == "RGB" else 1}


class GeneratedImages(Images):
    num_classes: int = setting("Number of classes to generate.", ge=2)


@option("dataset/glyphs")
class Glyphs(GeneratedImages, HoldsOut):
    samples_per_class: int = setting("Number of images of each identity.", ge=1)
    augment: Augment


@option("dataset/synthetic")
class Synthetic(GeneratedImages, Colors, Generated):
    pass


@option("dataset/recordio")
class ImageFiles(Balances, Colors, HoldsOut, SkipsDamage, Files):
    path: FilePath | list[FilePath] = setting(  # type: ignore[assignment]
        "The training data, or a list of several data sets.",
        resume="data",
        inference="eval",
        exists="either",
    )
    num_classes: int | None = setting(
        "Refuse the data unless it has this many classes. It also confirms that a folder's "
        "subfolders are classes.",
        ge=2,
    )
    center_crop: float | None = setting(
        "Keep this share of the largest central part that has the shape of dataset.image_size. "
        "Default: stretch the image.",
        gt=0,
        le=1,
    )
    pixel_range: tuple[float, float] | None = setting(
        "The values of black and white in 16-bit, 32-bit and float images, such as [0,4095] for "
        "12-bit data. Default: [0,65535], and [0,1] for floats.",
        inference="export",
        null_means=[0, 65535],  # a run that stopped at a dim image is resumed with this
    )
    align: bool | None = setting(
        "Align or crop the images of a list by its columns of landmarks or of a box. Default: "
        "true, except in a run from before such columns were read.",
        inference="predict",
    )
    augment: AugmentAndCrop

    @rule
    def black_is_below_white(self, config: Section) -> Iterator[str]:
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            yield "dataset.pixel_range: give the lower value first, as in [0,4095]."


@option("dataset/image_folder")
class ImageFolder(NamesClasses, ImageFiles):
    extensions: list[str] | None = setting(
        "Read only files with these suffixes, such as [jpg,jpeg]. Default: all images.",
        inference="predict",
    )


@option("dataset/image_list")
class ImageList(NamesClasses, ImageFiles):
    val_needs_path = True  # the paths in a list may start from the training folder
    label_file: FilePath | None = setting(
        "The list of the images in dataset.path.", resume="data", inference="eval", exists="file"
    )
    packed: bool = setting("The listed files are in PLSC's packed format (is_bin).")

    @rule
    def one_list(self, config: Section) -> Iterator[str]:
        if self.label_file and isinstance(self.path, list):
            yield "dataset.label_file: with several data sets, give each list in dataset.path."
        elif self.label_file and os.path.isfile(str(self.path)):
            yield "dataset.path: with dataset.label_file, give the folder that holds the images."


class ImageModel(Model):
    pass


class OwnImageModel(ImageModel, Dropout):
    embedding_size: int = setting("Length of an embedding.", ge=1)


@option("model/convnet", "model/mlp")
class SmallNetwork(OwnImageModel, Layers):
    pass


@option("model/timm")
class Timm(ImageModel, Pretrained):
    extra = "timm"
    exported_names = ("name",)
    embedding_size: int | None = setting(
        "Length of an embedding. Default: that of the model's own features.", ge=1
    )
    pretrained: bool = setting(
        "Download timm's weights for this name, and start from them.", training_only=True
    )
    stage: int | None = setting(
        "End the model at this feature map, as timm's out_indices numbers them, and average it. "
        "Default: use the whole model.",
        ge=0,
    )

    @classmethod
    def settings_for_file(cls, metadata: Mapping[str, Any], is_onnx: bool) -> dict[str, Any]:
        return {"model.pretrained": False}  # the file replaces those weights


class ImageTask(Task):
    datasets = (Images,)
    models = (ImageModel,)
    default_reader = "image_folder"
    has_audit = True
    onnx_model = "trainers.domains.images.onnx_model.OnnxModel"
    onnx_settings = ("mean", "std", "bgr")

    @classmethod
    def readers_for(cls, path: Path) -> list[str]:
        if path.suffix in (".rec", ".idx"):
            return ["recordio"]
        if path.is_file():
            return ["image_list"]
        readers = []
        if any(path.glob("[!.]*.rec")):
            readers.append("recordio")
        if any(path.glob("*_list.txt")) or (path / "label.txt").is_file():
            readers.append("image_list")
        if not readers or any(entry.is_dir() for entry in path.glob("[!.]*")):
            readers.append("image_folder")
        return readers


@option("task/classification")
class Classification(ImageTask, SmoothsLabels):
    generated_duration = "2400steps"  # what AdamW needs at its default rate
    preloaded = ("trainers.domains.images.classification", *PLOTTING)
