"""Every setting, declared once: in the modules here, and in the `schema` of each domain."""

import pkgutil
from importlib import import_module

from launcher.config.schema.root import Config
from trainers import domains
from trainers.schema.base import OPTIONS, Component, Setting, members_of, settings_of

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
import_module("trainers.partial_fc.schema")
for _module in pkgutil.iter_modules(domains.__path__):
    import_module(f"{domains.__name__}.{_module.name}.schema")

#: The groups whose one option builds an object.
COMPONENTS = tuple(
    name
    for name, member in members_of(Config).items()
    if isinstance(member, type) and issubclass(member, Component)
)
#: The groups in conf/.
GROUPS = (*COMPONENTS, "tracker", "cluster", "experiment", "debug")


def option_key(group: str, name: str) -> str:
    """Where an option's settings are in a config. Trackers stand side by side."""
    return f"tracker.{name}" if group == "tracker" else group


#: By key. Where options declare the same key, they agree on all but its help and its type.
SETTINGS: dict[str, Setting] = dict(settings_of(Config)) | {
    key: declared
    for group, options in OPTIONS.items()
    for name, cls in options.items()
    for key, declared in settings_of(cls, f"{option_key(group, name)}.")
}
