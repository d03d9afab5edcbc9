"""The `hydra` section of a composed config: what jobs are told, and what they follow."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import resources

import yaml
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from launcher.config.environment import is_harmless, variables_read
from launcher.config.interpolation import RUN_FOLDER
from launcher.config.overrides import Override
from launcher.config.schema import SETTINGS
from launcher.config.search_path import BUILT_IN_ROOT, JOB_NAME
from launcher.config.tree import Tree, assign, select
from launcher.config.yaml_files import QuickLoader
from launcher.secrets import found_in, is_secret, redact_override

#: With the values that ask for nothing special.
_FOLLOWED: Tree = {
    "job.name": (JOB_NAME,),
    "job.config_name": ("config", BUILT_IN_ROOT, None),
    "job.chdir": (None, False),
    "job.env_set": ({},),
    "job.num": ("???",),
    "verbose": (False,),
    "callbacks": ({},),
    "output_subdir": (None, ".hydra"),
}


@cache
def _hydras_own(config_path: str) -> Tree:
    return yaml.load((resources.files("hydra.conf") / config_path).read_bytes(), QuickLoader)


def is_customized(raw: Tree, key: str) -> bool:
    """For `run.dir`, `sweep.dir` and `sweep.subdir`, whose defaults give way to ours."""
    return select(raw["hydra"], key) != select(_hydras_own("hydra/output/default.yaml"), key)


def describe_job(config: DictConfig, overrides: Sequence[Override], number: int | None) -> None:
    """Fill in what Hydra's own runner would, for `${hydra:…}` to read."""
    hydra, task = config.hydra, [o for o in overrides if not o.key.startswith(("hydra.", "hydra/"))]
    task = [replace(o, text="hidden") if _is_hidden(config, o) else o for o in task]
    refer_to_copied_variables(config)
    hydra.overrides.task = [str(override) for override in task]
    hydra.runtime.cwd, hydra.runtime.output_dir = os.getcwd(), RUN_FOLDER
    if number is not None:
        hydra.job.num, hydra.job.id = number, str(number)
    hydra.mode = RunMode.RUN if number is None else RunMode.MULTIRUN
    if not OmegaConf.is_interpolation(hydra.job, "override_dirname"):  # from Hydra 1.4, it is one
        style = hydra.job.config.override_dirname
        kept = sorted(str(o) for o in task if o.key.partition("@")[0] not in style.exclude_keys)
        hydra.job.override_dirname = style.item_sep.join(kept).replace("=", style.kv_sep)


def refer_to_copied_variables(config: DictConfig) -> None:
    """Hydra has put the values of `hydra.job.env_copy` into the config, and they may be secret."""
    for name in config.hydra.job.env_copy:
        with open_dict(variables := config.hydra.job.env_set):
            variables[name] = f"${{oc.env:{name}}}"


def _is_hidden(config: DictConfig, override: Override) -> bool:
    """Return whether a folder that is named after this override would give a hidden value away."""
    if redact_override(str(override)) != str(override):
        return True
    if "${" not in (override.text or "").replace("\\${", ""):
        return False
    with variables_read() as read, suppress(OmegaConfBaseException, RecursionError):
        if OmegaConf.is_config(value := OmegaConf.select(config, override.key)):
            OmegaConf.to_container(value, resolve=True)
    if override.key in SETTINGS and not any(found_in(name, text or "") for name, text in read):
        return False
    return any(text and (is_secret(name, text) or not is_harmless(text)) for name, text in read)


def point_at_run_folder(config: DictConfig, raw: Tree) -> None:
    """Hydra's default folders are not the ones that we use."""
    parent, name = os.path.split(RUN_FOLDER)
    for key, value in {"run.dir": RUN_FOLDER, "sweep.dir": parent, "sweep.subdir": name}.items():
        if not is_customized(raw, key):
            OmegaConf.update(config.hydra, key, value)


def followed_by_job(raw: Tree, in_sweep: bool) -> Tree:
    """Those of Hydra's settings for a job that are not at their defaults, unresolved."""
    hydra, followed = raw["hydra"], Tree()
    for name in hydra["job"]["env_copy"]:  # jobs inherit these
        hydra["job"]["env_set"].pop(name, None)
    defaults = _FOLLOWED | {"job_logging": (_hydras_own("hydra/job_logging/default.yaml"),)}
    for key, usual in defaults.items():
        if (value := select(hydra, key)) not in usual:
            assign(followed, key, value)
    if in_sweep and is_customized(raw, "sweep.subdir"):
        assign(followed, "sweep.subdir", hydra["sweep"]["subdir"])
    return followed
