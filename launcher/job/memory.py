"""The rule by which a config's head updates its centers, and the memory that the head needs.

This imports no torch, so that `launcher check` can use it.
"""

from collections.abc import Collection, Mapping
from typing import Any

from launcher.config.built_in import built_in_option
from launcher.config.tree import Tree
from trainers.partial_fc.memory import auto_workspace_mb, dense_head_bytes, head_bytes, table_bytes

#: The arguments of `PartialFC` that say how its centers are updated.
Rule = dict[str, Any]

_SIZING_KEYS = ("sample_rate", "sub_centers", "dtype", "backend", "workspace_mb")


def choose_rule(torch_classes: Collection[str], settings: Mapping[str, Any]) -> Rule:
    """Return the rule that is nearest to an optimizer.

    Args:
        torch_classes: The names of the classes in `torch.optim` of which it is an instance.
        settings: Its arguments. Those that are missing have torch's defaults.
    """
    if "SGD" in torch_classes:
        rule, names = {"rule": "sgd", "momentum": 0.0}, ["momentum", "dampening", "nesterov"]
    elif "Adam" in torch_classes:
        is_decoupled = settings.get("decoupled_weight_decay")
        rule, names = {"rule": "adamw" if is_decoupled else "adam"}, ["betas", "eps"]
    else:
        rule, names = {"rule": "adamw"}, []
    given = {name: settings[name] for name in ("weight_decay", *names) if name in settings}
    return rule | {"weight_decay": 0.0} | given


def rule_before_building(config: Tree) -> Rule:
    """Return the rule as far as the config tells it. A user's own class gets the largest state."""
    module, _, name = config["optimizer"]["_target_"].rpartition(".")
    return choose_rule([name] if module.startswith("torch.optim") else [], config["optimizer"])


def head_memory(
    config: Tree, rule: Rule, num_classes: int, embedding_size: int, device: str
) -> int | None:
    """Return the head's peak bytes on one device, or None for a user's own head."""
    trainer, head = config["trainer"], config["head"]
    ranks = trainer["devices"] * trainer["nodes"]
    common = {"num_classes": num_classes, "embedding_size": embedding_size, **_state_of(rule)}
    match built_in_option("head", head):
        case "dense":
            return dense_head_bytes(**common, batch_size=trainer["batch_size"])
        case "partial_fc":
            return head_bytes(
                **common,
                **{key: head[key] for key in _SIZING_KEYS},
                batch_size=trainer["batch_size"] * ranks,
                accumulate=trainer["accumulate"],
                ranks=ranks,
                device=device,
            )
    return None


def workspace_for(
    config: Tree, rule: Rule, num_classes: int, embedding_size: int, device: str, available: float
) -> int:
    """Return what `head.workspace_mb=auto` is, on a device with this many bytes available."""
    trainer, head = config["trainer"], config["head"]
    tables = table_bytes(
        shard_size=-(-num_classes // (trainer["devices"] * trainer["nodes"])),
        sub_centers=head["sub_centers"],
        embedding_size=embedding_size,
        dtype=head["dtype"],
        **_state_of(rule),
    )
    return auto_workspace_mb(device, max(0, available - tables))


def _state_of(rule: Rule) -> dict[str, Any]:
    """Return the part of the rule that decides how large its state is."""
    return {"rule": rule["rule"], "momentum": rule.get("momentum", 0.0)}


def remedies(config: Tree, rule: Rule) -> str:
    """Return a sentence that names the settings which would make this head smaller."""
    head = config["head"]
    ways = {
        "head=partial_fc": "dtype" not in head,
        "head.dtype=bf16": head.get("dtype") == "fp32",
        "fewer head.sub_centers": head.get("sub_centers", 1) != 1,
        "optimizer=sgd": rule["rule"] != "sgd",
        "optimizer.momentum=0": rule.get("momentum"),
    }
    choices = [way for way, helps in ways.items() if helps]
    return f"Try {', '.join([*choices, 'a lower model.embedding_size'])}, or more GPUs or nodes."


def in_units(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
