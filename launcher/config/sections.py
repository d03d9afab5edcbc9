"""Which schema each section of a config has, and so which keys are the user's own."""

from typing import NamedTuple

from launcher.config.built_in import built_in_option, is_ours
from launcher.config.schema import COMPONENTS, OPTIONS
from launcher.config.schema.root import NAMED, Config
from launcher.config.tree import META, Tree, has, select
from trainers.schema.base import Section, Setting, members_of

#: The keys that Hydra's `instantiate` reads.
INSTANTIATE_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")


class Schema(NamedTuple):
    cls: type[Section]
    is_closed: bool  # else the section also takes keys of the user's own


ROOT = Schema(Config, is_closed=False)


def member_schema(config: Tree, parent: Schema, key: str) -> Schema | Setting | None:
    """What is declared for `key`, which lies directly inside a section with this schema."""
    section, _, name = key.rpartition(".")
    member = NAMED.get(section) or members_of(parent.cls).get(name)
    if member is None or isinstance(member, Setting):
        return member
    if key not in COMPONENTS and section != "tracker":
        return Schema(member, is_closed=key not in NAMED and section not in NAMED)
    group, node = section or key, select(config, key)
    if not (option := built_in_option(group, node)):
        return Schema(member, is_closed=False)
    # A user's own file may give one of torch's classes any argument that it takes.
    chosen = select(config, f"{META}.options.{group}") == option
    shipped = chosen and group not in select(config, f"{META}.own", ())
    return Schema(OPTIONS[group][option], shipped or is_ours(group, node))


def _walk(config: Tree, key: str) -> tuple[Schema, Schema | Setting | None, str]:
    """The innermost section on the way to `key`, what it declares next, and that member's key."""
    parent, parts = ROOT, key.split(".")
    for depth in range(1, len(parts) + 1):
        member = member_schema(config, parent, reached := ".".join(parts[:depth]))
        if not isinstance(member, Schema) or reached == key:
            break
        # As for head.sample_rate, in a task without a head. These are new when they are added.
        if not has(config, reached) and not reached.startswith(("callbacks", "optimizer.groups")):
            return Schema(Section, is_closed=True), None, reached
        parent = member
    return parent, member, reached


def declaration(config: Tree, key: str) -> Setting | None:
    _, member, reached = _walk(config, key)
    return member if isinstance(member, Setting) and reached == key else None


def is_users_own(config: Tree, key: str) -> bool:
    """Whether the key is at the top level, or an argument of a user's `_target_`, and not ours."""
    parent, member, reached = _walk(config, key)
    is_for_hydra = reached.rpartition(".")[2] in INSTANTIATE_KEYS[1:] and "." in reached
    if key.rpartition(".")[0] in NAMED:
        return True
    if isinstance(member, Setting):
        return member.type.is_open and reached != key
    return member is None and (is_for_hydra or not parent.is_closed)
