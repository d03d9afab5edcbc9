"""Compares settings whose values are not written out.

For each such key, a config's `META` section has the text that stands for its value: a salted hash,
or, where only secrets are hidden, the rest of the value. Secrets never enter a hash.
"""

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from typing import Any

from launcher.config.tree import META, Tree, map_text, show
from launcher.secrets import MASK, is_secret_name, without_secrets

_HASH = "scrypt:"


def hidden_in(config: Tree) -> dict[str, str]:
    """Return the text by which each hidden setting is compared, by key."""
    return config.get(META, {}).get("hidden", {})


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


@cache
def salted_hash(key: str, text: str) -> str:
    """The key is the salt, so runs can be compared on any machine, and without their variables."""
    data, salt = (each.encode(errors="surrogateescape") for each in (text, f"launcher {key}"))
    return _HASH + hashlib.scrypt(data, salt=salt, n=2**12, r=8, p=1, dklen=6).hex()


def hashed_settings(config: Tree) -> dict[str, str]:
    """Return each setting that has a hash, as its interpolation followed by the hash."""
    return {
        key: f"{show(value_of(config, key))} ({text})"
        for key, text in hidden_in(config).items()
        if text.startswith(_HASH) and _has(config, key)
    }


def has_same_value(key: str, first: Tree, second: Tree) -> bool:
    """Return whether the values are equal but for secrets, though either may be hidden."""
    if not (_has(first, key) and _has(second, key)):
        return False
    one, other = _compared_text(first, key), _compared_text(second, key)
    if one.startswith(_HASH) == other.startswith(_HASH):
        return one == other
    hashed, plain = (one, other) if one.startswith(_HASH) else (other, one)
    return hashed == salted_hash(key, plain)


def copy_setting(key: str, source: Tree, target: Tree) -> None:
    """Give `target` the setting as `source` has it, hidden or written out."""
    section, name = _locate(target, key)
    section[name] = value_of(source, key)
    hidden = target[META].setdefault("hidden", {})
    hidden.pop(key, None)
    if key in hidden_in(source):
        hidden[key] = hidden_in(source)[key]


def spelled_alike(configs: Sequence[Tree]) -> list[Tree]:
    """Return the configs, with equal values spelled as the first config that has them does.

    One run may have written out a value that another hides, or have it from another variable.
    """
    keys = {key for config in configs for key in hidden_in(config)}
    copies = [map_text(config, str) for config in configs] if keys else list(configs)
    for key in keys:
        distinct: list[Tree] = []
        for config in (config for config in copies if _has(config, key)):
            if same := next((each for each in distinct if has_same_value(key, each, config)), None):
                copy_setting(key, same, config)
            else:
                distinct.append(config)
    return copies


def _compared_text(config: Tree, key: str) -> str:
    if key in hidden_in(config):
        return hidden_in(config)[key]
    value = value_of(config, key)
    return MASK if value is None and is_secret_name(key) else as_text(without_secrets(key, value))


def value_of(config: Tree, key: str) -> Any:
    """Return a setting as it is stored, or None if the config lacks it."""
    section, name = _locate(config, key)
    return section.get(name)


def _has(config: Tree, key: str) -> bool:
    section, name = _locate(config, key)
    return name in section


def _locate(config: Tree, key: str) -> tuple[dict[Any, Any], Any]:
    """Return a setting's section and its name there, which may be a number or contain dots."""
    if key.startswith("hydra.") and META in config:  # where a frozen config keeps Hydra's settings
        return _locate(config[META], key)
    for name, value in config.items():
        if str(name) == key:
            return config, name
        if isinstance(value, dict) and key.startswith(f"{name}."):
            section, inner = _locate(value, key.removeprefix(f"{name}."))
            if inner in section:
                return section, inner
    return {}, key
