"""What an export records of its run's config, and how a model's file is read back."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from launcher.config.built_in import built_in_option, schema_of
from launcher.config.schema import OPTIONS, SETTINGS
from launcher.config.tree import Tree, has, leaves
from launcher.errors import ConfigError
from launcher.inference.request import MODEL_GROUPS
from launcher.runs.folder import RunFolder
from launcher.runs.migrate import migrate_export_metadata
from trainers.export.metadata import read_metadata
from trainers.schema.components import Task

#: The entry of an export's metadata that holds its `ExportedConfig`.
CONFIG_ENTRY = "launcher"

_Value = bool | int | float | str | None


class ExportedConfig(msgspec.Struct):
    """The part of a run's config that is needed to use its model.

    It holds no `_target_` and no path, so a stranger's file can't make us run or read anything.
    """

    #: The shipped option of each group, or None for a class of the user's.
    options: dict[str, str | None] = {}
    #: The values of the options' settings, by dotted key.
    settings: dict[str, _Value | list[_Value]] = {}
    #: What the model knows of its training data, as in a run's data.json.
    data: dict[str, Any] = {}

    @classmethod
    def of(cls, config: Tree, data: dict[str, Any]) -> "ExportedConfig":
        options = {group: built_in_option(group, config[group]) for group in MODEL_GROUPS}
        settings = dict(leaves(config))
        if has(config, "dataset.path"):  # for files, this key only checks the training data
            settings.pop("dataset.num_classes", None)
        if not schema_of(config, "task", Task).keeps_classes:
            data = {key: value for key, value in data.items() if key != "class_names"}
        return cls(options, settings, data).safe_part()

    def safe_part(self) -> "ExportedConfig":
        """Return a copy without unknown options, paths and interpolations."""
        options = {
            group: name if name in OPTIONS[group] else None
            for group, name in self.options.items()
            if group in MODEL_GROUPS
        }
        settings = {
            key: value
            for key, value in self.settings.items()
            if _is_exported(key, options) and "${" not in str(value)
        }
        return ExportedConfig(options, settings, self.data)


def _is_exported(key: str, options: dict[str, str | None]) -> bool:
    """Return whether the key shapes the model's results, and can't hold a path."""
    setting = SETTINGS.get(key)
    if setting is None or setting.resume != "fixed":
        return False
    group, _, name = key.partition(".")
    if group == "eval":
        return setting.inference == "export"
    option = options.get(group)
    if option is None:
        return False
    schema: Any = OPTIONS[group][option]
    return not setting.type.is_path or name in schema.exported_names


class ModelFile(NamedTuple):
    """A weights file or an ONNX file, and what it says about itself."""

    path: Path
    metadata: dict[str, Any]
    config: ExportedConfig

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        metadata = read_metadata(path)
        if run := RunFolder.of_weights(path):
            config = ExportedConfig.of(run.read_config(), run.read_metadata() or {})
            return cls(path, metadata, config)
        metadata = migrate_export_metadata(metadata)
        try:
            config = msgspec.convert(metadata.get(CONFIG_ENTRY, {}), ExportedConfig)
        except msgspec.ValidationError as error:
            raise ConfigError(
                f"{path}: its metadata is damaged ({error}). Export it again."
            ) from error
        return cls(path, metadata, config.safe_part())
