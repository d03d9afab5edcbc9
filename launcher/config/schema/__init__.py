"""Every setting, declared once: in the modules here, and in the `schema` of each domain."""

from importlib import import_module

from launcher.config.schema.root import Config
from trainers.schema.base import OPTIONS, Component, Setting, members_of, settings_of
from trainers.schema.components import Task

# Importing a module registers its options. `evaluation` has imported those of the domains.
import_module(f"{__name__}.options")
import_module("trainers.partial_fc.schema")

#: The groups whose one option builds an object.
COMPONENTS = tuple(
    name
    for name, member in members_of(Config).items()
    if isinstance(member, type) and issubclass(member, Component)
)
#: The groups in conf/.
GROUPS = (*COMPONENTS, "tracker", "cluster", "experiment", "debug")


def task_schemas() -> dict[str, type[Task]]:
    """Return the schema of each shipped task, by name."""
    return {name: schema for name, schema in OPTIONS["task"].items() if issubclass(schema, Task)}


def option_key(group: str, name: str) -> str:
    """Return the key of an option's settings. Each tracker has a key of its own."""
    return f"tracker.{name}" if group == "tracker" else group


#: Every setting, by key. Options that share a key agree on all but its help and its type.
SETTINGS: dict[str, Setting] = dict(settings_of(Config)) | {
    key: declared
    for group, options in OPTIONS.items()
    for name, cls in options.items()
    for key, declared in settings_of(cls, f"{option_key(group, name)}.")
}
