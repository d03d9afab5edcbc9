"""Keeps values from the environment out of a stored config, and compares configs that hide some.

A value from `${oc.env:…}` is written out only if it is a number, a boolean or an existing path, or
fills a key that we declare. Any other stays an interpolation, and is masked in messages. A secret
is never written out. We see each variable as it is read, so the route by which it reaches a key
doesn't matter.

For each hidden setting, the config's `META` section has the text by which it is compared: a salted
hash or, where only secrets are hidden, the rest of the value. Secrets never enter a hash.
"""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property, reduce
from operator import getitem
from typing import Any, NamedTuple

from omegaconf import DictConfig, flag_override
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from launcher import secrets
from launcher.config.built_in import built_in_option, components
from launcher.config.keys import declaration
from launcher.config.overrides import parse_with_hydra
from launcher.config.tree import (
    META,
    PROGRAM,
    Tree,
    escape,
    is_program,
    leaves,
    map_text,
    show,
    to_tree,
    unescape,
)
from launcher.masking import is_number

KeyPath = tuple[Any, ...]
_HYDRAS_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.output_subdir")
_FOR_INSTANTIATE = ("_target_", "_partial_", "_convert_", "_recursive_")
_HASH = "scrypt:"


class Variable(NamedTuple):
    name: str
    value: str | None  # None if it is not set


class _Compared(NamedTuple):
    """The form of a hidden value in which two configs are compared."""

    value: Any  # with a mask in place of each secret
    needs_hash: bool  # whether the value has other hidden parts, so that only its hash is stored


_variables_read: ContextVar[list[Variable] | None] = ContextVar("read", default=None)


@contextmanager
def variables_read() -> Iterator[list[Variable]]:
    """Yield a list that gets an entry each time that `${oc.env:…}` is resolved."""
    read: list[Variable] = []
    token = _variables_read.set(read)
    try:
        yield read
    finally:
        _variables_read.reset(token)


def read_variable(name: str, *default: Any) -> str | None:
    """Resolve `${oc.env:…}` as OmegaConf does, and report the variable to `variables_read`."""
    result = oc.env(name, *default)
    if (read := _variables_read.get()) is not None:
        read.append(Variable(name, os.environ.get(name)))
    return result


def is_harmless(value: Any) -> bool:
    """Return whether the value consists of numbers, booleans and paths that exist."""
    if isinstance(value, list):
        return all(map(is_harmless, value))
    if not isinstance(value, str):
        return isinstance(value, int | float | None)
    if value.lower() in ("", "null", "true", "false") or all(map(is_number, value.split(","))):
        return True
    return os.path.exists(os.path.expanduser(value))


def dotted(path: KeyPath) -> str:
    """Return the key at a path. The items of a list have the list's key."""
    return ".".join(str(part) for part in path if type(part) is not int)


