"""Finds the command, and parses its arguments."""

import argparse
import os
import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, NoReturn

from launcher.config.keys import hint_for_foreign_name
from launcher.config.schema import SETTINGS
from launcher.config.schema.root import Config
from launcher.errors import ConfigError
from trainers.errors import nearest
from trainers.schema.base import members_of


class Command(NamedTuple):
    """A command, whose module is imported only when it is used."""

    #: The module here whose function `define_NAME(parser)` adds the command's arguments, and sets
    #: `handler` to the function that takes them and returns the exit code.
    module: str
    arguments: str
    purpose: str


#: Without a command's name, `launcher` trains.
COMMANDS = {
    "check": Command("check", "[OVERRIDES]", "Validate a run or a sweep, and start nothing."),
    "resume": Command("train", "DIR [OVERRIDES]", "Continue a run or a sweep."),
    "stop": Command("stop", "DIR", "Make a running job, or a whole sweep, save and stop."),
    "eval": Command("inference", "RUN [OVERRIDES]", "Score a run, a weights file or an ONNX file."),
    "predict": Command(
        "inference", "RUN INPUT --out FILE", "Write a run's predictions for a file or a folder."
    ),
    "export": Command("inference", "RUN --out FILE", "Write a run's model as ONNX or safetensors."),
    "audit": Command(
        "inference",
        "RUN --out FILE",
        "List the training samples that look mislabelled, worst first.",
    ),
    "replay": Command(
        "replay", "RUN --step N", "Run one step again, and find what made its loss non-finite."
    ),
    "runs": Command(
        "results", "DIR [KEY=VALUE]", "Rank and average runs, with the settings that differ."
    ),
    "diff": Command(
        "results", "RUN RUN", "Show the settings and results that differ between two runs."
    ),
    "report": Command(
        "results", "DIR --out FILE", "Write one offline page with the ranking and the curves."
    ),
    "clean": Command(
        "clean", "DIR [--dry-run]", "Remove the checkpoints that runs no longer need."
    ),
    "doctor": Command(
        "doctor", "[--json]", "Check this machine's devices, precisions, head backends and speed."
    ),
    "init": Command("project", "DIR", "Write a small project of your own to start from."),
    "schema": Command("project", "", "Print a JSON Schema of the config, for editors."),
}
_FLAGS_WITH_VALUE = ("-cd", "--config-dir", "-cn", "--config-name", "--from", "--junit", "-p")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See {self.prog} --help.")


def parser_of(name: str) -> argparse.ArgumentParser:
    """Return the parser of one of the `COMMANDS`, or of "train"."""
    command = COMMANDS.get(name)
    module = import_module(f"launcher.cli.{command.module if command else 'train'}")
    parser = _Parser(
        f"launcher {name}".removesuffix(" train"),
        description=command.purpose if command else None,
        allow_abbrev=False,
        conflict_handler="resolve",  # a command may have its own --help
    )
    getattr(module, f"define_{name}")(parser)
    return parser


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    # Dropping a carriage return is unsafe. After a backslash, it makes the shell end the command.
    if any("\r" in word for word in arguments):
        raise ConfigError(
            "The command line has a carriage return, as a script with Windows line ends leaves. "
            "Save the script with Unix line ends, for example with dos2unix."
        )
    name, rest = _find_command(list(arguments))
    parser = parser_of(name)
    args, unknown = parser.parse_known_intermixed_args(rest, argparse.Namespace(parser=parser))
    if flags := [flag.partition("=")[0] for flag in unknown if flag.startswith("-")]:
        raise ConfigError(*(f"{flag}: {_hint_for_flag(flag, parser)}" for flag in flags))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return args


def _find_command(arguments: list[str]) -> tuple[str, list[str]]:
    """Return the command's name and the other arguments.

    The command is the first word that is neither a flag nor a flag's value.
    """
    for index, word in enumerate(arguments):
        previous = arguments[index - 1] if index else ""
        if word in COMMANDS and previous not in _FLAGS_WITH_VALUE:
            return word, arguments[:index] + arguments[index + 1 :]
        if not (word.startswith("-") or previous.startswith("-")):
            if not _begins_override(word, following=arguments[index + 1 :]):
                raise _unknown_command(word)
            break
    return "train", arguments


def _begins_override(word: str, following: list[str]) -> bool:
    """Return whether the word is meant as an override, even if its = is missing or set apart."""
    if "=" in word or word.startswith("~"):
        return True
    # A bare `sweep` is more likely meant as a command than as the section of that name.
    is_known = word != "sweep" and word.lstrip("+").partition(".")[0] in members_of(Config)
    return is_known or (bool(following) and following[0].startswith("="))


def _unknown_command(word: str) -> ConfigError:
    if word == "train":
        return ConfigError("train: no such command. To train, give launcher only the overrides.")
    if word == "sweep":
        return ConfigError("sweep: no such command. To sweep, add -m to the overrides.")
    if close := nearest(word, COMMANDS):
        return ConfigError(f"{word}: no such command. Did you mean {close}?")
    return ConfigError(
        f"{word}: no such command. The commands are {', '.join(COMMANDS)}. "
        "To train, give only overrides, such as optimizer=sgd."
    )


def _hint_for_flag(flag: str, parser: argparse.ArgumentParser) -> str:
    if flag == "--build":
        return "this flag goes with check."
    if flag == "--junit":
        return "this flag goes with check, a run or a sweep."
    if ours := hint_for_foreign_name(flag):
        return f"no such flag. {ours}"
    if close := nearest(flag, re.findall(r"(?<!\w)--?[a-z-]+", parser.format_help()), cutoff=0.8):
        return f"no such flag. Did you mean {close}?"
    by_name = {key.rpartition(".")[2]: key for key in reversed(SETTINGS)}
    by_name |= {key: key for key in SETTINGS}
    close = nearest(flag.lstrip("-").replace("-", "_"), by_name)
    return "no such flag. " + (f"Did you mean {by_name[close]}=VALUE?" if close else "See --help.")


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    text = "A folder of your own options, which win over ours. You may give several."
    parser.add_argument(
        "-cd", "--config-dir", action="append", default=[], metavar="DIR", help=text
    )


def source_argument(text: str) -> Path | str:
    """Convert an argument as `path_argument` does, but keep an fsspec URL as it is."""
    return text if "://" in text else path_argument(text)


def path_argument(text: str) -> Path:
    """Convert an argument to an absolute path, as a `type` for argparse."""
    if "://" in text:  # which would become a local folder with the protocol's name
        raise argparse.ArgumentTypeError("give a local path, and not a URL")
    return Path(os.path.abspath(os.path.expanduser(text)))
