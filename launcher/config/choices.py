"""Overrides that choose a group's option, and the values that follow from such a choice."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product

from hydra.core.default_element import ResultDefault
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.built_in import built_in_option, pretrained_rates
from launcher.config.overrides import Override, parse_with_hydra, split_items
from launcher.config.schema import COMPONENTS, GROUPS, OPTIONS
from launcher.config.search_path import BUILT_IN_ROOT, SearchPath
from launcher.config.tree import Tree, has, leaves, remove, select, to_tree
from launcher.config.yaml_files import ConfigFile
from launcher.errors import ConfigError
from trainers.errors import nearest
from trainers.schema.components import Task

#: The groups whose files set values and choose options for other groups. We call such a file a
#: recipe.
RECIPES = ("task", "experiment")
_OFF = ("false", "off", "no", "none", "null", "0", "o0")
#: What to suggest to someone who takes a group for a switch, as in amp=false.
_OPTION_FOR_OFF = {"amp": "fp32", "tracker": "none"}
_OPTION_FOR_ON = {"amp": "auto", "tracker": "tensorboard"}
_RATE_KEY = "optimizer.lr"
#: The shipped files whose learning rate is meant for training from scratch, unlike a recipe's.
_FOR_NEW_MODELS = ("optimizer/", "dataset/")


def names_in(choice: Override) -> list[str]:
    """Return the names of the options in a choice, such as a and b in `tracker=[a,b]`."""
    text = choice.text or ""
    items = split_items(text[1:-1]) if text.startswith("[") and text.endswith("]") else [text]
    return [item.strip("'\"") for item in items]


def check_choice(search_path: SearchPath, choice: Override) -> None:
    """Refuse a choice that names no option, or several where only one can be used."""
    group, text = choice.key.partition("@")[0], choice.text or ""
    if choice.prefix == "~" and choice.key in COMPONENTS:
        raise ConfigError(f"{choice}: this can't be removed. Choose an option with {group}=NAME.")
    if choice.prefix == "~" or (text == "null" and choice.key not in COMPONENTS):
        return
    if (choice.key, text) == ("dataset", "synthetic"):  # the task decides which option this is
        return
    if not text.startswith(("[", "'", '"')) and ("," in text or "(" in text):
        raise ConfigError(f"{choice}: this is several options. Add -m to sweep over them.")
    names = names_in(choice)
    if choice.key in COMPONENTS and len(OPTIONS[group].keys() & names) > 1:
        raise ConfigError(f"{choice}: a run has one {group}. To sweep, use -m {group}=a,b.")
    for name in names:
        if "${" not in name and not search_path.source_of(f"{group}/{name}"):
            refuse_option_off_path(replace(choice, text=name))
            options = search_path.options(group)
            close = nearest(name, options)
            if name.lower() in _OFF:
                close = _OPTION_FOR_OFF.get(group, close)
            elif name.lower() in ("true", "on"):
                close = _OPTION_FOR_ON.get(group, close)
            hint = f"Did you mean {close}? " if close else ""
            raise ConfigError(f"{choice}: no such option. {hint}Options: {', '.join(options)}.")


def refuse_option_off_path(override: Override) -> None:
    """Refuse an override whose option is in conf/ or configs/, but not on the search path."""
    for folder, suffix in product(("conf", "configs"), ("yaml", "yml")):
        if os.path.isfile(file := f"{folder}/{override.key}/{override.text}.{suffix}"):
            raise ConfigError(f"{override}: to use {file}, add --config-dir {folder}.")


def for_hydra(choices: Sequence[Override]) -> list[str]:
    """Return the choices as Hydra's arguments.

    Names are quoted, so that 50 and 1.10 are names too, and null becomes an empty list.
    """

    def spelled(choice: Override) -> Override:
        if choice.text is None or choice.text.startswith(("[", "'", '"')):
            return choice
        return replace(choice, text="[]" if choice.text == "null" else f"'{choice.text}'")

    return [str(spelled(choice)) for choice in choices]


def with_synthetic_of_task(choice: Override, task: str | None) -> Override:
    """Return the choice, with the task's own generated data in place of `dataset=synthetic`."""
    schema = OPTIONS["task"].get(task or "", Task)
    if (choice.key, choice.text) == ("dataset", "synthetic") and issubclass(schema, Task):
        return replace(choice, text=schema.synthetic)
    return choice


