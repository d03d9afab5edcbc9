"""`launcher eval`: score a run's weights."""

import argparse

from launcher.cli import inference
from launcher.inference.request import Request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inference.add_run(parser, "eval")
    parser.add_argument(
        "--split", choices=("val", "test"), default="val", help="The data to score."
    )
    inference.add_overrides(parser, "eval")


def run(args: argparse.Namespace) -> int:
    return inference.run(args, Request("eval", split=args.split))
