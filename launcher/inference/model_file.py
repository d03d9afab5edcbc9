"""What an export records of its run's config, and what a model's file so says about itself."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from launcher.config.built_in import built_in_option
from launcher.config.schema import OPTIONS, SETTINGS
from launcher.config.tree import Tree, has, leaves
from launcher.errors import ConfigError
from launcher.runs.folder import RunFolder
from trainers.export.metadata import read_metadata

#: The groups that make up a trained model.
PARTS = ("task", "dataset", "model")
IMAGE_TASKS = ("recognition", "classification")
#: The entry of an export's metadata that holds its `Recipe`.
RECIPE = "launcher"

_Value = bool | int | float | str | None


class Recipe(msgspec.Struct):
    """Holds no `_target_` and no path, so that a stranger's file has nothing run or read."""

    #: The shipped option of each group, or None for a class of the user's.
    options: dict[str, str | None] = {}
    settings: dict[str, _Value | list[_Value]] = {}
    #: As in a run's data.json.
    data: dict[str, Any] = {}

    @classmethod
    def of(cls, config: Tree, data: dict[str, Any]) -> "Recipe":
        options = {group: built_in_option(group, config[group]) for group in PARTS}
        settings = dict(leaves(config))
        if has(config, "dataset.path"):  # there it is only a check of the training data
            settings.pop("dataset.num_classes", None)
        if options["task"] == "recognition":  # its classes are people's names, and of no use
            data = {key: value for key, value in data.items() if key != "class_names"}
        return cls(options, settings, data).checked()

    def checked(self) -> "Recipe":
        options = {
            group: name if name in OPTIONS[group] else None
            for group, name in self.options.items()
            if group in PARTS
        }

        def is_safe(key: str) -> bool:
            if not (key == "eval.flip" or (options.get(key.partition(".")[0]) and key in SETTINGS)):
                return False
            is_timm_name = key == "model.name" and options["model"] == "timm"
            is_path = "path" in SETTINGS[key].type.expected and not is_timm_name
            return SETTINGS[key].resume == "fixed" and not is_path

        settings = {k: x for k, x in self.settings.items() if is_safe(k) and "${" not in str(x)}
        return Recipe(options, settings, self.data)


class ModelFile(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    recipe: Recipe

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        metadata = read_metadata(path)
        if run := RunFolder.of_weights(path):
            return cls(path, metadata, Recipe.of(run.read_config(), run.read_metadata() or {}))
        try:
            recipe = msgspec.convert(metadata.get(RECIPE, {}), Recipe)
        except msgspec.ValidationError as error:
            raise ConfigError(
                f"{path}: its metadata is damaged ({error}). Export it again."
            ) from error
        if not recipe.options:
            recipe = _from_first_release(metadata)
        return cls(path, metadata, recipe.checked())

    @property
    def thresholds(self) -> dict[str, float]:
        return thresholds_in(self.metadata, prefix="")


def thresholds_in(scores: dict[str, Any], prefix: str = "val/") -> dict[str, float]:
    """Under their names in an export's metadata."""
    return {
        name.removeprefix(prefix): value
        for name, value in scores.items()
        if name.startswith(f"{prefix}threshold") and isinstance(value, float)
    }


def _from_first_release(metadata: dict[str, Any]) -> Recipe:
    """Its exports have no recipe, but those of image runs describe their input."""
    about = metadata.get("preprocessing")
    if not isinstance(about, dict) or not {"colours", "height"} <= about.keys():
        return Recipe()
    size, side = about["height"], about.get("shorter_side")
    settings = {
        "dataset.image_size": size,
        "dataset.channels": 3 if about["colours"] == "RGB" else 1,
        "dataset.center_crop": side and size / (side + 0.5),  # the side was rounded down
        "dataset.augment.flip": metadata.get("flip", False),
    }
    task = "classification" if "classes" in metadata else "recognition"
    return Recipe({"task": task, "dataset": "image_folder"}, settings)
