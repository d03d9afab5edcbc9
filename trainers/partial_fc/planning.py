"""The rule by which a job's head updates its centers, and the memory that the head needs.

This imports no torch, so that `launcher check` can use it.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainers.errors import InputError, in_units
from trainers.partial_fc.memory import auto_workspace_mb, dense_head_bytes, head_bytes, table_bytes

#: The arguments of `PartialFC` that say how its centers are updated.
RuleSettings = dict[str, Any]

#: The keys of `head` that replace what the centers would take from the optimizer.
RULE_KEYS = ("rule", "momentum", "weight_decay")

_SGD_MOMENTUM, _ADAM_BETAS = 0.9, (0.9, 0.999)
_SIZING_KEYS = ("sample_rate", "sub_centers", "dtype", "backend", "workspace_mb")


def choose_rule(torch_classes: Collection[str], settings: Mapping[str, Any]) -> RuleSettings:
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


def with_own_settings(rule: RuleSettings, head: Mapping[str, Any]) -> RuleSettings:
    """Return the optimizer's rule, changed by those of the head's `RULE_KEYS` that are set."""
    name, momentum, weight_decay = (head.get(key) for key in RULE_KEYS)
    name = name or rule["rule"]
    if (name == "sgd") != (rule["rule"] == "sgd"):
        # SGD and Adam have no other setting in common.
        defaults = {"momentum": _SGD_MOMENTUM} if name == "sgd" else {}
        rule = defaults | {"weight_decay": rule["weight_decay"]}
    rule = rule | {"rule": name}
    if weight_decay is not None:
        rule["weight_decay"] = weight_decay
    if momentum is not None and name != "sgd":
        rule["betas"] = (momentum, rule.get("betas", _ADAM_BETAS)[1])
    elif momentum is not None:
        rule["momentum"] = momentum
        if momentum == 0:
            rule |= {"dampening": 0.0, "nesterov": False}
    return rule


def rule_before_building(config: Mapping[str, Any]) -> RuleSettings:
    """Return the rule as far as the config tells it. A user's own class gets the largest state."""
    module, _, name = config["optimizer"]["_target_"].rpartition(".")
    return choose_rule([name] if module.startswith("torch.optim") else [], config["optimizer"])


@dataclass(frozen=True)
class HeadPlan:
    """A head that a job's config asks for, before it is built."""

    option: str | None  # "dense", "partial_fc", or None for a user's own class
    settings: Mapping[str, Any]  # the config's section `head`
    trainer: Mapping[str, Any]  # the config's section `trainer`
    optimizer_rule: RuleSettings
    num_classes: int
    embedding_size: int
    device: str

    @property
    def rule(self) -> RuleSettings:
        """The rule by which the centers are updated."""
        if self.option != "partial_fc":
            return self.optimizer_rule
        return with_own_settings(self.optimizer_rule, self.settings)

    def with_settings(self, **changes: Any) -> "HeadPlan":
        return replace(self, settings={**self.settings, **changes})

    def peak_bytes(self) -> int | None:
        """Return the head's peak memory on one device, or None for a user's own head."""
        if self.option == "dense":
            return dense_head_bytes(
                num_classes=self.num_classes,
                batch_size=self.trainer["batch_size"],
                **self._row_arguments,
            )
        if self.option == "partial_fc":
            return head_bytes(
                num_classes=self.num_classes,
                batch_size=self.trainer["batch_size"] * self._ranks,
                accumulate=self.trainer["accumulate"],
                ranks=self._ranks,
                device=self.device,
                **self._row_arguments,
                **{key: self.settings[key] for key in _SIZING_KEYS},
            )
        return None

    def workspace_mb(self, available: float) -> int:
        """Return what `head.workspace_mb=auto` is, on a device with this many bytes available."""
        tables = table_bytes(
            shard_size=-(-self.num_classes // self._ranks),
            sub_centers=self.settings["sub_centers"],
            dtype=self.settings["dtype"],
            **self._row_arguments,
        )
        return auto_workspace_mb(self.device, max(0, available - tables))

    def check_fits(self, available: float) -> None:
        """Refuse a head that needs more than this many bytes, and name what would help."""
        needed = self.peak_bytes()
        if not needed or needed <= available:
            return
        shortage = f"{in_units(needed)} per device, and there are {in_units(available)}"
        one_sample = replace(self, trainer={**self.trainer, "batch_size": 1, "accumulate": 1})
        least = one_sample.peak_bytes()
        if least and least < available:
            batch = self.trainer["batch_size"] * self.trainer["accumulate"] * self._ranks
            raise InputError(
                f"trainer.batch_size: with a global batch of {batch:,}, the head needs {shortage}. "
                "Lower it."
            )
        raise InputError(
            f"head: {self.num_classes:,} classes of {self.embedding_size} dimensions need "
            f"{shortage}. Try {', '.join(self._remedies())}, or more GPUs or nodes."
        )

    def _remedies(self) -> list[str]:
        """Return the settings that would make this head smaller."""
        is_sharded = self.option == "partial_fc"
        remedies = {
            "head=partial_fc": not is_sharded,
            "head.dtype=bf16": self.settings.get("dtype") == "fp32",
            "head.dtype=int8": self.settings.get("dtype") in ("fp32", "bf16"),
            "fewer head.sub_centers": self.settings.get("sub_centers", 1) != 1,
            "head.rule=sgd": is_sharded and self.rule["rule"] != "sgd",
            "head.momentum=0": is_sharded and self.rule.get("momentum") != 0,
            "a lower model.embedding_size": True,
        }
        return [remedy for remedy, helps in remedies.items() if helps]

    @property
    def _ranks(self) -> int:
        return self.trainer["devices"] * self.trainer["nodes"]

    @property
    def _row_arguments(self) -> dict[str, Any]:
        """The arguments that decide the size of a center and its optimizer state."""
        rule, momentum = self.rule["rule"], self.rule.get("momentum", 0.0)
        return {"embedding_size": self.embedding_size, "rule": rule, "momentum": momentum}
