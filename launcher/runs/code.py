"""The user's own modules that a job uses: found, compared with a saved copy, stored, imported."""

import ast
import hashlib
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import trainers
from launcher.config.targets import find_module, targets_in
from launcher.config.tree import Tree
from launcher.errors import ConfigError
from trainers.system.atomic_write import replace_file

_INSTALLED_IN = Path(__file__).absolute().parents[2]
_LIBRARY_FOLDERS = (
    Path(sysconfig.get_path("stdlib")),
    _INSTALLED_IN / "launcher",
    Path(trainers.__file__).absolute().parent,  # another clone's, if that is the installed one
    _INSTALLED_IN / "hydra_plugins",
)
_IMPORT = re.compile(
    rb"^(?:\xef\xbb\xbf)?[ \t]*((?:import|from)[ \t](?:\([^)]*\)|\\\r?\n|.)*)", re.M
)


class Module(NamedTuple):
    """One source file of the user's."""

    source: bytes
    origin: str  # where it was found, so that it still finds the files beside it


#: The user's modules, by the path that each one's name stands for, such as "nets/blocks.py".
Code = dict[str, Module]


def module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def own_module(name: str, origin: str | None) -> Code:
    """Read a module of the user's. Return nothing if it is installed, ours, or no source file."""
    path = Path(origin or "").absolute()
    is_installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    if path.suffix != ".py" or is_installed or any(map(path.is_relative_to, _LIBRARY_FOLDERS)):
        return {}
    file = name.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py")
    parts = file.split("/")
    if parts[0] in _installed_in(Path(*path.parts[: -len(parts)])):
        return {}
    with suppress(OSError):
        return {file: Module(path.read_bytes(), str(path))}
    return {}


@cache
def _installed_in(folder: Path) -> set[str]:
    """Return the packages and files that an installer has put in a folder, as pip --target does."""
    records = folder.glob("*.dist-info/RECORD")
    lines = (line for file in records for line in file.read_text("utf-8").splitlines())
    return {re.split("[/,]", line, maxsplit=1)[0] for line in lines}


