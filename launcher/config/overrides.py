"""Parses command-line overrides, and applies those that set, add or remove a value.

The grammar is Hydra's, except that text needs no quotes. Overrides are applied one by one, by
Hydra's rules, so that all mistakes are found in one pass and the jobs of a sweep can share a
composition.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from launcher.config.keys import declaration, explain_unknown, is_users_own
from launcher.config.tree import Tree, escape, show
from launcher.errors import ConfigError
from launcher.secrets import QUOTED

_OVERRIDE = re.compile(r"(\+\+|\+|~|)([\w$][\w$/@.\[\]-]*)(?:=(.*))?", re.DOTALL)
# A quote opens a string only at the start of an item, so that it's and O'Brien are plain text.
_TOKEN = re.compile(rf"(?<![^,\[({{ ])(?:{QUOTED})|\\.|.", re.DOTALL)
#: Hydra's own keys whose values are text.
_HYDRA_TEXT_KEYS = re.compile(r"hydra\.(run\.dir|sweep\.\w+|sweeper\.params\..*)|.*\._target_")
_OMEGACONF_ERRORS = (OmegaConfBaseException, TypeError, ValueError, LookupError, AttributeError)


@dataclass(frozen=True)
class Override:
    """One argument such as `+key=text`. The prefix is "", "+", "++" or "~"."""

    prefix: str
    key: str
    text: str | None

    @classmethod
    def parse(cls, argument: str) -> "Override":
        match = _OVERRIDE.fullmatch(argument)
        if not match or (match[3] is None and match[1] != "~") or "" in match[2].split("."):
            raise ConfigError(f"{argument}: expected KEY=VALUE, with no space around the =.")
        return cls(*match.groups())

    def __str__(self) -> str:
        return f"{self.prefix}{self.key}" + ("" if self.text is None else f"={self.text}")

    def verbatim_value(self, is_list: bool) -> str | list[str | None] | None:
        """Return the value for a key that holds text, so that `1.10` stays `1.10`."""
        text = self.text or ""
        if is_list and text.startswith("[") and text.endswith("]"):
            return [_unquote(item) for item in split_items(text[1:-1])]
        return _unquote(text)


def key_of(argument: str) -> str:
    """Return the key of an override that sets a value.

    Unlike `Override.parse`, this never raises.
    """
    return argument.lstrip("+").partition("=")[0]


@cache
def parse_with_hydra(argument: str) -> HydraOverride | None:
    """Return Hydra's reading of an override, or None if its grammar refuses it."""
    try:
        return OverridesParser.create().parse_overrides([argument])[0]
    except (HydraException, RecursionError):
        return None


def quoted(text: str) -> str:
    """Return the text in quotes, as the value of an override."""
    return QuotedString(escape(text), Quote.single).with_quotes()


def split_items(text: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        if token in ("(", "[", "{"):
            depth += 1
        elif token in (")", "]", "}") and depth > 0:
            depth -= 1
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items if item.strip()]


def _unquote(text: str) -> str | None:
    if text == "null":
        return None
    if re.fullmatch(QUOTED, text, re.DOTALL) or "\\" in text:
        parsed = parse_with_hydra(f"key={text}")
        if parsed and not parsed.is_sweep_override() and isinstance(parsed.value(), str):
            return str(parsed.value())
    return text


class UnknownKey(ConfigError):
    """An override names a key that the config lacks."""


def apply_override(config: DictConfig, view: Tree, override: Override) -> None:
    """Set, add or remove a value.

    `view` is the config as plain dicts, for finding a key's schema.
    """
    key = override.key
    try:
        if override.prefix == "~":
            _remove(config, view, override)
        else:
            _set(config, view, override)
    except (ConfigAttributeError, ConfigKeyError) as error:
        # Where the value is a mapping, the unknown key may be inside it.
        inner = str(error.full_key or "")
        unknown = inner if inner.startswith(f"{key}.") else key
        message = explain_unknown(view, unknown)
        if is_users_own(view, unknown) and not re.search("Did you mean|Use ", message):
            message += f" To add it, write +{override}."
        raise UnknownKey(message) from error
    except ConfigError:
        raise
    except _OMEGACONF_ERRORS as error:
        raise ConfigError(f"{override}: {str(error).splitlines()[0].rstrip('.')}.") from error


