"""A run's choice of optimizers, before there are parameters to give them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, Optimizer

from trainers.errors import InputError, suggest

CENTERS = "head.centers"
ParamGroup = dict[str, Any]


def needs_arguments(function: Callable[..., Any]) -> bool:
    arguments = inspect.signature(function).parameters.values()
    return any(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in arguments)


class Constructor:
    """One kind of optimizer with its settings. `key` is where the config has them."""

    def __init__(self, key: str, build: Callable[..., Optimizer]) -> None:
        self.key, self._build = key, build
        # A throwaway instance tells the type and the full settings of any constructor.
        self.example = self.try_out(key, {})
        if not isinstance(self.example, Optimizer) or "lr" not in self.example.param_groups[0]:
            raise InputError(f"{key}._target_ must build a torch optimizer that has an lr.")
        self.defaults, self.name = self.example.defaults, type(self.example).__name__
        if needs_arguments(self.example.step):
            raise InputError(f"{key}._target_: {self.name}.step needs a closure. Choose another.")
        # One that makes its own groups may leave the config's rate out of its defaults.
        given = inspect.signature(build).parameters.get("lr")
        lr = given.default if given else None
        self.lr = float(lr if isinstance(lr, int | float) else self.example.param_groups[0]["lr"])

    def try_out(self, key: str, settings: Mapping[str, Any]) -> Optimizer:
        """torch checks the constructor's arguments, but not a group's own."""
        accepted, errors = inspect.signature(self._build).parameters, []
        arguments = {name: value for name, value in settings.items() if name in accepted}
        # Muon takes only matrices, and one that sorts its parameters may need both kinds.
        for shapes in ([(1, 1)], [(1, 1), (1,)]):
            try:
                return self._build([nn.Parameter(torch.zeros(x)) for x in shapes], **arguments)
            except (ValueError, TypeError, IndexError) as error:
                errors.append(error)
        raise InputError(f"{key}: the optimizer refused its settings: {errors[0]}") from errors[0]

    def __call__(self, groups: Sequence[ParamGroup]) -> Optimizer:
        parameters = [parameter for group in groups for parameter in group["params"]]
        # An optimizer that makes its own groups may expect what `model.parameters()` gives.
        is_plain = len(groups) == 1 and len(groups[0]) == 1
        fuse = self._gains_from_fusing(parameters)
        given = parameters if is_plain else [dict(group) for group in groups]
        try:
            optimizer = self._build(given, **({"fused": True} if fuse else {}))
        except ValueError as error:
            raise InputError(f"{self.key}: {self.name} refused its parameters: {error}") from error
        except (TypeError, AttributeError) as error:
            if is_plain:
                raise
            raise self._takes_no_groups() from error
        self._check_kept(groups, optimizer)
        return optimizer

    def _check_kept(self, groups: Sequence[ParamGroup], optimizer: Optimizer) -> None:
        """An optimizer that regroups may adjust a group's settings, but must not drop them."""
        home = {p: group for group in optimizer.param_groups for p in group["params"]}
        for group in groups:
            homes = [home[parameter] for parameter in group["params"] if parameter in home]
            for key in group.keys() & self.defaults.keys():
                values = [each[key] for each in homes]
                if self.defaults[key] in values and group[key] not in values:
                    raise self._takes_no_groups()

    def _takes_no_groups(self) -> InputError:
        return InputError(
            f"{self.key}: {self.name} makes its own parameter groups, and doesn't keep ours. "
            "Leave out optimizer.no_decay, and give each of optimizer.groups its own _target_."
        )

    def _gains_from_fusing(self, parameters: Sequence[torch.Tensor]) -> bool:
        # Not SGD, whose fused kernel refuses sparse gradients, and which has few passes to fuse.
        return (
            isinstance(self.example, Adam)
            and all(map(torch.is_floating_point, parameters))
            and "fused" in inspect.signature(self._build).parameters
            and all(self.defaults.get(name) is None for name in ("fused", "foreach"))
        )


@dataclass(frozen=True)
class Group:
    """An entry of `optimizer.groups`. It has either settings, or an optimizer of its own."""

    params: Sequence[str]
    settings: Mapping[str, Any] = field(default_factory=dict)
    build: Callable[..., Optimizer] | None = None


class OptimizerFactory:
    """With `adamw` given, `build` gets only the hidden matrices, as Muon needs."""

    def __init__(
        self,
        build: Callable[..., Optimizer],
        no_decay: Sequence[str] = (),
        groups: Mapping[str, Group] | None = None,
        adamw: Callable[..., Optimizer] | None = None,
    ) -> None:
        self.no_decay, self.groups = no_decay, groups or {}
        self.main = Constructor("optimizer", build)
        #: For all that is no hidden matrix, and so for a head's centers.
        self.rest = Constructor("optimizer.adamw", adamw) if adamw else self.main
        self.own = {
            name: Constructor(f"optimizer.groups.{name}", group.build)
            for name, group in self.groups.items()
            if group.build
        }
        self.lr = self.main.lr
        known = self.main.defaults | self.rest.defaults
        for name, group in self.groups.items():
            key = f"optimizer.groups.{name}"
            for setting in sorted(group.settings.keys() - known.keys()):
                raise InputError(
                    f"{key}.{setting}: {self.main.name} has no such setting. "
                    f"{suggest(setting, known)}"
                )
            self.main.try_out(key, group.settings)
            self.rest.try_out(key, group.settings)

    def skips_decay(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.no_decay)
