"""Makes a checked config from overrides, or from a saved config and overrides.

Hydra composes the files, and we freeze and validate the result.
"""

import copy
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from omegaconf import DictConfig, OmegaConf, flag_override, open_dict
from omegaconf.errors import OmegaConfBaseException

from launcher.config.built_in import built_in_option, fill_defaults, missing_defaults
from launcher.config.choices import (
    RECIPES,
    RecipeFiles,
    check_choice,
    drop_note,
    for_hydra,
    names_in,
    package_of,
    rate_if_pretrained,
    refuse_option_off_path,
    use_if_pretrained,
    with_needed_plus,
    with_synthetic_of_task,
)
from launcher.config.freeze import Draft, freeze, schemas_in
from launcher.config.overrides import Override, UnknownKey, apply_override
from launcher.config.schema import COMPONENTS, GROUPS, OPTIONS, SETTINGS
from launcher.config.search_path import SearchPath
from launcher.config.tree import (
    META,
    Tree,
    assign,
    copier,
    has,
    leaves,
    map_text,
    remove,
    select,
    to_tree,
    unescape,
    without_meta,
)
from launcher.config.validate import SchemaCheck, missing_extras, missing_files
from launcher.errors import ConfigError

_ComposeFiles = Callable[[Sequence[Override]], DictConfig]


class _Composition(NamedTuple):
    """The config that a set of options gives, before any value is overridden."""

    copy: Callable[[], DictConfig]
    view: Tree  # the same as plain dicts, with a META section
    notes: list[str]
    pretrained_rate: float | None


