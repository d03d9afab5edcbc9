"""Applies the learning rates that conf/pretrained_lr.yaml lists for our pretrained models' options.

An option's file can't simply set `optimizer.lr`. The rate depends on the optimizer, and Hydra
would let it win over the rate in a user's own optimizer file.
"""

from collections.abc import Sequence
from contextlib import suppress

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.built_in import built_in_option, pretrained_rates
from launcher.config.overrides import Override
from launcher.config.search_path import SearchPath
from launcher.config.switching import Recipes
from launcher.config.tree import Tree, select

_KEY = "optimizer.lr"
#: The shipped files whose rate is meant for a new model. A task or a recipe knows its own.
_FOR_NEW_MODELS = ("optimizer/", "dataset/")


def rate_if_pretrained(
    view: Tree,
    saved: Tree,
    choices: Sequence[Override],
    recipes: Recipes,
    search_path: SearchPath,
) -> float | None:
    """Return the rate for the chosen optimizer, or None if a task, recipe or user has set one."""
    rates = pretrained_rates().get(built_in_option("model", view.get("model")) or "", {})
    rate = rates.get(built_in_option("optimizer", view.get("optimizer")) or "")
    if rate is None:
        return None
    if all(select(saved, key) == select(view, key) for key in (_KEY, "optimizer._target_")):
        return None
    file = recipes.source_of(_KEY, select(view, _KEY), choices)
    if file and file.startswith(_FOR_NEW_MODELS) and search_path.is_built_in(file):
        return rate
    return None


def use_if_pretrained(config: DictConfig, rate: float, overrides: Sequence[Override]) -> None:
    """Set the rate if the overrides give none, and leave the model with pretrained weights."""
    if any(o.key == _KEY or (o.key == "optimizer" and "lr" in str(o.text)) for o in overrides):
        return
    with suppress(OmegaConfBaseException):  # validation reports what can't be resolved
        if config.model.name and config.model.get("pretrained", True):
            OmegaConf.update(config, _KEY, rate)
