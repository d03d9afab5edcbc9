"""From overrides to a checked config: choose files, merge, override, resolve, validate."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.choices import choose_layers
from launcher.config.keys import explain_unknown, is_known, is_users_own, kind_of
from launcher.config.kinds import show
from launcher.config.library import Library, built_in, built_in_option
from launcher.config.overrides import Override
from launcher.config.rules import misfits, missing_files
from launcher.config.schema import KEYS, PARTS
from launcher.config.sources import BUILT_IN_ROOT, read_config_file
from launcher.config.tree import Tree, has, leaves, map_text, merge_into, nested, select
from launcher.config.validate import fill_defaults, validate
from launcher.errors import ConfigError
from launcher.runs.folder import RunFolder

_FOLDER_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
# Settings of Hydra's own job runner that describe what ours does anyway.
_HARMLESS = {"hydra.job.chdir": False, "hydra.output_subdir": None}


@dataclass(frozen=True)
class Composer:
    library: Library
    root: str = "config"
    saved: Tree | None = None  # a whole config that lies over the files

    @classmethod
    def create(
        cls, config_dirs: Sequence[Path] = (), root: str = "config", saved: Path | None = None
    ) -> "Composer":
        library = Library(config_dirs) if config_dirs else built_in()
        if not library.has(root):
            raise ConfigError(f"--config-name: there is no {root}.yaml. Check --config-dir.")
        own_root = library.file(root)
        if own_root and not library.has_defaults_list(root):
            # Not a root of defaults lists, but settings, such as a run's config.yaml.
            root, saved = BUILT_IN_ROOT, saved or own_root
        return cls(library, root, _read_saved(saved) if saved else None)

    def compose(self, arguments: Sequence[str], complete: bool = True) -> Tree:
        """Raises one ConfigError with every problem. Unless `complete`, files aren't looked for."""
        problems: list[str] = []
        choices, values = self._sort(arguments, problems)
        try:
            layers, options, unsettled = choose_layers(self.library, self.root, choices, problems)
        except ConfigError as error:
            raise ConfigError(*problems, *error.problems) from error
        config: Tree = {}
        for layer in layers:
            if self._is_wanted(layer.path, layer.parent, choices):
                merge_into(config, layer.values)
        self._lay_saved_over(config, {choice.key for choice in choices})
        fill_defaults(config)
        for override in values:
            # With the group's option unknown, so are its keys.
            if override.key.partition(".")[0] not in unsettled:
                try:
                    _apply(config, override)
                except ConfigError as error:
                    problems += error.problems
        fill_defaults(config)
        wrong = _resolve(config, options)
        problems += _take_hydra_settings(config)
        wrong = validate(config, complete) | wrong
        problems += [*wrong.values(), *misfits(config, wrong)]
        folder = config["output_dir"] if "output_dir" not in wrong else None
        # A run that exists has its starting weights already, and checks its data itself.
        if complete and not (folder and RunFolder(Path(folder)).holds_run):
            problems += missing_files(config, wrong)
        if problems:
            raise ConfigError(*problems)
        return config

    def _sort(
        self, arguments: Sequence[str], problems: list[str]
    ) -> tuple[list[Override], list[Override]]:
        """Into choices of a group's option, and values of keys."""
        choices, values = [], []
        for argument in arguments:
            try:
                override = Override.parse(argument)
            except ConfigError as error:
                problems += error.problems
                continue
            group, text = override.key.partition("@")[0], override.text or ""
            if self.saved is not None and group == "experiment":
                problems.append(f"{override}: a saved config is a whole recipe. Leave this out.")
            elif self.library.is_group(group) and not text.startswith("{"):
                choices.append(override)
            else:
                values.append(override)
        return choices, values

    def _is_wanted(self, path: str, parent: str, choices: list[Override]) -> bool:
        """The default task's files must not leak into the saved config of a user's own task."""
        chosen = {choice.key for choice in choices}
        task = (self.saved or {}).get("task")
        if not task or "task" in chosen or built_in_option("task", task):
            return True
        from_task = path.startswith("task/") or parent.startswith("task/")
        return not from_task or path.partition("/")[0] in chosen

    def _lay_saved_over(self, config: Tree, chosen: set[str]) -> None:
        for name, value in (self.saved or {}).items():
            if name in chosen:
                continue
            if name == "tracker" or has({name: value}, f"{name}._target_"):
                config.pop(name, None)
            merge_into(config, {name: value})