class HiddenValues:
    """The values of one config that stay interpolations.

    Call `move_secrets`, then `freeze` for each interpolation, and `compared_texts` at the end.
    """

    def __init__(self, config: DictConfig, meta: Tree) -> None:
        """With `PROGRAM` in `meta`, the config is a Hydra program's, and has none of our keys."""
        self._config, self._meta = config, meta
        self._has_our_keys = PROGRAM not in meta
        #: The keys from which a secret was moved to the environment.
        self.moved: list[str] = []
        self._compared: dict[KeyPath, _Compared] = {}
        #: The variables that fill one of our keys. Their values are written out everywhere.
        self._public: set[str] = set()
        #: The variables that stand in a secret's place somewhere. They are secrets everywhere.
        self._secret: set[str] = set()

    def move_secrets(self, raw: Tree) -> None:
        """Replace the secrets that are written out, in `raw` and in the config, by references.

        `raw` is a part of the config, unresolved. Afterwards, every secret comes from a variable.
        """
        scalars = list(_scalars(raw))
        for path, value in scalars:
            if (hidden := secrets.hide(dotted(path), str(value))) != str(value):
                self._replace(raw, path, value, hidden)
        interpolations = [(path, x) for path, x in scalars if isinstance(x, str) and "${" in x]
        for path, interpolation in interpolations:
            for secret in self._classify_variables(path):
                # In `token: ${mine}`, the secret is written out under the key `mine`.
                for source, value in scalars:
                    is_named = re.search(rf"[{{.]{re.escape(str(source[-1]))}\}}", interpolation)
                    if str(value) == secret and is_named:
                        reference = secrets.hide_referred_to(dotted(source), secret)
                        self._replace(raw, source, value, reference)

    def freeze(self, raw: str, path: KeyPath, value: Any, read: list[Variable]) -> Any:
        """Return what to store for the interpolation `raw`, which gave `value` from `read`."""
        key = dotted(path)
        if not (hidden := self.to_hide(key, value, read)):
            if not (isinstance(value, str) and secrets.found_in(key, value)):
                return value
            # The value has become a secret by its key, or by being put together.
            self._compared[path] = _Compared(secrets.without_secrets(key, value), needs_hash=False)
            return self._without_secrets(key, value)
        frozen = _with_references(value, hidden)
        if frozen is None and any(variable.value for variable in hidden):
            # A resolver has made something else of the variables, which must not show either.
            map_text(value, lambda text: secrets.mask(unescape(text)))
        self._mask_and_remember(raw, path, value, frozen, read, hidden)
        # An interpolation that reads only hidden variables stays as written, with its defaults.
        names = set(re.findall(r"\$\{(?:oc\.env:(\w+))?", raw))
        if frozen is None or names <= {variable.name for variable in hidden}:
            frozen = raw
        return self._without_secrets(key, frozen)

    def note_object(self, raw: str, path: KeyPath, read: list[Variable]) -> None:
        """Mask the variables of an interpolation whose value is an object, and isn't stored."""
        if read:
            hidden = self.to_hide(dotted(path), raw, read)
            self._mask_and_remember(raw, path, value=None, frozen=None, read=read, hidden=hidden)

    def to_hide(self, key: str, value: Any, read: list[Variable]) -> list[Variable]:
        """Return those of the variables that were read for `value` which can't be written out."""
        if not read:
            return []
        found = _secrets_in(key, value)
        if found and secrets.is_secret_name(key):
            return read
        may_be_written = not found and (is_harmless(value) or self._is_declared(key, value))

        def must_hide(name: str, text: str | None) -> bool:
            if text is None:  # a secret that is not set now may be set on a resume
                return secrets.is_secret_name(name) or secrets.is_secret_name(key)
            if self._is_secret(name, text) or any(secret in escape(text) for secret in found):
                return True
            return not (may_be_written or name in self._public or is_harmless(text))

        return [variable for variable in read if must_hide(*variable)]

    def compared_texts(self, frozen: Tree) -> dict[str, str]:
        """Return the text by which each hidden setting of `frozen` is compared, by key."""
        texts = {}
        for path in self._compared:
            setting, value = _setting_at(frozen, path)
            key = ".".join(map(str, setting))
            is_folder = path[0] == "output_dir" and self._has_our_keys
            if key.startswith("hydra.job.env_set.") or not (path[0] == "hydra" or is_folder):
                inside = [x for at, x in self._compared.items() if at[: len(setting)] == setting]
                text = as_text(self._with_compared_values(value, setting))
                texts[key] = salted_hash(key, text) if any(x.needs_hash for x in inside) else text
        return texts

    def _mask_and_remember(
        self,
        raw: str,
        path: KeyPath,
        value: Any,
        frozen: str | None,
        read: list[Variable],
        hidden: list[Variable],
    ) -> None:
        """Mask the hidden variables from now on, and note what the value is compared by."""
        key = dotted(path)
        values = {name: text for name, text in hidden if text is not None}
        for name, text in values.items():
            secrets.mask(text, name)
        if secrets.is_secret_name(key) and (value is None or _secrets_in(key, value)):
            self._compared[path] = _Compared(secrets.MASK, needs_hash=False)
            return
        secret = {name for name, text in values.items() if self._is_secret(name, text)}
        if value is not None and not secret:
            compared = value
        elif frozen is not None:
            shown = {_reference(name): escape(text) for name, text in values.items()}
            shown |= {_reference(name): secrets.MASK for name in secret}
            compared = _replace_all(frozen, shown)
        else:
            compared = [raw, *(text for name, text in read if name not in secret)]
        needs_hash = bool(values.keys() - secret)
        self._compared[path] = _Compared(secrets.without_secrets(key, compared), needs_hash)

    def _with_compared_values(self, frozen: Any, path: KeyPath) -> Any:
        if path in self._compared:
            return self._compared[path].value
        if isinstance(frozen, dict):
            return {k: self._with_compared_values(x, (*path, k)) for k, x in frozen.items()}
        if isinstance(frozen, list):
            return [self._with_compared_values(x, (*path, i)) for i, x in enumerate(frozen)]
        return frozen

    def _without_secrets(self, key: str, text: str) -> str:
        if (hidden := secrets.hide(key, text)) != text:
            self.moved.append(key)
        return hidden

    def _replace(self, raw: Tree, path: KeyPath, old: str | int, new: str) -> None:
        if isinstance(old, int):
            new = f"${{oc.decode:{new}}}"
        reduce(getitem, path[:-1], raw)[path[-1]] = new
        parent = reduce(getitem, path[:-1], self._config)
        with flag_override(parent, "readonly", False):
            parent[path[-1]] = new
        self.moved.append(dotted(path))

    def _classify_variables(self, path: KeyPath) -> list[str]:
        """Note which of this key's variables are public or secret, and return its secrets."""
        key, value = dotted(path), None
        with variables_read() as read, suppress(OmegaConfBaseException, RecursionError):
            value = reduce(getitem, path, self._config)
        found = _secrets_in(key, value)
        found += [secret.partition(":")[2] for secret in found if ":" in secret]  # name:password
        self._secret |= {name for name, text in read if text and text in found}
        if read and isinstance(value, str) and not found and self._is_declared(key, value):
            self._public |= {name for name, text in read if text and text in value}
        return [secret for secret in found if secret]

    def _is_secret(self, variable: str, value: str) -> bool:
        return variable in self._secret or secrets.is_secret(variable, value)

    def _is_declared(self, key: str, value: Any) -> bool:
        """Return whether we read this key's value ourselves, and so need it written out."""
        if key.startswith("hydra.sweeper.params."):  # only to split it into the jobs' values
            parsed = parse_with_hydra(f"key={value}")
            return bool(parsed and parsed.is_sweep_override())
        if key in _HYDRAS_FOLDERS or key.rpartition(".")[2] in _FOR_INSTANTIATE:
            return True
        return self._has_our_keys and declaration(self._view, key) is not None

    @cached_property
    def _view(self) -> Tree:
        return to_tree(self._config) | {META: self._meta}


