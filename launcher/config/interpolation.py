"""Resolves interpolations to values that can be stored, with a message for each that fails.

Frozen text is still in OmegaConf's syntax. What can't be stored, or isn't known until the job
starts, stays an interpolation: the run's folder, an enum, a path, or an object from a resolver.
So does a value from the environment, unless it is a number, a boolean or an existing path, or
fills a key that we declare.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cached_property, reduce
from operator import getitem
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import omegaconf
from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException

from launcher import secrets
from launcher.config.environment import Variable, is_harmless, read_variable, variables_read
from launcher.config.hidden import as_text, salted_hash
from launcher.config.overrides import parse_with_hydra
from launcher.config.sections import INSTANTIATE_KEYS, declaration
from launcher.config.tree import META, REQUIRED, Tree, escape, map_text, to_tree, unescape
from launcher.config.validate import required

_MARK = "launcher-run-folder"
#: Stands in for the run's folder. Its two parts serve as Hydra's sweep.dir and sweep.subdir.
RUN_FOLDER = f"/{_MARK}/{_MARK}"
_HYDRAS_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.output_subdir")

KeyPath = tuple[Any, ...]

# OmegaConf 2.4 has renamed this.
_register = getattr(
    OmegaConf, "register_new_resolver" if omegaconf.__version__ < "2.4" else "register_resolver"
)
_register("launcher.enum", lambda cls, name: get_class(cls)[str(name)], replace=True)  # type: ignore[index]
_register("launcher.path", lambda text: Path(text), replace=True)
_register("oc.env", read_variable, replace=True)


class _NotStorable(Exception):
    pass


class _Hidden(NamedTuple):
    """A value that stays an interpolation, since it comes from the environment."""

    compared: Any  # the value, with a mask in place of each secret
    needs_hash: bool  # whether even that must not be written


class Resolver:
    def __init__(self, config: DictConfig, meta: Tree | None = None) -> None:
        self._config, self._meta = config, meta or {}
        #: By key.
        self.problems: dict[str, str] = {}
        #: The keys that refer to a `???`, and what to say if it is never given.
        self.waiting: dict[str, str] = {}
        #: The keys in which a secret was written out.
        self.hidden: list[str] = []
        self._from_environment: dict[KeyPath, _Hidden] = {}
        #: The variables that fill one of our keys. Their values are written out everywhere.
        self._public: set[str] = set()
        #: The variables that stand in a secret's place somewhere. They are secrets everywhere.
        self._secret: set[str] = set()

    def hide_secrets(self, raw: Tree) -> None:
        """Replace the secrets that are written out, in `raw` and in the config, by references.

        This comes before `resolve`, which then sees every secret as a variable that is read.
        """
        scalars, referred = list(_scalars(raw)), []
        for path, value in scalars:
            self._move_secrets(raw, path, value)
        for path, value in scalars:
            if isinstance(value, str) and "${" in value:
                referred += [(secret, value) for secret in self._preview(path)]
        # In `token: ${mine}`, the secret is written out under the key `mine`.
        for path, value in scalars if referred else ():
            for secret, interpolation in referred:
                is_part = str(value) in (secret, secret.partition(":")[2])
                if is_part and re.search(rf"[{{.]{re.escape(str(path[-1]))}\}}", interpolation):
                    secrets.referred_to.add(key := _dotted(path))
                    self._replace(raw, path, value, secrets.reference(key, str(value)))

    def resolve(self, raw: Any, path: KeyPath = ()) -> Any:
        """`raw` is the part of the config at `path`, as plain containers and unresolved."""
        if isinstance(raw, dict):
            return {_key(name): self.resolve(item, (*path, name)) for name, item in raw.items()}
        if isinstance(raw, list | tuple):
            return [self.resolve(item, (*path, index)) for index, item in enumerate(raw)]
        is_interpolation = isinstance(raw, str) and "${" in raw
        if isinstance(raw, int | float | None) or (isinstance(raw, str) and not is_interpolation):
            return raw if not isinstance(raw, Enum) else _stored(raw)
        key = _dotted(path)
        try:
            return self._interpolate(raw, path) if is_interpolation else _stored(raw)
        except _NotStorable:
            if not is_interpolation:
                self.problems[key] = f"{key}: a {type(raw).__name__} can't be saved. Give text."
        except InterpolationToMissingValueError as error:
            awaited = re.search(r"mandatory value: (\S+)", str(error))
            self.waiting[key] = required(awaited[1] if awaited else key)
        except (OmegaConfBaseException, RecursionError) as error:
            self.problems[key] = f"{key}: can't resolve {raw}: {str(error).splitlines()[0]}."
        return raw

    def compared_texts(self, frozen: Tree) -> dict[str, str]:
        """Return the text by which each hidden setting of `frozen` is compared, by key."""
        texts = {}
        for path in self._from_environment:
            setting, value = _setting_at(frozen, path)
            key = ".".join(str(_key(part)) for part in setting)
            if key.startswith("hydra.job.env_set.") or path[0] not in ("hydra", "output_dir"):
                inside = (x for at, x in self._from_environment.items() if _begins(at, setting))
                text = as_text(self._compared(value, setting))
                texts[key] = salted_hash(key, text) if any(x.needs_hash for x in inside) else text
        return texts

    def _compared(self, frozen: Any, path: KeyPath) -> Any:
        if path in self._from_environment:
            return self._from_environment[path].compared
        if isinstance(frozen, dict):
            return {name: self._compared(item, (*path, name)) for name, item in frozen.items()}
        if isinstance(frozen, list):
            return [self._compared(item, (*path, index)) for index, item in enumerate(frozen)]
        return frozen

    def _interpolate(self, raw: str, path: KeyPath) -> Any:
        key = _dotted(path)
        with variables_read() as read:
            try:
                value = self._at(path)
                if OmegaConf.is_config(value) and not read:  # each item is judged by its own key
                    return self.resolve(OmegaConf.to_container(value), path)
                value = _stored(value)
            except _NotStorable:
                if read:  # the job will read the variables again
                    self._keep_hidden(raw, path, None, read, self._to_hide(key, raw, read))
                raise
            except OmegaConfBaseException as error:
                is_unset = "Environment variable" in str(error)
                if not is_unset and any(x.value for x in self._to_hide(key, raw, read)):
                    # A parser's message quotes pieces of the value, which no mask would match.
                    cause = f"{type(error).__name__} for the value from the environment"
                    raise OmegaConfBaseException(cause) from None
                raise
        if hidden := self._to_hide(key, value, read):
            return self._keep_hidden(raw, path, value, read, hidden)
        return self._without_written_secrets(path, value)

    def _to_hide(self, key: str, value: Any, read: list[Variable]) -> list[Variable]:
        """Return those of the variables that were read for `value` which can't be written out."""
        if not read:
            return []
        found = _secrets_in(key, value)
        is_open = not found and (is_harmless(value) or self._is_declared(key, value))

        def must_hide(name: str, text: str | None) -> bool:
            if text is None:  # a secret that is not set now may be set on a resume
                return secrets.is_secret_name(name) or secrets.is_secret_name(key)
            if self._is_secret(name, text) or any(secret in escape(text) for secret in found):
                return True
            return not (is_open or name in self._public or is_harmless(text))

        return [variable for variable in read if must_hide(*variable)]

    def _keep_hidden(
        self, raw: str, path: KeyPath, value: Any, read: list[Variable], hidden: list[Variable]
    ) -> str:
        """Return the interpolation to store, and note how its value is masked and compared."""
        key, found = _dotted(path), _secrets_in(_dotted(path), value)
        values = {name: text for name, text in hidden if text is not None}
        secret = {name for name, text in values.items() if self._is_secret(name, text)}
        for name, text in values.items():
            secrets.mask(text, name)
        frozen = _with_references(value, hidden)
        if frozen is None:  # a resolver has made something else of the values
            made: list[str] = []
            map_text(value, made.append)
            for text in made if values else ():
                secrets.mask(unescape(text))
        if value is not None and not secret:
            compared = value
        elif frozen is not None:
            shown = {
                name: secrets.MASK if name in secret else text for name, text in values.items()
            }
            compared = _replace_all(frozen, {_reference(k): escape(x) for k, x in shown.items()})
        else:
            compared = [raw, *(text for name, text in read if name not in secret)]
        compared = secrets.without_secrets(key, compared)
        if secrets.is_secret_name(key) and (found or value is None):
            compared = secrets.MASK
        needs_hash = compared != secrets.MASK and bool(values.keys() - secret)
        self._from_environment[path] = _Hidden(compared, needs_hash)
        # What reads hidden variables and nothing else stays as it was written, with its defaults.
        names = set(re.findall(r"\$\{(?:oc\.env:(\w+))?", raw))
        if frozen is None or names <= {name for name, _ in hidden}:
            frozen = raw
        return self._hide(key, frozen)

    def _without_written_secrets(self, path: KeyPath, value: Any) -> Any:
        """A value may become a secret only once it is put together, or by its key."""
        key = _dotted(path)
        if not (isinstance(value, str) and secrets.found_in(key, value)):
            return value
        self._from_environment[path] = _Hidden(secrets.without_secrets(key, value), False)
        return self._hide(key, value)

    def _hide(self, key: str, text: str) -> str:
        if (hidden := secrets.hide(key, text)) != text:
            self.hidden.append(key)
        return hidden

    def _move_secrets(self, raw: Tree, path: KeyPath, value: str | int) -> None:
        if (hidden := secrets.hide(_dotted(path), str(value))) != str(value):
            self._replace(raw, path, value, hidden)

    def _replace(self, raw: Tree, path: KeyPath, old: str | int, new: str) -> None:
        new = new if isinstance(old, str) else f"${{oc.decode:{new}}}"
        reduce(getitem, path[:-1], raw)[path[-1]] = new
        with flag_override(parent := self._at(path[:-1]), "readonly", False):
            parent[path[-1]] = new
        self.hidden.append(_dotted(path))

    def _preview(self, path: KeyPath) -> list[str]:
        """Note which of this key's variables are public or secret, and return its secrets."""
        key = _dotted(path)
        with variables_read() as read, suppress(OmegaConfBaseException, RecursionError):
            if not isinstance(value := self._at(path), str | int):
                return []
            found = secrets.found_in(key, str(value))
            parts = {part for secret in found for part in (secret, *secret.split(":", 1))}
            self._secret |= {name for name, text in read if text and text in parts}
            if read and not found and self._is_declared(key, value):
                self._public |= {name for name, text in read if text and text in str(value)}
            return found
        return []

    def _is_secret(self, variable: str, value: str) -> bool:
        return variable in self._secret or secrets.is_secret(variable, value)

    def _is_declared(self, key: str, value: Any) -> bool:
        """Return whether we read this key's value ourselves, and so need it written out."""
        if key.startswith("hydra.sweeper.params."):  # only to split it into the jobs' values
            parsed = parse_with_hydra(f"key={value}")
            return bool(parsed and parsed.is_sweep_override())
        if key in _HYDRAS_FOLDERS or key.rpartition(".")[2] in INSTANTIATE_KEYS[:-1]:
            return True
        return declaration(self._view, key) is not None

    @cached_property
    def _view(self) -> Tree:
        return to_tree(self._config) | {META: self._meta}

    def _at(self, path: KeyPath) -> Any:
        return reduce(getitem, path, self._config)