class Composer:
    """Composes configs from one search path, with one call to Hydra for each set of options.

    `saved` is a config that is laid over the files, such as that of a run. `find_start` is given
    the key `weights` or `fork_from` and its path, and returns the path that the config keeps.
    """

    def __init__(
        self,
        search_path: SearchPath | None = None,
        root: str = "config",
        saved: Tree | None = None,
        find_start: Callable[[str, str], str] = lambda key, path: path,
    ) -> None:
        self.search_path, self.root, self.saved = search_path or SearchPath(), root, saved
        self._find_start = cache(find_start)  # so that all jobs of a sweep get the same answer
        #: The notes for the user about the configs composed so far, as an ordered set.
        self.notes: dict[str, None] = {}
        self._recipes = RecipeFiles(self.search_path, root)
        self._composition = lru_cache(maxsize=128)(self._compose_options)

    def compose(self, arguments: Sequence[str], complete: bool = True) -> Tree:
        """Return the frozen config, or raise one `ConfigError` with every problem.

        Unless `complete`, files aren't looked for and required values may be missing.
        """
        return self.finish(self.draft(arguments), complete)

    def print_notes(self) -> None:
        """Print the notes to stderr. Under torchrun, only each node's first process does."""
        if os.environ.get("LOCAL_RANK", "0") != "0":
            return
        for note in self.notes:
            print(f"note: {note}", file=sys.stderr)

    def is_choice(self, override: Override) -> bool:
        """Return whether the override chooses a group's option, rather than setting a value."""
        group, text = override.key.partition("@")[0], override.text or ""
        is_group = group != "hydra" and self.search_path.is_group(group)
        if group == "debug" and text.lower() in ("true", "false", "0", "1"):
            return False  # many projects have a switch of their own by this name
        return (is_group or override.key == "hydra") and not text.startswith("{")

    def draft(self, arguments: Sequence[str], skip_missing: bool = False) -> Draft:
        """Apply the overrides, and collect their problems. This raises only if Hydra can't compose.

        With `skip_missing`, a group may be `???`.
        """
        overrides, choices, values, problems = [], [], [], []
        # The sections whose option was refused. We can't tell which keys they would have.
        unknown_sections: list[str] = []
        # data=current sets no key, since many projects have a key or a group named `data`.
        accepts_data = "data=current" in arguments
        for argument in (argument for argument in arguments if argument != "data=current"):
            override = None
            try:
                override = Override.parse(argument)
                overrides.append(override)
                if not self.is_choice(override):
                    if override.prefix == "+":  # a + would make it a new key, with no error
                        refuse_option_off_path(override)
                    if override.key != "hydra.searchpath":
                        values.append(override)
                    continue
                if self.saved is not None and override.key == "experiment":
                    raise ConfigError(
                        f"{override}: a saved config is a whole recipe. Leave it out."
                    )
                check_choice(self.search_path, override)
                choices.append(override)
            except ConfigError as error:
                problems += error.problems
                if override:
                    overrides.pop()
                    unknown_sections += (
                        COMPONENTS if override.key in RECIPES else [package_of(override)]
                    )
        try:
            shared = self._composition(tuple(choices), skip_missing)
        except ConfigError as error:
            raise ConfigError(*(problems or error.problems)) from error

        config, view = shared.copy(), shared.view
        draft = Draft(config, copy.deepcopy(view[META]), overrides, shared.notes, problems)
        if accepts_data:
            draft.meta["data"] = "current"
        for override in values:
            try:
                if not override.key.startswith(tuple(f"{key}." for key in unknown_sections)):
                    apply_override(config, view, override)
                    if "_target_" in str(override):  # the section has another schema now
                        view = to_tree(config) | {META: draft.meta}
                    continue
            except UnknownKey as error:
                draft.unknown[override.key] = str(error)
            except ConfigError as error:
                problems += error.problems
            overrides.remove(override)
        if shared.pretrained_rate:
            use_if_pretrained(config, shared.pretrained_rate, values)
        return draft

    def finish(
        self, draft: Draft, complete: bool, job_number: int | None = None, to_show: bool = False
    ) -> Tree:
        """Freeze and validate a draft, or raise one `ConfigError` with every problem.

        Args:
            draft: The result of `draft`.
            complete: Whether the config's files must exist, and its required values be given.
            job_number: The job's number, if it is part of a sweep.
            to_show: Whether to write out the run's folder where it is known, as for `--cfg`.
        """
        self.notes |= dict.fromkeys(draft.notes)
        config, resolver = freeze(draft, job_number, to_show)
        if hidden := ", ".join(dict.fromkeys(resolver.hidden_values.moved)):
            self.notes[f"{hidden}: a secret is not saved, so a resume needs it again."] = None
        fill_defaults(config)
        found = SchemaCheck(config, skipped=resolver.problems | resolver.waiting)
        problems = [*draft.problems, *draft.unknown.values(), *resolver.problems.values()]
        problems += [*found.problems.values(), *found.conflicts]
        for key in ("weights", "fork_from"):
            if isinstance(config[key], str):
                config[key] = self._find_start(key, config[key])
        if complete:
            problems += [*found.incomplete, *resolver.waiting.values(), *missing_extras(config)]
            folder = config["output_dir"]
            # A run that exists has its starting weights already, and checks its data itself.
            if not (folder and os.path.isfile(unescape(f"{folder}/run.json"))):
                wrong = found.problems | resolver.problems | resolver.waiting
                paths = (key for key, setting in SETTINGS.items() if setting.exists)
                problems += missing_files(config, [key for key in paths if key not in wrong])
        if problems:
            raise ConfigError(*problems)
        return config

    def _compose_options(self, choices: tuple[Override, ...], skip_missing: bool) -> _Composition:
        notes: list[str] = []
        meta: Tree = {}
        if self.saved is None:
            config = self._compose_files(choices, skip_missing, notes)
        else:
            with self.search_path.active():
                config, meta = compose_saved(
                    self.saved,
                    choices,
                    lambda ours: self._compose_files(ours, skip_missing, []),
                    self.search_path,
                    notes,
                )
        view = to_tree(config)
        for key, value in list(missing_defaults(view)):
            # A frozen schema refuses this, and gets its defaults later.
            with flag_override(config, "readonly", False), suppress(OmegaConfBaseException):
                OmegaConf.update(config, key, value, force_add=True)
                assign(view, key, value)
        chosen = view["hydra"]["runtime"]["choices"].items()
        options = {key: name for key, name in chosen if name and not key.startswith("hydra")}
        own = meta.get("own", [])
        if self.saved is None:
            own += [group for group, name in options.items() if self._hides_ours(group, name)]
        schemas = {k: cls for k, cls in meta.get("schemas", {}).items() if has(view, k)}
        schemas |= schemas_in(config, view)
        view[META] = meta | {"options": options, "own": own, "schemas": schemas}
        rate = rate_if_pretrained(
            view,
            self.saved or {},
            self._with_synthetic_of_task(choices),
            self._recipes,
            self.search_path,
        )
        return _Composition(copier(config), view, notes, rate)

    def _hides_ours(self, group: str, name: object) -> bool:
        """Return whether this option is a file of the user's with the name of one of ours."""
        is_our_name = isinstance(name, str) and name in OPTIONS.get(group, ())
        return is_our_name and not self.search_path.is_built_in(f"{group}/{name}")

    def _with_synthetic_of_task(self, choices: Sequence[Override]) -> Sequence[Override]:
        """Return the choices, with the task's own option in place of `dataset=synthetic`."""
        if not any(choice.key == "dataset" for choice in choices):
            return choices
        task = next(iter(self._recipes.chosen("task", choices, RECIPES)), None)
        return [with_synthetic_of_task(choice, task) for choice in choices]

    def _compose_files(
        self, choices: Sequence[Override], skip_missing: bool, notes: list[str]
    ) -> DictConfig:
        choices = self._with_synthetic_of_task(choices)
        edited = self._recipes.drop_replaced_values(choices, notes)
        search_path, root, recipes = self.search_path, self.root, self._recipes
        try:
            config = search_path.compose(root, for_hydra(choices), edited, skip_missing)
        except ConfigError:
            choices = with_needed_plus(search_path, root, choices)
            config = search_path.compose(root, for_hydra(choices), edited, skip_missing)
        before = dict(edited)
        recipes.drop_unused_values(choices, edited, config, notes)
        if edited != before:
            config = search_path.compose(root, for_hydra(choices), edited, skip_missing)
        return config


