"""Reads the user's config files and ours, with a message for each way in which one can be wrong."""

import io
import json
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.errors import ConfigError

# Unlike in Hydra, ordinary comments and --- may come first.
_PACKAGE = re.compile(r"(?:(?:---)?[ \t]*(?:#.*)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")
_MAX_REPEATED = 10_000  # OmegaConf takes about a second for this many values


class ConfigFile(NamedTuple):
    content: Any
    package: str | None


def read_config_file(path: Path) -> ConfigFile:
    """Read a user's YAML or JSON file as OmegaConf does."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            config = OmegaConf.create(json.loads(text))
        else:
            document = yaml.compose(text, yaml.SafeLoader) if "&" in text else None
            sizes: dict[int, int] = {}
            # `sizes` gets one entry for each distinct node, so the rest are repeats.
            if _count_values(document, sizes) - len(sizes) > _MAX_REPEATED:
                raise ConfigError(
                    f"{path}: its aliases repeat over {_MAX_REPEATED:,} values. Nest them less."
                )
            config = OmegaConf.load(io.StringIO(text))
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
    return ConfigFile(OmegaConf.to_container(config), _package(text))


@cache
def read_built_in(path: Path) -> ConfigFile:
    text = path.read_text(encoding="utf-8")
    return ConfigFile(yaml.load(text, QuickLoader), _package(text))


def _package(text: str) -> str | None:
    return header[1] if (header := _PACKAGE.match(text)) else None


def _count_values(node: yaml.Node | None, known: dict[int, int]) -> int:
    """Return how many values a document has once its aliases are expanded."""
    if id(node) not in known:
        children = node.value if isinstance(node, yaml.CollectionNode) else []
        values = (child[1] if isinstance(child, tuple) else child for child in children)
        known[id(node)] = 1 + sum(_count_values(value, known) for value in values)
    return known[id(node)]


class QuickLoader(yaml.CSafeLoader):
    """Loads the files that we wrote or ship, ten times as fast as OmegaConf does."""


QuickLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)
QuickLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
