"""Where configs are found: the user's project and folders first, and then our conf/.

A project is a folder whose pyproject.toml has a `[tool.launcher]` table.
"""

import os
import sys
import tomllib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathElement
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.built_in import CONF
from launcher.config.schema import GROUPS
from launcher.config.yaml_files import ConfigFile, read_built_in, read_config_file
from launcher.errors import ConfigError
from trainers.errors import suggest

#: Our config.yaml, under a name that a user's config.yaml doesn't hide.
BUILT_IN_ROOT = "_launcher_"
#: Hydra 1.3 needs this argument, and later releases warn about it.
VERSION_BASE: dict[str, Any] = {"version_base": "1.3"} if hydra.__version__ < "1.4" else {}
JOB_NAME = "launcher"
_OPTUNA_PLUGIN_HINT = (
    "A search is built in, and needs no plugin. Remove the override of hydra/sweeper, keep only "
    "params in hydra.sweeper, and set sweep.trials, sweep.parallel and objective.name in place of "
    "n_trials, n_jobs and optimized_metric."
)
_SUFFIXES = (".yaml", ".yml")
# Hydra builds plugins itself, and copies them, so this is how they find their search path.
_active: ContextVar["SearchPath"] = ContextVar("search_path")
_PROJECT_KEYS = ("config_dir", "config_name")


def allowing_targets() -> AbstractContextManager[Any]:
    """Let Hydra 1.4 build any `_target_`, as Hydra 1.3 does.

    A job's config is trusted like its user's code. Allowing only the config's own targets would
    fail, since Hydra also checks the class of whatever a factory function returns.
    """
    if hydra.__version__ < "1.4":
        return nullcontext()
    utils: Any = hydra.utils
    return utils.execution_whitelist(utils.UNSAFE_DISABLE_EXECUTION_CHECKS)