def with_needed_plus(
    search_path: SearchPath, root: str | None, choices: Sequence[Override]
) -> list[Override]:
    """Return the choices of our own groups with a + exactly where Hydra needs one.

    Hydra wants a + for a group that no defaults list has, and refuses it for the others. We take
    either form.
    """
    ours = {c.key: c for c in choices if c.key in GROUPS and c.prefix != "~"}
    context = [c for c in choices if c.key not in GROUPS and c.prefix == "+"]
    context += [c for c in choices if c.key in RECIPES and c.prefix == "~"]
    for key in sorted(ours, key=_composition_order):
        others = [
            c for k, c in ours.items() if k != key and k in RECIPES[: _composition_order(key)]
        ]
        try:
            plain = replace(ours[key], prefix="")
            search_path.defaults_list(root, for_hydra([*context, *others, plain]))
            ours[key] = plain
        except ConfigError as error:
            if f"+{key}=" not in str(error):  # the cause lies elsewhere
                continue
            if key in ("head", "loss") and not ours[key].prefix:
                task = ours.get("task", "this task")
                raise ConfigError(f"{ours[key]}: {task} has no {key}.") from error
            ours[key] = replace(ours[key], prefix="+")
    rest = [c for c in choices if c.key not in ours]
    return [*ours.values(), *rest]


def _composition_order(key: str) -> int:
    """Return a sort key that puts the task first, the experiment second, and the rest last."""
    return (*RECIPES, key).index(key)


def package_of(choice: Override) -> str:
    """Return the key under which a chosen option's values go."""
    group, _, package = choice.key.partition("@")
    return package or group.replace("/", ".")


def drop_note(choice: Override, source: str, keys: Sequence[str]) -> str:
    """Return the note which tells the user that a choice has dropped these keys."""
    return f"{choice.key}={choice.text} drops what {source} had set: {', '.join(keys)}."


class RecipeFiles:
    """The files of the task and the experiment, and the options that they would choose.

    If the user chooses another option for a group, these files' values for that group are dropped.
    """

    def __init__(self, search_path: SearchPath, root: str | None) -> None:
        self._search_path, self._root = search_path, root
        self.defaults, self.load = cache(self._defaults_list), cache(search_path.load)

    def chosen(self, key: str, choices: Sequence[Override], by: Sequence[str]) -> list[str]:
        """Return the options of a group, given only the choices for the groups in `by`."""
        defaults = self.defaults(tuple(choice for choice in choices if choice.key in by))
        group, _, package = key.partition("@")

        def is_chosen(default: ResultDefault) -> bool:
            if not default.is_self:
                return default.override_key == key
            # For a file with a defaults list of its own, Hydra doesn't say what chose it.
            is_base = str(default.parent).rpartition("/")[0] == group
            packages = [package] if package else ["", group.replace("/", ".")]
            is_in_group = str(default.config_path).rpartition("/")[0] == group
            return is_in_group and not is_base and default.package in packages

        return [
            _stem(str(d.config_path).removeprefix(f"{group}/")) for d in filter(is_chosen, defaults)
        ]

    def source_of(self, key: str, value: object, choices: Sequence[Override]) -> str | None:
        """Return the last of the chosen files that gives the key this value."""
        for default in reversed(self.defaults(tuple(choices))):
            path, prefix = str(default.config_path), f"{default.package or ''}.".lstrip(".")
            if key.startswith(prefix):
                content = self.load(path).content
                if select(content, key.removeprefix(prefix)) == value:
                    return path
        return None

    def drop_replaced_values(
        self, choices: Sequence[Override], notes: list[str]
    ) -> dict[str, ConfigFile]:
        """Return copies of the recipes without their values for the options that were replaced.

        The result is by config path, and `notes` gets a line for each change.
        """
        edited: dict[str, ConfigFile] = {}
        for choice, path, package in self._replacements(choices):
            file = edited.get(path) or copy.deepcopy(self.load(path))
            keys = [key for key, _ in leaves({package: remove(file.content, package)})]
            if keys:
                notes.append(drop_note(choice, path, keys))
            edited[path] = file
        return edited

    def drop_unused_values(
        self,
        choices: Sequence[Override],
        edited: dict[str, ConfigFile],
        config: DictConfig,
        notes: list[str],
    ) -> None:
        """Drop from `edited` the values that refer to a key of a replaced option.

        An example is `${dataset.path}/test.bin`, if the chosen data set has no path. `notes` gets a
        line for each change.
        """
        recipes = [choice for choice in choices if choice.key in RECIPES]
        recipe_config = cache(
            lambda: to_tree(self._search_path.compose(self._root, for_hydra(recipes)))
        )
        for choice in (choice for choice in choices if choice.key not in RECIPES):
            pattern = re.compile(rf"\$\{{({re.escape(package_of(choice))}\.[\w.]+)\}}")
            for path in (str(d.config_path) for d in self._recipe_files(choices) if not d.package):
                for key, value in leaves((edited.get(path) or self.load(path)).content):
                    used = pattern.findall(str(value))
                    if any(not has(to_tree(config), k) and has(recipe_config(), k) for k in used):
                        edited[path] = copy.deepcopy(edited.get(path) or self.load(path))
                        remove(edited[path].content, key)
                        notes.append(drop_note(choice, path, [key]))

    def _replacements(self, choices: Sequence[Override]) -> Iterator[tuple[Override, str, str]]:
        """Yield each choice that replaces an option for which a recipe has values.

        With it come the recipe's config path, and the key of those values in that file.
        """
        last = {choice.key: choice for choice in choices if choice.prefix != "~"}
        if last.keys() == {"task"} and self._root == BUILT_IN_ROOT:
            return  # as on a resume: there is no experiment, so Hydra needn't be asked
        # A nested group comes before the group that holds it.
        for key in sorted(last.keys() - {"experiment"}, key=lambda k: (-len(k), k)):
            typed, others = set(map(_stem, names_in(last[key]))), set(RECIPES) - {key}
            for default in self._recipe_files(choices):
                path, prefix = str(default.config_path), f"{default.package or ''}.".lstrip(".")
                source, package = path.partition("/")[0], package_of(last[key])
                values = select(self.load(path).content, package.removeprefix(prefix))
                if source == key or not package.startswith(prefix) or not isinstance(values, dict):
                    continue
                recipe_options = self.chosen(key, choices, [*others])
                if recipe_options and source == "task" and not typed.issuperset(recipe_options):
                    recipe_options = self.chosen(key, choices, ["task"])
                # With no option of its own, a file's values are for whichever is chosen.
                if not typed.issuperset(recipe_options) or (
                    not recipe_options and "_target_" in values
                ):
                    yield last[key], path, package.removeprefix(prefix)

    def _recipe_files(self, choices: Sequence[Override]) -> list[ResultDefault]:
        defaults = self.defaults(tuple(choice for choice in choices if choice.key in RECIPES))
        return [d for d in defaults if str(d.config_path).partition("/")[0] in RECIPES]

    def _defaults_list(self, choices: tuple[Override, ...]) -> list[ResultDefault]:
        search_path, root = self._search_path, self._root
        with suppress(ConfigError):
            return search_path.defaults_list(root, for_hydra(choices))
        # If this fails too, the list needs the other choices, and so has no option of its own.
        with suppress(ConfigError):
            with_plus = with_needed_plus(search_path, root, choices)
            return search_path.defaults_list(root, for_hydra(with_plus))
        return []


