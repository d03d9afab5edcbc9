"""The commands, flags and Python names that users' programs rely on.

`python -m tests.surface` prints them.
"""

import inspect

import launcher
import trainers
from launcher.api import Run
from launcher.cli.parser import COMMANDS, parser_of
from launcher.inference.request import accepted_keys


def surface():
    names = {f"launcher.Run.{name}" for name in (*Run.__annotations__, "history")}
    names |= {f"command {name}" for name in COMMANDS}
    names |= {f"flag {flag}" for flag in parser_of("check")._option_string_actions}
    names |= {
        f"{name} takes {key}"
        for name in ("eval", "predict", "export", "audit")
        for key in accepted_keys(name)
    }
    for package in (launcher, trainers):
        for name in package.__all__:
            names |= _signatures(f"{package.__name__}.{name}", getattr(package, name))
    return sorted(names)


def _signatures(name, thing):
    names = {f"{name}({', '.join(inspect.signature(thing).parameters)})"}
    for method in _METHODS.get(name, "").split():
        names |= _signatures(f"{name}.{method}", getattr(thing, method))
    return names


_METHODS = {
    "trainers.FileSet": "of",
    "trainers.PartialFC": "forward sample step topk zero_grad",
    "trainers.Task": "forward evaluate predict predict_file collate count begin_step preview "
    "fingerprint save_files",
}

if __name__ == "__main__":
    print("\n".join(surface()))