def _set(config: DictConfig, view: Tree, override: Override) -> None:
    key, declared = override.key, declaration(view, override.key)
    if "@" in key or "/" in key.partition(".")[0]:
        raise ConfigError(f"{override}: there is no group {key.partition('@')[0]}. See --help.")
    if (declared and declared.type.is_text) or _HYDRA_TEXT_KEYS.fullmatch(key):
        value: Any = override.verbatim_value(bool(declared and declared.type.is_list))
    else:
        value = _parse_value(config, override, is_declared=declared is not None)
    if (override.text or "").startswith("extend_list(") and isinstance(value, list):
        value = [*_current_value(config, key), *value]
    if key.startswith("hydra.sweeper.params."):  # the rest of this key is one name, dots and all
        key, value = "hydra.sweeper.params", {key.removeprefix("hydra.sweeper.params."): value}
    is_own = not declared and is_users_own(view, key)
    if override.prefix == "+" and is_own and not isinstance(value, dict | list):
        if OmegaConf.select(config, key) is not None:
            raise ConfigError(f"{override}: {key} exists already. Leave out the +, or write ++.")
    elif override.prefix and not (declared or is_own or _is_inside(view, key, value)):
        raise UnknownKey(explain_unknown(view, key))
    parent_key, _, name = key.rpartition(".")
    starts_an_object = name == "_target_" and parent_key and declaration(view, parent_key)
    adding = bool(override.prefix or declared or starts_an_object or key == "hydra.sweeper.params")
    # OmegaConf can't merge into a typed mapping that is null.
    is_unset = key == "hydra.sweeper.params" and _current_value(config, key) is None
    OmegaConf.update(config, key, value, merge=not (declared or is_unset), force_add=adding)


def _is_inside(view: Tree, key: str, value: Any) -> bool:
    """Return whether the override sets items of one of our lists or sections."""
    return isinstance(value, dict) or declaration(view, key.rpartition(".")[0]) is not None


def _parse_value(config: DictConfig, override: Override, is_declared: bool) -> Any:
    """Return the value as Hydra reads it, or as text if Hydra's grammar refuses it."""
    text, parsed = override.text or "", parse_with_hydra(f"key={override.text}")
    if parsed and parsed.is_sweep_override():
        raise ConfigError(
            f"{override}: this is several values. Add -m to sweep over them, "
            "write a list as [a,b], or put text in quotes."
        )
    if parsed or is_declared:
        return parsed.value() if parsed else text
    current = _current_value(config, override.key)
    if text.startswith(("[", "{", "'", '"')) or not isinstance(current, str | None):
        raise ConfigError(f"{override}: Hydra can't read this value. If it is text, quote it.")
    return text


def _remove(config: DictConfig, view: Tree, override: Override) -> None:
    key, (parent_key, _, name) = override.key, override.key.rpartition(".")
    parent = _current_value(config, parent_key) if parent_key else config
    is_item = isinstance(parent, ListConfig)
    item: Any = int(name) if is_item else name
    if not is_item and not (isinstance(parent, DictConfig) and name in parent.keys()):  # noqa: SIM118
        raise ConfigError(explain_unknown(view, key))
    is_hydras = key.startswith("hydra") and OmegaConf.get_type(parent) not in (dict, list)
    if key == "hydra" or is_hydras or not (is_item or is_users_own(view, key)):
        raise ConfigError(f"{key}: this key can't be removed. Give it another value, or null.")
    if override.text is not None:
        expected = _parse_value(config, override, is_declared=True)
        current = _current_value(config, key)
        if expected not in (None, current):
            raise ConfigError(f"{override}: the value of {key} is {show(current)}.")
    with open_dict(parent):
        del parent[item]


def _current_value(config: DictConfig, key: str) -> Any:
    return OmegaConf.select(config, key, throw_on_resolution_failure=False)