def is_whole(saved: Tree) -> bool:
    """Return whether a saved config names its task, rather than only changing some settings."""
    return has(saved, "task._target_")


def compose_saved(
    saved: Tree,
    choices: Sequence[Override],
    compose_files: _ComposeFiles,
    search_path: SearchPath,
    notes: list[str],
) -> tuple[DictConfig, Tree]:
    """Lay a saved config over the chosen options.

    Return the result, and the saved `META` section without the options that were replaced.
    """
    values, meta = map_text(without_meta(saved), str), map_text(saved.get(META, {}), str)
    options = meta.setdefault("options", {})
    # These groups lie under the saved values. `debug` and the user's own groups go on top.
    under = set(GROUPS) - {"debug"}
    ours = [choice for choice in choices if choice.key in under or choice.key.startswith("hydra")]
    own = [choice for choice in choices if choice not in ours]
    # Compose with the saved task's option, or with none, so that the default task adds nothing.
    task = built_in_option("task", saved.get("task"))
    implied = [Override("", "task", task) if task else Override("~", "task", None)]
    is_typed = any(choice.key == "task" for choice in ours)
    config = compose_files([*(implied if is_whole(saved) and not is_typed else []), *ours])

    for choice in choices:
        package = package_of(choice)
        if has(values, package) and not _is_same(choice, values, options, config):
            dropped = remove(values, package)
            options.pop(choice.key, None)
            if keys := [key for key, _ in leaves({package: dropped}) if "_target_" not in key]:
                notes.append(drop_note(choice, "the saved config", keys))
        elif has(values, package) and choice in own:
            own.remove(choice)

    with open_dict(config):
        for name in values.keys() & set(GROUPS):
            if name == "tracker" or has(values, f"{name}._target_"):
                config.pop(name, None)
                config.hydra.runtime.choices.pop(name, None)
        config.merge_with(values, {"hydra": meta.pop("hydra", {})})
        if added := [replace(choice, prefix="+") for choice in own if choice.prefix != "~"]:
            extra = search_path.compose(None, for_hydra(added))
            chosen = extra.hydra.runtime.choices  # which lacks a list of options
            options |= {c.key: chosen[c.key] for c in added if c.key in chosen}
            config.merge_with(OmegaConf.masked_copy(extra, [*map(str, extra.keys() - {"hydra"})]))
        config.hydra.runtime.choices.update(options)
    return config, meta


def _is_same(choice: Override, values: Tree, options: Tree, config: DictConfig) -> bool:
    """Return whether a choice names the option that the saved config has already."""
    if choice.prefix == "~" or choice.text == "null":
        return False
    names, key = names_in(choice), choice.key
    if key == "tracker":
        return isinstance(values[key], dict) and set(values[key]) == set(names) - {"none"}
    if key in options:
        return names == (options[key] if isinstance(options[key], list) else [options[key]])
    target = select(values, f"{key}._target_")
    return key == "cluster" or (target and target == OmegaConf.select(config, f"{key}._target_"))
