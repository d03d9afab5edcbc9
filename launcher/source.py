"""Where a command's config comes from, in a form that a sweep can save."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.built_in import components
from launcher.config.compose import Composer, is_whole
from launcher.config.overrides import Override, key_of
from launcher.config.search_path import (
    BUILT_IN_ROOT,
    FolderSource,
    SearchPath,
    extend_import_path,
    find_project,
)
from launcher.config.tree import REQUIRED, Tree, assign, escape, select, unescape
from launcher.config.yaml_files import ConfigFile, read_config_file
from launcher.errors import ConfigError
from launcher.runs.folder import RunFolder
from launcher.runs.migrate import migrate_saved_config
from launcher.runs.sources import resolve_source


@dataclass(frozen=True)
class Source:
    """The values of --config-dir, --config-name and --from, which win over the project's."""

    config_dirs: Sequence[str] = ()
    root: str | None = None
    saved: str | None = None

    def composer(self, overrides: Sequence[str] = (), saved: Tree | None = None) -> Composer:
        """Return a composer for this source.

        Args:
            overrides: The command's overrides, which may set hydra.searchpath.
            saved: A saved config that the caller has read already.
        """
        project = find_project()
        extend_import_path()  # for the user's hydra_plugins/ and pkg://
        folders = [os.path.expanduser(x) for x in (*self.config_dirs, project.config_dir) if x]
        for folder in folders:
            if not os.path.isdir(folder):
                raise ConfigError(f"--config-dir: there is no folder {folder}.")
        search_path = SearchPath([f"file://{os.path.realpath(folder)}" for folder in folders])
        if self.saved:
            saved = _with_new_start(read_saved(os.path.expanduser(self.saved)), overrides)
        if saved and is_whole(saved):
            search_path = _with_hydra_searchpath(search_path, {}, overrides)
            return Composer(search_path, BUILT_IN_ROOT, saved, _find_start)

        root = self.root or project.config_name or "config"
        if not search_path.source_of(root):
            raise ConfigError(f"--config-name: there is no {root}.yaml. Check --config-dir.")
        content = search_path.load(root).content
        is_file = isinstance(search_path.source_of(root), FolderSource)
        search_path = _with_hydra_searchpath(search_path, content, overrides)
        if "defaults" not in content and any("_target_" in x for _, _, x in components(content)):
            # The file is a whole config, as a run's config.yaml is.
            root, saved = BUILT_IN_ROOT, saved or as_saved_config(content, root)
        elif "defaults" not in content and is_file:  # settings for the default job
            with_ours = {"defaults": [BUILT_IN_ROOT, "_self_"], **content}
            search_path.replaced[root] = ConfigFile(with_ours, None)
        return Composer(search_path, root, saved, _find_start)


def _find_start(key: str, frozen_path: str) -> str:
    """Return the run or checkpoint that is meant today, so that the config names it for good."""
    path = Path(unescape(frozen_path))
    if not path.is_absolute():  # a URL, or a value that is not known yet
        return frozen_path
    try:
        found = resolve_source(path, whole_state=key == "fork_from")
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from error
    return frozen_path if found == path else escape(str(found))


def _with_hydra_searchpath(
    search_path: SearchPath, root: Tree, overrides: Sequence[str]
) -> SearchPath:
    """Add the folders of hydra.searchpath before ours. Hydra would let our files hide theirs."""
    typed = [text for text in overrides if key_of(text) == "hydra.searchpath"]
    try:
        if typed:
            more = Override.parse(typed[-1]).verbatim_value(is_list=True)
        elif more := select(root, "hydra.searchpath"):
            more = OmegaConf.to_object(OmegaConf.create(root).hydra.searchpath)  # type: ignore[assignment]
    except (OmegaConfBaseException, ValueError) as error:
        raise ConfigError(f"hydra.searchpath: {str(error).splitlines()[0]}") from error
    if not more:
        return search_path
    if not isinstance(more, list):
        raise ConfigError("hydra.searchpath: give a list, such as [file://more,pkg://mine.conf].")
    uris = [str(uri) if "://" in str(uri) else f"file://{uri}" for uri in more]
    return SearchPath([*search_path.uris, *uris])


def read_saved(source: str) -> Tree:
    """Read the config in a run's folder, or in a YAML or JSON file, for a new run."""
    path = resolve_source(source)
    file = path / "config.yaml" if path.is_dir() else path
    if file.name == "config.yaml" and RunFolder(file.parent).holds_run:
        saved = RunFolder(file.parent).read_config(any_edit=True)
        saved["remote_dir"] = None  # that is the old run's
    else:
        saved = as_saved_config(read_config_file(file).content, str(file))
    if isinstance(folder := saved.get("output_dir"), str) and RunFolder(Path(folder)).holds_run:
        saved["output_dir"] = None
    return saved


def _with_new_start(saved: Tree, overrides: Sequence[str]) -> Tree:
    """Drop the saved starting point if the overrides give one. A fork also drops the pause."""
    typed = {key_of(text) for text in overrides if not text.endswith("=null")}
    if typed & {"weights", "fork_from"}:
        if "fork_from" in typed or saved.get("weights") not in (None, REQUIRED):
            saved["weights_skip"] = []  # it was for the saved weights
        saved |= {"weights": None, "fork_from": None}
    if "fork_from" in typed and select(saved, "trainer.stop_after"):
        saved["trainer"]["stop_after"] = None
    return saved


def as_saved_config(content: object, name: str) -> Tree:
    """Return a saved config in today's format. A dotted key at the top stands for a nested one."""
    if not isinstance(content, dict) or not content:
        raise ConfigError(f"{name}: it holds no settings. Write lines of 'key: value'.")
    saved = {key: value for key, value in content.items() if "." not in str(key)}
    for key in content.keys() - saved.keys():
        try:
            assign(saved, str(key), content[key])
        except (TypeError, AttributeError) as error:
            raise ConfigError(f"{name}: {key} lies inside a key that holds one value.") from error
    return migrate_saved_config(saved)
