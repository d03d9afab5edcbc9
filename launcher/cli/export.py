"""`launcher export`: write a run's model for deployment."""

import argparse

from launcher.cli import inference
from launcher.extras import require_extra
from launcher.inference.request import Request

SUFFIXES = (".onnx", ".safetensors")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inference.add_run(parser, "export")
    inference.add_out(parser, SUFFIXES)
    inference.add_overrides(parser, "export")


def run(args: argparse.Namespace) -> int:
    if args.out.suffix.lower() == ".onnx":
        require_extra("--out FILE.onnx", "onnx")
    return inference.run(args, Request("export", out=args.out))
