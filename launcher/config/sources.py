"""Reads config files for Hydra, as people save them."""

import io
import json
import os
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.errors import ConfigError

_SUFFIXES = (".yaml", ".yml")
#: Our config.yaml, under a name that a user's config.yaml doesn't hide.
BUILT_IN_ROOT = "_launcher_"


def read_config_file(path: Path) -> tuple[DictConfig, str]:
    """The content of a YAML or JSON file, and its text."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        is_json = path.suffix.lower() == ".json"
        content = (
            OmegaConf.create(json.loads(text)) if is_json else OmegaConf.load(io.StringIO(text))
        )
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: not UTF-8 text. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}.") from error
    except (OSError, yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise ConfigError(f"{path}: can't be read: {cause}.") from error
    if not isinstance(content, DictConfig):
        raise ConfigError(f"{path}: expected lines of 'key: value', not a list.")
    return content, text


class FolderSource(ConfigSource):
    """Unlike Hydra's own source, it finds `.yml` files and sees past a byte-order mark."""

    @staticmethod
    def scheme() -> str:
        return "folder"

    def find(self, config_path: str) -> Path | None:
        if config_path == BUILT_IN_ROOT and self.provider == "main":
            config_path = "config"
        endings = ("",) if config_path.endswith(_SUFFIXES) else _SUFFIXES
        candidates = (Path(self.path, config_path + ending) for ending in endings)
        return next((path for path in candidates if os.path.isfile(path)), None)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.find(config_path)
        assert path is not None
        content, text = read_config_file(path)
        _check_defaults(path, OmegaConf.to_container(content).get("defaults"))  # type: ignore[union-attr]
        # Hydra stops looking for the header at the first ordinary comment.
        header = next((line for line in text.splitlines() if "@package" in line.split()[:2]), "")
        return ConfigResult(self.provider, self.full_path(), content, self._get_header_dict(header))

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return os.path.isdir(os.path.join(self.path, config_path))

    def is_config(self, config_path: str) -> bool:
        return self.find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for path in Path(self.path, config_path).iterdir():
            if path.name.startswith((".", "__")):
                continue
            if path.is_dir() and results_filter != ObjectType.CONFIG:
                names.add(path.name)
            elif path.suffix in _SUFFIXES and results_filter != ObjectType.GROUP:
                names.add(path.stem)
        return sorted(names)


def _check_defaults(path: Path, defaults: Any) -> None:
    for entry in defaults if isinstance(defaults, list) else []:
        for group, option in entry.items() if isinstance(entry, dict) else []:
            if not isinstance(option, str | list | None):
                fix = "'fp32' turns mixed precision off" if "amp" in group else "quote it"
                raise ConfigError(
                    f"{path}: in the defaults list, '{group}' needs an option's name, but YAML "
                    f"read its value as {option}; {fix}."
                )
