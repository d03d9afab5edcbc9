"""Composes from a saved config, whose sections are laid over those of the files."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from omegaconf import DictConfig, OmegaConf, open_dict

from launcher.config.built_in import built_in_option
from launcher.config.choices import drop_note, for_hydra, names_in, package_of
from launcher.config.overrides import Override
from launcher.config.schema import GROUPS
from launcher.config.search_path import SearchPath
from launcher.config.tree import META, Tree, has, leaves, map_text, remove, select, without_meta

_ComposeFiles = Callable[[Sequence[Override]], DictConfig]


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
    """Return the config, and what is still true of its `META` section."""
    values, meta = map_text(without_meta(saved), str), map_text(saved.get(META, {}), str)
    options = meta.setdefault("options", {})
    # These groups lie under the saved values. `debug` and the user's own groups go on top.
    under = set(GROUPS) - {"debug"}
    ours = [choice for choice in choices if choice.key in under or choice.key.startswith("hydra")]
    own = [choice for choice in choices if choice not in ours]
    # A shipped task brings its own files, and the default task's must not leak into another.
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
