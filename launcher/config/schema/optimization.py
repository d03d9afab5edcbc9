"""The keys of `optimizer` and `scheduler` that apply to a user's own class too."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainers.duration import Duration
from trainers.schema.base import Component, Section, rule, setting
from trainers.schema.field_types import Period


class Group(Section):
    """It also takes the optimizer's other settings, or a `_target_` with its arguments."""

    params: list[str] = setting("Globs of the group's modules or parameters, such as [layer1].")
    lr: float = setting("The group's peak learning rate. Default: optimizer.lr.", gt=0)
    weight_decay: float = setting("The group's weight decay.", ge=0)


class Groups(Section):
    """Holds a `Group` under each name."""

    @rule
    def each_has_parameters(self, config: Any) -> Iterator[str]:
        for name, group in vars(self).items():
            if not vars(group).get("params"):
                key = f"optimizer.groups.{name}.params"
                yield f"{key}: name the group's modules or parameters, as in {key}=[layer1]."


class Optimizer(Component):
    lr: float = setting("Peak learning rate.", gt=0)
    weight_decay: float = setting("Weight decay, for the model and the sampled centers.", ge=0)
    no_decay: list[str] = setting("Globs of the parameters that don't decay, such as *.bias.")
    groups: Groups


class Scheduler(Component):
    interval: Period = setting("How often a torch scheduler is stepped.")
    monitor: str | None = setting(
        "The validation score that ReduceLROnPlateau follows. Default: the run's objective."
    )

    @rule
    def has_scores_to_follow(self, config: Any) -> Iterator[str]:
        if not follows_scores(vars(self)):
            return
        if Duration.parse(vars(self).get("interval", 1)) != Duration.parse(1):
            yield "scheduler.interval: this scheduler is stepped at each eval.every. Set that."
        if config.eval.every is None:
            yield "scheduler: it follows a score, and so needs validation. Set eval.every."
        elif Duration.parse(config.eval.every).is_time:
            yield "eval.every: the scheduler counts evaluations, so give steps or epochs here."


def follows_scores(scheduler: Mapping[str, Any]) -> bool:
    """Whether the scheduler with these settings is stepped at each validation."""
    is_plateau = str(scheduler.get("_target_")).endswith(".ReduceLROnPlateau")
    return is_plateau or bool(scheduler.get("monitor"))