def _read_saved(path: Path) -> Tree:
    file = path / "config.yaml" if path.is_dir() else path
    saved: Tree = {}
    for key, value in OmegaConf.to_container(read_config_file(file)[0]).items():  # type: ignore[union-attr]
        merge_into(saved, nested(str(key), value))
    if isinstance(folder := saved.get("output_dir"), str) and RunFolder(Path(folder)).holds_run:
        saved["output_dir"] = None
    return saved


def _apply(config: Tree, override: Override) -> None:
    key, (parent_key, _, name) = override.key, override.key.rpartition(".")
    key = "output_dir" if key in _FOLDER_KEYS else key
    parent, current = select(config, parent_key), select(config, key)
    if override.prefix == "~":
        if not (has(config, key) and is_users_own(config, key)):
            known = f"{key}: this key can't be removed. Give it another value, or null."
            raise ConfigError(known if has(config, key) else explain_unknown(config, key))
        del parent[int(name) if isinstance(parent, list) else name]
        return

    kind = kind_of(config, key)
    if (kind and kind.verbatim) or (kind is None and isinstance(current, str) and current != "???"):
        value = override.verbatim_value(bool(kind and kind.is_list))
    else:
        value = override.value()
    if isinstance(parent, list) and has(config, key):
        parent[int(name)] = value
        return
    if not has(config, key) and not key.startswith("hydra."):
        if is_users_own(config, key) and not override.prefix:
            adding = f" If the constructor takes it, write +{override}."
            raise ConfigError(explain_unknown(config, key) + adding)
        if not is_known(config, key) and (not override.prefix or has(config, parent_key)):
            raise ConfigError(explain_unknown(config, key))
    if isinstance(current, dict) and not isinstance(value, dict) and not is_users_own(config, key):
        raise ConfigError(explain_unknown(config, key))
    is_text = isinstance(value, str) and "${" not in value
    if kind is None and isinstance(current, int | float) and is_text:
        raise ConfigError(f"{key}: expected a value like {show(current)}, got {value}.")
    if kind is None and type(current) is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    merge_into(config, nested(key, copy.deepcopy(value)))


def _resolve(config: Tree, options: Tree) -> dict[str, str]:
    """Replace interpolations in place, and return a message for each key that fails."""
    pending = {key: value for key, value in leaves(config) if "${" in str(value)}
    if not pending:
        return {}
    problems = {}
    runtime = {"hydra": {"runtime": {"cwd": str(Path.cwd()), "choices": options}}}
    node = OmegaConf.create(runtime)
    for key, value in leaves(config):
        try:
            value = map_text(value, lambda text: text.replace("${hydra:", "${hydra."))
            OmegaConf.update(node, key, value, merge=False)
        except OmegaConfBaseException:
            problems[key] = (
                f"{key}: can't read the interpolation in {value}. For text, write \\${{."
            )
    for key in pending.keys() - problems.keys():
        try:
            value = OmegaConf.select(node, key, throw_on_missing=True)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
            merge_into(config, nested(key, value))
        except (OmegaConfBaseException, RecursionError) as error:
            problems[key] = f"{key}: can't resolve {pending[key]}: {str(error).splitlines()[0]}."
    # A top-level key that only feeds interpolations has done its work.
    ours = {key.partition(".")[0] for key in KEYS} | {*PARTS, "tracker", "hydra"}
    for name in set(re.findall(r"\$\{(\w+)[.}]", str(pending))) - ours:
        config.pop(name, None)
    return problems


def _take_hydra_settings(config: Tree) -> list[str]:
    problems = []
    for key, value in leaves({"hydra": config.pop("hydra", {})}):
        if key == "hydra.run.dir":
            config["output_dir"] = config.get("output_dir") or value
        elif key not in _FOLDER_KEYS and _HARMLESS.get(key, ...) != value:
            problems.append(
                f"{key}: jobs don't run in Hydra's own runner, so this would have no effect. "
                "See output_dir and log.level."
            )
    return problems
