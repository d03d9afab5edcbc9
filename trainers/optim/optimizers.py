"""A run's optimizers: which of them trains which parameter, and at what share of the rate."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from trainers.dtensors import local
from trainers.errors import InputError, suggest
from trainers.globs import matches, parameters_by_name, select
from trainers.optim.precision import MasterWeights
from trainers.protocols import offers, self_updating_modules

log = logging.getLogger(__name__)

ParamGroup = dict[str, Any]
#: Recipes name these in `optimizer.no_decay`, and must also suit a run that has none of them.
_OPTIONAL_NAMES = ("layer.bias", "head.centers")


class HasModes(Protocol):
    """An optimizer that scores other weights than it trains, as the schedule-free ones do."""

    def train(self) -> object: ...

    def eval(self) -> object: ...


class OptimizerFactory:
    """An optimizer with its settings, before there are parameters to give it.

    Args:
        build: Makes the optimizer from parameters or groups of them.
        lr: The rate that `build` was given. Default: that of the optimizer's first group.
        key: Where the config has the settings, for messages.
        no_decay: Globs of the parameters that get no weight decay.
        groups: The entries of `optimizer.groups`. Each has globs under "params", and then either
            settings for this optimizer, or a factory of its own under "optimizer".
        adamw: For Muon, which takes only the hidden matrices: the factory for all else.
    """

    def __init__(
        self,
        build: Callable[..., Optimizer],
        lr: float | None = None,
        key: str = "optimizer",
        no_decay: Sequence[str] = (),
        groups: Mapping[str, Mapping[str, Any]] | None = None,
        adamw: "OptimizerFactory | None" = None,
    ) -> None:
        self._build, self.key, self.no_decay, self.groups = build, key, no_decay, groups or {}
        #: The factory for the parameters that Muon doesn't take. Without Muon, it is this one.
        self.rest = adamw or self
        #: An instance on a dummy parameter, which tells the optimizer's type and full settings.
        self.example = self._try_out(key, {})
        if not isinstance(self.example, Optimizer) or "lr" not in self.example.param_groups[0]:
            raise InputError(f"{key}._target_ must build a torch optimizer that has an lr.")
        self.defaults, self.name = self.example.defaults, type(self.example).__name__
        if needs_arguments(self.example.step):
            raise InputError(f"{key}._target_: {self.name}.step needs a closure. Choose another.")
        self.lr = float(self.example.param_groups[0]["lr"] if lr is None else lr)
        for name in self.groups:
            self._check_group(name)

    def __call__(self, groups: Sequence[ParamGroup]) -> Optimizer:
        parameters = [parameter for group in groups for parameter in group["params"]]
        # An optimizer that makes its own groups may expect what `model.parameters()` gives.
        is_plain = len(groups) == 1 and len(groups[0]) == 1
        given = parameters if is_plain else [dict(group) for group in groups]
        fused = {"fused": True} if self._gains_from_fusing(parameters) else {}
        try:
            optimizer = self._build(given, **fused)
        except ValueError as error:
            raise InputError(f"{self.key}: {self.name} refused its parameters: {error}") from error
        except (TypeError, AttributeError) as error:
            if is_plain:
                raise
            raise self._takes_no_groups() from error
        self._check_settings_kept(groups, optimizer)
        return optimizer

    def skips_decay(self, name: str) -> bool:
        """Return whether `no_decay` names a tensor of the task that is not a parameter."""
        return any(matches(glob, name, owner="task") for glob in self.no_decay)

    def group_settings(self, name: str) -> ParamGroup:
        """Return the optimizer settings of an entry of `optimizer.groups`."""
        return {k: x for k, x in self.groups[name].items() if k not in ("params", "optimizer")}

    def _check_group(self, name: str) -> None:
        key, settings = f"optimizer.groups.{name}", self.group_settings(name)
        known = self.defaults | self.rest.defaults
        if unknown := sorted(settings.keys() - known.keys()):
            raise InputError(
                f"{key}.{unknown[0]}: {self.name} has no such setting. {suggest(unknown[0], known)}"
            )
        # torch checks a constructor's arguments, but not a group's own settings.
        self._try_out(key, settings)
        self.rest._try_out(key, settings)

    def _try_out(self, key: str, settings: Mapping[str, Any]) -> Optimizer:
        accepted, errors = inspect.signature(self._build).parameters, []
        arguments = {name: value for name, value in settings.items() if name in accepted}
        # Muon takes only matrices, and an optimizer that sorts its parameters may need both kinds.
        for shapes in ([(1, 1)], [(1, 1), (1,)]):
            try:
                return self._build([nn.Parameter(torch.zeros(x)) for x in shapes], **arguments)
            except (ValueError, TypeError, IndexError) as error:
                errors.append(error)
        raise InputError(f"{key}: the optimizer refused its settings: {errors[0]}") from errors[0]

    def _check_settings_kept(self, groups: Sequence[ParamGroup], optimizer: Optimizer) -> None:
        """Refuse an optimizer that has regrouped its parameters and dropped a group's settings."""
        new_group = {p: group for group in optimizer.param_groups for p in group["params"]}
        for group in groups:
            for key in group.keys() & self.defaults.keys():
                values = [new_group[p][key] for p in group["params"] if p in new_group]
                if self.defaults[key] in values and group[key] not in values:
                    raise self._takes_no_groups()

    def _takes_no_groups(self) -> InputError:
        return InputError(
            f"{self.key}: {self.name} makes its own parameter groups, and doesn't keep ours. "
            "Leave out optimizer.no_decay, and give each of optimizer.groups its own _target_."
        )

    def _gains_from_fusing(self, parameters: Sequence[Tensor]) -> bool:
        # SGD has few passes to fuse, and its fused kernel refuses sparse gradients.
        return (
            isinstance(self.example, Adam)
            and all(map(torch.is_floating_point, parameters))
            and "fused" in inspect.signature(self._build).parameters
            and all(self.defaults.get(name) is None for name in ("fused", "foreach"))
        )