class SearchPath:
    """Our own instance of Hydra, which looks in the given folders first.

    It reads each file once, so that edits can't reach a sweep's later jobs.
    """

    def __init__(self, uris: Sequence[str] = ()) -> None:
        self.uris = [uri.replace("file://", "folder://", 1) for uri in uris]
        self.read = cache(read_config_file)
        #: Content that replaces files during one composition, by config path.
        self.edited: Mapping[str, ConfigFile] = {}
        #: Content that replaces files in every composition.
        self.replaced: dict[str, ConfigFile] = {}
        self._hydra = None
        with self.active() as instance:
            for plugin in (FolderSource, EditedSource, _UserFoldersFirst):
                Plugins.instance().register(plugin)
            hydra.initialize_config_dir(str(CONF), job_name=JOB_NAME, **VERSION_BASE)
            self._hydra = instance.hydra
            self._loader: ConfigLoader = instance.config_loader()
        self.options, self.is_group = cache(self._options), cache(self._is_group)
        self.is_built_in = cache(self._is_built_in)

    @contextmanager
    def active(self, edited: Mapping[str, ConfigFile] | None = None) -> Iterator[GlobalHydra]:
        """Make this the global Hydra for a while, and turn its errors into `ConfigError`."""
        instance, token = GlobalHydra.instance(), _active.set(self)
        before, instance.hydra = instance.hydra, self._hydra
        self.edited = {**self.replaced, **(edited or {})}
        runtime = JobRuntime()
        callers_job, runtime.conf = runtime.conf, OmegaConf.create({"name": JOB_NAME})
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")
                yield instance
        except ConfigError:
            raise
        except MissingConfigException as error:
            option = (error.missing_cfg_file or "").rpartition("/")[2]
            hint = suggest(option, error.options) if error.options else ""
            hint = _OPTUNA_PLUGIN_HINT if error.missing_cfg_file == "hydra/sweeper/optuna" else hint
            raise ConfigError(f"{str(error).splitlines()[0].rstrip('.')}. {hint}") from error
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            lines = (str(error) or str(error.__cause__)).strip().splitlines()
            raise ConfigError(" ".join(line.strip() for line in lines[:3])) from error
        except RecursionError as error:
            raise ConfigError("A defaults list includes itself. Rename the file.") from error
        finally:
            instance.hydra, self.edited, runtime.conf = before, {}, callers_job
            _active.reset(token)

    def compose(
        self,
        root: str | None,
        choices: Sequence[str],
        edited: Mapping[str, ConfigFile] | None = None,
        skip_missing: bool = False,
    ) -> DictConfig:
        """Compose a config. With `skip_missing`, a group may still be `???`, as in a sweep."""
        with self.active(edited):
            if skip_missing:
                return self._loader.load_configuration(root, list(choices), RunMode.MULTIRUN)
            return hydra.compose(root, list(choices), return_hydra_config=True)

    def defaults_list(self, root: str | None, choices: Sequence[str]) -> list[ResultDefault]:
        with self.active():
            found = self._loader.compute_defaults_list(root, list(choices), RunMode.MULTIRUN)
        return found.defaults

    def run_main(self, root: str, arguments: Sequence[str], task: Callable[..., Any] = id) -> None:
        """Run `task` as a Hydra program with this command line, as `--info` and plugins need."""
        from unittest.mock import patch  # slow to import, and only needed here

        with (
            self.active() as instance,
            allowing_targets(),
            patch("sys.argv", ["launcher", "--config-name", root, *arguments]),
            patch.dict(os.environ, HYDRA_FULL_ERROR="1"),  # to raise, not to print and exit
            # Python 3.14 checks help texts, and refuses one in Hydra's own parser.
            patch("argparse._ActionsContainer._check_help", create=True),
        ):
            instance.clear()
            hydra.main(str(CONF), **VERSION_BASE)(task)()

    def source_of(self, config_path: str) -> ConfigSource | None:
        with self.active():
            return next((s for s in self._loader.get_sources() if s.is_config(config_path)), None)

    def load(self, config_path: str) -> ConfigFile:
        source = self.source_of(config_path)
        assert source is not None
        with self.active():
            found = source.load_config(config_path)
        return ConfigFile(OmegaConf.to_container(found.config), found.header.get("package"))

    def _is_built_in(self, config_path: str) -> bool:
        source = self.source_of(config_path)
        return source is not None and source.path == str(CONF)

    def _is_group(self, name: str) -> bool:
        with self.active():
            return any(source.is_group(name) for source in self._loader.get_sources())

    def groups(self, parent: str = "") -> Iterator[str]:
        for name in self._options(parent, ObjectType.GROUP):
            group = f"{parent}/{name}".lstrip("/")
            if group != "hydra":
                if self.options(group):
                    yield group
                yield from self.groups(group)

    def _options(self, group: str, kind: ObjectType = ObjectType.CONFIG) -> list[str]:
        with self.active():
            return self._loader.get_group_options(group, kind)


