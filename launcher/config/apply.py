"""Sets one override's value in a config."""

from launcher.config.keys import explain_unknown, is_known, is_users_own, kind_of
from launcher.config.kinds import show
from launcher.config.overrides import Override
from launcher.config.schema import KEYS
from launcher.config.tree import REQUIRED, Tree, has, merge_into, nested, select
from launcher.errors import ConfigError


class UnknownKey(ConfigError):
    pass


def apply_override(config: Tree, override: Override) -> None:
    key, (parent_key, _, name) = override.key, override.key.rpartition(".")
    key = "output_dir" if key == "hydra.run.dir" else key
    parent, current = select(config, parent_key), select(config, key)
    if override.prefix == "~":
        if not (has(config, key) and is_users_own(config, key)):
            known = f"{key}: this key can't be removed. Give it another value, or null."
            raise ConfigError(known if has(config, key) else explain_unknown(config, key))
        del parent[int(name) if isinstance(parent, list) else name]
        return

    kind = kind_of(config, key)
    if (
        (kind and kind.verbatim)
        or key.startswith("hydra.sweep")
        or (kind is None and isinstance(current, str) and current != REQUIRED)
    ):
        value = override.verbatim_value(bool(kind and kind.is_list))
    else:
        value = override.value()
    if isinstance(parent, list) and has(config, key):
        parent[int(name)] = value
        return
    if not has(config, key) and not key.startswith("hydra."):
        if is_users_own(config, key) and not override.prefix:
            adding = f" If the constructor takes it, write +{override}."
            raise UnknownKey(explain_unknown(config, key) + adding)
        if not is_known(config, key) and (
            not override.prefix or has(config, parent_key) or key in KEYS
        ):
            raise UnknownKey(explain_unknown(config, key))
    if isinstance(current, dict) and not isinstance(value, dict) and not is_users_own(config, key):
        raise ConfigError(explain_unknown(config, key))
    is_text = isinstance(value, str) and "${" not in value
    if kind is None and isinstance(current, int | float) and is_text:
        raise ConfigError(f"{key}: expected a value like {show(current)}, got {value}.")
    if kind is None and type(current) is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    merge_into(config, nested(key, value))
