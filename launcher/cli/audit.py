"""`launcher audit`: list the training samples that look mislabelled."""

import argparse

from launcher.cli import inference
from launcher.inference.request import Request

SUFFIXES = (".csv", ".tsv", ".jsonl", ".html")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inference.add_run(parser, "audit")
    inference.add_out(parser, SUFFIXES)
    inference.add_overrides(parser, "audit")


def run(args: argparse.Namespace) -> int:
    return inference.run(args, Request("audit", out=args.out))