def _scalars(raw: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str | int]]:
    """Yield the path and the value of each string and integer. Only these can be secrets."""
    if isinstance(raw, dict | list):
        for name, item in raw.items() if isinstance(raw, dict) else enumerate(raw):
            yield from _scalars(item, (*path, name))
    elif type(raw) in (str, int):
        yield path, raw


def _setting_at(frozen: Any, path: KeyPath) -> tuple[KeyPath, Any]:
    """Return the path and the value of the setting that holds `path`. A list is one setting."""
    depth = 0
    while isinstance(frozen, dict) and depth < len(path):
        frozen, depth = frozen.get(path[depth]), depth + 1
    return path[:depth], frozen


def _secrets_in(key: str, value: Any) -> list[str]:
    return secrets.found_in(key, str(value)) if isinstance(value, str | int) else []


def _reference(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _with_references(value: Any, hidden: list[Variable]) -> str | None:
    """Return the text with a reference in place of each variable's value.

    The result is None unless each value occurs in it just as often as it was read.
    """
    read = [(name, escape(text)) for name, text in hidden if text is not None]
    if not isinstance(value, str) or not read:
        return None
    frozen = _replace_all(value, {text: _reference(name) for name, text in read})
    counts = Counter(name for name, _ in read)
    is_exact = all(frozen.count(_reference(name)) == count for name, count in counts.items())
    return frozen if is_exact and "\\${oc.env:" not in frozen else None


def _replace_all(text: str, replacements: dict[str, str]) -> str:
    longest_first = sorted(filter(None, replacements), key=len, reverse=True)
    if not longest_first:
        return text
    return re.sub("|".join(map(re.escape, longest_first)), lambda x: replacements[x[0]], text)


def hidden_in(config: Tree) -> dict[str, str]:
    """Return the text by which each hidden setting is compared, by key."""
    return config.get(META, {}).get("hidden", {})


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


@cache
def salted_hash(key: str, text: str) -> str:
    """Return a hash of the text, salted with its key so that any machine gets the same one."""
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
    """Return the configs, with each hidden setting stored alike in all that agree on its value.

    One run may have written out a value that another hides, or have it from another variable.
    """
    keys = {key for config in configs for key in hidden_in(config)}
    copies = [map_text(config, str) for config in configs] if keys else list(configs)
    for key in keys:
        distinct: list[Tree] = []
        for config in (config for config in copies if _has(config, key)):
            same = next((each for each in distinct if has_same_value(key, each, config)), None)
            if same:
                copy_setting(key, same, config)
            else:
                distinct.append(config)
    return copies


def _compared_text(config: Tree, key: str) -> str:
    if key in hidden_in(config):
        return hidden_in(config)[key]
    value = value_of(config, key)
    if value is None and secrets.is_secret_name(key):
        return secrets.MASK
    return as_text(secrets.without_secrets(key, value))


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


def comparable(config: Tree) -> dict[str, Any]:
    """Return the settings by dotted key, with an option's name in place of its `_target_`."""
    if is_program(config):
        return dict(leaves({PROGRAM: config[PROGRAM]})) | hashed_settings(config)
    settings = dict(leaves(config))
    for key, group, node in components(config):
        target = settings.pop(f"{key}._target_", None)
        settings[key] = built_in_option(group, node) or target
    return settings | hashed_settings(config)
