"""What to say about a key that doesn't exist."""

from launcher.config.built_in import built_in_option, option_defaults
from launcher.config.old_names import instead_of_old
from launcher.config.schema import COMPONENTS, GROUPS, OPTIONS, SETTINGS
from launcher.config.sections import declaration, is_users_own
from launcher.config.tree import Tree, has, leaves
from trainers.errors import nearest


def explain_unknown(config: Tree, key: str) -> str:
    section, _, rest = key.partition(".")
    if key == "data":
        return "data: this takes only data=current. To choose a data set, use dataset=NAME."
    if inner := [name for name in SETTINGS if name.startswith(f"{key}.")]:
        return f"{key}: this is a section. Set one of its keys, such as {inner[0]}."
    if key in SETTINGS and section in ("cluster", "tracker"):
        choice = "cluster=slurm" if section == "cluster" else f"tracker={rest.partition('.')[0]}"
        return f"{key}: add {choice} to use this."
    present = [name for name, _ in leaves(config) if name != key]
    present = [name for name in present if name.startswith("hydra.") == (section == "hydra")]
    # The other keys that are present may be mistakes too.
    present = [name for name in present if section == "hydra" or _is_valid(config, name)]
    if section in COMPONENTS and section not in config:
        return f"{key}: this task has no {section}."
    if section in COMPONENTS and (option := built_in_option(section, config[section])):
        present += [name for name, _ in leaves({section: option_defaults(section, option)})]
        owners = [name for name in OPTIONS[section] if has(option_defaults(section, name), rest)]
        if owners and option not in owners:
            return (
                f"{key}: {section}={option} has no such key. "
                f"It belongs to {section}={' or '.join(owners)}."
            )
    return f"{key}: no such key. {_hint(key, list(dict.fromkeys(present)))}"


def _is_valid(config: Tree, key: str) -> bool:
    return key.endswith("._target_") or bool(declaration(config, key)) or is_users_own(config, key)


def _hint(key: str, present: list[str]) -> str:
    section, _, name = key.rpartition(".")
    siblings = {k.removeprefix(f"{section}."): k for k in present if k.startswith(f"{section}.")}
    elsewhere = [k for k in present if k.endswith(f".{name}") or k == name]
    if close := nearest(name, siblings, cutoff=0.65):
        return f"Did you mean {siblings[close]}?"
    if elsewhere:
        return f"Did you mean {' or '.join(elsewhere)}?"
    if ours := instead_of_old(name):
        return ours
    if not siblings and (close := nearest(key, [*present, *GROUPS])):
        return f"Did you mean {close}?"
    if names := [x for x in siblings if x[0] != "_"]:
        return f"{section} has {', '.join(names)}."
    return "--help lists the keys."


def misspelled(name: str, ours: list[str]) -> str | None:
    """The name of ours that a user's own key is too close to."""
    swapped = (other for other in ours if sorted(other) == sorted(name) and other[0] == name[0])
    return nearest(name, ours, cutoff=0.84) or next(swapped, None)