def imported_code(configs: Iterable[Tree], known: Code) -> Code:
    """Return the modules of the configs' targets and their imports. `known` ones aren't read."""
    by_name = {module_name(file): {file: module} for file, module in known.items()}
    waiting = list({target for config in configs for _, target in targets_in(config)})
    code, seen = Code(), set()
    while waiting:
        parts = waiting.pop().split(".")
        names = (".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
        for name in [name for name in names if name not in seen]:
            seen.add(name)
            for file, module in (by_name.get(name) or _find(name)).items():
                code[file] = module
                waiting += _imports(file, module.source)
    return code


def _find(name: str) -> Code:
    parts = name.split(".")
    if parts[0] == "__main__" or not all(map(str.isidentifier, parts)):
        return {}
    return own_module(name, spec.origin) if (spec := find_module(name)) else {}


def _imports(file: str, source: bytes) -> Iterator[str]:
    """Yield the names in a file's import lines. The job notes any import that this misses."""
    package = os.path.dirname(file).replace("/", ".")
    for statement in _IMPORT.findall(source):
        with suppress(ImportError, SyntaxError, ValueError):  # such a line may be in a docstring
            node = ast.parse(statement).body[0]
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def checksum(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:12]


@cache
def syntax_hash(source: bytes) -> str:
    """Return a hash of the syntax tree, in which comments and layout don't count."""
    try:
        return checksum(ast.unparse(ast.parse(source)).encode())
    except (SyntaxError, ValueError):  # the job will say so
        return checksum(source)


def todays_code(saved: Code) -> Code:
    """Read the saved modules as they are on disk now. Those that are gone are left out."""
    today = Code()
    for file, module in saved.items():
        name = module_name(file)
        found = _find(name) or own_module(name, module.origin)
        if file in found:
            today[file] = found[file]
    return today


def code_to_run(
    configs: list[Tree], saved: Code | None, folder: Path, offered: Code | None = None
) -> Code:
    """Return the modules that these jobs run.

    Code that has changed is refused, unless the configs' `code` key says which version to run. A
    module that is gone is taken from the saved copy.

    Args:
        configs: The jobs' configs.
        saved: The copy of the code in the folder, or None if it has none.
        folder: The folder of the run or the sweep.
        offered: Today's code, if a sweep has chosen it already. By default it is read from disk.
    """
    choice = configs[0]["code"]
    if saved is None:
        return imported_code(configs, offered or {}) | (offered or {})
    today = (
        todays_code(saved) if offered is None else {f: offered[f] for f in saved if f in offered}
    )
    needed = imported_code(configs, saved | (offered or {}) | today)
    gone = {syntax_hash(saved[file].source) for file in saved.keys() - today.keys()}
    edited = (file for file in today if today[file].source != saved[file].source)
    changed = [
        file
        for file in edited
        if syntax_hash(today[file].source) != syntax_hash(saved[file].source)
    ]
    if gone:  # a new module may have replaced one that is gone
        changed += [
            f for f in needed.keys() - saved.keys() if syntax_hash(needed[f].source) not in gone
        ]
    if changed and choice == "current":
        return today | needed
    if changed and not choice:
        raise ConfigError(
            f"{folder} was made with other code: {', '.join(sorted(changed))} changed since. Add "
            f"code=saved to run the copy in {folder / 'code'}, or code=current to accept the "
            "change. For new results, choose a new output_dir."
        )
    kept = {file: Module(saved[file].source, (saved | today)[file].origin) for file in saved}
    return imported_code(configs, (offered or {}) | kept) | kept


def read_code(folder: Path, listing: Mapping[str, Tree] | None) -> Code | None:
    """Read the folder's copy of the user's code, or return None if its record lists none."""
    if listing is None:
        return None
    try:
        return {
            f: Module((folder / "code" / f).read_bytes(), x["origin"]) for f, x in listing.items()
        }
    except OSError as error:
        raise ConfigError(
            f"{error.filename}: {error.strerror}. Restore this copy of your code."
        ) from error


def write_code(folder: Path, code: Code) -> dict[str, Tree]:
    """Copy the code to the folder and return its listing. A replaced file is kept aside."""
    for file, module in code.items():
        path = folder / "code" / file
        earlier = path.read_bytes() if path.is_file() else None
        if earlier != module.source:
            path.parent.mkdir(parents=True, exist_ok=True)
            if earlier is not None:
                replace_file(path.with_name(f"{path.name}.{checksum(earlier)}"), earlier)
            replace_file(path, module.source)
    return {f: {"hash": checksum(x.source), "origin": x.origin} for f, x in sorted(code.items())}


class CodeImporter(MetaPathFinder):
    """Imports the user's modules as they were at the launch, whatever is on disk by now."""

    def __init__(self, code: Code, config: Tree) -> None:
        self._code, self._files = code, {module_name(file): file for file in code}
        self._used = imported_code([config], code)
        # Our package would hide the user's own `trainers/` folder, so we add that to its path.
        if os.path.isdir("trainers"):
            trainers.__path__.append(os.path.abspath("trainers"))
        for name in self._files.keys() & sys.modules.keys():  # a plugin may have imported it
            file = self._files[name]
            if own_module(name, code[file].origin) != {file: code[file]}:
                del sys.modules[name]
        self._found = Code()  # the modules that were looked up, though maybe not imported
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if file := self._files.get(name):
            module = self._found[file] = self._code[file]
            folders = [os.path.dirname(module.origin)] if file.endswith("/__init__.py") else None
            return spec_from_file_location(
                name,
                module.origin,
                loader=_SnapshotLoader(name, module),
                submodule_search_locations=folders,
            )
        # Torch generates modules of its own, and installed packages hold none of the user's.
        if name.startswith(("_", "torch.")) or (path and all("site-packages" in x for x in path)):
            return None
        if spec := PathFinder.find_spec(name, path):
            self._found = own_module(name, spec.origin) | self._found
        elif name != "trainers" and any(other.startswith(f"{name}.") for other in self._files):
            return ModuleSpec(name, None, is_package=True)  # it had no __init__.py, and is gone
        return None

    def used(self, earlier: Iterable[str] = ()) -> Code:
        """Return the job's modules, with those that it or an `earlier` launch imported late."""
        self._used |= {file: self._code[file] for file in earlier if file in self._code}
        imported = {f: x for f, x in self._found.copy().items() if module_name(f) in sys.modules}
        return self._used | imported


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, module: Module) -> None:
        super().__init__(name, module.origin)
        self._module = module
        # Tracebacks, and compilers such as Triton's, read a function's source by its file name.
        lines = decode_source(module.source).splitlines(keepends=True)
        linecache.cache[module.origin] = (len(module.source), None, lines, module.origin)

    def get_code(self, name: str) -> CodeType | None:
        """Return the module's code. The cached bytecode is used if the file is unchanged."""
        with suppress(OSError):
            if self.get_data(self.path) == self._module.source:
                return super().get_code(name)
        return self.source_to_code(self._module.source, self.path)
