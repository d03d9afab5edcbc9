"""`launcher predict`: write a run's predictions for a file or a folder."""

import argparse

from launcher.cli import inference
from launcher.cli.parser import path_argument
from launcher.errors import ConfigError
from launcher.inference.request import Request

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".npy", ".npz")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inference.add_run(parser, "predict")
    parser.add_argument("input", type=path_argument, metavar="INPUT", help="A file or a folder.")
    inference.add_out(parser, SUFFIXES)
    inference.add_overrides(parser, "predict")


def run(args: argparse.Namespace) -> int:
    if not args.input.exists():
        raise ConfigError(f"predict: {args.input} does not exist.")
    skips = any(text.startswith("dataset.max_damaged=") for text in args.overrides)
    if skips and args.out.suffix.lower() == ".npy":
        raise ConfigError(
            "dataset.max_damaged: .npy can't say which inputs were skipped. Use .npz."
        )
    return inference.run(args, Request("predict", input=args.input, out=args.out))
