"""What Hydra's own runner would do for a job: its config, working folder, logging and callbacks."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log, setup_globals
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.freeze import Resolver, describe_job
from launcher.config.hidden import has_same_value, hidden_in, value_of
from launcher.config.overrides import Override
from launcher.config.search_path import JOB_NAME, allowing_targets, extend_import_path
from launcher.config.tree import META, Tree, copier, escape, map_text, select, to_tree, without_meta
from launcher.errors import ConfigError
from launcher.secrets import redact, redact_record
from trainers.monitor.console import JobLog

log = logging.getLogger(__name__)


def mask_hidden_values(frozen: Tree) -> list[str]:
    """Make this process mask the config's hidden values in all that it writes.

    Return the keys whose variables have other values here than when the config was composed.
    """
    if "${oc.env:" not in str(frozen):
        return []
    extend_import_path()  # on a cluster's node, nothing has looked for hydra_plugins/ yet
    Plugins.instance()  # imports the user's hydra_plugins, which may register resolvers
    raw = map_text(without_meta(frozen) | {"hydra": frozen[META].get("hydra", {})}, str)
    resolver = Resolver(OmegaConf.create(raw), frozen[META])
    resolver.hidden_values.move_secrets(raw)
    now = resolver.resolve(raw)
    now[META] = {"hidden": resolver.hidden_values.compared_texts(now)}
    # Other resolvers may rightly give something else in the job, such as the time or its folder.
    return [
        key
        for key in hidden_in(frozen)
        if value_of(frozen, key) and key not in resolver.problems and not key.startswith("hydra.")
        if not re.search(r"\$\{(?!oc\.(env|decode):)", str(value_of(frozen, key)))
        if not has_same_value(key, frozen, now)
    ]


@cache
def hydra_defaults() -> Callable[[], DictConfig]:
    """Return a function that gives a copy of Hydra's default settings, which are slow to build."""
    return copier(OmegaConf.structured(HydraConf))


class HydraJob:
    """Sets `HydraConfig`, so that the user's code can ask it for the run's folder."""

    def __init__(self, frozen: Tree, folder: Path, overrides: Sequence[str]) -> None:
        self._frozen, self._meta, self._folder = frozen, frozen[META], folder.absolute()
        path = escape(str(self._folder))
        known = {
            "run": {"dir": path},
            "sweep": {"dir": os.path.dirname(path), "subdir": os.path.basename(path)},
            "job": {"name": JOB_NAME, "config_name": "config"},
            "runtime": {"choices": self._meta.get("options", {})},
        }
        self._config = OmegaConf.create(without_meta(frozen) | {"output_dir": path})
        self._config.hydra = hydra_defaults()()
        self._config.hydra.merge_with(known, self._meta.get("hydra", {}))
        number = select(self._meta, "hydra.job.num")
        describe_job(self._config, [Override.parse(escape(text)) for text in overrides], number)
        self._config.hydra.runtime.output_dir = path
        setup_globals()
        HydraConfig.instance().set_config(self._config)

    def resolved(self) -> Tree:
        """Return the config with all its interpolations resolved."""
        Plugins.instance()  # imports the user's hydra_plugins, which may register resolvers
        if changed := mask_hidden_values(self._frozen):
            raise ConfigError(
                f"{changed[0]}: in the job's environment, its variable has another value than at "
                "the launch. Pass the variable on to the job as it is."
            )
        try:
            names = [name for name in self._config if name != "hydra"]
            settings = OmegaConf.masked_copy(self._config, names)  # type: ignore[arg-type]
            return to_tree(settings, resolve=True) | {META: self._meta}
        except OmegaConfBaseException as error:
            raise ConfigError(
                f"{error.full_key}: the job can't resolve this: {str(error).splitlines()[0]}. "
                "Register resolvers and their classes in a module of hydra_plugins/."
            ) from error

    def enter_folder(self) -> None:
        """Make the run's folder the working folder, if `hydra.job.chdir` asks for that."""
        if self._config.hydra.job.chdir:
            self._folder.mkdir(parents=True, exist_ok=True)
            os.chdir(self._folder)

    @contextmanager
    def running(self, job_log: JobLog) -> Iterator[JobReturn]:
        """Set up Hydra's logging and call its callbacks around the training, on rank 0.

        The caller sets the `return_value` of the result that this yields.
        """
        config, hydra, settings = self._config, self._config.hydra, self._meta.get("hydra", {})
        if "job_logging" in settings or "verbose" in settings:
            self._configure_logging(job_log)
        if subdir := settings.get("output_subdir"):
            (self._folder / subdir).mkdir(parents=True, exist_ok=True)
            files = {"config": config, "hydra": hydra, "overrides": hydra.overrides.task}
            for name, content in files.items():
                OmegaConf.save(content, self._folder / subdir / f"{name}.yaml")

        callbacks, is_single_run = HydraCallbacks(config), select(settings, "job.num") is None
        result = JobReturn(list(hydra.overrides.task), config, config, os.getcwd(), hydra.job.name)
        if is_single_run:
            callbacks.notify("on_run_start", config_name=None)
        callbacks.notify("on_job_start", task_function=None)
        try:
            yield result
            result.status = JobStatus.COMPLETED
        except Exception as error:
            result.return_value, result.status = error, JobStatus.FAILED
            raise
        finally:
            callbacks.notify("on_job_end", job_return=result)
            if is_single_run:
                callbacks.notify("on_run_end", config_name=None, job_return=result)

    def _configure_logging(self, job_log: JobLog) -> None:
        from rich.logging import RichHandler  # slow to import, and few jobs get here

        hydra, is_own = self._config.hydra, "job_logging" in self._meta["hydra"]
        handlers, only_levels = logging.root.handlers[:], OmegaConf.create({"root": None})
        # What these handlers print is in train.log already.
        with redirect_stdout(sys.__stdout__), redirect_stderr(sys.__stderr__), allowing_targets():
            configure_log(hydra.job_logging if is_own else only_levels, hydra.verbose)
        own_loggers = hydra.job_logging.get("loggers", ()) if is_own else ()
        for name in own_loggers:
            for handler in logging.getLogger(name).handlers:
                handler.addFilter(redact_record)
        for handler in (each for each in logging.root.handlers if each not in handlers):
            handler.addFilter(redact_record)
            stream = isinstance(handler, logging.StreamHandler) and handler.stream
            prints = stream in (sys.__stdout__, sys.__stderr__) or isinstance(handler, RichHandler)
            if prints:
                job_log.consoles.append(handler)
            else:
                handlers.append(handler)
        logging.root.handlers = handlers
        if hydra.verbose is True:
            for package in ("launcher", "trainers"):
                logging.getLogger(package).setLevel(logging.DEBUG)


class HydraCallbacks:
    """The callbacks of `hydra.callbacks`. As in Hydra, one that fails only causes a warning."""

    def __init__(self, config: DictConfig) -> None:
        self._config = config
        with allowing_targets():
            self._callbacks = [instantiate(node) for node in config.hydra.callbacks.values()]

    def notify(self, event: str, **arguments: Any) -> None:
        in_order = self._callbacks[::-1] if event.endswith("_end") else self._callbacks
        for callback in in_order:
            try:
                getattr(callback, event)(config=self._config, **arguments)
            except Exception as error:
                cause = redact(repr(error))  # a sweep's own process has no filter on its log
                log.warning("%s.%s raised %s.", type(callback).__name__, event, cause)