@dataclass(frozen=True)
class GroupRate:
    """How the rate of one of an optimizer's `param_groups` follows the run's."""

    optimizer: Optimizer
    index: int
    scale: float  # its rate, as a multiple of optimizer.lr
    metric: str  # the name under which its rate is logged
    is_default: bool  # whether it has the optimizer's own settings
    module: str | None  # the self-updating module whose rate it takes

    @property
    def group(self) -> ParamGroup:
        # Loading a checkpoint replaces the dicts, so none is kept.
        return self.optimizer.param_groups[self.index]


class Optimizers:
    """All that updates a task: torch's optimizers, and the modules that update themselves.

    Parameters that a task or a callback unfreezes later get optimizers of their own.

    Attributes:
        by_name: The torch optimizers.
        base_lr: The value of `optimizer.lr`.
        trained: The task's parameters that have an optimizer.
        parameters: The tensors that the optimizers update, by the names that settings use. At level
            O2 they are the fp32 copies of `trained`.
        parameters_in_task: The same tensors, by their names in the task.
        clipped: Those of them that `trainer.clip_norm` covers.
        unclipped: The others, which belong to self-updating modules.
    """

    def __init__(self, task: nn.Module, factory: OptimizerFactory, masters: MasterWeights) -> None:
        self.factory, self.masters, self.base_lr = factory, masters, factory.lr
        self._task, self._all = task, parameters_by_name(task)
        self._modules = self_updating_modules(task)
        #: For each parameter that a self-updating module holds directly, that module's name.
        self._owner = {
            parameter: name
            for name in self._modules
            for parameter in task.get_submodule(name).parameters(recurse=False)
        }
        self._group_of = self._assign_groups()
        self._without_decay = _without_decay(task, factory.no_decay)
        self._for_muon = set() if factory.rest is factory else self._hidden_matrices()

        self.by_name: dict[str, Optimizer] = {}
        self.groups: list[GroupRate] = []
        self.parameters_in_task: dict[str, Tensor] = {}
        self._lr, self._module_lr = self.base_lr, dict[str, float]()
        self._unfrozen: list[list[str]] = []  # a list for each time that some were unfrozen
        self._initial_flags: dict[str, bool] = {}
        first = [name for name, parameter in self._all.items() if parameter.requires_grad]
        self._add_optimizers(first, suffix="")
        self._set_trained(first)
        self._initial = dict(self.by_name), list(self.groups), first
        self.set_module_lr(self.base_lr)

    @property
    def main(self) -> Optimizer:
        """The config's `optimizer`, which in most runs is the only one."""
        return self.by_name.get("optimizer") or self.groups[0].optimizer

    def begin_step(self, number: int) -> None:
        self._note_initial_flags()
        for module in self._modules.values():
            if module.steps != number:  # after a skipped step
                module.steps = number

    def add_unfrozen(self) -> None:
        """Build optimizers for the parameters that have been unfrozen since the last call."""
        if names := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            self._add_later(names)

    def set_lr(self, lr: float) -> None:
        """Give every group and every self-updating module its share of `lr`."""
        for each in self.groups:
            each.group["lr"] = lr * each.scale
        self.set_module_lr(lr)

    def set_module_lr(self, lr: float) -> None:
        """Give the self-updating modules their share of `lr`, which no torch scheduler does."""
        self._lr = lr
        if not self._modules:
            return
        share = self.factory.rest.lr / self.base_lr
        self._module_lr = {name: lr * (m.lr_scale * share) for name, m in self._modules.items()}
        for each in self.groups:
            if each.module:
                each.group["lr"] = self._module_lr[each.module]

    def set_module_momentum(self, momentum: float) -> None:
        for module in self._modules.values():
            module.set_momentum(momentum)

    def step(self, grad_scale: float) -> None:
        """Update all weights. Only self-updating modules still have `grad_scale` to divide out."""
        for optimizer in self.by_name.values():
            optimizer.step()
        self.masters.copy_to_model()
        for name, module in self._modules.items():
            module.step(self._module_lr[name], grad_scale=grad_scale)

    def skip_step(self) -> None:
        for module in self._modules.values():
            module.zero_grad()

    def zero_grad(self) -> None:
        optimizers = self.by_name.values()
        if any(type(each).zero_grad is not Optimizer.zero_grad for each in optimizers):
            for optimizer in optimizers:
                optimizer.zero_grad()
            return
        # The wrappers of torch's own zero_grad cost more than its work.
        for parameter in self.parameters.values():
            parameter.grad = None

    def logged_rates(self) -> dict[str, float]:
        """Return the last step's learning rates, by the names that they are logged under."""
        groups = {each.metric: float(each.group["lr"]) for each in self.groups}
        modules = {f"lr/{name}": lr for name, lr in self._module_lr.items()}
        return {"lr": self._lr} | groups | modules

    def scored_weights(self) -> dict[str, Tensor]:
        """Return the weights that schedule-free optimizers score, by their names in the task."""
        scored: dict[Tensor, Tensor] = {}
        for optimizer in self.by_name.values():
            scored |= _weights_in_eval_mode(optimizer)
        return {name: scored[p] for name, p in self.parameters_in_task.items() if p in scored}

    def state_dict(self) -> dict[str, Any]:
        """Return which parameters have been frozen or unfrozen. Each optimizer is saved apart."""
        self._note_initial_flags()
        changed = {
            name: parameter.requires_grad
            for name, parameter in self._all.items()
            if parameter.requires_grad != self._initial_flags[name]
        }
        return {"later": self._unfrozen, "requires_grad": changed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._note_initial_flags()
        flags = self._initial_flags | state.get("requires_grad", {})
        for name, parameter in self._all.items():
            parameter.requires_grad_(flags[name])
        # A checkpoint that then proved damaged may have added optimizers already.
        by_name, groups, first = self._initial
        self.by_name, self.groups, self._unfrozen = dict(by_name), list(groups), []
        self._set_trained(first)
        for names in state.get("later", ()):
            # A fork may train from its start what its source has unfrozen.
            if still_frozen := [name for name in names if name in self._frozen]:
                self._add_later(still_frozen)

    def _note_initial_flags(self) -> None:
        # Not in the constructor, since callbacks may freeze parameters when they start.
        if not self._initial_flags:
            self._initial_flags = {name: p.requires_grad for name, p in self._all.items()}

    def _add_later(self, names: list[str]) -> None:
        self._unfrozen.append(names)
        self._add_optimizers(names, suffix=f"#{len(self._unfrozen)}")
        self._set_trained([*self.parameters, *names])

    def _set_trained(self, names: Sequence[str]) -> None:
        master = self.masters.of
        self.trained = [self._all[name] for name in names]
        self.parameters = {name: master(self._all[name]) for name in names}
        self.clipped = [master(p) for p in self.trained if p not in self._owner]
        self.unclipped = [master(p) for p in self.trained if p in self._owner]
        self._frozen = {name: p for name, p in self._all.items() if name not in self.parameters}
        trained = set(self.trained)
        self.parameters_in_task.clear()  # callbacks hold this very dict
        for name, parameter in self._task.named_parameters():
            if parameter in trained:
                self.parameters_in_task[name] = master(parameter)

    def _add_optimizers(self, names: Sequence[str], suffix: str) -> None:
        """Build the optimizers for these parameters, beside any that there are."""
        plans: dict[OptimizerFactory, dict[tuple[str, bool], ParamGroup]] = {}
        labels: dict[Tensor, str] = {}
        for parameter in (self._all[name] for name in names):
            parameter.grad = None  # it may have one from the step in which it was unfrozen
            factory, label, settings = self._place(parameter)
            skips_decay = parameter in self._without_decay
            if skips_decay:
                settings["weight_decay"] = 0.0
            groups, master = plans.setdefault(factory, {}), self.masters.of(parameter)
            group = groups.setdefault((label, skips_decay), {"params": [], **settings})
            group["params"].append(master)
            labels[master] = label
        built = {factory.key: factory(list(groups.values())) for factory, groups in plans.items()}
        if not self.by_name and all(self._all[name] in self._owner for name in names):
            # With all of the model frozen, a torch scheduler still needs an optimizer to act on.
            built = {"optimizer.idle": self.factory.rest.example} | built
        for key, optimizer in built.items():
            self.by_name[key + suffix] = optimizer
            self._add_groups(optimizer, labels)
            if offers(optimizer, HasModes):
                optimizer.train()

    def _place(self, parameter: nn.Parameter) -> tuple[OptimizerFactory, str, ParamGroup]:
        """Return a parameter's factory, the label of its group, and that group's own settings."""
        factory = self.factory if parameter in self._for_muon else self.factory.rest
        owner = self._owner.get(parameter)
        if owner and self._modules[owner].lr_scale != 1:
            return factory, owner, {}
        label = self._group_of.get(parameter)
        if label is None:
            return factory, "" if factory is self.factory else "adamw", {}
        settings = self.factory.group_settings(label)
        known = {key: value for key, value in settings.items() if key in factory.defaults}
        return self.factory.groups[label].get("optimizer", factory), label, known

    def _add_groups(self, optimizer: Optimizer, labels: Mapping[Tensor, str]) -> None:
        for index, group in enumerate(optimizer.param_groups):
            label = next((labels[p] for p in group["params"] if p in labels), "")
            scale, metric = float(group["lr"]) / self.base_lr, f"lr/{label}" if label else "lr"
            taken = {"lr": 1.0} | {each.metric: each.scale for each in self.groups}
            # The optimizer may have split the group, or Muon and AdamW may share it.
            is_split = taken.get(metric, scale) != scale
            if is_split:
                metric += f"_group{index}" if label else f"/group{index}"
            is_default = label in ("", "adamw") and not is_split
            module = label if label in self._modules else None
            self.groups.append(GroupRate(optimizer, index, scale, metric, is_default, module))

    def _assign_groups(self) -> dict[nn.Parameter, str]:
        """Map each parameter to the first entry of `optimizer.groups` that names it."""
        group_of: dict[nn.Parameter, str] = {}
        for label, group in self.factory.groups.items():
            key = f"optimizer.groups.{label}.params"
            named = select(self._task, key, group["params"]) - group_of.keys() - self._owner.keys()
            members = [parameter for parameter in self._all.values() if parameter in named]
            if not members:
                raise InputError(
                    f"{key}: this leaves the group empty. A parameter belongs to the first group "
                    "that names it, and class centers belong to none: their rate is head.lr_scale."
                )
            if label in self._modules:
                raise InputError(
                    f"optimizer.groups.{label}: lr/{label} is the rate of the class centers. "
                    "Give this group another name."
                )
            if not any(parameter.requires_grad for parameter in members):
                log.warning(
                    "%s: all of these parameters are frozen, so the group has no effect until they "
                    "are unfrozen. Check trainer.freeze, or remove the group.",
                    key,
                )
            group_of |= dict.fromkeys(members, label)
        return group_of

    def _hidden_matrices(self) -> set[nn.Parameter]:
        """Return the 2-D weights that Muon trains: all but embeddings and the output layer.

        A model doesn't say which layer gives its output. Without a head, we take the last one that
        has a 2-D weight, and log that choice.
        """
        matrices = [
            parameter
            for name, parameter in self._task.named_parameters(remove_duplicate=False)
            if parameter.ndim == 2 and "weight" in name.rpartition(".")[2]
        ]
        tables = (m for m in self._task.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        for_adamw: set[object] = {table.weight for table in tables}
        if not self._modules:
            for_adamw.update(matrices[-1:])
        hidden = {p for p in matrices if p not in for_adamw and p not in self._owner}
        if not any(parameter.requires_grad for parameter in hidden):
            raise InputError(
                "optimizer: Muon is for the 2-D weights of hidden layers, and this run trains "
                "none. Use optimizer=adamw, or name the weights in a group with "
                "_target_: torch.optim.Muon."
            )
        if names := [name for name, p in self._all.items() if p in for_adamw and p.requires_grad]:
            log.info(
                "Muon leaves %s to AdamW, as embeddings or the output layer. To choose otherwise, "
                "name weights in a group with its own _target_.",
                ", ".join(names),
            )
        return hidden


def needs_arguments(function: Callable[..., Any]) -> bool:
    """Return whether a function has a positional argument without a default."""
    arguments = inspect.signature(function).parameters.values()
    return any(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in arguments)


def _without_decay(task: nn.Module, globs: Sequence[str]) -> set[object]:
    """Return the parameters that `optimizer.no_decay` names.

    A glob names modules only if it fits no parameter. Otherwise the usual `*bias` would spare the
    weights of a module such as T5's `relative_attention_bias`.
    """
    parameters, selected = parameters_by_name(task), set[object]()
    for glob in globs:
        fitting = [x for x in (*parameters, *_OPTIONAL_NAMES) if matches(glob, x, parents=False)]
        if fitting:
            selected.update(parameters[name] for name in fitting if name in parameters)
        else:
            selected |= select(task, "optimizer.no_decay", [glob])
    return selected


def _weights_in_eval_mode(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    """Return a copy of each parameter as the optimizer's eval mode sets it, if it has that mode."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if not offers(optimizer, HasModes):
        return {}
    trained = [local(parameter.detach()).clone() for parameter in parameters]
    optimizer.eval()
    scored = {parameter: parameter.detach().clone() for parameter in parameters}
    optimizer.train()
    # The way there and back rounds, which would make training depend on when it is scored.
    torch._foreach_copy_([local(parameter.detach()) for parameter in parameters], trained)
    return scored