def _scalars(raw: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str | int]]:
    """Each text and whole number, which is what a secret can be."""
    if isinstance(raw, dict | list):
        for name, item in raw.items() if isinstance(raw, dict) else enumerate(raw):
            yield from _scalars(item, (*path, name))
    elif type(raw) in (str, int):
        yield path, raw


def _dotted(path: KeyPath) -> str:
    """The items of a list have the list's key."""
    return ".".join(str(part) for part in path if type(part) is not int)


def _begins(path: KeyPath, start: KeyPath) -> bool:
    return path[: len(start)] == start


def _setting_at(frozen: Any, path: KeyPath) -> tuple[KeyPath, Any]:
    """Return the path and the value of the setting that holds `path`. A list is one setting."""
    depth = 0
    while isinstance(frozen, dict) and depth < len(path):
        frozen, depth = frozen.get(_key(path[depth])), depth + 1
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
    references = {text: _reference(name) for name, text in read}
    if not isinstance(value, str) or not read or len(references) != len(dict(read)):
        return None
    frozen = _replace_all(value, references)
    counts = Counter(name for name, _ in read)
    is_exact = all(frozen.count(_reference(name)) == n for name, n in counts.items())
    return frozen if is_exact and "\\${oc.env:" not in frozen else None


def _replace_all(text: str, replacements: dict[str, str]) -> str:
    longest_first = sorted(filter(None, replacements), key=len, reverse=True)
    if not longest_first:
        return text
    return re.sub("|".join(map(re.escape, longest_first)), lambda x: replacements[x[0]], text)