class _UserFoldersFirst(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if (active := _active.get(None)) is None:  # someone else's Hydra, in the same process
            return
        path = search_path.get_path()
        main = next(index for index, element in enumerate(path) if element.provider == "main")
        users = (SearchPathElement("user", uri) for uri in active.uris)
        path[main : main + 1] = [SearchPathElement("launcher", "edited://"), *users]
        search_path.append("launcher", f"folder://{CONF}")


class FolderSource(ConfigSource):
    """Serves a folder. Unlike Hydra's own source, it finds `.yml` and reads a byte-order mark."""

    @staticmethod
    def scheme() -> str:
        return "folder"

    def find(self, config_path: str) -> Path | None:
        if self.path == str(CONF):
            # A user's config in the ConfigStore wins over ours, though Hydra looks there last.
            if ConfigStore.instance().get_type(f"{config_path}.yaml") is ObjectType.CONFIG:
                return None
            config_path = "config" if config_path == BUILT_IN_ROOT else config_path
        endings = ("",) if config_path.endswith(_SUFFIXES) else _SUFFIXES
        candidates = (Path(self.path, config_path + ending) for ending in endings)
        return next((path for path in candidates if os.path.isfile(path)), None)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.find(config_path)
        assert path is not None
        file = read_built_in(path) if self.path == str(CONF) else _active.get().read(path)
        _check_shape(path, config_path.rpartition("/")[0], file.content)
        return _result(self, file)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return os.path.isdir(os.path.join(self.path, config_path))

    def is_config(self, config_path: str) -> bool:
        return self.find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for path in Path(self.path, config_path).iterdir():
            if path.name.startswith((".", "__")):
                continue
            if path.is_dir() and results_filter != ObjectType.CONFIG:
                names.add(path.name)
            elif path.suffix in _SUFFIXES and results_filter != ObjectType.GROUP:
                names.add(path.stem)
        return sorted(names)


class EditedSource(FolderSource):
    """Serves `SearchPath.edited`."""

    @staticmethod
    def scheme() -> str:
        return "edited"

    def load_config(self, config_path: str) -> ConfigResult:
        return _result(self, _active.get().edited[config_path])

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return False

    def is_config(self, config_path: str) -> bool:
        return config_path in _active.get().edited


def _result(source: ConfigSource, file: ConfigFile) -> ConfigResult:
    content = OmegaConf.create(file.content)
    return ConfigResult(source.provider, source.full_path(), content, {"package": file.package})


def _check_shape(path: Path, group: str, content: Any) -> None:
    """Refuse a file that is a list, or whose defaults list has a name that YAML misread."""
    if isinstance(content, list):
        if group in ("", *GROUPS):
            raise ConfigError(f"{path}: expected lines of 'key: value', not a list.")
        return
    defaults = content.get("defaults")
    if not isinstance(defaults, list):
        return
    for entry in (entry for entry in defaults if isinstance(entry, dict)):
        for name, option in entry.items():
            if not isinstance(option, str | list | None):
                fix = "'fp32' turns mixed precision off" if "amp" in str(name) else "quote it"
                raise ConfigError(
                    f"{path}: in the defaults list, '{name}' needs an option's name, but YAML "
                    f"read its value as {option}; {fix}."
                )


class Project(NamedTuple):
    """The settings of `[tool.launcher]`, and the folder of the file that has them."""

    folder: Path | None = None
    config_dir: Path | None = None
    config_name: str | None = None


def find_project() -> Project:
    """Return the settings in the nearest pyproject.toml that has a `[tool.launcher]` table."""
    here = Path.cwd()
    for file in (folder / "pyproject.toml" for folder in (here, *here.parents)):
        try:
            text = file.read_text(encoding="utf-8-sig", errors="replace")
            if "launcher" not in text:  # another project's file, which need not even be valid
                continue
            table = tomllib.loads(text).get("tool", {}).get("launcher")
        except OSError:
            continue
        except tomllib.TOMLDecodeError as error:
            raise ConfigError(f"{file}: not valid TOML: {error}.") from error
        if isinstance(table, dict):
            return _project(file, table)
    return Project()


def _project(file: Path, table: dict[str, str]) -> Project:
    for key, value in table.items():
        if key not in _PROJECT_KEYS:
            raise ConfigError(
                f"{file}: [tool.launcher] has no key {key}. {suggest(key, _PROJECT_KEYS)}"
            )
        if not isinstance(value, str):
            raise ConfigError(f'{file}: tool.launcher.{key} takes text, such as "conf".')
    folder = file.parent / Path(table["config_dir"]).expanduser() if "config_dir" in table else None
    if folder and not folder.is_dir():
        raise ConfigError(f"{file}: tool.launcher.config_dir: there is no folder {folder}.")
    return Project(file.parent, folder, table.get("config_name"))


def extend_import_path() -> None:
    """Add the user's folders to the import path, last, so that they can't hide our packages."""
    folders = (str(folder) for folder in (Path.cwd(), find_project().folder) if folder)
    sys.path += [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
