"""Has a job import the user's modules as they were at its launch, whatever is on disk by now."""

import linecache
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType
from typing import Any

import trainers
from launcher.config.tree import Tree
from launcher.runs.code import Code, Module, imported_code, module_name, own_module


class CodeImporter(MetaPathFinder):
    def __init__(self, code: Code, config: Tree) -> None:
        self._code, self._files = code, {module_name(file): file for file in code}
        self._used = imported_code([config], code)
        # Our `trainers` hides a folder of that name in the user's project, so it lends it its name.
        if os.path.isdir("trainers"):
            trainers.__path__.append(os.path.abspath("trainers"))
        for name in self._files.keys() & sys.modules.keys():  # as by a Hydra plugin
            file = self._files[name]
            if own_module(name, code[file].origin) != {file: code[file]}:
                del sys.modules[name]
        self._found = Code()  # what was looked for since, though maybe not imported
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if file := self._files.get(name):
            module = self._found[file] = self._code[file]
            folders = [os.path.dirname(module.origin)] if file.endswith("/__init__.py") else None
            return spec_from_file_location(
                name,
                module.origin,
                loader=_Loader(name, module),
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
        """With the modules that only running shows, as by `import_module`, now or `earlier`."""
        self._used |= {file: self._code[file] for file in earlier if file in self._code}
        imported = {f: x for f, x in self._found.copy().items() if module_name(f) in sys.modules}
        return self._used | imported


class _Loader(SourceFileLoader):
    def __init__(self, name: str, module: Module) -> None:
        super().__init__(name, module.origin)
        self._module = module
        # Tracebacks, and compilers such as Triton's, read a function's source by its file name.
        lines = decode_source(module.source).splitlines(keepends=True)
        linecache.cache[module.origin] = (len(module.source), None, lines, module.origin)

    def get_code(self, name: str) -> CodeType | None:
        """While the file is as it was, its cached bytecode serves."""
        with suppress(OSError):
            if self.get_data(self.path) == self._module.source:
                return super().get_code(name)
        return self.source_to_code(self._module.source, self.path)