def _key(name: Any) -> Any:
    return name.name if isinstance(name, Enum) else name


def _stored(value: Any) -> Any:
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True, throw_on_missing=False)
    if isinstance(value, dict):
        return {_key(name): _stored(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stored(item) for item in value]
    if isinstance(value, Enum):
        return f"${{launcher.enum:{class_path(type(value))},'{value.name}'}}"
    if isinstance(value, PurePath):
        return "${launcher.path:'" + _stored(str(value)).replace("'", r"\'") + "'}"
    if isinstance(value, str) and value != REQUIRED:
        value = escape(value).replace(RUN_FOLDER, "${output_dir}")
    if not isinstance(value, str | int | float | None) or _MARK in str(value):
        raise _NotStorable
    return value


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def plain_path(value: Any) -> Any:
    """For our own keys, which hold a path as text."""
    found = re.fullmatch(r"\$\{launcher\.path:'(.*)'\}", value) if isinstance(value, str) else None
    return found[1].replace(r"\'", "'") if found else value


def schemas_in(node: DictConfig, raw: Tree, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The key and the dataclass of each outermost structured node below the top."""
    for name in (name for name, value in raw.items() if isinstance(value, dict)):
        if (cls := OmegaConf.get_type(node[name])) in (dict, None):
            yield from schemas_in(node[name], raw[name], f"{prefix}{name}.")
        elif name != "hydra":
            yield f"{prefix}{name}", class_path(cls)


@contextmanager
def hydra_config_of(config: DictConfig) -> Iterator[None]:
    """Lets `${hydra:…}` see this config. A caller's own is put back."""
    instance = HydraConfig.instance()
    before = instance.cfg
    instance.set_config(config)
    try:
        yield
    finally:
        instance.cfg = before


def absolute(frozen_path: Any) -> str:
    return os.path.abspath(os.path.expanduser(unescape(str(frozen_path))))