def _stem(name: str) -> str:
    return name.removesuffix(".yaml").removesuffix(".yml")


def rate_if_pretrained(
    view: Tree,
    saved: Tree,
    choices: Sequence[Override],
    recipes: RecipeFiles,
    search_path: SearchPath,
) -> float | None:
    """Return the rate that conf/pretrained_lr.yaml lists for the chosen model and optimizer.

    The result is None if a task, an experiment or the user has set a rate. A model's own file can't
    set it: the rate depends on the optimizer, and Hydra would let it win over the rate in a user's
    optimizer file.
    """
    rates = pretrained_rates().get(built_in_option("model", view.get("model")) or "", {})
    rate = rates.get(built_in_option("optimizer", view.get("optimizer")) or "")
    if rate is None:
        return None
    if all(select(saved, key) == select(view, key) for key in (_RATE_KEY, "optimizer._target_")):
        return None
    file = recipes.source_of(_RATE_KEY, select(view, _RATE_KEY), choices)
    if file and file.startswith(_FOR_NEW_MODELS) and search_path.is_built_in(file):
        return rate
    return None


def use_if_pretrained(config: DictConfig, rate: float, overrides: Sequence[Override]) -> None:
    """Set the rate if the model has pretrained weights, and no override gives a rate."""
    if any(map(_gives_rate, overrides)):
        return
    with suppress(OmegaConfBaseException):  # validation reports what can't be resolved
        if config.model.name and config.model.get("pretrained", True):
            OmegaConf.update(config, _RATE_KEY, rate)


def _gives_rate(override: Override) -> bool:
    if override.key != "optimizer":
        return override.key == _RATE_KEY
    parsed = parse_with_hydra(str(override))
    value = parsed.value() if parsed else None
    return isinstance(value, dict) and "lr" in value
